import math

import pytest
import torch

import hopkern
from checks import assert_accurate
from ops.attention.cases import dense, randn, sinks_for
from ops.attention.gradients import check_dense_gradients
from ops.attention.oracle import assert_dense, exact_merge


def parts(device, shape, dtype=torch.bfloat16):
    outs = [randn(*shape, device=device, dtype=dtype) for _ in range(2)]
    lses = [torch.randn(shape[:-1], device=device) * 3 + 200 for _ in range(2)]
    return outs[0], lses[0], outs[1], lses[1]


def check(*arguments):
    for result, exact in zip(
        hopkern.merge_attention(*arguments), exact_merge(*arguments), strict=True
    ):
        assert_accurate(result, exact)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
@pytest.mark.parametrize(
    "shape", [(37, 3, 64), (2, 5, 3, 512), (300, 72), (8,), (0, 2, 64)], ids=str
)
def test_shapes(device, shape, dtype):
    check(*parts(device, shape, dtype))


def test_strided_parts(device):
    out_a, lse_a, out_b, lse_b = parts(device, (9, 9, 128))
    check(out_a[..., ::2], lse_a.t(), out_b.transpose(0, 1)[..., 1:65], lse_b[:1].expand(9, 9))


def test_two_halves_give_the_whole(device):
    q, k, v = dense(device, 30, 200)
    sinks = sinks_for(q)
    first = hopkern.attention(q, k[:, :90], v[:, :90], sinks=sinks, return_lse=True)
    second = hopkern.attention(q, k[:, 90:], v[:, 90:], causal=True, return_lse=True)
    assert_dense(q, k, v, *hopkern.merge_attention(*first, *second), causal=True, sinks=sinks)


def test_a_part_with_no_keys_is_ignored_whatever_it_holds(device):
    out_a, lse_a, out_b, lse_b = parts(device, (3, 64))
    out_a[[0, 2]], lse_a[[0, 2]] = math.nan, -math.inf
    out_b[[1, 2]], lse_b[[1, 2]] = math.nan, -math.inf
    out, lse = hopkern.merge_attention(out_a, lse_a, out_b, lse_b)
    assert torch.equal(out, torch.stack([out_b[0], out_a[1], torch.zeros_like(out[2])]))
    torch.testing.assert_close(lse, torch.stack([lse_b[0], lse_a[1], lse_a[2]]))


def merge_gradients(merge, inputs, incoming):
    leaves = [x.detach().requires_grad_() for x in inputs]
    return torch.autograd.grad(merge(*leaves), leaves, incoming)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("shape", [(37, 3, 64), (2, 9, 517), (30, 3), (0, 8)], ids=str)
def test_gradients(device, shape, dtype):
    inputs = parts(device, shape, dtype)
    incoming = [torch.stack([x, x], dim=-1).normal_()[..., 0] for x in inputs[:2]]
    found = merge_gradients(hopkern.merge_attention, inputs, incoming)
    exact = merge_gradients(exact_merge, [x.double() for x in inputs], incoming)
    for gradient, expected in zip(found, exact, strict=True):
        assert_accurate(gradient, expected)


@pytest.mark.parametrize("used", [0, 1], ids=["out", "lse"])
def test_gradients_of_one_result(device, used):
    inputs = parts(device, (5, 2, 16))
    found = merge_gradients(lambda *x: hopkern.merge_attention(*x)[used].sum(), inputs, None)
    incoming = [torch.full_like(x, i == used) for i, x in enumerate(inputs[:2])]
    exact = merge_gradients(exact_merge, [x.double() for x in inputs], incoming)
    for gradient, expected in zip(found, exact, strict=True):
        assert_accurate(gradient, expected)


def test_a_part_with_no_keys_has_no_gradient_and_spoils_none(device):
    out_a, lse_a, out_b, lse_b = inputs = parts(device, (3, 67))
    out_a[[0, 2]], lse_a[[0, 2]] = math.nan, -math.inf
    out_b[[1, 2]], lse_b[[1, 2]] = math.nan, -math.inf
    incoming = [torch.randn_like(x) for x in inputs[:2]]
    found = merge_gradients(hopkern.merge_attention, inputs, incoming)
    for gradient, given, row in zip(found, 2 * incoming, [1, 1, 0, 0], strict=True):
        expected = torch.zeros_like(given)
        expected[row] = given[row]
        assert torch.equal(gradient, expected)


def test_second_derivatives():
    def penalty(merge, inputs):
        leaves = [x.requires_grad_() for x in inputs]
        loss = sum(x.sin().sum() for x in merge(*leaves))
        first = torch.autograd.grad(loss, leaves, create_graph=True)
        return torch.autograd.grad(sum(x.square().sum() for x in first), leaves)

    inputs = [torch.randn(shape) for shape in 2 * [(9, 8), (9,)]]
    exact = penalty(exact_merge, [x.double() for x in inputs])
    for found, expected in zip(penalty(hopkern.merge_attention, inputs), exact, strict=True):
        assert_accurate(found, expected, floor=1e-5)


def test_two_halves_have_the_gradients_of_the_whole(device):
    """The first queries see nothing of the second half."""

    def halves(q, k, v, sinks, return_lse, causal):
        options = {"window": (None, 20), "sinks": sinks, "return_lse": True}
        first = hopkern.attention(q, k[:, :70], v[:, :70], **options)
        second = hopkern.attention(q, k[:, 70:], v[:, 70:], causal=causal, return_lse=True)
        return hopkern.merge_attention(*first, *second)

    q, k, v = dense(device, 50, 90)
    options = {"sinks": sinks_for(q), "causal": True, "with_lse": True}
    check_dense_gradients(q, k, v, attention=halves, **options)


@pytest.mark.parametrize(
    ("index", "value", "error", "message"),
    [
        (0, None, TypeError, "out_a must be a tensor, got None$"),
        (1, torch.ones(3).half(), TypeError, "lse_a must be float32, got float16"),
        (2, torch.ones(3, 64), TypeError, "out_b must be bfloat16, got float32"),
        (3, torch.ones(4), ValueError, r"lse_b must have shape \[3\], got \[4\]"),
    ],
)
def test_bad_arguments(index, value, error, message):
    arguments = list(parts("cpu", (3, 64)))
    arguments[index] = value
    with pytest.raises(error, match=message):
        hopkern.merge_attention(*arguments)
