"""FP8 linear and its quantizers in plain PyTorch. The arguments have been checked."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

FP8 = torch.float8_e4m3fn
BLOCK = 128
_LARGEST = 448.0
_WEIGHTS_AT_ONCE = 1 << 24  # bounds the fp32 copy of the weight

_ACTIVATIONS: dict[str | None, Callable[[Tensor], Tensor]] = {
    None: lambda y: y,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
}


class LinearArgs(NamedTuple):
    x: Tensor
    weight: Tensor
    weight_scale: Tensor
    input_scale: Tensor | None
    bias: Tensor | None
    activation: str | None
    out_dtype: torch.dtype
    padded_rows: int | None = None  # of `input_fp8`, an output: the quantized x, and then zeros


class QuantizeArgs(NamedTuple):
    x: Tensor
    scale: Tensor | None  # None makes it an output
    granularity: str


def count_blocks(size: int) -> int:
    return (size + BLOCK - 1) // BLOCK


def weight_scheme(channels: int, depth: int, scale_shape: tuple[int, ...]) -> str | None:
    """The scheme that a weight scale's shape stands for, if any."""
    if scale_shape == (count_blocks(channels), count_blocks(depth)):
        return "block"
    if scale_shape == (channels, 1):
        return "channel"
    if math.prod(scale_shape) == 1:
        return "tensor"
    return "channel" if scale_shape == (channels,) else None


def scale_for(amax: Tensor) -> Tensor:
    # On a GPU, PyTorch divides by a Python number as a product with its reciprocal.
    return amax / torch.full_like(amax, _LARGEST)


def _largest(magnitudes: Tensor, granularity: str) -> Tensor:
    depth = magnitudes.shape[-1]
    if granularity == "block":
        padded = functional.pad(magnitudes, (0, -depth % BLOCK))
        return torch.unflatten(padded, -1, (count_blocks(depth), BLOCK)).amax(-1)
    if granularity == "tensor":
        return magnitudes.amax() if magnitudes.numel() else magnitudes.new_zeros(())
    return magnitudes.amax(-1, True) if depth else magnitudes.new_zeros(*magnitudes.shape[:-1], 1)


def _spread(scale: Tensor, size: int, dim: int = -1) -> Tensor:
    """A scale that broadcasts over `size` values along `dim`."""
    if scale.numel() == 1:
        return scale.reshape(())
    if scale.shape[dim] == 1:
        return scale
    return scale.repeat_interleave(BLOCK, dim).narrow(dim, 0, size)


def _to_fp8(values: Tensor) -> Tensor:
    return values.clamp_(-_LARGEST, _LARGEST).to(FP8)


def quantize_fp8(x: Tensor, scale: Tensor | None, granularity: str) -> tuple[Tensor, Tensor]:
    x = x.float()
    if scale is None:
        scale = scale_for(_largest(x.abs(), granularity))
    # A finite reciprocal keeps zeros at zero when the scale is zero.
    finite = torch.finfo(torch.float32).max
    reciprocal = scale.reciprocal().clamp_(-finite, finite)
    return _to_fp8(x * _spread(reciprocal, x.shape[-1])), scale


def quantize(args: QuantizeArgs) -> dict[str, Tensor]:
    values, scale = quantize_fp8(*args)
    return {"values": values, "scale": scale}


def quantize_weight(weight: Tensor, scheme: str) -> tuple[Tensor, Tensor]:
    """Weights are divided by their scale, where activations are multiplied by its reciprocal."""
    weight = weight.float()
    channels, depth = weight.shape
    amax = _largest(weight.abs(), scheme)
    if scheme == "block":
        amax = _largest(amax.T, scheme).T.contiguous()
    scale = scale_for(amax)
    divisor = scale.masked_fill(scale == 0, 1.0)
    if scheme == "block":
        divisor = _spread(_spread(divisor, channels, dim=0), depth)
    return _to_fp8(weight / divisor).contiguous(), scale


def fp8_linear(args: LinearArgs) -> dict[str, Tensor]:
    """`out` is not yet rounded to its dtype."""
    x, weight, weight_scale, input_scale, bias, activation, _, padded_rows = args
    channels, depth = weight.shape
    scheme = weight_scheme(channels, depth, weight_scale.shape)
    if x.dtype != FP8 or input_scale is None:
        x, input_scale = quantize_fp8(x, input_scale, scheme or "tensor")
    results = {"out": x.new_empty(*x.shape[:-1], channels, dtype=torch.float32)}
    if padded_rows is not None:
        rows = math.prod(x.shape[:-1])
        results["input_fp8"] = x.new_zeros(padded_rows, depth)
        results["input_fp8"][:rows] = x.reshape(rows, depth)

    # Contiguous operands, so that strides do not change the order of the sums.
    inputs = (x.float() * _spread(input_scale, depth)).contiguous()
    if scheme == "block":
        weight_scale = weight_scale.repeat_interleave(BLOCK, 0)
    else:
        weight_scale = weight_scale.reshape(-1, 1).expand(channels, 1)
    step = max(_WEIGHTS_AT_ONCE // max(depth, 1), 1)
    with torch.autocast(x.device.type, enabled=False):
        for start in range(0, channels, step):
            part = slice(start, min(start + step, channels))
            weights = weight[part].float() * _spread(weight_scale[part], depth)
            y = inputs @ weights.contiguous().T
            if bias is not None:
                y += bias[part]
            results["out"][..., part] = _ACTIVATIONS[activation](y)
    return results
