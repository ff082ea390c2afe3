"""FP8 linear layers and the quantizer for their input."""

from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_compiling

from hopkern import _native
from hopkern._backend import current
from hopkern._native import BACKEND_NUMBERS, function
from hopkern.reference import fp8_linear as reference
from hopkern.reference.fp8_linear import FP8

_OUT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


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
        out = new_output(x, weight, out_dtype)
    elif out_dtype is not None and isinstance(out, Tensor) and out.dtype != out_dtype:
        raise TypeError(f"out must have out_dtype, {out_dtype}, got {out.dtype}")
    return linear_into(x, weight, weight_scale, input_scale, bias, activation, out, None)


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
    _check_tensors(x=x)
    values = x.new_empty(x.shape, dtype=FP8)
    dynamic = scale is None
    if scale is None:
        shape = list(x.shape) if granularity != "tensor" else []
        if shape:
            shape[-1] = reference.count_blocks(shape[-1]) if granularity == "block" else 1
        scale = x.new_empty(shape, dtype=torch.float32)
    if not is_compiling():
        _quantize(x, values, scale, granularity, dynamic)
    elif dynamic:
        _dynamic_quantize_op(x.detach(), values, scale, granularity)
    else:
        _static_quantize_op(x.detach(), values, scale.detach(), granularity)
    return values, scale


def new_output(x: Tensor, weight: Tensor, dtype: torch.dtype | None) -> Tensor:
    try:
        *leading, _ = x.shape
        channels = weight.shape[0]
    except (AttributeError, IndexError, ValueError):
        _check_tensors(x=x, weight=weight)
        name = "weight" if x.dim() else "x"
        raise ValueError(f"{name} must have at least 1 dimension, got a scalar") from None
    if dtype is None:
        device = "cuda" if x.is_cuda else "cpu"
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype
        if dtype not in _OUT_DTYPES:
            dtype = torch.bfloat16
    elif dtype not in _OUT_DTYPES:
        raise TypeError(f"out_dtype must be one of {_OUT_DTYPES}, got {dtype!r}")
    # PyTorch parses separate sizes sooner than a tuple.
    return x.new_empty(*leading, channels, dtype=dtype)


def linear_into(
    x: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    input_scale: Tensor | None,
    bias: Tensor | None,
    activation: str | None,
    out: Tensor,
    input_fp8: Tensor | None,
    spare_rows: bool = False,
) -> Tensor:
    """Fills `out`, and `input_fp8` with the quantized x followed by rows of zeros.

    With `spare_rows`, `out` may have more rows than x, and only x's are filled and returned.
    """
    if is_compiling():
        if spare_rows:
            _check_tensors(x=x, out=out)
            out = _rows_in_use(x, out)
        # Fresh buffers, because PyTorch misplaces a mutated slice of a tensor with an offset.
        result = torch.empty_like(out)
        values = None if input_fp8 is None else torch.empty_like(input_fp8)
        with torch.no_grad():
            _linear_op(x, weight, weight_scale, input_scale, bias, activation, result, values)
            out.copy_(result)
            if input_fp8 is not None and values is not None:
                input_fp8.copy_(values)
    # _native.run, spelled out like the test below: each would take a twentieth of the call's time.
    elif (
        answer := function("fp8_linear")(
            BACKEND_NUMBERS[current()],
            x,
            weight,
            weight_scale,
            input_scale,
            bias,
            activation,
            out,
            input_fp8,
            spare_rows,
        )
    ) is not None:
        if isinstance(answer, int):
            out = out[:answer]
        else:
            _native.fall_back("fp8_linear", answer)
            out = _rows_in_use(x, out)
            reference.fp8_linear(
                x, weight, weight_scale, input_scale, bias, activation, out, input_fp8
            )
    if is_grad_enabled() and (
        x.requires_grad
        or weight.requires_grad
        or weight_scale.requires_grad
        or (input_scale is not None and input_scale.requires_grad)
        or (bias is not None and bias.requires_grad)
    ):
        for source in (x, weight, weight_scale, input_scale, bias):
            if source is not None and source.requires_grad:
                out = _InferenceOnly.apply(out, source)  # type: ignore[no-untyped-call]
    return out


def check_padding(x: Tensor, pad_to: int, **buffers: Tensor | None) -> None:
    """That `pad_to` leaves room for x's rows, and that each buffer has so many."""
    _check_tensors(input=x)
    if x.dim() != 2:
        raise ValueError(f"input must have 2 dimensions, got shape {list(x.shape)}")
    if isinstance(pad_to, bool) or not isinstance(pad_to, int):
        raise TypeError(f"pad_to must be an int, got {type(pad_to).__name__}")
    if pad_to < x.shape[0]:
        raise ValueError(f"pad_to must be at least input's {x.shape[0]} rows, got {pad_to}")
    for name, buffer in buffers.items():
        if isinstance(buffer, Tensor) and buffer.shape[:1] != (pad_to,):
            raise ValueError(f"{name} must have {pad_to} rows, got shape {list(buffer.shape)}")


def _rows_in_use(x: Tensor, out: Tensor) -> Tensor:
    has_spare_rows = x.dim() == 2 and out.dim() > 0 and out.shape[0] > x.shape[0]
    return out[: x.shape[0]] if has_spare_rows else out


def _check_tensors(**arguments: object) -> None:
    for name, value in arguments.items():
        if not isinstance(value, Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(value).__name__}") from None


@torch.library.custom_op("hopkern::fp8_linear", mutates_args=("out", "input_fp8"))
def _linear_op(
    x: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    input_scale: Tensor | None,
    bias: Tensor | None,
    activation: str | None,
    out: Tensor,
    input_fp8: Tensor | None,
) -> None:
    arguments = x, weight, weight_scale, input_scale, bias, activation, out, input_fp8
    if not _native.run("fp8_linear", *arguments, False):
        reference.fp8_linear(*arguments)


def _quantize(x: Tensor, values: Tensor, scale: Tensor, granularity: str, dynamic: bool) -> None:
    if not _native.run("quantize_fp8", x, values, scale, granularity, dynamic):
        with torch.no_grad():
            quantized, found = reference.quantize_fp8(x, None if dynamic else scale, granularity)
            values.copy_(quantized)
            if dynamic:
                scale.copy_(found)


@torch.library.custom_op("hopkern::quantize_fp8_dynamic", mutates_args=("values", "scale"))
def _dynamic_quantize_op(x: Tensor, values: Tensor, scale: Tensor, granularity: str) -> None:
    _quantize(x, values, scale, granularity, dynamic=True)


@torch.library.custom_op("hopkern::quantize_fp8_static", mutates_args=("values",))
def _static_quantize_op(x: Tensor, values: Tensor, scale: Tensor, granularity: str) -> None:
    _quantize(x, values, scale, granularity, dynamic=False)


# An operator, so that compilation can trace a backward pass that fails only if it is run.
@torch.library.custom_op("hopkern::refuse_fp8_gradient", mutates_args=())
def _refuse_gradient(grad: Tensor) -> Tensor:
    raise RuntimeError("hopkern's FP8 linear layers are for inference: they have no gradient")


_refuse_gradient.register_fake(lambda grad: grad.new_empty(()))


class _InferenceOnly(torch.autograd.Function):
    """Ties a result to an input that wants a gradient, so that none is dropped in silence."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, source: Tensor) -> Tensor:
        ctx.shape, ctx.dtype = source.shape, source.dtype
        return out.clone() if is_compiling() else out.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        return None, _refuse_gradient(grad).to(ctx.dtype).expand(ctx.shape)
