"""FlashRT's FP8 linear layers with a bias."""

import torch
from torch import Tensor

from hopkern.ops.linear import operators
from hopkern.ops.linear.args import LinearArgs

__all__ = ["bf16_fp8_linear_bias_bf16", "fp8_linear_bias_bf16"]

_linear = operators.fp8_linear.__call__  # Python calls a method sooner than an object.


def fp8_linear_bias_bf16(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    input_scale: Tensor,
    weight_scale: Tensor,
    out: Tensor | None = None,
) -> Tensor:
    """input @ weight.T * input_scale * weight_scale + bias, from FP8 [M, K] to bf16 [M, N]."""
    dtype = getattr(out, "dtype", torch.bfloat16)
    args = LinearArgs(input, weight, weight_scale, bias, None, None, None, input_scale, dtype)
    return _linear(args, None if out is None else {"out": out})["out"]


def bf16_fp8_linear_bias_bf16(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    input_scale: Tensor,
    weight_scale: Tensor,
    input_fp8: Tensor | None = None,
    out: Tensor | None = None,
    *,
    pad_to: int | None = None,
) -> Tensor:
    """`fp8_linear_bias_bf16` from bf16, which is quantized into `input_fp8` if that is given.

    Both buffers have `pad_to` rows. Past the first M, `input_fp8` is zeroed and `out` is untouched.
    Returns `out[:M]`.
    """
    if pad_to is not None:
        _check_padding(input, pad_to, out=out, input_fp8=input_fp8)
    try:
        rows, padded_rows = input.shape[0], None if input_fp8 is None else input_fp8.shape[0]
        if out is not None and out.shape[0] > rows and input.ndim == 2:
            out = out[:rows]
    except (AttributeError, IndexError):
        padded_rows = None  # The operator names the argument at fault.
    dtype = getattr(out, "dtype", torch.bfloat16)
    args = LinearArgs(
        input, weight, weight_scale, bias, None, None, None, input_scale, dtype, padded_rows
    )
    if input_fp8 is None:
        return _linear(args, None if out is None else {"out": out})["out"]
    if out is None:
        out = operators.fp8_linear.allocate(args._replace(padded_rows=None))["out"]
    return _linear(args, {"out": out, "input_fp8": input_fp8})["out"]


def _check_padding(x: Tensor, pad_to: int, **buffers: Tensor | None) -> None:
    """That `pad_to` leaves room for x's rows, and that each buffer has so many."""
    if not isinstance(x, Tensor):
        raise TypeError(f"input must be a tensor, got {type(x).__name__}")
    if x.dim() != 2:
        raise ValueError(f"input must have 2 dimensions, got shape {list(x.shape)}")
    if isinstance(pad_to, bool) or not isinstance(pad_to, int):
        raise TypeError(f"pad_to must be an int, got {type(pad_to).__name__}")
    if pad_to < x.shape[0]:
        raise ValueError(f"pad_to must be at least input's {x.shape[0]} rows, got {pad_to}")
    for name, buffer in buffers.items():
        if isinstance(buffer, Tensor) and buffer.shape[:1] != (pad_to,):
            raise ValueError(f"{name} must have {pad_to} rows, got shape {list(buffer.shape)}")
