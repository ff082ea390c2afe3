"""Layers and their adapters as one matrix. csrc/ops/pack_linears/entries.h has the shapes."""

from typing import NamedTuple

from torch import Tensor

from hopkern._runtime import Outputs, operator
from hopkern.ops.tensors import widen


class AdaptedLinear(NamedTuple):
    """A linear layer whose matrix is `weight + scale * b @ a`."""

    weight: Tensor
    a: Tensor | None = None
    b: Tensor | None = None
    scale: float = 1.0


class PackArgs(NamedTuple):
    margin: int  # R, at least the sum of the ranks
    first: AdaptedLinear
    second: AdaptedLinear | None = None
    third: AdaptedLinear | None = None
    fourth: AdaptedLinear | None = None

    def linears(self) -> list[AdaptedLinear]:
        return [x for x in (self.first, self.second, self.third, self.fourth) if x is not None]

    def shape(self) -> tuple[int, int]:
        rows = sum([linear.weight.shape[0] for linear in self.linears()])
        return rows + self.margin, self.first.weight.shape[1] + self.margin


def _forward(args: PackArgs) -> Outputs:
    out, width = args.first.weight.new_zeros(args.shape()), args.first.weight.shape[1]
    row, rank = 0, 0
    below = out[out.shape[0] - args.margin :, :width]
    for weight, a, b, scale in args.linears():
        rows = out[row : row + weight.shape[0]]
        rows[:, :width] = weight
        row += weight.shape[0]
        if a is not None and b is not None:
            below[rank : rank + a.shape[0]] = a
            rows[:, width + rank : width + rank + a.shape[0]] = widen(b) * scale
            rank += a.shape[0]
    return {"out": out}


@operator(reference=_forward)
def pack_linears(args: PackArgs) -> Outputs:
    return {"out": args.first.weight.new_empty(*args.shape())}
