"""Dynamic Tanh and Derf in plain PyTorch. A `shift` selects Derf."""

import math

import torch
from torch import Tensor


def _widen(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def _per_channel(parameter: Tensor, x: Tensor, channels_last: bool) -> Tensor:
    return parameter if channels_last else parameter.reshape(parameter.shape + (1,) * (x.ndim - 2))


def _argument(x: Tensor, alpha: Tensor, shift: Tensor | None) -> Tensor:
    z = _widen(x) * alpha
    return z if shift is None else z + shift


def forward(
    x: Tensor,
    alpha: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    shift: Tensor | None,
    channels_last: bool,
) -> Tensor:
    """The output before it is rounded to x's dtype."""
    z = _argument(x, alpha, shift)
    y = z.tanh_() if shift is None else z.erf_()
    y.mul_(_per_channel(weight, x, channels_last))
    return y if bias is None else y.add_(_per_channel(bias, x, channels_last))


def backward(
    grad_out: Tensor,
    x: Tensor,
    alpha: Tensor,
    weight: Tensor,
    shift: Tensor | None,
    channels_last: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The gradients of x, alpha, weight, bias and shift, unrounded and differentiable."""
    z = _argument(x, alpha, shift)
    if shift is None:
        # 1 - tanh² cancels to nothing where tanh saturates. This form keeps its digits.
        value, slope = z.tanh(), 4 * (2 * z).sigmoid() * (-2 * z).sigmoid()
    else:
        value, slope = z.erf(), 2 / math.sqrt(math.pi) * (-z * z).exp()
    grad_out = _widen(grad_out)
    grad_z = grad_out * _per_channel(weight, x, channels_last) * slope

    def channel_sums(terms: Tensor) -> Tensor:
        others = [dim for dim in range(x.ndim) if dim != (x.ndim - 1 if channels_last else 1)]
        return terms.sum(others) if others else terms

    return (
        grad_z * alpha,
        (grad_z * x).sum(),
        channel_sums(grad_out * value),
        channel_sums(grad_out),
        grad_z.sum(),
    )
