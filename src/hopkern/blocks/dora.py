"""A projection with DoRA, which rescales each row of the adapted weight to a trained norm.

    c = magnitude / |W + sBA|        y = x W^T + dropout(x) ((c - 1) W + c sBA)^T + bias

As in the paper and in PEFT, no gradient passes through the norm. Without dropout, c scales the
packed matrix's rows. With it, the term in c - 1 takes a product of its own.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hopkern.blocks.node import Gradients
from hopkern.blocks.products import product, wide_product
from hopkern.blocks.projection import Packed, Projection, Term
from hopkern.blocks.weights import Linear


class _Rescaling(NamedTuple):
    term: Term
    weight: Tensor  # W, sB and the norms, for the term's rows
    side: Tensor
    norms: Tensor  # [N, 1], like c
    c: Tensor

    def change(self) -> Tensor:
        """(c - 1) W."""
        return (self.weight * (self.c - 1)).to(self.weight.dtype)


class DoraProjection(Projection):
    """A layer with such an adapter has no other, and its own weight is frozen."""

    def __init__(self, linears: Sequence[Linear], dtype: torch.dtype) -> None:
        super().__init__(linears, dtype)
        self._rescalings: list[_Rescaling] = []  # of the latest pack, while that is in use

    def pack(self) -> Packed:
        plain, a, bias = super().pack()
        weight, side = plain.tensor_split([self.width], dim=1)
        adapted = torch.addmm(weight, side, a)
        norms = torch.linalg.vector_norm(adapted, dim=1, keepdim=True, dtype=torch.float32)
        scaled, self._rescalings = plain.clone(), []
        for term in self.terms:
            if (magnitude := term.adapter.magnitude) is not None:
                rows, first = term.rows, self.width if term.adapter.dropout else 0
                c = magnitude[:, None] / norms[rows]
                scaled[rows, first:] *= c
                self._rescalings.append(_Rescaling(term, weight[rows], side[rows], norms[rows], c))
        return Packed(scaled, a, bias)

    def forward(self, operand: Tensor, x: Tensor, residual: Tensor | None = None) -> Tensor:
        y = super().forward(operand, x, residual)
        for each in self._rescalings:
            if each.term.adapter.dropout:
                own = y[:, each.term.rows]
                own.copy_(product(self.dropped(x, each.term), each.change(), residual=own))
        if self._packed is None:
            self._rescalings = []
        return y

    def through_b(
        self, x: Tensor, grad_y: Tensor, grad_x: Tensor, grad_side: Tensor, gradients: Gradients
    ) -> None:
        for each in self._rescalings:
            term, own = each.term, grad_y[:, each.term.rows]
            if term.adapter.dropout:
                self.dropped(torch.mm(own, each.change()), term, into=grad_x)
            grad_weight = wide_product(own.T, self.dropped(x, term))
            grad_c = (grad_weight * each.weight).sum(1) + (grad_side[term.rows] * each.side).sum(1)
            gradients.add(term.adapter.magnitude, grad_c / each.norms[:, 0])
            grad_side[term.rows] *= each.c
        self._rescalings = []
        super().through_b(x, grad_y, grad_x, grad_side, gradients)


def projection_of(linears: Sequence[Linear], dtype: torch.dtype) -> Projection:
    has_dora = any(x.magnitude is not None for linear in linears for x in linear.adapters)
    return (DoraProjection if has_dora else Projection)(linears, dtype)
