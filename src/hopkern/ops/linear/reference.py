"""Linear layers and the FP8 quantizers in plain PyTorch. The arguments have been checked."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from hopkern._runtime.invariance import is_batch_invariant
from hopkern.ops.linear.args import (
    Extras,
    InputNorm,
    LinearArgs,
    Projection,
    QuantizeArgs,
    result_dtype,
)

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


def _normalize(x: Tensor, norm: InputNorm) -> Tensor:
    x = x.float().contiguous()
    if norm.centered:
        x = x - x.mean(-1, keepdim=True)
    x = x * (x.square().mean(-1, keepdim=True) + norm.epsilon).rsqrt()
    if norm.weight is not None:
        x = x * (norm.weight.float() + norm.weight_offset)
    return x if norm.bias is None else x + norm.bias


def _project(inputs: Tensor, projection: Projection) -> Tensor:
    weight, scale, bias = projection
    channels, depth = weight.shape
    if scale is not None and weight_scheme(channels, depth, scale.shape) == "block":
        scale = scale.repeat_interleave(BLOCK, 0)[:channels]
    elif scale is not None:
        scale = scale.reshape(-1, 1).expand(channels, 1)
    step = max(_WEIGHTS_AT_ONCE // max(depth, 1), 1)
    parts = []
    for start in range(0, max(channels, 1), step):
        weights = weight[start : start + step].float()
        if scale is not None:
            weights = weights * _spread(scale[start : start + step], depth)
        # Contiguous operands, so that strides do not change the order of the sums.
        with torch.autocast(inputs.device.type, enabled=False):
            parts.append(inputs.contiguous() @ weights.contiguous().T)
    y = torch.cat(parts, -1)
    return y if bias is None else y + bias


def linear(args: LinearArgs) -> dict[str, Tensor]:
    x, weight, input_scale, extras = args.x, args.weight, args.input_scale, args.extras or Extras()
    results, depth = {}, weight.shape[1]
    if extras.norm is not None:
        x = _normalize(x, extras.norm)
    if args.weight_scale is None:
        inputs = x.to(weight.dtype).float()
    else:
        if x.dtype != FP8 or input_scale is None:
            scheme = weight_scheme(weight.shape[0], depth, args.weight_scale.shape)
            if scheme in (None, "tensor"):
                scheme = "token" if input_scale is None and is_batch_invariant() else "tensor"
            x, input_scale = quantize_fp8(x, input_scale, scheme)
        inputs = x.float() * _spread(input_scale, depth)
    if args.padded_rows is not None:
        rows = math.prod(x.shape[:-1])
        results["input_fp8"] = x.new_zeros(args.padded_rows, depth)
        results["input_fp8"][:rows] = x.reshape(rows, depth)

    y = _project(inputs, Projection(weight, args.weight_scale, args.bias))
    if args.activation == "swiglu":
        gate, value = (y, _project(inputs, args.value)) if args.value else y.tensor_split(2, -1)
        y = functional.silu(gate) * value
    else:
        y = _ACTIVATIONS[args.activation](y)
    if extras.channel_scale is not None:
        y = y * extras.channel_scale
    if args.residual is not None:
        y = y + args.residual
    if extras.output_scale is not None:
        y = quantize_fp8(y, extras.output_scale, "tensor")[0]
    return results | {"out": y.to(result_dtype(args))}
