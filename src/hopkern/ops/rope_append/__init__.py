"""Head norms, RoPE and a cache's write. csrc/ops/rope_append/entries.h has the shapes."""

from typing import NamedTuple

import torch
from torch import Tensor

from hopkern._runtime import Outputs, operator
from hopkern.ops.tensors import Norm, contiguous_like, rms_normed, widen


class RopeAppendArgs(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    cos: Tensor
    sin: Tensor
    cache: Tensor
    slots: Tensor | None = None
    q_norm: Norm | None = None
    k_norm: Norm | None = None


def _turned(x: Tensor, norm: Norm | None, cos: Tensor, sin: Tensor) -> Tensor:
    y, pairs = widen(x) if norm is None else rms_normed(x, norm), cos.shape[-1]
    low, high, rest = y.tensor_split([pairs, 2 * pairs], dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], dim=-1).to(x.dtype)


def _forward(args: RopeAppendArgs) -> Outputs:
    cache, angles = args.cache, (args.cos[:, None], args.sin[:, None])
    rows = torch.arange(cache.shape[1], device=cache.device)
    wanted = torch.zeros_like(rows) if args.slots is None else args.slots
    slots = wanted.clamp(0, cache.shape[2] - 1)
    fits = (slots == wanted)[:, None, None]
    new = torch.stack([_turned(args.k, args.k_norm, *angles), args.v])
    cache[:, rows, slots] = new.where(fits, cache[:, rows, slots])
    return {"out": _turned(args.q, args.q_norm, *angles).where(fits, torch.nan)}


@operator(reference=_forward, mutates="cache")
def rope_append(args: RopeAppendArgs) -> Outputs:
    """Returns the queries."""
    return {"out": contiguous_like(args.q)}
