"""Reads one layer that another library holds in FP8, or has dequantized from a checkpoint."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hopkern.nn._fp8_weight import dequantize, spread
from hopkern.ops.linear.reference import BLOCK, FP8, weight_scheme

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
_IN_TRANSFORMERS = (
    "transformers.integrations.finegrained_fp8",
    "transformers.integrations.compressed_tensors",
)


class FormatError(ValueError):
    """Its text names a format that the kernels do not take."""


class Stored(NamedTuple):
    """A layer's FP8 tensors. With no `codes`, its weight is not, or no longer, an FP8 matrix."""

    codes: Tensor | None = None
    scale: Any = None
    input_scale: Tensor | None = None
    #: The library leaves the input in 16 bits, which no FP8 product can.
    is_weight_only: bool = False


def is_quantized(module: nn.Module) -> bool:
    """Whether `module` itself has a quantization library's class, scheme or tensors."""
    return (
        type(module).__module__ in _IN_TRANSFORMERS
        or _library(module) == "bitsandbytes"
        or "quantization_scheme" in vars(module)
        or any(_library(x) == "torchao" for x in module._parameters.values())
    )


def read(module: Any) -> Stored | None:
    """None for a module that is in FP8 but no linear layer, such as stacked experts."""
    if _library(module) == "bitsandbytes":
        raise FormatError(f"bitsandbytes' {type(module).__name__}")
    if "quantization_scheme" in vars(module):
        _check_scheme(module)
    kind = type(module)
    is_linear = kind.__name__ in ("FP8Linear", "CompressedTensorsFP8Linear")
    if kind is not nn.Linear and not (is_linear and kind.__module__ in _IN_TRANSFORMERS):
        return None
    if module.weight.is_meta or _is_offloaded(module):
        raise FormatError("FP8 layers that are offloaded or on the meta device")
    if "weight" not in module._parameters or type(module.weight).__name__ == "DTensor":
        raise FormatError("FP8 layers that are sharded or pruned")
    if "missing_scale" in vars(module) and module.weight.dtype == FP8:
        raise FormatError(f"FP8 values whose checkpoint lacks {module.missing_scale}")

    if "quantization_scheme" in vars(module):
        return _compressed_tensors(module)
    if _library(module.weight) == "torchao":
        return _torchao(module.weight)
    if kind is nn.Linear:
        return _dequantized(module.weight.detach(), module.saved_scales)
    if kind.__name__ == "FP8Linear":
        return _finegrained(module)
    return _stored(module.weight.detach().to(FP8), module.weight_scale.reshape(-1, 1))


def _library(thing: object) -> str:
    return type(thing).__module__.partition(".")[0]


def _is_offloaded(module: Any) -> bool:
    cache = module._parameters  # compressed-tensors puts its own mapping here
    return bool(getattr(cache, "onload_device", None) != getattr(cache, "offload_device", None))


def _finegrained(layer: Any) -> Stored:
    weight = layer.weight.detach()
    _check_blocks(layer.block_size)
    # transformers leaves a matrix that its blocks do not divide in 16 bits, and `to` widens codes.
    if weight.dtype != FP8 and not (
        weight.any() and torch.equal(weight.to(FP8).to(weight), weight)
    ):
        return Stored()
    return _stored(weight.to(FP8), layer.weight_scale_inv, layer.activation_scale)


def _dequantized(weight: Tensor, saved: dict[str, Any]) -> Stored:
    _check_blocks(saved["blocks"])
    found = _stored(weight, saved["weight_scale"], saved["input_scale"])
    found = found._replace(is_weight_only=saved["is_weight_only"])
    if not saved["was_dequantized"]:  # The config left it out, so its codes were only widened.
        return found._replace(codes=weight.to(FP8))
    return _recovered(found, weight)


def _recovered(found: Stored, weight: Tensor) -> Stored:
    """16 bits are enough to tell each code from its neighbours, unless the weight has changed."""
    codes = _divided(weight.float(), found.scale)
    exact = dequantize(codes, found.scale, torch.float32)
    # The product and the scale may each have been rounded.
    limits = torch.finfo(weight.dtype)
    room = exact.abs() * 2**-7 + limits.smallest_normal * limits.eps
    return found._replace(codes=codes) if ((weight - exact).abs() <= room).all() else Stored()


def _divided(weight: Tensor, scale: Tensor) -> Tensor:
    largest = torch.finfo(FP8).max
    divisor = spread(scale.masked_fill(scale == 0, 1), weight.shape)
    return (weight / divisor).clamp_(-largest, largest).to(FP8)


def _check_scheme(module: Any) -> None:
    scheme = module.quantization_scheme
    weights, inputs = scheme.weights, scheme.input_activations
    if not isinstance(module, nn.Linear | nn.Embedding):
        fault = "quantized KV cache or attention"
    elif weights is None:
        fault = "quantized activations beside 16-bit weights"
    elif not _is_fp8(weights) or weights.dynamic or _per(weights) not in _WEIGHTS_PER:
        fault = f"{_describe(weights)} weights per {_per(weights)}"
    elif inputs and not (_is_fp8(inputs) and (inputs.dynamic or inputs.strategy == "tensor")):
        fault = f"{_describe(inputs)} activations per {_per(inputs)}"
    elif scheme.output_activations:
        fault = "quantized outputs, as for a KV cache"
    else:
        return
    kind = getattr(scheme.format, "value", scheme.format)
    raise FormatError(f"compressed-tensors' {fault}" + (f" ({kind})" if kind else ""))


_WEIGHTS_PER = ("tensor", "channel", f"block of {BLOCK}x{BLOCK}")


def _is_fp8(args: Any) -> bool:
    return _describe(args) == "float8"


def _describe(args: Any) -> str:
    kind = f"{getattr(args.type, 'value', args.type)}{args.num_bits}"
    if args.type == "float" and args.group_size in (16, 32):
        kind = f"{'NV' if args.group_size == 16 else 'MX'}FP{args.num_bits}"
    return kind if args.symmetric else f"asymmetric {kind}"


def _per(args: Any) -> str:
    if args.strategy == "block":
        return "block of {}x{}".format(*args.block_structure)
    strategy: str = getattr(args.strategy, "value", args.strategy)
    return f"group of {args.group_size}" if "group" in strategy else strategy


def _compressed_tensors(layer: Any) -> Stored:
    if not getattr(layer, "quantization_enabled", True):
        return Stored()
    weight, inputs = layer.weight.detach(), layer.quantization_scheme.input_activations
    scale, is_static = _unrounded(layer, "weight_scale"), inputs and not inputs.dynamic
    if inputs is None or (inputs.dynamic and inputs.strategy != "tensor"):
        scale = _per_token(scale, weight)
    found = _stored(weight, scale, _unrounded(layer, "input_scale") if is_static else None)
    found = found._replace(is_weight_only=inputs is None)
    if layer.quantization_status == "decompressed":
        return _recovered(found, weight)
    # Older checkpoints say "frozen" of FP8 values too.
    if layer.quantization_status == "compressed" or "saved_scales" in vars(layer):
        return found._replace(codes=weight.to(FP8))
    # The library rounds such a weight at each call, dividing in the dtype of the two.
    return found._replace(codes=_divided(weight, scale))


def _unrounded(layer: Any, name: str) -> Tensor:
    """The checkpoint's scale, if the layer's is that one in the model's dtype."""
    scale: Tensor = getattr(layer, name).detach()
    saved: Tensor | None = vars(layer).get("saved_scales", {}).get(name)
    if saved is not None and torch.equal(saved.to(scale).flatten(), scale.flatten()):
        return saved.to(scale.device).reshape(scale.shape)
    return scale


def _torchao(weight: Any) -> Stored:
    if type(weight).__name__ != "Float8Tensor":
        raise FormatError(f"torchao's {type(weight).__name__}")
    inputs, (rows, columns) = weight.act_quant_kwargs, weight.shape
    for dtype in (weight.qdata.dtype, getattr(inputs, "float8_dtype", FP8)):
        if dtype != FP8:
            raise FormatError(f"torchao's {dtype}")
    if getattr(inputs, "hp_value_ub", None) is not None:
        raise FormatError("torchao's FP8 with an activation_value_ub")
    scale = weight.scale
    if list(weight.block_size) == [rows, columns]:
        is_per_tensor = inputs and type(inputs.granularity).__name__ == "PerTensor"
        scale = scale.reshape(()) if is_per_tensor else _per_token(scale, weight)
    elif list(weight.block_size) != [1, columns]:
        _check_blocks(weight.block_size)
    return _stored(weight.qdata, scale)._replace(is_weight_only=inputs is None)


def _per_token(scale: Tensor, weight: Tensor) -> Tensor:
    """The input gets a scale for each token if the weight has one for each channel."""
    return scale.reshape(1, 1).expand(len(weight), 1) if scale.numel() == 1 else scale


def _check_blocks(size: Sequence[int] | None) -> None:
    if size is not None and list(size) != [BLOCK, BLOCK]:
        name = "MXFP8" if list(size) == [1, 32] else "FP8"
        raise FormatError(f"{name} in blocks of {size[0]}x{size[1]}")


def _stored(codes: Tensor, scale: Tensor, input_scale: Tensor | None = None) -> Stored:
    if weight_scheme(codes.shape[0], codes.shape[1], scale.shape) is None:
        raise FormatError(f"FP8 scales of {list(scale.shape)} on a weight of {list(codes.shape)}")
    if input_scale is not None and input_scale.numel() != 1:
        raise FormatError(f"FP8 with static input scales of {list(input_scale.shape)}")
    if input_scale is not None:
        input_scale = _as_float(input_scale, codes.device).reshape(())
    return Stored(codes.contiguous(), _as_float(scale, codes.device), input_scale)


def _as_float(scale: Tensor, device: torch.device) -> Tensor:
    if scale.dtype == torch.uint8:  # ue8m0, as bytes
        scale = scale.view(torch.float8_e8m0fnu)
    scale = scale.detach().float().to(device).contiguous()
    if not (scale.isfinite() & (scale >= 0)).all():
        raise FormatError("FP8 scales that are negative or not finite, as before calibration")
    return scale
