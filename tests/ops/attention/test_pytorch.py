"""Autocast, compilation, and the reference's own blocking."""

import math

import pytest
import torch

import hopkern
from hopkern.compat import sglang
from hopkern.ops.attention import operators
from hopkern.ops.attention.args import AttentionArgs
from hopkern.ops.attention.reference import dense as reference
from ops.attention.cases import Extend, Ragged, check_dense, dense, sinks_for
from ops.attention.gradients import check_dense_gradients, check_ragged_gradients
from ops.attention.oracle import assert_dense

OPTIONS = [
    {},
    {"causal": True},
    {"window": (6, 2)},
    {"softcap": 2.0, "causal": True},
    {"sinks": True, "causal": True},
    {"mask": True},
    {"with_lse": True, "causal": True},
]


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(reference, "_BLOCK_SCORES", 500)


def check_options(attention, queries, keys, options):
    options = dict(options)
    q, k, v = dense("cpu", queries, keys, heads=(4, 2), dtype=torch.float32)
    options["sinks"] = sinks_for(q) if options.get("sinks") else None
    options["mask"] = torch.rand(queries, keys) < 0.1 if options.get("mask") else None
    check_dense_gradients(q, k, v, attention=attention, **options)


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize(("queries", "keys"), [(24, 40), (40, 17)])
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_reference_in_blocks(options, queries, keys):
    def attention(*tensors, return_lse, **options):
        results = hopkern.attention(*tensors, return_lse=return_lse, **options)
        assert_dense(*tensors, *(results if return_lse else [results]), **options)
        return results

    with hopkern.backend("reference"):
        check_options(attention, queries, keys, options)


@pytest.mark.usefixtures("small_blocks")
def test_reference_in_blocks_over_a_cache():
    case = Extend("cpu", [(30, 25), (0, 20)], dtype=torch.float32)
    with hopkern.backend("reference"):
        case.check(window=(9, 4), temperature_length=8, **case.random_masks())


def test_writing_to_out_is_seen_by_autograd(device):
    q, k, v = dense(device, 9, 9)
    out = torch.zeros_like(q)
    loss = (out * torch.ones((), device=device, requires_grad=True)).sum()
    hopkern.attention(q, k, v, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_autocast_lowers_the_inputs(device):
    q, k, v = dense(device, 20, 20)
    case = Extend(device, [(9, 4)])
    with torch.autocast(device.type, torch.bfloat16):
        out = hopkern.attention(q.float(), k.float(), v, softcap=5.0)
        extended = hopkern.extend_attention(case.q.float(), *case.arguments()[1:])
    assert_dense(q, k, v, out, softcap=5.0)
    assert extended.dtype == torch.bfloat16
    case.assert_result(extended)


def test_inference_mode_and_other_defaults(device):
    case = Extend(device, [(9, 4)])
    out = case.new_output()
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"), torch.inference_mode():
            _, lse = case.call(causal=True, return_lse=True, out=out.tensor)
    finally:
        torch.set_default_dtype(torch.float32)
    case.assert_written(out, lse, causal=True)


@pytest.mark.parametrize(("dtype", "size"), [(torch.float32, 64), (torch.bfloat16, 20)], ids=str)
def test_what_no_kernel_covers_falls_back_unless_forbidden(device, dtype, size):
    tensors = dense(device, 20, 30, sizes=(size, size), dtype=dtype)
    with hopkern.backend("auto"):
        check_dense(*tensors, causal=True)
    with hopkern.backend("hopper"), pytest.raises(RuntimeError, match="cannot run on the hopper"):
        hopkern.attention(*tensors)


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")


def test_compiled_dense_serves_every_length(device):
    function = compiled(lambda *x: hopkern.attention(*x, causal=True, return_lse=True))
    for index, tokens in enumerate([(9, 20), (30, 41)]):
        q, k, v = dense(device, *tokens, heads=(4, 2))
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            assert_dense(q, k, v, *function(q, k, v), causal=True)


def test_compiled_extend_and_merge(device):
    def halves(q, k, v, *cache):
        parts = []
        for skips in ({"skip_prefix": True}, {"skip_extend": True}):
            out, lse = torch.zeros_like(q), q.new_zeros(q.shape[:2], dtype=torch.float32)
            sglang.extend_attention_fwd(
                q, k, v, out, *cache, None, True, None, 9, 1.0, 1.0, lse_extend=lse, **skips
            )
            parts += [out, lse]
        return hopkern.merge_attention(*parts)

    case = Extend(device, [(20, 9), (5, 1)])
    case.assert_result(*compiled(halves)(*case.arguments()), causal=True)


@pytest.mark.parametrize("options", [OPTIONS[1], OPTIONS[4], OPTIONS[6]], ids=str)
def test_compiled_dense_gradients(options):
    with hopkern.backend("cpu"):
        check_options(compiled(hopkern.attention), 24, 24, options)


def test_compiled_varlen_gradients(device):
    function = compiled(hopkern.varlen_attention)
    for index, lengths in enumerate([[(9, 9), (20, 7)], [(3, 30), (0, 2), (12, 12)]]):
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            check_ragged_gradients(Ragged(device, lengths, heads=(4, 2)), attention=function)


def test_compiled_errors_name_the_argument():
    case = Ragged("cpu", [(9, 9)])
    with pytest.raises(ValueError, match="cu_seqlens_k must be between"):
        compiled(hopkern.varlen_attention)(*case.arguments()[:4], case.k_offsets * 2)


@pytest.mark.parametrize("trains", [False, True])
def test_opcheck(trains):
    def leaf(x):
        return x.clone().requires_grad_(trains)

    q, k, v = dense("cpu", 5, 7, dtype=torch.float32)
    lse = torch.full(q.shape[:3], math.e)
    torch.library.opcheck(
        torch.ops.hopkern.merge_attention, (*map(leaf, (q, lse, q * 2, lse + 1)),)
    )
    args = AttentionArgs(leaf(q), k, v, softcap=2.0, window_left=3, with_lse=True)
    torch.library.opcheck(
        torch.ops.hopkern.attention, tuple(operators.attention.layout.flatten(args))
    )
