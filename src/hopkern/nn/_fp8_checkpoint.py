"""Moves the FP8 layers of another library's model onto `FP8Linear`, for `patch` and `quantize`."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from types import MethodType
from typing import Any

import torch
from torch import nn

from hopkern.nn._fp8_formats import FLOATS, FormatError, Stored, is_quantized, read
from hopkern.nn._fp8_linear import FP8Linear, become_fp8
from hopkern.nn._fp8_weight import dequantize
from hopkern.nn._in_place import change_class, disable_fast_paths
from hopkern.ops.linear.reference import FP8

TAKEN = (
    "hopkern takes FP8 (e4m3) with scales per tensor, per channel or per block of 128x128, from "
    "transformers, compressed-tensors, torchao and ModelOpt"
)
_METHODS = ("fp8", "mxfp8", "compressed-tensors", "torchao")
# What the libraries set on a layer, beside tensors.
_ATTRIBUTES = (
    *("block_size", "activation_scheme", "has_bias", "extra_repr", "saved_scales", "missing_scale"),
    *("quantization_scheme", "quantization_status", "quantization_enabled"),
)


@dataclass
class Checkpoint:
    """What another library has quantized in a model. Nothing changes before `move`."""

    model: nn.Module
    layers: dict[Any, Stored] = field(default_factory=dict)
    #: Modules that stay on their library's code, such as stacked experts.
    kept: list[nn.Module] = field(default_factory=list)

    def was_fp8(self, layer: nn.Module) -> bool:
        """Also true of a layer that has been changed since, as by merging an adapter."""
        held = vars(layer)
        has_codes = layer in self.layers and self.layers[layer].codes is not None
        is_decompressed = held.get("quantization_status") == "decompressed"
        return has_codes or is_decompressed or "saved_scales" in held or "from_checkpoint" in held

    def move(self, in_16_bits: set[nn.Module]) -> None:
        """Each layer becomes an `FP8Linear`, or an `nn.Linear` if in that set or without codes."""
        default = _dtype(self.model)
        for layer, found in self.layers.items():
            is_plain = type(layer.weight) is nn.Parameter and layer.weight.dtype in FLOATS
            dtype = layer.weight.dtype if is_plain else default
            bias = layer.bias
            trains_bias = bias is not None and bias.requires_grad and not bias.is_inference()
            if self.was_fp8(layer):
                vars(layer)["from_checkpoint"] = True
            _strip(layer)
            if found.codes is None:
                continue
            if layer in in_16_bits:
                values = dequantize(found.codes, found.scale, dtype)
                layer.weight = nn.Parameter(values, requires_grad=False)
            else:
                become_fp8(layer, found.codes, found.scale, found.input_scale, dtype)
            if trains_bias:
                bias.requires_grad_()
        for module in self.model.modules():
            self._release(module)
        disable_fast_paths(self.model)

    def _release(self, module: Any) -> None:
        if module._modules.get("base_layer") in self.layers:  # PEFT would merge through torchao.
            if type(module).__name__ == "TorchaoLoraLinear":
                change_class(module, type(module).__mro__[1])
            vars(module).pop("quantization_backend", None)
        ties = vars(module).get("all_tied_weights_keys", {})
        for name, layer in module.named_modules() if ties else ():
            if isinstance(layer, FP8Linear):
                ties.pop(f"{name}.weight", None)
        if "_weight_conversions" in vars(module) or "hf_quantizer" in vars(module):
            release(module)


def find_checkpoint(model: nn.Module, *, with_dequantized: bool = True) -> Checkpoint | None:
    """None if no library has quantized `model`. Raises `FormatError` for a format not ours.

    Without `with_dequantized`, what was loaded with `dequantize=True` counts as 16-bit layers.
    """
    checkpoint, is_one = Checkpoint(model), False
    for module in model.modules():
        held = vars(module)
        if quantizer := held.get("hf_quantizer"):
            is_one, method = True, quantizer.quantization_config.quant_method
            if method not in _METHODS:
                raise FormatError(getattr(method, "value", method))
        is_one = is_one or "from_checkpoint" in held
        saved = held.get("saved_scales")
        if saved and saved["was_asked"] and not with_dequantized:
            continue
        if is_quantized(module) or (saved and type(module) is nn.Linear):
            is_one = True
            with torch.inference_mode(False), torch.no_grad():
                found = read(module)
            if found is None:
                checkpoint.kept.append(module)
            else:
                checkpoint.layers[module] = found
    for module in model.modules():
        if module._modules.get("base_layer") in checkpoint.layers:
            parts = [x for name, x in module.named_parameters() if "base_layer." not in name]
            if any(x.dtype == FP8 for x in parts):  # PEFT gives them the base weight's dtype.
                raise FormatError("an adapter rounded to FP8: load the adapter after this call")
    return checkpoint if is_one else None


def check_scales_were_loaded(model: nn.Module) -> None:
    """transformers loads the codes of a method that it does not know as if they were weights."""
    for loaded in model.modules():
        if "_weight_conversions" not in vars(loaded) or vars(loaded).get("hf_quantizer"):
            continue
        for _, described in _descriptions(loaded):
            if isinstance(described, dict) and described.get("quant_method") not in _METHODS:
                name = " ".join(str(described.get(x, "")) for x in ("quant_method", "quant_algo"))
                raise ValueError(
                    f"model's checkpoint is in {name.strip()}, and transformers has dropped its "
                    f"scales. {TAKEN}. For ModelOpt's, import hopkern before from_pretrained"
                )


def _descriptions(model: nn.Module) -> Iterator[tuple[Any, Any]]:
    """Each config in the model that has another library's `quantization_config`, and that."""
    for module in model.modules():
        config = vars(module).get("config")
        described = getattr(config, "quantization_config", None)
        if described is not None and not (isinstance(described, dict) and "hopkern" in described):
            yield config, described


def release(model: Any) -> None:
    """Takes its library's quantizer off a model, unless one of its modules still needs it."""
    if any(map(is_quantized, model.modules())):
        return
    if hook := vars(model).pop("ct_decompress_hook", None):
        hook.remove()
    for name in ("hf_quantizer", "quantization_method", "is_quantized", "_weight_conversions"):
        vars(model).pop(name, None)
    for config, _ in _descriptions(model):
        del config.quantization_config
    if frozen := vars(model).get("_internal_dict"):  # diffusers' config
        kept = {key: x for key, x in frozen.items() if key != "quantization_config"}
        model._internal_dict = type(frozen)(kept)


def _dtype(model: nn.Module) -> torch.dtype:
    """That of the activations, which a layer of FP8 codes does not record."""
    dtypes = [x.dtype for name, x in model.named_parameters() if "scale" not in name]
    return next((x for x in dtypes if x in FLOATS), torch.get_default_dtype())


def _strip(layer: Any) -> None:
    """Leaves an `nn.Linear`, with the hooks that it had."""
    held = vars(layer)
    if type(layer._parameters) is not dict:  # compressed-tensors' cache, on the layer's own device
        held["_parameters"], held["_buffers"] = dict(layer._parameters), dict(layer._buffers)
        held["forward"] = MethodType(held.pop("_original_forward_func"), layer)
    for name in ("forward", "_old_forward"):  # accelerate moves the first to the second
        code = getattr(held.get(name), "__code__", None)
        if getattr(code, "co_name", None) == "quantized_forward":
            held[name] = MethodType(nn.Linear.forward, layer)
    if getattr(held.get("forward"), "__func__", None) is nn.Linear.forward:
        del held["forward"]
    for name in _ATTRIBUTES:
        held.pop(name, None)
    for name in [*layer._parameters, *layer._buffers]:
        if "_scale" in name or name.endswith("_zero_point"):
            delattr(layer, name)
    change_class(layer, nn.Linear)
