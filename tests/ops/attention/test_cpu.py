"""What the CPU kernel covers beyond the Hopper kernels, and how it cuts up its work."""

import pytest
import torch

import hopkern
from checks import assert_same_with_any_threads
from hopkern.bench.timer import peak_bytes
from ops.attention.cases import Extend, Ragged, check_dense, dense, sinks_for
from ops.attention.gradients import check_dense_gradients, differentiate, incoming_for

pytestmark = pytest.mark.cpu

OPTIONS = [{}, {"causal": True}, {"window": (150, 20), "softcap": 3.0}]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("sizes", [(1, 1), (20, 7), (64, 64), (600, 530)], ids=str)
def test_fp32_with_any_head_size(device, sizes, options):
    check_dense(*dense(device, 150, 333, sizes=sizes, dtype=torch.float32), **options)


@pytest.mark.parametrize("queries", [3, 56])
def test_fp32_sums_over_long_heads(device, queries):
    shape = {"heads": (2, 1), "sizes": (1152, 8), "batch": 5, "dtype": torch.float32}
    check_dense(*dense(device, queries, 34, **shape), scale=0.3)


@pytest.mark.parametrize("heads", [(1, 1), (2, 1), (4, 1), (5, 1), (3, 3)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_few_queries_whose_keys_are_split(device, heads, dtype):
    case = Extend(device, [(4000, 1), (1600, 2), (0, 1)], heads=heads, sizes=(40, 24), dtype=dtype)
    case.check(causal=True, sinks=sinks_for(case.q))
    case.check(**case.random_masks())


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize(("queries", "keys"), [(1026, 1100), (3, 5000)])
def test_any_number_of_threads(device, queries, keys, options):
    tensors = dense(device, queries, keys, heads=(2, 2), sizes=(16, 16), dtype=torch.float32)
    assert_same_with_any_threads(lambda: hopkern.attention(*tensors, return_lse=True, **options))


def test_scratch_does_not_grow_with_the_length(device):
    def scratch(tokens):
        q = torch.randn(1, tokens, 1, 8)
        out = torch.empty_like(q)
        return peak_bytes(lambda: hopkern.attention(q, q, q, out=out), device)

    assert 0 < scratch(8192) <= 4 * scratch(2048) < 2048**2


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("sizes", [(1, 1), (20, 7), (64, 64), (600, 530)], ids=str)
def test_fp32_gradients_with_any_head_size(device, sizes, options):
    q, k, v = dense(device, 150, 333, sizes=sizes, dtype=torch.float32)
    check_dense_gradients(q, k, v, sinks=sinks_for(q), with_lse=True, **options)


@pytest.mark.parametrize("options", [*OPTIONS, {"scale": 3.0}], ids=str)
def test_gradients_on_any_number_of_threads(device, options):
    """With several, the long sequences are cut into jobs for dQ, and others for dK and dV."""
    lengths = [(700, 650), (5, 9), (330, 1000), (0, 3), (70, 0)]
    case = Ragged(device, lengths, heads=(3, 1), sizes=(20, 12), dtype=torch.float32)
    call = {"incoming": incoming_for(case.q, case.v, True), "sinks": sinks_for(case.q), **options}
    assert_same_with_any_threads(
        lambda: differentiate(hopkern.varlen_attention, *case.arguments(), **call).values()
    )


def test_training_takes_memory_linear_in_the_length(device):
    def peak(tokens):
        q = torch.randn(1, tokens, 1, 8)
        call = {"incoming": [q], "sinks": sinks_for(q), "softcap": 5.0, "causal": True}
        return peak_bytes(lambda: differentiate(hopkern.attention, q, q, q, **call), device)

    assert 0 < peak(4096) <= 4 * peak(1024) < 4096**2 / 4


@pytest.mark.parametrize("scale", [1.0, 10.0, 1e6])
@pytest.mark.parametrize(("queries", "keys", "size"), [(1, 1, 64), (1, 40, 64), (100, 100, 8)])
def test_fp32_gradients_of_large_scores(device, queries, keys, size, scale):
    """Few rows have two keys that count, so it takes many to judge them."""
    shape = {"heads": (400 // queries,) * 2, "sizes": (size, size), "dtype": torch.float32}
    check_dense_gradients(*dense(device, queries, keys, **shape), scale=scale)
