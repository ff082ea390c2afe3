"""Dynamic Tanh, and its follow-up Derf."""

from torch import Tensor

from hopkern.ops.dyt import operators
from hopkern.ops.dyt.reference import DytArgs

_dyt = operators.dyt.__call__  # Python calls a method sooner than an object.


def dyt(
    x: Tensor,
    alpha: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    channels_last: bool = True,
) -> Tensor:
    """weight * tanh(alpha * x) + bias, in x's dtype. Parameters are fp32 or have x's dtype.

    Args:
        x: [..., C], bf16, fp16 or fp32.
        alpha: [] or [1].
        weight: [C].
        bias: [C].
        channels_last: If False, x is [N, C, ...].
    """
    return _dyt(DytArgs(x, alpha, weight, bias, None, channels_last))["out"]


def derf(
    x: Tensor,
    alpha: Tensor,
    shift: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    channels_last: bool = True,
) -> Tensor:
    """weight * erf(alpha * x + shift) + bias. `shift` is [] or [1], and the rest is as in `dyt`."""
    if shift is None:
        raise TypeError("shift must be a tensor, got None")
    return _dyt(DytArgs(x, alpha, weight, bias, shift, channels_last))["out"]
