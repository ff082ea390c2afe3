"""A LayerNorm over each head of the queries and keys, then a 2D rotary embedding."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import layer_norm

from hopkern._runtime import Outputs, operator
from hopkern.ops.tensors import contiguous_like


class HeadNorm(NamedTuple):
    """A LayerNorm over each head's channels. There is none if `eps` is None."""

    eps: float | None = None
    weight: Tensor | None = None
    bias: Tensor | None = None


class RopeArgs(NamedTuple):
    q: Tensor  # [B, N, H, D]
    k: Tensor
    q_norm: HeadNorm
    k_norm: HeadNorm
    positions: Tensor | None  # [B, N, 2] or [1, N, 2]. None: no rotation
    base: float


def rope_2d(x: Tensor, positions: Tensor, base: float) -> Tensor:
    """Turns `[B, N, H, D]` by `[B, N, 2]` positions: the first half by y, the second by x."""
    quarter, dtype = x.shape[-1] // 4, torch.promote_types(x.dtype, torch.float32)
    frequencies = base ** (torch.arange(quarter, device=x.device, dtype=dtype) / -quarter)
    angles = positions[:, :, None, :, None] * frequencies
    cos, sin = angles.cos(), angles.sin()
    low, high = x.unflatten(-1, (2, 2, quarter)).unbind(-2)
    turned = torch.stack([low * cos - high * sin, high * cos + low * sin], dim=-2)
    return turned.flatten(-3).to(x.dtype)


def _norm_rope(x: Tensor, norm: HeadNorm, positions: Tensor | None, base: float) -> Tensor:
    """The norm, then the rotation, rounded once."""
    y = x.to(torch.promote_types(x.dtype, torch.float32))
    if norm.eps is not None:
        weight, bias = (None if p is None else p.to(y.dtype) for p in (norm.weight, norm.bias))
        y = layer_norm(y, y.shape[-1:], weight, bias, norm.eps)
    return (y if positions is None else rope_2d(y, positions, base)).to(x.dtype)


def _forward(args: RopeArgs) -> Outputs:
    q, k, q_norm, k_norm, positions, base = args
    return {
        "q": _norm_rope(q, q_norm, positions, base),
        "k": _norm_rope(k, k_norm, positions, base),
    }


@operator(
    reference=_forward,
    backward=None,
    outputs=("q", "k"),
    splits=lambda args: [{"q": 0, "k": 0, "positions": 0}, {"q": 2, "k": 2}],
)
def qk_norm_rope(args: RopeArgs) -> Outputs:
    return {"q": contiguous_like(args.q), "k": contiguous_like(args.k)}
