"""Converts a model's linear layers to FP8."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from contextvars import ContextVar
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn

from hopkern.nn._fp8_checkpoint import TAKEN, Checkpoint, check_scales_were_loaded, find_checkpoint
from hopkern.nn._fp8_formats import FLOATS, FormatError, Stored
from hopkern.nn._fp8_linear import FP8Linear, become_fp8, check_scheme
from hopkern.nn._fp8_share import matrices, report_share
from hopkern.nn._in_place import disable_fast_paths
from hopkern.nn._reparametrized import current_tensors, make_permanent, recomputed_names
from hopkern.ops.linear.reference import quantize_weight, scale_for, weight_scheme

CALIBRATING = ContextVar("hopkern.calibrating", default=False)


class QuantizeReport(list[str]):
    """The names of the layers that `quantize` converted."""

    #: Each other module that holds a matrix, and why it was not converted.
    left: dict[str, str]
    #: The part of the model's matrix elements that is in `FP8Linear` layers.
    share: float

    def __repr__(self) -> str:
        return "\n".join([f"FP8: {_some(self)}, {self.share:.1%} of the weights", *_why(self.left)])


def quantize(
    model: nn.Module,
    *,
    scheme: str | None = None,
    calibration: Iterable[Any] | None = None,
    skip: str | Iterable[str] = (),
) -> QuantizeReport:
    """Turns `model`'s `nn.Linear` layers into `FP8Linear`, in place, and returns their names.

    Weights get one scale per "tensor", per "channel" (the default) or per 128x128 "block". Input
    scales are found at each call, or fixed now from `calibration`: batches that are a tensor, a
    tuple of arguments or a mapping of keywords for `model`. `skip` holds patterns such as "lm_head"
    or "*.mlp.*". Print the result, or read its `left`, to see what was not converted and why.

    In a model from an FP8 checkpoint, the FP8 layers keep their values and scales, and the others
    their 16 bits.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
    if scheme is not None:
        check_scheme(scheme)
    check_scales_were_loaded(model)
    try:
        checkpoint = find_checkpoint(model)
    except FormatError as error:
        raise ValueError(f"cannot quantize a model that has {error}. {TAKEN}") from None
    layers, left = _choose(model, [skip] if isinstance(skip, str) else list(skip), checkpoint)
    stored = checkpoint.layers if checkpoint else {}
    plain = {
        name: layer
        for name, layer in layers.items()
        if not isinstance(layer, FP8Linear) and stored.get(layer, Stored()).codes is None
    }
    if not plain:
        _check_unused(layers, stored, scheme, calibration)
    scales = {} if calibration is None else _calibrate(model, plain, calibration)
    # All that can fail comes before the first change.
    quantized = {}
    for layer in dict.fromkeys(plain.values()):
        weight, _ = current_tensors(layer)
        quantized[layer] = *quantize_weight(weight.detach(), scheme or "channel"), weight.dtype
    report = QuantizeReport(layers)
    report.left, report.share = left, report_share(model, set(layers.values()))

    if checkpoint and stored:
        checkpoint.move(in_16_bits=stored.keys() - layers.values())
    for layer, (codes, scale, dtype) in quantized.items():
        make_permanent(layer)
        become_fp8(layer, codes, scale, scales.get(layer), dtype)
    disable_fast_paths(model)
    return report


def _check_unused(
    layers: dict[str, Any], stored: dict[nn.Module, Stored], scheme: str | None, calibration: Any
) -> None:
    """Refuses the arguments that could change nothing, since each layer has its scales."""
    if calibration is not None:
        raise ValueError("calibration must be None for an FP8 checkpoint, which has its own scales")
    for name, layer in layers.items():
        scale = stored[layer].scale if layer in stored else layer._scale()
        own = weight_scheme(layer.out_features, layer.in_features, scale.shape)
        if scheme not in (None, own) and not (scheme == "tensor" and scale.min() == scale.max()):
            raise ValueError(f"scheme must be None or {name}'s own, {own!r}, got {scheme!r}")


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def _why(left: dict[str, str]) -> list[str]:
    groups = defaultdict(list)
    for name, reason in left.items():
        groups[reason].append(name or "model")
    return [f"left, since it {reason}: {_some(names)}" for reason, names in groups.items()]


def _choose(
    model: nn.Module, skip: list[str], checkpoint: Checkpoint | None
) -> tuple[dict[str, nn.Linear], dict[str, str]]:
    """The layers to convert, and the reason for each other module with a matrix."""
    if isinstance(model, nn.Linear):
        raise ValueError("model must hold layers, got one nn.Linear: use FP8Linear.from_linear")
    modules = dict(model.named_modules(remove_duplicate=False))
    reasons = dict.fromkeys(_tied(model), "is tied to another module")
    stored = checkpoint.layers if checkpoint else {}
    if checkpoint:
        was_fp8 = [x for x in modules.values() if checkpoint.was_fp8(x)]
        reasons = dict.fromkeys(modules.values(), "is not in FP8 in the checkpoint")
        reasons |= dict.fromkeys(checkpoint.kept, "is not an nn.Linear")
        reasons |= dict.fromkeys(was_fp8, "")
    for name, module in modules.items():
        reasons |= dict.fromkeys(saved_with_adapter(name, module), "is saved with an adapter")
    for pattern in skip:
        matches = [module for name, module in modules.items() if fnmatchcase(name, pattern)]
        if not matches:
            raise ValueError(f"each pattern in skip must match a module's name, got {pattern!r}")
        reasons |= {child: "is in skip" for module in matches for child in module.modules()}

    layers: dict[str, nn.Linear] = {}
    left = {}
    for name, module in modules.items():
        if isinstance(module, FP8Linear):
            if module.from_checkpoint and not reasons.get(module):
                layers[name] = module
        elif isinstance(module, nn.Linear):
            if reason := reasons.get(module) or (module not in stored and _obstacle(module)):
                left[name] = reason
            else:
                layers[name] = module
        elif matrices(module):
            left[name] = "is not an nn.Linear"
    if not layers:
        message = "model must have an nn.Linear that is neither skipped nor tied, got none"
        raise ValueError("\n".join([message, *_why(left)]))
    return layers, left


def _tied(model: nn.Module) -> list[nn.Module]:
    held = {module: set(module.parameters(recurse=False)) for module in model.modules()}
    holders = Counter(parameter for parameters in held.values() for parameter in parameters)
    # transformers ties these again whenever it loads or resizes the model.
    declared = getattr(model, "all_tied_weights_keys", {})
    names = {*declared, *declared.values()}
    holders.update(p for name, p in model.named_parameters(remove_duplicate=False) if name in names)
    return [module for module in held if any(holders[p] > 1 for p in held[module])]


def saved_with_adapter(name: str, module: Any) -> list[nn.Module]:
    """If `module` is one of PEFT's, its parts that an adapter's file may hold."""
    if type(module).__name__ in ("PrefixEncoder", "PromptEncoder", "XLoraClassifier"):
        return list(module.modules())
    parts = getattr(type(module), "adapter_layer_names", None)
    if not isinstance(parts, tuple):
        return []
    # The last kind parametrizes its layer's weight at every call.
    whole = (
        name.endswith("lm_head") or "modules_to_save" in parts or hasattr(module, "parameter_name")
    )
    children = [child for part, child in module.named_children() if whole or part in parts]
    return [layer for child in children for layer in child.modules()]


def _obstacle(layer: nn.Linear) -> str | None:
    if nn.utils.parametrize.is_parametrized(layer):
        return "is parametrized"
    if type(layer) is not nn.Linear:
        return "is a subclass of nn.Linear"
    if getattr(getattr(layer, "_hf_hook", None), "offload", False):
        return "is offloaded"
    if "weight" not in layer._parameters and "weight" not in recomputed_names(layer):
        return "has a weight that is not a parameter"
    if type(layer.weight) not in (nn.Parameter, Tensor):
        return f"has a weight of type {type(layer.weight).__name__}"
    if layer.weight.dtype not in FLOATS or layer.weight.dim() != 2:
        return "has a weight that is not a bf16, fp16 or fp32 matrix"
    return None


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
    token = CALIBRATING.set(True)
    try:
        model.eval()
        with torch.no_grad():
            for batch in batches:
                _call(model, batch)
    finally:
        CALIBRATING.reset(token)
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
