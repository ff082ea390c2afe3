"""Gradients, autocast, compilation, and the reference's own blocking."""

import math

import pytest
import torch
from torch._functorch import config as functorch_config
from torch.utils.checkpoint import checkpoint

import hopkern
from checks import assert_accurate
from hopkern.compat import sglang
from hopkern.ops.attention import operators
from hopkern.ops.attention.args import AttentionArgs
from hopkern.ops.attention.reference import dense as reference
from ops.attention.cases import PADDING, Extend, Ragged, check_dense, dense, sinks_for
from ops.attention.oracle import Sequence, assert_dense, formula

OPTIONS = [
    {},
    {"causal": True},
    {"window": (6, 2)},
    {"softcap": 2.0, "causal": True},
    {"sinks": True, "causal": True},
    {"mask": True},
    {"return_lse": True, "causal": True},
]


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(reference, "_BLOCK_SCORES", 500)


def assert_gradients(results, inputs, oracle):
    """`oracle(dtype, *inputs)` gives the same results from the definition."""
    incoming = [torch.randn_like(result).masked_fill(result.isinf(), 0) for result in results]

    def expected(dtype):
        leaves = [x.detach().to(dtype).requires_grad_() for x in inputs]
        outputs = oracle(dtype, *leaves)[: len(results)]
        return torch.autograd.grad(outputs, leaves, [x.to(dtype) for x in incoming])

    exact, plain = expected(torch.float64), expected(results[0].dtype)
    for retain in (True, False):
        gradients = torch.autograd.grad(results, inputs, incoming, retain_graph=retain)
        for triple in zip(gradients, exact, plain, strict=True):
            assert_accurate(*triple)


def check_dense_gradients(attention, device, queries, keys, dtype, options):
    options = dict(options)
    inputs = dense(device, queries, keys, heads=(4, 2), dtype=dtype)
    inputs += (sinks_for(inputs[0]),) if options.pop("sinks", False) else ()
    inputs = [x.requires_grad_() for x in inputs]
    mask = torch.rand(queries, keys, device=device) < 0.1 if options.pop("mask", False) else None
    with_lse = options.pop("return_lse", False)

    def oracle(dtype, q, k, v, sinks=None):
        results = formula(Sequence(q[0], k[0], v[0], mask), dtype, sinks=sinks, **options)
        return [x[None] for x in results]

    sinks = inputs[3] if len(inputs) > 3 else None
    results = attention(*inputs[:3], sinks=sinks, mask=mask, return_lse=with_lse, **options)
    results = results if with_lse else [results]
    assert_dense(*inputs[:3], *results, sinks=sinks, mask=mask, **options)
    assert_gradients(results, inputs, oracle)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["bf16", "fp32"])
@pytest.mark.parametrize(("queries", "keys"), [(24, 24), (24, 17)])
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_dense_gradients(device, options, queries, keys, dtype):
    check_dense_gradients(hopkern.attention, device, queries, keys, dtype, options)


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize(("queries", "keys"), [(24, 40), (40, 17)])
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_reference_in_blocks(options, queries, keys):
    check_dense_gradients(hopkern.attention, "cpu", queries, keys, torch.float32, options)


@pytest.mark.usefixtures("small_blocks")
def test_reference_in_blocks_over_a_cache():
    case = Extend("cpu", [(30, 25), (0, 20)], dtype=torch.float32)
    case.check(window=(9, 4), temperature_length=8, **case.random_masks())


def check_varlen_gradients(attention, device, lengths):
    case = Ragged(device, lengths)
    inputs = [x.requires_grad_() for x in (case.q, case.k, case.v)]

    def oracle(dtype, q, k, v):
        parts = [q[:-PADDING].split(case.query_lengths)]
        parts += [x[:-PADDING].split(case.key_lengths) for x in (k, v)]
        outs = [formula(Sequence(*x), dtype, causal=True)[0] for x in zip(*parts, strict=True)]
        return [torch.cat([*outs, torch.zeros_like(q[-PADDING:])])]

    out = attention(*case.arguments(), causal=True)
    case.assert_result(out, causal=True)
    assert_gradients([out], inputs, oracle)


def test_varlen_gradients_ignore_the_padding(device):
    check_varlen_gradients(hopkern.varlen_attention, device, [(9, 9), (0, 4), (3, 0), (20, 7)])


@pytest.mark.parametrize("lengths", [[], [(3, 0)]], ids=str)
def test_gradients_of_nothing_are_zero(lengths):
    case = Ragged("cpu", lengths)
    case.q.requires_grad_()
    case.call().sum().backward()
    assert (case.q.grad == 0).all()


def test_gradient_through_out_and_checkpointing(device):
    q, k, v = dense(device, 9, 9)
    q.requires_grad_()
    (expected,) = torch.autograd.grad(hopkern.attention(q, k, v).sum(), q)
    through_out = hopkern.attention(q, k, v, out=torch.empty_like(q))
    recomputed = checkpoint(hopkern.attention, q, k, v, use_reentrant=False)
    for out in (through_out, recomputed):
        torch.testing.assert_close(torch.autograd.grad(out.sum(), q)[0], expected)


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
    with functorch_config.patch(donated_buffer=False):  # so that backward can run twice
        check_dense_gradients(compiled(hopkern.attention), "cpu", 24, 24, torch.float32, options)


def test_compiled_varlen_gradients():
    with functorch_config.patch(donated_buffer=False):
        check_varlen_gradients(compiled(hopkern.varlen_attention), "cpu", [(9, 9), (20, 7)])


def test_compiled_errors_name_the_argument():
    case = Ragged("cpu", [(9, 9)])
    with pytest.raises(ValueError, match="cu_seqlens_k must be between"):
        compiled(hopkern.varlen_attention)(*case.arguments()[:4], case.k_offsets * 2)


@pytest.mark.parametrize("trains", [False, True])
def test_opcheck(trains):
    q, k, v = dense("cpu", 5, 7, dtype=torch.float32)
    lse = torch.full(q.shape[:3], math.e)
    torch.library.opcheck(torch.ops.hopkern.merge_attention, (q, lse, q * 2, lse + 1))
    args = AttentionArgs(
        q.clone().requires_grad_(trains), k, v, softcap=2.0, window_left=3, with_lse=True
    )
    torch.library.opcheck(
        torch.ops.hopkern.attention, tuple(operators.attention.layout.flatten(args))
    )
