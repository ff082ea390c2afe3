"""Calls of the small operators that write into given tensors, and inputs for them."""

import pytest
import torch

from checks import Guarded, assert_accurate
from hopkern.ops import conv, norm, rope
from hopkern.ops import cross_entropy as loss
from hopkern.ops import dropout as dropping
from hopkern.ops import glu as gated

each_dtype = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=["fp16", "bf16"])


def draw(device, dtype, *shape, margin=8):
    """A view of wider rows, whose other columns hold NaN."""
    wide = torch.full((*shape[:-1], shape[-1] + margin), torch.nan, device=device, dtype=dtype)
    return wide[..., : shape[-1]].copy_(torch.randn(shape))


def random(device, *shape):
    return torch.randn(shape).to(device)


def outputs(count, like):
    return [Guarded(like.shape, like.dtype, like.device) for _ in range(count)]


def assert_written(guarded, expected):
    for each, value in zip(guarded, expected, strict=True):
        each.assert_bands_intact()
        assert_accurate(each.tensor, value)


def given(**tensors):
    return {name: x for name, x in tensors.items() if x is not None}


def rms_norm(x, layer, out, gate=None, rotation=(None, None), mask=None):
    norm.rms_norm(norm.NormArgs(x, layer, gate, *rotation, out.dtype, mask), given(out=out))


def rms_norm_backward(
    x,
    layer,
    grad,
    grad_x,
    gate=None,
    grad_gate=None,
    rotation=(None, None),
    grad_residual=None,
    grad_weight=None,
    mask=None,
):
    forward = norm.NormArgs(x, layer, gate, *rotation, mask=mask)
    args = norm.NormBackwardArgs(forward, grad, grad_residual, grad_weight is not None)
    norm.rms_norm_backward(args, given(x=grad_x, gate=grad_gate, weight=grad_weight))


def glu(x, gate, out, is_silu):
    gated.glu(gated.GluArgs(x, gate, is_silu), given(out=out))


def glu_backward(x, gate, grad, grad_x, grad_gate, is_silu):
    args = gated.GluBackwardArgs(gated.GluArgs(x, gate, is_silu), grad)
    gated.glu_backward(args, given(x=grad_x, gate=grad_gate))


def causal_conv(x, weight, length, positions, out):
    conv.causal_conv(conv.ConvArgs(x, weight, length, positions), given(out=out))


def causal_conv_backward(x, weight, length, positions, grad, grad_x, grad_weight=None):
    args = conv.ConvBackwardArgs(
        conv.ConvArgs(x, weight, length, positions), grad, grad_weight is not None
    )
    conv.causal_conv_backward(args, given(x=grad_x, weight=grad_weight))


def causal_conv_step(x, weight, history, out):
    conv.causal_conv_step(conv.ConvStepArgs(x, weight, history), given(out=out))


def cross_entropy(logits, labels, ignored, losses, gradient_scale=1.0):
    args = loss.CrossEntropyArgs(logits, labels, ignored, gradient_scale)
    loss.cross_entropy(args, given(losses=losses))


def dropout(x, seed, stream, probability, out):
    dropping.dropout(dropping.DropoutArgs(x, seed, stream, probability), given(out=out))


def qk_norm_rope(*arguments):
    results = rope.qk_norm_rope(rope.RopeArgs(*arguments))
    return results["q"], results["k"]
