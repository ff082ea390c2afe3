"""What only a real GPU can show: full sizes, graphs, streams and memory."""

import pytest
import torch

import hopkern
from checks import relative_error
from ops.delta_rule.cases import (
    BOUNDS,
    assert_same_bits,
    differentiate,
    make_call,
    ours,
    random_weights,
)
from ops.delta_rule.oracle import INPUTS

pytestmark = pytest.mark.gpu


def large_call(device, tokens, **shape):
    with device:
        return make_call(device, tokens, decay=1e-5, **shape)


@pytest.mark.parametrize(
    "shape",
    [
        {"tokens": 4096, "heads": 16},
        {"tokens": 2000, "batch": 8, "heads": 16},
        {"tokens": 3000, "heads": 16, "group": 3, "fused_gates": True},
        {"tokens": 6000, "heads": 16, "offsets": [0, 3000, 3001, 3001, 3700, 5900]},
        {"tokens": 5, "batch": 70000, "key_dim": 8, "value_dim": 8},
    ],
    ids=["split", "batch", "grouped", "packed", "many"],
)
def test_a_full_chip(device, shape):
    """The reference in fp32 stands in for the oracle, whose states would not fit."""
    call = large_call(device, **shape)
    weights = random_weights(call)
    found = differentiate(ours, call, weights)
    with hopkern.backend("reference"):
        exact = differentiate(ours, call, weights, torch.float32)
    for name in exact:
        assert relative_error(found[name], exact[name]) <= BOUNDS[name], name


def test_the_same_bits_beside_a_busy_stream(device):
    call = large_call(device, 5000, heads=8, group=2, offsets=[0, 100, 4000, 5000])
    weights = random_weights(call)
    first = differentiate(ours, call, weights)
    noise = torch.randn(2048, 2048, device=device)
    other = torch.cuda.Stream()
    for _ in range(50):
        with torch.cuda.stream(other):
            noise @ noise
        assert_same_bits(differentiate(ours, call, weights), first)
    other.synchronize()


def test_a_graph_replays_with_other_offsets(device):
    call = large_call(device, 3000, heads=4, offsets=[0, 1000, 2000, 3000])
    weights = random_weights(call)
    differentiate(ours, call, weights)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = differentiate(ours, call, weights)
    for offsets in ([0, 0, 2900, 2901], [5, 6, 7, 3000]):
        call["cu_seqlens"].copy_(torch.tensor(offsets))
        graph.replay()
        assert_same_bits(replayed, differentiate(ours, call, weights))


@pytest.mark.parametrize("tokens", [8192, 163840])
def test_training_holds_at_most_twice_the_bytes_of_q_k_and_v(device, tokens):
    call = large_call(device, tokens, heads=16, state=False)
    weights = (torch.randn_like(call["v"]), None)
    torch.cuda.reset_peak_memory_stats()
    found = differentiate(ours, call, weights)
    extra = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    assert extra <= 2 * sum(call[name].nbytes for name in "qkv")
    assert all(x.isfinite().all() for x in found.values())


@pytest.mark.alone
def test_tensors_past_two_billion_elements(device):
    """Every row of the batch is the same, so the last must match the first."""
    if torch.cuda.mem_get_info()[0] < 56 * 2**30:
        pytest.skip("needs 56 GB of free memory")
    call = large_call(device, 8192, heads=16, state=False)
    call.update({name: torch.cat(132 * [call[name]]) for name in INPUTS[:5]})
    assert call["v"].numel() > 2**31
    for name, x in differentiate(ours, call, (call["v"], None)).items():
        assert x[0].isfinite().all(), name
        assert torch.equal(x[-1], x[0]), name
