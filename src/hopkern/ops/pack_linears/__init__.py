"""Layers and their adapters as one matrix. csrc/ops/pack_linears/entries.h has the shapes."""

from typing import NamedTuple

import torch
from torch import Tensor

from hopkern._runtime import Outputs, operator
from hopkern.ops.tensors import widen

_FP8_BLOCK = 128


class FourBits(NamedTuple):
    """How 4-bit codes are read. With `scale_levels`, their scales are 8-bit codes too."""

    levels: Tensor  # [16]
    block: int  # values that share a scale
    scale_levels: Tensor | None = None  # [256]
    scale_scale: Tensor | None = None
    scale_block: int = 0
    scale_offset: Tensor | None = None


class Weight(NamedTuple):
    """An `[N, K]` matrix as it is stored."""

    values: Tensor  # in 16 or 32 bits; FP8; or uint8 `[N, K / 2]`, the high four bits first
    scale: Tensor | None = None  # of FP8 values, as `fp8_linear` takes it, or of 4-bit codes
    four_bits: FourBits | None = None

    def shape(self) -> tuple[int, int]:
        rows, columns = self.values.shape
        return rows, columns if self.four_bits is None else 2 * columns


class AdaptedLinear(NamedTuple):
    """A linear layer whose matrix is `weight + scale * b @ a`."""

    weight: Weight
    a: Tensor | None = None
    b: Tensor | None = None
    scale: float = 1.0


class PackArgs(NamedTuple):
    dtype: torch.dtype
    margin: int  # R, at least the sum of the ranks
    first: AdaptedLinear
    second: AdaptedLinear | None = None
    third: AdaptedLinear | None = None
    fourth: AdaptedLinear | None = None

    def linears(self) -> list[AdaptedLinear]:
        return [x for x in (self.first, self.second, self.third, self.fourth) if x is not None]

    def shape(self) -> tuple[int, int]:
        rows = sum([linear.weight.values.shape[0] for linear in self.linears()])
        return rows + self.margin, self.first.weight.shape()[1] + self.margin


def _matrix(weight: Weight) -> Tensor:
    (values, scale, form), (rows, columns) = weight, weight.shape()
    if scale is None:
        return values
    if form is None:
        if scale.numel() == 1 or scale.numel() == len(scale) == rows:
            return values.float() * scale.reshape(-1, 1)
        scale = scale.repeat_interleave(_FP8_BLOCK, 0).repeat_interleave(_FP8_BLOCK, 1)
        return values.float() * scale[:rows, :columns]
    if form.scale_levels is not None:
        assert form.scale_scale is not None
        assert form.scale_offset is not None
        factors = form.scale_scale.repeat_interleave(form.scale_block)[: len(scale)]
        scale = form.scale_levels[scale.int()] * factors + form.scale_offset
    codes = torch.stack([values >> 4, values & 15], dim=-1).flatten().int()
    flat = form.levels[codes] * scale.repeat_interleave(form.block)[: len(codes)]
    return flat.view(rows, columns)


def _forward(args: PackArgs) -> Outputs:
    out = args.first.weight.values.new_zeros(args.shape(), dtype=args.dtype)
    row, rank, width = 0, 0, out.shape[1] - args.margin
    below = out[out.shape[0] - args.margin :, :width]
    for weight, a, b, scale in args.linears():
        rows = out[row : row + len(weight.values)]
        rows[:, :width] = _matrix(weight)
        row += len(rows)
        if a is not None and b is not None:
            below[rank : rank + a.shape[0]] = a
            rows[:, width + rank : width + rank + a.shape[0]] = widen(b) * scale
            rank += a.shape[0]
    return {"out": out}


@operator(reference=_forward)
def pack_linears(args: PackArgs) -> Outputs:
    return {"out": args.first.weight.values.new_empty(*args.shape(), dtype=args.dtype)}
