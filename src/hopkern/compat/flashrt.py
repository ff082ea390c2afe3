"""FlashRT's FP8 linear layers with a bias."""

import torch
from torch import Tensor

from hopkern.ops.fp8_linear import operators
from hopkern.ops.fp8_linear.reference import LinearArgs

__all__ = ["bf16_fp8_linear_bias_bf16", "fp8_linear_bias_bf16"]


def fp8_linear_bias_bf16(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    input_scale: Tensor,
    weight_scale: Tensor,
    out: Tensor | None = None,
) -> Tensor:
    """input @ weight.T * input_scale * weight_scale + bias, from FP8 [M, K] to bf16 [M, N]."""
    dtype = out.dtype if isinstance(out, Tensor) else torch.bfloat16
    args = LinearArgs(input, weight, weight_scale, input_scale, bias, None, dtype)
    return operators.fp8_linear(args, None if out is None else {"out": out})["out"]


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
    dtype, rows = torch.bfloat16, _rows(input)
    if isinstance(out, Tensor):
        dtype = out.dtype
        if _rows(out) > rows and input.ndim == 2:
            out = out[:rows]
    args = LinearArgs(
        input,
        weight,
        weight_scale,
        input_scale,
        bias,
        None,
        dtype,
        None if input_fp8 is None else _rows(input_fp8),
    )
    if out is None and input_fp8 is not None:
        out = operators.fp8_linear.allocate(args._replace(padded_rows=None))["out"]
    into = None if out is None else {"out": out}
    if into is not None and input_fp8 is not None:
        into["input_fp8"] = input_fp8
    return operators.fp8_linear(args, into)["out"]


def _rows(x: Tensor) -> int:
    """0 for what has none, which the operator then refuses."""
    shape = getattr(x, "shape", None)
    return shape[0] if shape else 0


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
