"""Dynamic Tanh and Derf in plain PyTorch."""

import math
from typing import NamedTuple

from torch import Tensor

from hopkern.ops.tensors import widen


class DytArgs(NamedTuple):
    x: Tensor
    alpha: Tensor
    weight: Tensor
    bias: Tensor | None
    shift: Tensor | None  # selects Derf
    channels_last: bool


class BackwardArgs(NamedTuple):
    layer: DytArgs
    grad_out: Tensor
    wants_alpha: bool
    wants_weight: bool
    wants_bias: bool
    wants_shift: bool

    def wanted(self) -> dict[str, Tensor]:
        """The inputs whose gradients to find. The kernel always writes x's."""
        layer = self.layer
        inputs = {"x": layer.x}
        if self.wants_alpha:
            inputs["alpha"] = layer.alpha
        if self.wants_weight:
            inputs["weight"] = layer.weight
        if self.wants_bias and layer.bias is not None:
            inputs["bias"] = layer.bias
        if self.wants_shift and layer.shift is not None:
            inputs["shift"] = layer.shift
        return inputs


def _per_channel(parameter: Tensor, x: Tensor, channels_last: bool) -> Tensor:
    return parameter if channels_last else parameter.reshape(parameter.shape + (1,) * (x.ndim - 2))


def _argument(x: Tensor, alpha: Tensor, shift: Tensor | None) -> Tensor:
    z = widen(x) * alpha
    return z if shift is None else z + shift


def forward(args: DytArgs) -> dict[str, Tensor]:
    x, alpha, weight, bias, shift, channels_last = args
    z = _argument(x, alpha, shift)
    y = (z.tanh_() if shift is None else z.erf()) * _per_channel(weight, x, channels_last)
    return {"out": (y if bias is None else y + _per_channel(bias, x, channels_last)).to(x.dtype)}


def backward(args: BackwardArgs) -> dict[str, Tensor]:
    """Autograd can differentiate this again."""
    x, alpha, weight, _, shift, channels_last = args.layer
    z = _argument(x, alpha, shift)
    if shift is None:
        # 1 - tanh² cancels to nothing where tanh saturates. This form keeps its digits.
        value, slope = z.tanh(), 4 * (2 * z).sigmoid() * (-2 * z).sigmoid()
    else:
        value, slope = z.erf(), 2 / math.sqrt(math.pi) * (-z * z).exp()
    grad_out = widen(args.grad_out)
    grad_z = grad_out * _per_channel(weight, x, channels_last) * slope

    def channel_sums(terms: Tensor) -> Tensor:
        others = [dim for dim in range(x.ndim) if dim != (x.ndim - 1 if channels_last else 1)]
        return terms.sum(others) if others else terms

    gradients = {
        "x": grad_z * alpha,
        "alpha": (grad_z * x).sum(),
        "weight": channel_sums(grad_out * value),
        "bias": channel_sums(grad_out),
        "shift": grad_z.sum(),
    }
    return {name: gradients[name].to(x.dtype).reshape(x.shape) for name, x in args.wanted().items()}
