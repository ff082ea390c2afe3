"""A projection with DoRA, which rescales each row of the adapted weight to a trained norm.

    c = magnitude / |W + sBA|        y = x W^T + dropout(x) ((c - 1) W + c sBA)^T + bias

As in the paper and in PEFT, no gradient passes through the norm. Without dropout, c scales the
packed matrix's rows. With it, the term in c - 1 takes a product of its own.
"""

from typing import Any

import torch
from torch import Tensor

from hopkern._runtime.library import binding
from hopkern.blocks import direct
from hopkern.blocks import projection_reference as reference
from hopkern.blocks.node import Gradients
from hopkern.blocks.products import add_wide_product, wide_product
from hopkern.blocks.projection import Projection
from hopkern.blocks.projection_args import AdaptedRowsArgs, ForwardArgs, Layers, Normed, Term
from hopkern.blocks.weights import Linear
from hopkern.ops.glu import GluArgs, glu
from hopkern.ops.pack import dense


class DoraProjection(Projection):
    """A layer with such an adapter has no other, and its own weight is frozen."""

    def __init__(self, linears: tuple[Linear, ...], dtype: torch.dtype) -> None:
        super().__init__(linears, dtype)
        self._has_others, self._has_more_gradients = self._has_more_gradients, True
        self._plain = layers = self.layers
        self._terms = [each for each in layers.terms() if each.adapter.magnitude is not None]
        self._dropping = [each for each in self._terms if each.adapter.dropout]
        self._like = linears[0].weight.values.new_empty(1, 8, dtype=dtype)
        self._norms = self._along_rows(None)
        magnitudes: list[Any] = [None] * len(linears)
        for term in self._terms:
            magnitudes[term.layer] = term.adapter.magnitude
        with torch.no_grad():  # The other layers' factors are not read.
            pairs = zip(magnitudes, self.sizes, strict=True)
            self._c = (
                torch.cat([self._norms[:n] if x is None else x for x, n in pairs]) / self._norms
            )
        self.layers = Layers(linears, layers.seed, self._c)

    def run(
        self,
        operand: Tensor,
        normed: Normed | None,
        residual: Tensor | None,
        is_swiglu: bool,
        out: Tensor,
        t: Tensor | None,
    ) -> None:
        if is_swiglu and self._dropping:
            gate, value = self.forward(operand, normed)[:, : self.outputs].chunk(2, dim=1)
            glu(GluArgs(value, gate, is_silu=True), {"out": out[:, : gate.shape[1]]})
            return
        super().run(operand, normed, residual, is_swiglu, out, t)
        for term in self._dropping:
            x = self.layers.dropped(operand[:, : self.width], term)
            out[:, term.rows] += x @ self._change(term).T

    def deferred(self, operand: Tensor, normed: Normed) -> tuple[Tensor, ForwardArgs | None]:
        if self._dropping:
            return self.forward(operand, normed), None
        return super().deferred(operand, normed)

    def addend(self, grad_y: Tensor) -> Tensor | None:
        total = None
        for term in self._dropping:
            own = grad_y[:, term.rows].to(self.dtype) @ self._change(term)
            own = self.layers.dropped(own, term)
            total = own if total is None else total + own
        return total

    def more_gradients(self, x: Tensor, grad_y: Tensor, gradients: Gradients) -> None:
        if self._has_others:
            super().more_gradients(x, grad_y, gradients)
        if self._dropping:
            grad_adapted = x.new_zeros(self.outputs, self.width, dtype=torch.float32)
            for term in self._terms:
                dropped = self.layers.dropped(x, term)
                add_wide_product(grad_adapted[term.rows], grad_y[:, term.rows].T, dropped)
        else:
            grad_adapted = wide_product(grad_y.T, x)
        found = self._along_rows(grad_adapted).div_(self._norms).split_with_sizes(self.sizes)
        for term in self._terms:
            gradients.add(term.adapter.magnitude, found[term.layer])

    def _along_rows(self, other: Tensor | None) -> Tensor:
        out = self._like.new_empty(self.outputs, dtype=torch.float32)
        args = AdaptedRowsArgs(self._plain, self._like, other, out)
        direct.run(binding.adapted_rows, reference.adapted_rows, args)
        return out

    def _change(self, term: Term) -> Tensor:
        """(c - 1) W."""
        weight = dense(self.layers.linears[term.layer].weight, self.dtype)
        return (weight * (self._c[term.rows, None] - 1)).to(self.dtype)


def projection_of(linears: tuple[Linear, ...], dtype: torch.dtype) -> Projection:
    for linear in linears:
        for adapter in linear.adapters:
            if adapter.magnitude is not None:
                return DoraProjection(linears, dtype)
    return Projection(linears, dtype)
