"""FlashRT's FP8 linear layers with a bias."""

import torch
from torch import Tensor

from hopkern.ops.fp8_linear import check_padding, linear_into, new_output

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
    if out is None:
        out = new_output(input, weight, torch.bfloat16)
    return linear_into(input, weight, weight_scale, input_scale, bias, None, out, None)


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
        check_padding(input, pad_to, out=out, input_fp8=input_fp8)
    if out is None:
        out = new_output(input, weight, torch.bfloat16)
    return linear_into(input, weight, weight_scale, input_scale, bias, None, out, input_fp8, True)
