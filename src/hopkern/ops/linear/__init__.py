"""Linear layers in 16 bits and FP8, and the quantizer for the latter's input."""

from typing import Any

import torch
from torch import Tensor

from hopkern._runtime.modes import autocast_dtype
from hopkern.ops.linear import operators
from hopkern.ops.linear.args import LinearArgs, Projection, QuantizeArgs

_OUT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
# Python calls a method sooner than an object.
_linear, _fp8_linear = operators.linear.__call__, operators.fp8_linear.__call__


def linear(
    x: Tensor,
    weight: Tensor | tuple[Tensor, Tensor],
    bias: Tensor | tuple[Tensor | None, Tensor | None] | None = None,
    *,
    activation: str | None = None,
    residual: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """activation(x @ weight.T + bias) + residual, summed in fp32 and rounded once.

    Args:
        x: [..., K], bf16 or fp16.
        weight: [N, K], in x's dtype. For "swiglu" it may be a pair (gate, value) of [N / 2, K].
        bias: [N], bf16, fp16 or fp32. Beside a pair of weights it may be a pair too.
        activation: None, "gelu", "gelu_tanh", "silu" or "swiglu". The last is silu(gate) * value,
            of the weight's first and second half, so the result is [..., N / 2].
        residual: The result's shape, in x's dtype. Or in fp32, which the result then has too.
        out: To receive the result. It may be `residual`.
    """
    w: Any = weight
    b: Any = bias
    value = None
    if activation == "swiglu":
        w, _, b, value = _unpaired(w, None, b)
    args = LinearArgs(x, w, None, b, activation, residual, value)
    return _linear(args, None if out is None else {"out": out})["out"]


def fp8_linear(
    x: Tensor,
    weight: Tensor | tuple[Tensor, Tensor],
    weight_scale: Tensor | tuple[Tensor, Tensor],
    *,
    input_scale: Tensor | None = None,
    bias: Tensor | tuple[Tensor | None, Tensor | None] | None = None,
    activation: str | None = None,
    residual: Tensor | None = None,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """activation(x8 @ weight.T * input_scale * weight_scale + bias) + residual, for inference.

    Args:
        x: [..., K]. FP8, or bf16, fp16 or fp32 to be quantized as by `quantize_fp8`.
        weight: [N, K] `float8_e4m3fn`, or a pair as in `linear`.
        weight_scale: fp32. One element, [N] or [N, 1], or [ceil(N / 128), ceil(K / 128)]. A pair
            of weights has a pair of scales of one kind, or shares one element.
        input_scale: fp32. One element, [..., 1] or [..., ceil(K / 128)]. FP8 input needs it.
            Otherwise it defaults to amax / 448 per tensor, token or block, like `weight_scale`.
        bias: As in `linear`.
        activation: As in `linear`.
        residual: The result's shape and dtype.
        out: To receive the result. It may be `residual`.
        out_dtype: Defaults to `out`'s, else to `residual`'s, else to autocast's, else to x's
            (bf16 for FP8).
    """
    if out is None:
        into = None
        if out_dtype is None:
            out_dtype = _default_dtype(x, residual)
        elif out_dtype not in _OUT_DTYPES:
            raise TypeError(f"out_dtype must be one of {_OUT_DTYPES}, got {out_dtype!r}")
    else:
        into, dtype = {"out": out}, getattr(out, "dtype", torch.bfloat16)
        if out_dtype is not None and dtype != out_dtype:
            raise TypeError(f"out must have out_dtype, {out_dtype}, got {dtype}")
        out_dtype = dtype
    w: Any = weight
    scale: Any = weight_scale
    b: Any = bias
    value = None
    if activation == "swiglu":
        w, scale, b, value = _unpaired(w, scale, b)
    args = LinearArgs(x, w, scale, b, activation, residual, value, input_scale, out_dtype)
    return _fp8_linear(args, into)["out"]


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


def _unpaired(weight: Any, scale: Any, bias: Any) -> tuple[Any, Any, Any, Projection | None]:
    """The gate's three tensors and the value, if the weight is a pair."""
    if not isinstance(weight, tuple | list):
        return weight, scale, bias, None
    gate, value = _pair("weight", weight)
    if not isinstance(gate, Tensor) or not isinstance(value, Tensor):
        raise TypeError(f"weight must hold tensors, got {[type(x).__name__ for x in weight]}")
    if scale is None or (isinstance(scale, Tensor) and scale.numel() == 1):
        scale = scale, scale
    if bias is None:
        bias = None, None
    elif isinstance(bias, Tensor):
        channels = [2 * size for size in gate.shape[:1]]
        if [*bias.shape] != channels:
            raise ValueError(f"bias must have shape {channels}, got {[*bias.shape]}")
        bias = bias.tensor_split(2)
    scales, biases = _pair("weight_scale", scale), _pair("bias", bias)
    return gate, scales[0], biases[0], Projection(value, scales[1], biases[1])


def _pair(name: str, given: Any) -> Any:
    if not isinstance(given, tuple | list):
        raise TypeError(f"{name} must be a pair, as weight is, got {type(given).__name__}")
    if len(given) != 2:
        raise ValueError(f"{name} must be a pair (gate, value), got {len(given)} items")
    return given


def _default_dtype(x: Any, residual: Any) -> torch.dtype:
    try:
        dtype: torch.dtype = (autocast_dtype(x) or x.dtype) if residual is None else residual.dtype
    except AttributeError:
        return torch.bfloat16  # The operator names the argument at fault.
    return dtype if dtype in _OUT_DTYPES else torch.bfloat16


def _detached(x: Any) -> Any:
    return x.detach() if getattr(x, "requires_grad", False) else x
