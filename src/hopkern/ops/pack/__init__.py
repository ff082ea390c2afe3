"""A stored weight as a plain matrix. csrc/ops/pack/entries.h has the shapes."""

from typing import NamedTuple

import torch
from torch import Tensor

from hopkern._runtime import Outputs, operator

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


class PackArgs(NamedTuple):
    weight: Weight
    dtype: torch.dtype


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


@operator(reference=lambda args: {"out": _matrix(args.weight).to(args.dtype, copy=True)})
def pack(args: PackArgs) -> Outputs:
    return {"out": args.weight.values.new_empty(*args.weight.shape(), dtype=args.dtype)}


def dense(weight: Weight, dtype: torch.dtype) -> Tensor:
    """The weight itself, if it already is such a matrix."""
    return weight.values.to(dtype) if weight.scale is None else pack(PackArgs(weight, dtype))["out"]
