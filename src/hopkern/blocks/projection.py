"""Linear layers that share an input, and their LoRA adapters, as one wide product each way.

    t = dropout(x) A^T        y = [x  t] [W  sB]^T + bias

The input is made with spare columns for t, and y with spare ones for t's gradient. So the adapters'
sums happen inside the products, in fp32, and no activation is read again to be added to. `[W sB]`
is made for each pass, in the activations' dtype, from weights in whatever form they are stored.
"""

import torch
from torch import Tensor, empty_like

from hopkern._runtime.library import binding
from hopkern.blocks import direct
from hopkern.blocks import projection_reference as reference
from hopkern.blocks.node import Gradients
from hopkern.blocks.products import wide_product
from hopkern.blocks.projection_args import (
    RANK_STEP,
    AdapterGradients,
    BackwardArgs,
    ForwardArgs,
    Layers,
    Normed,
)
from hopkern.blocks.weights import Adapter, Linear
from hopkern.ops.tensors import contiguous_like

_LINE = 64  # Rows come in multiples of this, so that each begins on a cache line.


class Projection:
    """Both passes, for use inside a block."""

    def __init__(self, linears: tuple[Linear, ...], dtype: torch.dtype) -> None:
        self.dtype, self.width = dtype, linears[0].weight.shape()[1]
        self.sizes: list[int] = []
        self._adapters: list[Adapter] = []
        ranks, has_dropout, has_bias, trains = 0, False, False, False
        for weight, bias, adapters, _, _ in linears:
            self.sizes.append(weight.values.shape[0])
            self._adapters += adapters
            has_bias |= bias is not None
            trains |= weight.values.requires_grad
            for adapter in adapters:
                ranks -= -adapter.a.shape[0] // RANK_STEP * RANK_STEP
                has_bias |= adapter.bias is not None
                has_dropout |= adapter.dropout > 0
        self.ranks, self.outputs = ranks, sum(self.sizes)
        self._has_bias, self._has_more_gradients = has_bias, has_bias or trains
        device = linears[0].weight.values.device
        self.layers = Layers(
            linears, torch.randint(2**62, (1,), device=device) if has_dropout else None
        )

    def new_operand(self, like: Tensor) -> Tensor:
        """`[x t]` for `like`'s rows."""
        columns = self.width + self.ranks
        return like.new_empty(like.shape[0], columns + -columns % _LINE, dtype=self.dtype)

    def operand_of(self, x: Tensor) -> Tensor:
        """The same, where x is at hand."""
        if not self.ranks and x.is_contiguous():
            return x
        operand = self.new_operand(x)
        operand[:, : self.width] = x
        return operand

    def forward(self, operand: Tensor, normed: Normed | None = None) -> Tensor:
        """The layers' outputs side by side, and then spare columns."""
        y = self._new_output(operand)
        self.run(operand, normed, None, False, y, None)
        return y

    def deferred(self, operand: Tensor, normed: Normed) -> tuple[Tensor, ForwardArgs | None]:
        """`forward`'s result, and any call that has yet to fill it."""
        y, bias = self._new_output(operand), self._bias() if self._has_bias else None
        return y, ForwardArgs(self.layers, operand, normed, bias, None, False, y, None)

    def added_to(self, residual: Tensor, operand: Tensor, t: Tensor | None = None) -> Tensor:
        """The sum, in the residual's dtype. `t` gets a copy of the operand's."""
        out = contiguous_like(residual)
        self.run(operand, None, residual, False, out, t)
        return out

    def run(
        self,
        operand: Tensor,
        normed: Normed | None,
        residual: Tensor | None,
        is_swiglu: bool,
        out: Tensor,
        t: Tensor | None,
    ) -> None:
        bias = self._bias() if self._has_bias else None
        args = ForwardArgs(self.layers, operand, normed, bias, residual, is_swiglu, out, t)
        direct.run(binding.projection, reference.forward, args)

    def backward(
        self,
        operand: Tensor,
        grad_y: Tensor,
        gradients: Gradients,
        normed: Normed | None = None,
        t: Tensor | None = None,
        gate_and_value: Tensor | None = None,
        source: ForwardArgs | None = None,
    ) -> Tensor:
        """The gradient of x, or of the norm's input. It writes to `grad_y`'s spare columns.

        With `gate_and_value`, x was their SwiGLU, and `operand` is only room for it. They give way
        to their gradients. `source` is as `deferred` gives it.
        """
        if normed is not None:
            grad_x = contiguous_like(normed.x)
            if gradients.wants(scale := normed.norm.weight):
                normed = normed._replace(grad_weight=empty_like(scale, dtype=torch.float32))
        elif gate_and_value is None:
            grad_x = operand.new_empty(operand.shape[0], self.width)
        else:
            grad_x = operand
        own = tuple([AdapterGradients(empty_like(x.a), empty_like(x.b)) for x in self._adapters])
        addend = self.addend(grad_y)
        args = BackwardArgs(
            self.layers, operand, t, grad_y, addend, gate_and_value, source, normed, grad_x, own
        )
        direct.run(binding.projection_backward, reference.backward, args)

        for adapter, (grad_a, grad_b) in zip(self._adapters, own, strict=True):
            gradients.add(adapter.a, grad_a)
            gradients.add(adapter.b, grad_b)
        if normed is not None and normed.grad_weight is not None:
            gradients.add(normed.norm.weight, normed.grad_weight)
        if self._has_more_gradients:
            x, grad_y = operand[:, : self.width], grad_y[:, : self.outputs].to(self.dtype)
            self.more_gradients(x, grad_y, gradients)
        return grad_x

    def addend(self, grad_y: Tensor) -> Tensor | None:
        """What x's gradient has beside the product's."""
        return None

    def more_gradients(self, x: Tensor, grad_y: Tensor, gradients: Gradients) -> None:
        """Those of the weights and the biases."""
        for linear, rows in zip(self.layers.linears, self.layers.rows(), strict=True):
            if gradients.wants(weight := linear.weight.values):
                multiply = wide_product if weight.dtype is torch.float32 else torch.mm
                gradients.add(weight, multiply(grad_y[:, rows].T, x))
        if self._has_bias and (trained := [b for b in self._biases() if gradients.wants(b[0])]):
            sums = grad_y.sum(0, dtype=torch.float32)
            for bias, rows, scale in trained:
                gradients.add(bias, sums[rows] * scale)

    def _new_output(self, operand: Tensor) -> Tensor:
        columns = self.outputs + -self.outputs % RANK_STEP + self.ranks
        return operand.new_empty(operand.shape[0], columns + -columns % _LINE)

    def _bias(self) -> Tensor:
        bias = self.layers.linears[0].weight.values.new_zeros(self.outputs, dtype=torch.float32)
        for given, rows, scale in self._biases():
            bias[rows].add_(given, alpha=scale)
        return bias

    def _biases(self) -> list[tuple[Tensor, slice, float]]:
        layers = self.layers
        found = [(x.bias, rows, 1.0) for x, rows in zip(layers.linears, layers.rows(), strict=True)]
        found += [(x.bias, rows, x.scale) for x, rows, *_ in layers.terms()]
        return [(bias, rows, scale) for bias, rows, scale in found if bias is not None]
