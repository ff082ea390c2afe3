import math

import pytest
import torch

import hopkern
from checks import assert_accurate
from ops.attention.cases import dense, randn, sinks_for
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


def test_gradients(device):
    inputs = [x.requires_grad_() for x in parts(device, (5, 2, 16), torch.float32)]
    incoming = torch.randn_like(inputs[0]), torch.randn_like(inputs[1])
    gradients = torch.autograd.grad(hopkern.merge_attention(*inputs), inputs, incoming)
    exact = torch.autograd.grad(exact_merge(*inputs), inputs, incoming)
    for gradient, expected in zip(gradients, exact, strict=True):
        assert_accurate(gradient, expected)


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
