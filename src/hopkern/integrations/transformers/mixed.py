"""Saving a checkpoint's FP8 layers beside modules that stayed its library's, such as experts."""

from typing import Any

from torch import nn

from hopkern.nn import FP8Linear
from hopkern.nn._fp8_formats import is_quantized


def fit_their_config(model: Any) -> dict[str, FP8Linear]:
    """The layers that the model's quantizer can load again. Its config now leaves out the rest."""
    if getattr(model, "hf_quantizer", None) is None:
        return {}
    config = model.hf_quantizer.quantization_config
    modules = dict(model.named_modules(remove_duplicate=False))
    fitting, others = {}, []
    for name, layer in modules.items():
        if config.quant_method == "fp8" and isinstance(layer, FP8Linear) and _fits(layer, config):
            fitting[name] = layer
        elif type(layer) in (nn.Linear, FP8Linear) and not is_quantized(layer):
            others.append(name)
    for each in (config, model.config.quantization_config):
        if config.quant_method == "fp8":
            patterns = [f"{name}$" for name in others]
            each.modules_to_not_convert = sorted({*(each.modules_to_not_convert or ()), *patterns})
        elif config.quant_method == "compressed-tensors":
            inner = each.quantization_config
            inner.ignore = sorted({*(inner.ignore or ()), *others})
    return fitting


def _fits(layer: FP8Linear, config: Any) -> bool:
    scale = layer.weight_scale_inv if config.weight_block_size else layer.weight_scale
    if scale is None or (not config.weight_block_size and scale.ndim):
        return False
    if config.scale_fmt == "ue8m0" and not (scale.frexp().mantissa == 0.5).all():
        return False
    is_static = layer.input_scale is not None
    return layer.from_checkpoint and is_static == (config.activation_scheme == "static")
