"""Small batches of one-token rows, which have a Hopper kernel of their own."""

import pytest
import torch

from ops.attention.cases import (
    HEAD_SIZES,
    PADDED_HEAD_SIZES,
    Extend,
    Ragged,
    check_dense,
    dense,
    sinks_for,
    size_id,
)

UNEVEN = [(556, 1), (0, 1), (3, 1), (97, 1), (0, 0)]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
@pytest.mark.parametrize("sizes", HEAD_SIZES + PADDED_HEAD_SIZES, ids=size_id)
def test_head_sizes(device, sizes, dtype):
    Extend(device, UNEVEN, heads=(16, 1), sizes=sizes, dtype=dtype).check(causal=True)


@pytest.mark.parametrize("cached", [0, 1, 30, 63, 127, 190, 191, 192, 766, 767, 768, 769, 2000])
def test_lengths_at_the_edges_of_clusters_and_steps(device, cached):
    case = Extend(device, [(cached, 1)], heads=(6, 2), page_size=3)
    case.check(causal=True, sinks=sinks_for(case.q))


@pytest.mark.parametrize("heads", [(1, 1), (9, 1), (34, 2), (33, 1), (64, 1)], ids=size_id)
def test_rows_of_each_warp(device, heads):
    Extend(device, [(100, 1)] * 2 + [(0, 0)] * 3, heads=heads).check(causal=True)


@pytest.mark.parametrize("sizes", [(64, 64), (256, 256)], ids=size_id)
def test_one_sequence_has_all_the_tokens_and_keys(device, sizes):
    lengths = [(0, 0)] * 11 + [(1100, 13)] + [(0, 0)] * 4
    Extend(device, lengths, heads=(11, 1), sizes=sizes).check(causal=True)


@pytest.mark.parametrize("window", [(128, None), (0, 0), (20, 1)], ids=str)
def test_window_cap_and_temperature(device, window):
    case = Extend(device, [(556, 1), (300, 3), (0, 2)], heads=(8, 2), sizes=(192, 128))
    options = {"softcap": 4.0, "scale": 0.3, "temperature_length": 16}
    case.check(window=window, sinks=sinks_for(case.q, torch.bfloat16), **options)


@pytest.mark.hopper
@pytest.mark.parametrize("largest", [1, 2, 4])
def test_a_part_of_a_gpu_with_no_room_for_large_clusters(device, monkeypatch, largest):
    monkeypatch.setenv("HOPKERN_EMULATED_CLUSTER", str(largest))
    Extend(device, [(600, 1)]).check(causal=True)


def test_scores_in_the_hundreds(device):
    case = Extend(device, [(2000, 1)], heads=(16, 1), sizes=(192, 128))
    case.q *= 4
    case.check(causal=True, scale=1.0)


def test_a_row_with_no_keys(device):
    Ragged(device, [(1, 300), (1, 0), (3, 1)]).check(causal=True)


def test_dense_cache_with_a_padding_mask(device):
    q, k, v = dense(device, 1, 900, batch=3, heads=(4, 2))
    starts = torch.tensor([0, 777, 900], device=device).view(3, 1, 1, 1)
    check_dense(q, k, v, mask=torch.arange(900, device=device) >= starts)
