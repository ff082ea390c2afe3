import math

import pytest
import torch

from ops.attention.cases import HEAD_SIZES, Ragged, sinks_for, size_id
from ops.attention.oracle import assert_sequence

MIXED = [(1, 1), (0, 0), (130, 130), (1, 300), (0, 9), (7, 0), (64, 128), (70, 20)]


@pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
@pytest.mark.parametrize("sizes", HEAD_SIZES, ids=size_id)
def test_mixed_lengths(device, sizes, causal):
    Ragged(device, MIXED, sizes=sizes).check(causal=causal)


@pytest.mark.usefixtures("few_multiprocessors")
def test_more_tiles_than_multiprocessors(device):
    Ragged(device, MIXED, heads=(6, 2), dtype=torch.float16).check(causal=True)


def test_int64_offsets(device):
    Ragged(device, MIXED, index_dtype=torch.int64).check()


def test_many_short_sequences(device):
    lengths = [(b % 3, b % 5) for b in range(150)]
    Ragged(device, lengths).check(causal=True)


def test_window_sinks_and_cap(device):
    case = Ragged(device, MIXED, heads=(4, 2))
    case.check(window=(40, 3), sinks=sinks_for(case.q), softcap=4.0)


@pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
def test_masks(device, causal):
    case = Ragged(device, MIXED)
    case.check(causal=causal, **case.random_masks())


def test_without_lse(device):
    case = Ragged(device, MIXED)
    case.assert_result(case.call(causal=True), causal=True)


@pytest.mark.parametrize("sizes", HEAD_SIZES, ids=size_id)
def test_nan_in_the_neighbours_stays_there(device, sizes):
    case = Ragged(device, [(9, 9), (37, 37), (150, 150)], sizes=sizes)
    for x in (case.q, case.k, case.v):
        x[:9], x[46:] = math.nan, math.nan
    out, lse = case.call(return_lse=True)
    assert_sequence(case.sequences()[1], out[9:46], lse[9:46])


def test_first_offset_above_zero(device):
    case = Ragged(device, [(9, 20), (37, 37)])
    case.q_offsets, case.k_offsets = case.q_offsets[1:], case.k_offsets[1:]
    out = case.new_output()
    case.call(out=out.tensor)
    assert out.tensor[:9].isnan().all()
    assert_sequence(case.sequences()[1], out.tensor[9:46])


@pytest.mark.parametrize("lengths", [[], [(0, 0)], [(0, 4), (0, 0)]], ids=str)
def test_no_queries(device, lengths):
    case = Ragged(device, lengths)
    out = case.new_output()
    case.call(out=out.tensor)
    out.assert_untouched()
    case.q = case.q[:0]
    assert case.call().shape == (0, 2, 64)


def test_empty_key_tensors(device):
    case = Ragged(device, [(3, 0), (2, 0)])
    case.k, case.v = case.k[:0], case.v[:0]
    case.check()
