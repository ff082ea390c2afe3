"""The gradient of a frozen FP8 layer, through which adapters below it are trained."""

from typing import Any

import torch
from torch import Tensor

from hopkern.nn._fp8_weight import dequantize
from hopkern.ops.linear import fp8_linear


class FrozenProduct(torch.autograd.Function):
    """The weight gets no gradient, and the input's passes straight through its rounding."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, codes: Tensor, scale: Tensor, input_scale: Any, bias: Any
    ) -> Tensor:
        ctx.save_for_backward(codes, scale)
        return fp8_linear(x, codes, scale, input_scale=input_scale, bias=bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        codes, scale = ctx.saved_tensors
        wants_x, *_, wants_bias = ctx.needs_input_grad
        grad_x = grad @ dequantize(codes, scale, grad.dtype) if wants_x else None
        grad_bias = grad.reshape(-1, len(codes)).sum(0) if wants_bias else None
        return grad_x, None, None, None, grad_bias
