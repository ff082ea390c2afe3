"""The RMS norm in plain PyTorch, rounded once."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from hopkern._runtime.gradients import pull_back
from hopkern.ops.tensors import widen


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


def forward(args: NormArgs) -> dict[str, Tensor]:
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


def backward(args: NormBackwardArgs) -> dict[str, Tensor]:
    gradients = pull_back(forward, args.layer, ("x", "gate"), {"out": args.grad_out})
    if args.grad_residual is not None:
        gradients["x"] = gradients["x"] + args.grad_residual
    return gradients
