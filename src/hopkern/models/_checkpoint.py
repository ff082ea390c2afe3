"""`patch`'s part for a model from an FP8 checkpoint, of any architecture."""

from collections.abc import Callable
from typing import NamedTuple

from torch import nn

from hopkern.nn._fp8_checkpoint import TAKEN, check_scales_were_loaded, find_checkpoint
from hopkern.nn._fp8_formats import FormatError
from hopkern.nn._fp8_share import report_share
from hopkern.nn._quantize import saved_with_adapter


class Move(NamedTuple):
    """The FP8 layers' part of `patch`'s report, and the function that changes them."""

    changes: dict[str, str]
    fallbacks: dict[str, str]
    run: Callable[[], None] = lambda: None


def plan_move(model: nn.Module, *, has_family: bool, keep_linears: bool) -> Move | None:
    """None if the model has no layer from an FP8 checkpoint that the kernels take.

    A model of a family may have been dequantized in order to be trained.
    """
    check_scales_were_loaded(model)
    if keep_linears:
        return None
    try:
        checkpoint = find_checkpoint(model, with_dequantized=not has_family)
    except FormatError as error:
        if has_family and "bitsandbytes" in str(error):  # QLoRA's recipes run on its layers.
            return None
        advice = ". Pass keep_linears=True to patch its other modules" * has_family
        raise ValueError(f"cannot patch a model that has {error}. {TAKEN}{advice}") from None
    modules = dict(model.named_modules())
    if checkpoint is None or not any(map(checkpoint.was_fp8, modules.values())):
        return None

    in_16_bits = {x for name, module in modules.items() for x in saved_with_adapter(name, module)}
    changes, fallbacks = {}, {}
    for name, module in modules.items():
        found = checkpoint.layers.get(module)
        if module in checkpoint.kept:
            fallbacks[name] = "it is not an nn.Linear"
        elif found is None or not checkpoint.was_fp8(module):
            continue
        elif found.codes is None:
            fallbacks[name] = "its weight has changed since it was loaded"
        elif module in in_16_bits:
            fallbacks[name] = "it is saved with an adapter"
        else:
            changes[name] = "FP8 linear" + ", now with FP8 input too" * found.is_weight_only
    if not checkpoint.layers:
        return Move(changes, fallbacks)
    report_share(model, {modules[name] for name in changes})
    return Move(changes, fallbacks, lambda: checkpoint.move(in_16_bits))
