"""Several adapted linear layers of a few rows. csrc/ops/project/entries.h has the formula."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from hopkern._runtime import Outputs, operator
from hopkern.ops.tensors import Norm, rms_normed, widen

_SCALE_BLOCK = 128


class Part(NamedTuple):
    channels: int
    weight: Tensor | None = None
    scale: Tensor | None = None
    bias: Tensor | None = None
    lora_b: Tensor | None = None
    lora_scale: float = 1.0


class ProjectArgs(NamedTuple):
    x: Tensor
    first: Part
    second: Part | None = None
    third: Part | None = None
    fourth: Part | None = None
    norm: Norm | None = None
    gate: Tensor | None = None
    is_silu: bool = False
    low: Tensor | None = None
    is_swiglu: bool = False
    residual: Tensor | None = None
    is_fp32: bool = False  # the result

    def parts(self) -> list[Part]:
        return [x for x in (self.first, self.second, self.third, self.fourth) if x is not None]


def _matrix(weight: Tensor, scale: Tensor | None, dtype: torch.dtype) -> Tensor:
    if scale is None:
        return weight.to(dtype)
    for dim, size in enumerate(weight.shape):
        if scale.shape[dim] not in (1, size):
            scale = scale.repeat_interleave(_SCALE_BLOCK, dim).narrow(dim, 0, size)
    return weight.to(dtype) * scale


def _forward(args: ProjectArgs) -> Outputs:
    h = widen(args.x) if args.norm is None else rms_normed(args.x, args.norm)
    if args.gate is not None:
        h = h * (functional.silu if args.is_silu else torch.sigmoid)(widen(args.gate))
    h, results, channel, rank = h.flatten(1), [], 0, 0
    with torch.autocast(h.device.type, enabled=False):
        for channels, weight, scale, bias, b, lora_scale in args.parts():
            if weight is None:
                y = h[:, channel : channel + channels]
            else:
                y = h @ _matrix(weight, scale, h.dtype).T
            if b is not None and args.low is not None:
                low = args.low[:, rank : rank + b.shape[1]].to(h.dtype)
                y, rank = y + lora_scale * low @ b.to(h.dtype).T, rank + b.shape[1]
            results.append(y if bias is None else y + bias)
            channel += channels
    y = functional.silu(results[0]) * results[1] if args.is_swiglu else torch.cat(results, 1)
    y = y if args.residual is None else y + args.residual
    return {"out": y.to(torch.float32 if args.is_fp32 else args.x.dtype)}


@operator(reference=_forward)
def project(args: ProjectArgs) -> Outputs:
    width = args.first.channels if args.is_swiglu else sum([x.channels for x in args.parts()])
    dtype = torch.float32 if args.is_fp32 else args.x.dtype
    return {"out": args.x.new_empty(args.x.shape[0], max(width, 0), dtype=dtype)}
