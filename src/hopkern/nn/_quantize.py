"""Converts a model's linear layers to FP8."""

import math
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn

from hopkern.nn._fp8_linear import FP8Linear, check_scheme
from hopkern.reference.fp8_linear import scale_for


def quantize(
    model: nn.Module,
    *,
    scheme: str = "channel",
    calibration: Iterable[Any] | None = None,
    skip: str | Iterable[str] = (),
) -> list[str]:
    """Replaces `model`'s `nn.Linear` layers with `FP8Linear`, in place, and returns their names.

    Weights get one scale per "tensor", per "channel" or per 128x128 "block". Input scales are found
    at each call, or fixed now from `calibration`: batches that are a tensor, a tuple of arguments
    or a mapping of keywords for `model`. `skip` holds patterns such as "lm_head" or "*.mlp.*".
    Subclasses of `nn.Linear`, and layers that share their weight with another, stay as they are.
    """
    check_scheme(scheme)
    layers = _convertible_layers(model, [skip] if isinstance(skip, str) else list(skip))
    scales = {} if calibration is None else _calibrate(model, layers, calibration)
    converted = {
        layer: FP8Linear.from_linear(layer, scheme=scheme, input_scale=scales.get(layer))
        for layer in dict.fromkeys(layers.values())
    }
    for name, layer in layers.items():
        model.set_submodule(name, converted[layer])
    _disable_fast_paths(model)
    return list(layers)


def _convertible_layers(model: nn.Module, skip: list[str]) -> dict[str, nn.Linear]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
    if isinstance(model, nn.Linear):
        raise ValueError("model must hold layers, got one nn.Linear: use FP8Linear.from_linear")
    modules = dict(model.named_modules(remove_duplicate=False))
    excluded: set[nn.Module] = set()
    for pattern in skip:
        matches = [module for name, module in modules.items() if fnmatchcase(name, pattern)]
        if not matches:
            raise ValueError(f"each pattern in skip must match a module's name, got {pattern!r}")
        excluded.update(child for module in matches for child in module.modules())

    owners: dict[int, nn.Module] = {}
    for module in model.modules():
        for parameter in module.parameters(recurse=False):
            owner = owners.setdefault(id(parameter), module)
            if owner is not module:
                excluded.update((owner, module))

    layers = {
        name: module
        for name, module in modules.items()
        if type(module) is nn.Linear and module not in excluded
    }
    if not layers:
        raise ValueError("model must have an nn.Linear that is neither skipped nor tied, got none")
    return layers


def _calibrate(
    model: nn.Module, layers: dict[str, nn.Linear], batches: Iterable[Any]
) -> dict[nn.Module, Tensor]:
    """The input scale of each layer that saw a value other than zero."""
    if isinstance(batches, Tensor | Mapping):
        raise TypeError("calibration must be an iterable of batches, got one batch: use [batch]")
    largest: dict[nn.Module, Tensor] = {}

    def record(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        x = args[0] if args else kwargs["input"]
        if x.numel() > 0:
            amax = x.abs().amax().float()
            largest[layer] = torch.maximum(largest.get(layer, amax), amax)

    hooks = [layer.register_forward_pre_hook(record, with_kwargs=True) for layer in layers.values()]
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
        with torch.no_grad():
            for batch in batches:
                _call(model, batch)
    finally:
        for hook in hooks:
            hook.remove()
        for module, training in modes.items():
            module.training = training

    if not largest:
        raise ValueError("calibration must have a batch that reaches a linear layer, got none")
    for name, layer in layers.items():
        if layer in largest and not math.isfinite(amax := largest[layer].item()):
            raise ValueError(f"calibration must give {name} a finite input, got {amax}")
    return {layer: scale_for(amax) for layer, amax in largest.items() if amax > 0}


def _call(model: nn.Module, batch: Any) -> None:
    if isinstance(batch, Mapping):
        model(**batch)
    elif isinstance(batch, tuple | list):
        model(*batch)
    else:
        model(batch)


def _disable_fast_paths(model: nn.Module) -> None:
    """PyTorch's encoder has fast paths that read its linear layers' weights directly."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoderLayer):
            module.activation_relu_or_gelu = 0
        elif isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False
