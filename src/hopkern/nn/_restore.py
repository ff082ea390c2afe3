"""Finds FP8 layers, DyT and Derf in a checkpoint that is being loaded into the plain model."""

from collections.abc import Collection, Mapping

import torch
from torch import Tensor, nn

from hopkern.nn._convert_norms import become, find_form, looks_like_norm, replacement
from hopkern.nn._dyt import Derf, DyT
from hopkern.nn._fp8_linear import INPUT_SCALE_KEYS, WEIGHT_SCALE_KEYS, FP8Linear, become_fp8
from hopkern.nn._in_place import disable_fast_paths
from hopkern.nn._reparametrized import make_permanent
from hopkern.ops.linear.reference import FP8

ADDED = (*WEIGHT_SCALE_KEYS, *INPUT_SCALE_KEYS, "alpha", "shift")  # What plain modules lack.


def is_converted(module: nn.Module) -> bool:
    return isinstance(module, FP8Linear | DyT | Derf)


def saved_as_converted(model: nn.Module, keys: Collection[str]) -> dict[str, nn.Module]:
    """The plain modules of `model` for which `keys` has a scale or an `alpha`."""

    def lacks(name: str, module: nn.Module, parts: Collection[str]) -> bool:
        return any(f"{name}.{part}" in keys and not hasattr(module, part) for part in parts)

    return {
        name: module
        for name, module in model.named_modules(remove_duplicate=False)
        if (isinstance(module, nn.Linear) and lacks(name, module, WEIGHT_SCALE_KEYS))
        or (lacks(name, module, ["alpha"]) and looks_like_norm(module))
    }


def restore(model: nn.Module, state: Mapping[str, Tensor]) -> None:
    """Converts and loads the modules that `state` holds as FP8 layers, DyT or Derf."""
    for name, module in saved_as_converted(model, state).items():
        keys = {part: f"{name}.{part}" for part in ("weight", "bias", *ADDED)}
        saved = {part: state[key] for part, key in keys.items() if key in state}
        if isinstance(module, nn.Linear) and getattr(saved.get("weight"), "dtype", None) != FP8:
            continue  # The scale is some other tool's.
        if any(parameter.is_meta for parameter in module.parameters()):
            raise ValueError(f"cannot load {name} offloaded: give the model more memory")
        if not isinstance(module, nn.Linear):
            _become_dyt(model, name, module, saved)
        elif not isinstance(module, FP8Linear):
            make_permanent(module)
            codes = torch.empty_like(module.weight, dtype=FP8)
            scale = codes.new_empty((), dtype=torch.float32)
            become_fp8(module, codes, scale, None, module.weight.dtype)
        module.load_state_dict(saved, strict=False)  # A file names a shared tensor once.
        disable_fast_paths(model)


def _become_dyt(model: nn.Module, name: str, norm: nn.Module, saved: dict[str, Tensor]) -> None:
    if is_converted(norm):
        return
    if (form := find_form(norm)) is None:
        raise ValueError(f"cannot load {name}: it was DyT or Derf, and is not a plain norm here")
    like = next((p for p in model.parameters() if p.is_floating_point()), saved["alpha"])
    new = replacement(norm, form, like, Derf if "shift" in saved else DyT, 0.5, {})
    for part in (
        "weight",
        "bias",
    ):  # A module that was swapped by hand may have more than the norm.
        if part in saved and new._parameters.get(part) is None:
            setattr(new, part, nn.Parameter(new.get_parameter("alpha").new_empty(form.shape)))
    become(norm, new)
