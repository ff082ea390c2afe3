"""A `forward` on the instance, which would go on calling the stock one after the class has changed.

accelerate sets two kinds. Its device hooks keep the bound method in `_old_forward`. Its mixed
precision, which Trainer uses, keeps it in `_original_forward`, and decorates the function itself.

`known` are the stock class's `forward` and the patched class's.
"""

import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from types import MethodType
from typing import Any

from torch import nn

Forward = Callable[..., Any]

# The modules that define the layers of accelerate's mixed precision, and TRL's chunked loss.
_MIXED_PRECISION = ("accelerate.utils.operations", "torch.amp.autocast_mode")
_CHUNKED_LOSS = "trl.trainer.sft_trainer"


def is_overridden(module: nn.Module, known: Sequence[Forward]) -> bool:
    """Whether the instance has been given a forward pass that does more than wrap its class's."""
    forward = vars(module).get("_old_forward", vars(module).get("forward"))
    return not (forward is None or _is_method(forward, known) or _decorator(forward, known))


def changes_logits(module: nn.Module, known: Sequence[Forward]) -> bool:
    """Whether the instance's forward pass may, in a call without labels, by more than rounding."""
    forward = vars(module).get("forward")
    if forward is None:
        return False
    while (forward := getattr(forward, "__func__", forward)) is not None:
        if forward in (*known, *map(inspect.unwrap, known)):
            return False
        # A decorator takes over `__module__`, and keeps its globals.
        origin = getattr(forward, "__globals__", {}).get("__name__", type(forward).__module__)
        if origin == _CHUNKED_LOSS:
            forward = inspect.getclosurevars(forward).nonlocals.get("original_forward")
        else:
            forward = getattr(forward, "__wrapped__", None) if origin in _MIXED_PRECISION else None
    return True


def rebind_methods(module: nn.Module, known: Sequence[Forward]) -> None:
    """Points the methods that the instance keeps at its present class."""
    for name in ("forward", "_old_forward", "_original_forward"):
        if _is_method(vars(module).get(name), known):
            vars(module)[name] = MethodType(type(module).forward, module)


def rebind_decorator(module: nn.Module, known: Sequence[Forward]) -> None:
    """A decorator has no way to change its function but the variable that holds it.

    Copies of a model share the decorator, so this is never undone: the patched `forward` runs the
    stock one for a model that is not patched.
    """
    if found := _decorator(vars(module).get("_old_forward", vars(module).get("forward")), known):
        decorator, variable = found
        decorator.__wrapped__ = variable.cell_contents = type(module).forward


def _is_method(forward: Any, known: Sequence[Forward]) -> bool:
    """accelerate's `unwrap_model` leaves the method without its own library's decorators."""
    return getattr(forward, "__func__", None) in (*known, *map(inspect.unwrap, known))


def _decorator(forward: Any, known: Sequence[Forward]) -> tuple[Any, Any] | None:
    decorator: Any = getattr(forward, "__func__", None)
    while decorator not in known and (inner := getattr(decorator, "__wrapped__", None)):
        for variable in (getattr(decorator, "__closure__", None) or ()) if inner in known else ():
            with suppress(ValueError):  # It may be unset.
                if variable.cell_contents is inner:
                    return decorator, variable
        decorator = inner
    return None
