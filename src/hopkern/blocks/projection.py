"""Frozen linear layers that share an input, and their LoRA adapters, as one wide product.

    t = x A^T        y = [x  t] [W  sB]^T

The input is made with spare columns for t. So the adapters' sum happens inside the product, in
fp32, and no activation is cast, copied or read again to be added to.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from hopkern.ops.pack_linears import AdaptedLinear, PackArgs, pack_linears

# The spare columns come in multiples of this, so that rows still begin on a cache line.
_MARGIN_STEP = 64


def wide_product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b`, without rounding its fp32 sums."""
    if a.is_cuda:
        return torch.mm(a, b, out_dtype=torch.float32)
    with torch.autocast(a.device.type, enabled=False):
        return a.float() @ b.float()


class Projection:
    """Both passes, for use inside an `autograd.Function` whose inputs include `adapters`."""

    def __init__(self, linears: Sequence[AdaptedLinear]) -> None:
        self.sizes = [linear.weight.shape[0] for linear in linears]
        self.adapters = [x for _, a, b, _ in linears for x in (a, b) if x is not None]
        self._linears = linears
        self._width = linears[0].weight.shape[1]
        rank = sum(a.shape[0] for a in self.adapters[::2])
        self._margin = -(-rank // _MARGIN_STEP) * _MARGIN_STEP
        self._packed: tuple[Tensor, Tensor] | None = None

    def new_operand(self, like: Tensor) -> tuple[Tensor, Tensor]:
        """`[x t]` for `like`'s rows, and its view x, which the caller fills."""
        operand = like.new_empty(like.shape[0], self._width + self._margin)
        return operand, operand[:, : self._width]

    def forward(self, operand: Tensor, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """The layers' outputs, side by side."""
        weights = self.complete_operand(operand, x)
        if residual is None:
            return torch.mm(operand, weights.T)
        return torch.addmm(residual, operand, weights.T)

    def complete_operand(self, operand: Tensor, x: Tensor) -> Tensor:
        """Fills t, and returns `[W sB]`."""
        weights, a = self._packed or self._pack()
        if self._margin:
            torch.mm(x, a.T, out=operand[:, self._width :])
        return weights

    def pack_until_backward(self) -> None:
        """For a backward pass that follows at once. Packs that all waited would copy the model."""
        self._packed = self._pack()

    def backward(self, operand: Tensor, grad_y: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The gradients of x and of the adapters."""
        (weights, a), self._packed = self._packed or self._pack(), None
        grad_operand = torch.mm(grad_y, weights)
        if not self._margin:
            return grad_operand, []
        columns = (self._width, self._margin)
        x, t = operand.split_with_sizes(columns, dim=1)
        grad_x, grad_t = grad_operand.split_with_sizes(columns, dim=1)
        grad_x.addmm_(grad_t, a)
        grad_a, grad_b = wide_product(grad_t.T, x), wide_product(grad_y.T, t)

        gradients, row, first = [], 0, 0
        for linear, size in zip(self._linears, self.sizes, strict=True):
            if linear.a is not None:
                rank = linear.a.shape[0]  # One view costs the host less than two slices.
                block = grad_b.as_strided((size, rank), grad_b.stride(), row * self._margin + first)
                gradients += [grad_a[first : first + rank], block * linear.scale]
                first += rank
            row += size
        return grad_x, gradients

    def _pack(self) -> tuple[Tensor, Tensor]:
        """`[W sB]` and A, in the weights' dtype."""
        rows = sum(self.sizes)
        packed = pack_linears(PackArgs(self._margin, *self._linears))["out"]
        return packed[:rows], packed[rows:, : self._width]
