"""The RMS norm. csrc/ops/norm/entries.h has the shapes."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from hopkern._runtime import Outputs, operator
from hopkern._runtime.gradients import pull_back
from hopkern.ops.tensors import contiguous_like, widen


class Norm(NamedTuple):
    """An RMS norm that scales by `offset + weight`."""

    weight: Tensor
    offset: float
    eps: float


class NormArgs(NamedTuple):
    x: Tensor
    norm: Norm
    gate: Tensor | None = None
    cos: Tensor | None = None
    sin: Tensor | None = None


class NormBackwardArgs(NamedTuple):
    layer: NormArgs
    grad_out: Tensor
    grad_residual: Tensor | None = None  # added to x's gradient


def _forward(args: NormArgs) -> Outputs:
    x, norm, gate, cos, sin = args
    y = functional.rms_norm(widen(x), x.shape[-1:], eps=norm.eps)
    y = y * (norm.offset + norm.weight.to(y.dtype))
    if gate is not None:
        y = y * functional.silu(widen(gate))
    if cos is not None and sin is not None:
        pairs = cos.shape[1]
        if x.ndim == 3:
            cos, sin = cos[:, None], sin[:, None]
        low, high, rest = y.tensor_split([pairs, 2 * pairs], dim=-1)
        y = torch.cat([low * cos - high * sin, high * cos + low * sin, rest], dim=-1)
    return {"out": y.to(x.dtype)}


def _backward(args: NormBackwardArgs) -> Outputs:
    gradients = pull_back(_forward, args.layer, ("x", "gate"), {"out": args.grad_out})
    if args.grad_residual is not None:
        gradients["x"] = gradients["x"] + args.grad_residual
    return gradients


@operator(reference=_forward)
def rms_norm(args: NormArgs) -> Outputs:
    return {"out": contiguous_like(args.x)}


@operator(reference=_backward, outputs=("x", "gate"))
def rms_norm_backward(args: NormBackwardArgs) -> Outputs:
    x, gate = args.layer.x, args.layer.gate
    return {"x": contiguous_like(x)} | ({} if gate is None else {"gate": contiguous_like(gate)})
