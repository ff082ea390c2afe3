"""The short causal convolution. csrc/ops/conv/entries.h has the shapes."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from hopkern._runtime import Outputs, operator
from hopkern._runtime.gradients import pull_back
from hopkern.ops.tensors import contiguous_like, widen


class ConvArgs(NamedTuple):
    x: Tensor
    weight: Tensor
    length: int
    positions: Tensor | None = None


class ConvBackwardArgs(NamedTuple):
    layer: ConvArgs
    grad_out: Tensor
    with_weight: bool = False


class ConvStepArgs(NamedTuple):
    x: Tensor
    weight: Tensor
    history: Tensor


def _forward(args: ConvArgs) -> Outputs:
    x, weight, length, positions = args
    tokens, taps = x.shape[0], weight.shape[1]
    if positions is None:
        positions = torch.arange(tokens, device=x.device) % length
    reach = positions.clamp_min(0)[:, None]
    padded = functional.pad(widen(x), (0, 0, taps, 0))
    y = torch.zeros_like(padded[taps:])
    for back in range(taps):
        earlier = padded[taps - back :][:tokens].where(reach >= back, 0)
        y = y + earlier * weight[:, -1 - back]
    return {"out": functional.silu(y).to(x.dtype)}


def _backward(args: ConvBackwardArgs) -> Outputs:
    layer = args.layer._replace(weight=widen(args.layer.weight))
    names = ("x", "weight") if args.with_weight else ("x",)
    return pull_back(_forward, layer, names, {"out": args.grad_out})


def _step(args: ConvStepArgs) -> Outputs:
    x, weight, history = args
    history.copy_(torch.cat([history[..., 1:], x[..., None]], dim=-1))
    return {"out": functional.silu((widen(history) * weight).sum(-1)).to(x.dtype)}


@operator(reference=_forward)
def causal_conv(args: ConvArgs) -> Outputs:
    return {"out": contiguous_like(args.x)}


@operator(reference=_backward, outputs=("x", "weight"))
def causal_conv_backward(args: ConvBackwardArgs) -> Outputs:
    outputs, weight = {"x": contiguous_like(args.layer.x)}, args.layer.weight
    if args.with_weight:
        outputs["weight"] = weight.new_empty(weight.shape, dtype=torch.float32)
    return outputs


@operator(reference=_step, mutates="history")
def causal_conv_step(args: ConvStepArgs) -> Outputs:
    """For generation: moves each sequence's history on by its new token."""
    return {"out": contiguous_like(args.x)}
