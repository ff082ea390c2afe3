"""A projection's calls. csrc/blocks/projection/entries.h has the formulas and the shapes."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from hopkern.blocks.weights import Adapter, Linear
from hopkern.ops.dropout import DropoutArgs, dropout
from hopkern.ops.norm import Norm

RANK_STEP = 8


class Term(NamedTuple):
    """An adapter, and where its B lies in `[W sB]`."""

    adapter: Adapter
    rows: slice
    ranks: slice
    layer: int


class Layers(NamedTuple):
    linears: tuple[Linear, ...]
    seed: Tensor | None
    factors: Tensor | None = None

    def rows(self) -> list[slice]:
        end = 0
        return [slice(end, end := end + len(each.weight.values)) for each in self.linears]

    def terms(self) -> Iterator[Term]:
        first = 0
        for index, rows in enumerate(self.rows()):
            for adapter in self.linears[index].adapters:
                yield Term(adapter, rows, slice(first, first + len(adapter.a)), index)
                first += len(adapter.a) + -len(adapter.a) % RANK_STEP

    def dropped(self, x: Tensor, term: Term) -> Tensor:
        """x under that adapter's mask."""
        if self.seed is None or not term.adapter.dropout:
            return x
        return dropout(DropoutArgs(x, self.seed, term.ranks.start, term.adapter.dropout))["out"]


class Normed(NamedTuple):
    """A projection's input, as the norm of x."""

    x: Tensor
    norm: Norm
    mask: Tensor | None = None
    grad_residual: Tensor | None = None
    grad_weight: Tensor | None = None


class ForwardArgs(NamedTuple):
    layers: Layers
    operand: Tensor
    normed: Normed | None
    bias: Tensor | None
    residual: Tensor | None
    is_swiglu: bool
    out: Tensor
    t: Tensor | None


class AdaptedRowsArgs(NamedTuple):
    layers: Layers
    like: Tensor
    other: Tensor | None
    out: Tensor


class AdapterGradients(NamedTuple):
    a: Tensor
    b: Tensor


class BackwardArgs(NamedTuple):
    layers: Layers
    operand: Tensor
    t: Tensor | None
    grad_y: Tensor
    addend: Tensor | None
    gate_and_value: Tensor | None
    source: ForwardArgs | None
    normed: Normed | None
    grad_x: Tensor
    gradients: tuple[AdapterGradients, ...]
