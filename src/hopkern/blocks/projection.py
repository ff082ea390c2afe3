"""Linear layers that share an input, and their LoRA adapters, as one wide product.

    t = dropout(x) A^T        y = [x  t] [W  sB]^T + bias

The input is made with spare columns for t. So the adapters' sum happens inside the product, in
fp32, and no activation is cast, copied or read again to be added to. `[W sB]` is made for each
pass, in the activations' dtype, from weights in whatever form they are stored.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hopkern.blocks.node import Gradients
from hopkern.blocks.products import product, wide_product
from hopkern.blocks.weights import Adapter, Linear
from hopkern.ops.dropout import DropoutArgs, dropout
from hopkern.ops.pack_linears import AdaptedLinear, PackArgs, pack_linears

# The spare columns come in multiples of this, so that rows still begin on a cache line.
_MARGIN_STEP = 64


class Term(NamedTuple):
    """An adapter, and where its B lies in `[W sB]`."""

    adapter: Adapter
    rows: slice
    ranks: slice


class Packed(NamedTuple):
    weights: Tensor  # [W sB]
    a: Tensor  # each A, stacked, and then zeros
    bias: Tensor | None


class Projection:
    """Both passes, for use inside a block."""

    def __init__(self, linears: Sequence[Linear], dtype: torch.dtype) -> None:
        self.linears, self.dtype = linears, dtype
        self.sizes = [linear.weight.values.shape[0] for linear in linears]
        self.width = linears[0].weight.shape()[1]
        self.terms: list[Term] = []
        self._rows: list[slice] = []
        row = rank = 0
        has_dropout = self._has_bias = False
        for linear, size in zip(linears, self.sizes, strict=True):
            self._rows.append(rows := slice(row, row := row + size))
            self._has_bias |= linear.bias is not None
            for adapter in linear.adapters:
                self.terms.append(Term(adapter, rows, slice(rank, rank := rank + len(adapter.a))))
                self._has_bias |= adapter.bias is not None
                has_dropout |= adapter.dropout > 0
        self._margin = -(-rank // _MARGIN_STEP) * _MARGIN_STEP
        self._packed: Packed | None = None
        device = linears[0].weight.values.device
        self._seed = torch.randint(2**62, (1,), device=device) if has_dropout else None

    def new_operand(self, like: Tensor) -> tuple[Tensor, Tensor]:
        """`[x t]` for `like`'s rows, and its view x, which the caller fills."""
        operand = like.new_empty(like.shape[0], self.width + self._margin, dtype=self.dtype)
        return operand, operand[:, : self.width] if self._margin else operand

    def operand_of(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The same, where x is at hand."""
        if not self._margin:
            return x, x
        operand, view = self.new_operand(x)
        return operand, view.copy_(x)

    def forward(self, operand: Tensor, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """The layers' outputs, side by side."""
        packed = self.complete_operand(operand, x)
        return product(operand, packed.weights, packed.bias, residual)

    def complete_operand(self, operand: Tensor, x: Tensor) -> Packed:
        """Fills t."""
        packed = self._packed or self.pack()
        if self._seed is not None:
            t = operand[:, self.width :].zero_()
            for term in self.terms:
                torch.mm(self.dropped(x, term), packed.a[term.ranks].T, out=t[:, term.ranks])
        elif self._margin:
            torch.mm(x, packed.a.T, out=operand[:, self.width :])
        return packed

    def pack_until_backward(self) -> None:
        """For a backward pass that follows at once. Packs that all waited would copy the model."""
        self._packed = self.pack()

    def backward(self, operand: Tensor, grad_y: Tensor, gradients: Gradients) -> Tensor:
        """x's gradient."""
        packed, self._packed = self._packed or self.pack(), None
        grad_y = grad_y.to(self.dtype)
        x, grad_x = operand, torch.mm(grad_y, packed.weights)
        if self._margin:
            columns = (self.width, self._margin)
            x, t = operand.split_with_sizes(columns, dim=1)
            grad_x, grad_t = grad_x.split_with_sizes(columns, dim=1)
            self._through_a(x, packed.a, grad_t, grad_x, gradients)
            self.through_b(x, grad_y, grad_x, wide_product(grad_y.T, t), gradients)
        for linear, rows in zip(self.linears, self._rows, strict=True):
            if gradients.wants(weight := linear.weight.values):
                multiply = wide_product if weight.dtype is torch.float32 else torch.mm
                gradients.add(weight, multiply(grad_y[:, rows].T, x))
        if self._has_bias:
            self._through_bias(grad_y, gradients)
        return grad_x

    def dropped(self, x: Tensor, term: Term, into: Tensor | None = None) -> Tensor:
        """x under that adapter's mask, added to `into` if that is given."""
        if self._seed is None or not term.adapter.dropout:
            return x if into is None else into.add_(x)
        args = DropoutArgs(x, self._seed, term.ranks.start, term.adapter.dropout, into)
        return dropout(args, None if into is None else {"out": into})["out"]

    def pack(self) -> Packed:
        first, bias = self.linears[0].weight.values, self._bias() if self._has_bias else None
        if len(self.linears) == 1 and not self._margin and first.dtype is self.dtype:
            return Packed(first, first, bias)
        args = PackArgs(self.dtype, self._margin, *map(_as_one_adapter, self.linears))
        packed, rows = pack_linears(args)["out"], self._rows[-1].stop
        return Packed(packed[:rows], packed[rows:, : self.width], bias)

    def through_b(
        self, x: Tensor, grad_y: Tensor, grad_x: Tensor, grad_side: Tensor, gradients: Gradients
    ) -> None:
        """`grad_side` is the gradient of the packed matrix's spare columns."""
        for adapter, rows, ranks in self.terms:
            # One view costs the host less than two slices.
            first = rows.start * self._margin + ranks.start
            block = grad_side.as_strided(adapter.b.shape, (self._margin, 1), first)
            gradients.add(adapter.b, block * adapter.scale)

    def _through_a(
        self, x: Tensor, a: Tensor, grad_t: Tensor, grad_x: Tensor, gradients: Gradients
    ) -> None:
        if self._seed is None:
            grad_x.addmm_(grad_t, a)
            grad_a = wide_product(grad_t.T, x)
            for adapter, _, ranks in self.terms:
                gradients.add(adapter.a, grad_a[ranks])
            return
        for term in self.terms:
            own = grad_t[:, term.ranks]
            self.dropped(torch.mm(own, a[term.ranks]), term, into=grad_x)
            gradients.add(term.adapter.a, wide_product(own.T, self.dropped(x, term)))

    def _bias(self) -> Tensor:
        values = self.linears[0].weight.values
        bias = values.new_zeros(self._rows[-1].stop, dtype=torch.float32)
        for given, rows, scale in self._biases():
            bias[rows].add_(given, alpha=scale)
        return bias

    def _through_bias(self, grad_y: Tensor, gradients: Gradients) -> None:
        if trained := [each for each in self._biases() if gradients.wants(each[0])]:
            sums = grad_y.sum(0, dtype=torch.float32)
            for bias, rows, scale in trained:
                gradients.add(bias, sums[rows] * scale)

    def _biases(self) -> list[tuple[Tensor, slice, float]]:
        found = [(x.bias, rows, 1.0) for x, rows in zip(self.linears, self._rows, strict=True)]
        found += [(x.bias, rows, x.scale) for x, rows, _ in self.terms]
        return [(bias, rows, scale) for bias, rows, scale in found if bias is not None]


def _as_one_adapter(linear: Linear) -> AdaptedLinear:
    adapters = linear.adapters
    if len(adapters) <= 1:
        return AdaptedLinear(linear.weight, *(adapters[0][:3] if adapters else ()))
    a = torch.cat([x.a.float() for x in adapters])
    b = torch.cat([x.b.float() * x.scale for x in adapters], dim=1)
    return AdaptedLinear(linear.weight, a, b)
