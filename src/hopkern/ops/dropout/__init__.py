"""Dropout that can be repeated from its seed. csrc/ops/dropout/entries.h defines the mask."""

from typing import NamedTuple

import torch
from torch import Tensor

from hopkern._runtime import Outputs, operator
from hopkern.ops.philox import philox
from hopkern.ops.tensors import contiguous_like, widen


class DropoutArgs(NamedTuple):
    x: Tensor
    seed: Tensor
    stream: int
    probability: float


def _forward(args: DropoutArgs) -> Outputs:
    x, seed, stream, probability = args
    rows, lanes = (torch.arange(n, device=x.device) for n in (x.shape[0], -(-x.shape[1] // 8)))
    words = torch.stack(philox(seed, rows[:, None], lanes, stream, 0), dim=-1)
    bits = torch.stack([words & 0xFFFF, words >> 16], dim=-1).flatten(1)[:, : x.shape[1]]
    kept = bits.double() >= probability * 2**16
    y = widen(x) * kept * (1 / (1 - probability) if probability < 1 else 0)
    return {"out": y.to(x.dtype)}


@operator(reference=_forward)
def dropout(args: DropoutArgs) -> Outputs:
    return {"out": contiguous_like(args.x)}
