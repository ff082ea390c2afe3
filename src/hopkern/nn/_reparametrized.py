"""Pruning, and the hook forms of `weight_norm` and `spectral_norm`.

Each keeps `weight` as a plain attribute that a hook computes before every call. Between calls it is
stale: a load, an optimizer's step or `to` does not reach it.
"""

import copy
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.nn.utils import prune
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm


def _hooks(layer: nn.Module) -> list[tuple[Any, str, Callable[[Any, str], Any]]]:
    """Each hook, the name of what it computes, and the function that removes it."""
    found: list[tuple[Any, str, Callable[[Any, str], Any]]] = []
    for hook in layer._forward_pre_hooks.values():
        if isinstance(hook, prune.BasePruningMethod):
            found.append((hook, hook._tensor_name, prune.remove))
        elif isinstance(hook, WeightNorm):
            found.append((hook, hook.name, nn.utils.remove_weight_norm))
        elif isinstance(hook, SpectralNorm):
            found.append((hook, hook.name, nn.utils.remove_spectral_norm))
    # One hook's result may be another's source, as "weight_v" is: that one goes first.
    return sorted(found, key=lambda entry: -len(entry[1]))


def recomputed_names(layer: nn.Module) -> list[str]:
    return [name for _, name, _ in _hooks(layer)]


def current_tensors(layer: nn.Linear) -> tuple[Tensor, Tensor | None]:
    """The weight and bias that the next call in evaluation mode would use."""
    if hooks := _hooks(layer):
        layer = copy.copy(layer)
        layer.training = False
        for hook, _, _ in hooks:
            hook(layer, ())
    return layer.weight, layer.bias


def make_permanent(layer: nn.Module) -> None:
    for _, name, remove in _hooks(layer):
        remove(layer, name)
