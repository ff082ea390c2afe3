"""FP8 linear layers and the quantizer for their input."""

from typing import Any

import torch
from torch import Tensor

from hopkern.ops.linear import operators
from hopkern.ops.linear.reference import LinearArgs, QuantizeArgs

_linear = operators.fp8_linear.__call__  # Python calls a method sooner than an object.


def fp8_linear(
    x: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    *,
    input_scale: Tensor | None = None,
    bias: Tensor | None = None,
    activation: str | None = None,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """activation(x8 @ weight.T * input_scale * weight_scale + bias), for inference.

    Args:
        x: [..., K]. FP8, or bf16, fp16 or fp32 to be quantized as by `quantize_fp8`.
        weight: [N, K] `float8_e4m3fn`.
        weight_scale: fp32. One element, [N] or [N, 1], or [ceil(N / 128), ceil(K / 128)].
        input_scale: fp32. One element, [..., 1] or [..., ceil(K / 128)]. FP8 input needs it.
            Otherwise it defaults to amax / 448 per tensor, token or block, like `weight_scale`.
        bias: [N].
        activation: None, "gelu", "gelu_tanh" or "silu".
        out: [..., N], to receive the result.
        out_dtype: Defaults to `out`'s, else to autocast's, else to x's (bf16 for FP8).
    """
    if out is None:
        into = None
        if out_dtype is None:
            out_dtype = _default_dtype(x)
    else:
        into, dtype = {"out": out}, getattr(out, "dtype", torch.bfloat16)
        if out_dtype is not None and dtype != out_dtype:
            raise TypeError(f"out must have out_dtype, {out_dtype}, got {dtype}")
        out_dtype = dtype
    args = LinearArgs(x, weight, weight_scale, input_scale, bias, activation, out_dtype)
    return _linear(args, into)["out"]


def quantize_fp8(
    x: Tensor, scale: Tensor | None = None, *, granularity: str = "tensor"
) -> tuple[Tensor, Tensor]:
    """Returns clamp(x * (1 / scale), -448, 448) as `float8_e4m3fn`, and the scale.

    Args:
        x: [..., K], bf16, fp16 or fp32.
        scale: fp32. Defaults to amax / 448 over the values that share it.
        granularity: One scale per "tensor" (one element), per "token" ([..., 1]), or per "block"
            of 128 values in a row ([..., ceil(K / 128)]).
    """
    args = QuantizeArgs(_detached(x), _detached(scale), granularity)
    results = operators.quantize_fp8(args)
    return results["values"], results["scale"] if scale is None else scale


def _default_dtype(x: Any) -> torch.dtype:
    device = "cuda" if getattr(x, "is_cuda", False) else "cpu"
    if torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    dtype: torch.dtype = getattr(x, "dtype", torch.bfloat16)
    return dtype if dtype in operators.OUT_DTYPES else torch.bfloat16


def _detached(x: Any) -> Any:
    return x.detach() if getattr(x, "requires_grad", False) else x
