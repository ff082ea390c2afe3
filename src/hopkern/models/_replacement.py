"""How one module's forward pass is replaced, and put back.

A module is patched by moving it to a subclass of its own class. Its parameters, children and
hooks stay where they are, other instances are unaffected, and PyTorch's compiler sees a plain
method.
"""

import functools
import inspect
from types import MethodType
from typing import Any, ClassVar, SupportsIndex

from torch import nn


class Replacement(nn.Module):
    """A forward pass for another library's module. `super().forward` is the stock one."""

    #: Name of the class whose forward pass this replaces.
    replaces: ClassVar[str]
    #: What the report calls the change.
    change: ClassVar[str]
    #: Attributes of the module that this forward pass reads.
    needs: ClassVar[tuple[str, ...]] = ()
    #: Other attributes that the stock forward pass may read without doing anything that ours omits.
    knows: ClassVar[tuple[str, ...]] = ()
    #: Classes of submodules that this forward pass may compute without calling, and their `needs`.
    inlines: ClassVar[dict[type, tuple[str, ...]]] = {}

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        # The patched class has no importable name, so a copy is rebuilt from its two bases.
        return _allocate, type(self).__bases__, self.__getstate__()  # type: ignore[no-untyped-call]


@functools.cache
def _patched_class(replacement: type, stock: type) -> type[Replacement]:
    # transformers, accelerate and FSDP look classes up by name, so the name is kept.
    names = {"__module__": stock.__module__, "__qualname__": stock.__qualname__}
    return type(stock.__name__, (replacement, stock), names)


def _allocate(replacement: type, stock: type) -> Replacement:
    return object.__new__(_patched_class(replacement, stock))


def forward_owner(module: nn.Module) -> type[nn.Module]:
    """The class that defines the module's forward pass."""
    return next(base for base in type(module).__mro__ if "forward" in vars(base))


def stock_class(module: nn.Module) -> type:
    """The class that the module has when it is not patched."""
    kind = type(module)
    return kind.__bases__[1] if isinstance(module, Replacement) and can_revert(module) else kind


def misfit(module: nn.Module, replacement: type[Replacement]) -> str | None:
    """Why `replacement` would not compute what the module does, or None if it fits."""
    if reason := _unknown_code(module, replacement.needs, replacement.knows):
        return reason
    for name, part in module.named_modules() if replacement.inlines else ():
        needs = replacement.inlines.get(type(part))
        if needs and (reason := _unknown_code(part, needs, ())):
            return f"in {name}, {reason}"
    stock = inspect.unwrap(type(module).forward)
    theirs = list(inspect.signature(stock).parameters)
    ours = list(inspect.signature(replacement.forward).parameters)
    if theirs != ours[: len(theirs)]:
        return f"its forward pass takes ({', '.join(theirs[1:])}), not ({', '.join(ours[1:])})"
    return None


def _unknown_code(module: nn.Module, needs: tuple[str, ...], knows: tuple[str, ...]) -> str | None:
    if missing := [name for name in needs if not hasattr(module, name)]:
        return f"it has no attribute {missing[0]!r}"
    stock = inspect.unwrap(type(module).forward)
    state = {*vars(module), *module._modules, *module._parameters, *module._buffers}
    known = {"training", *needs, *knows}
    if unknown := sorted(state.intersection(stock.__code__.co_names) - known):
        return f"its forward pass uses {unknown[0]!r}, which hopkern's does not"
    return None


def is_overridden(module: nn.Module) -> bool:
    """Whether the instance has been given a forward pass that is not its class's."""
    forward = vars(module).get("_old_forward", vars(module).get("forward"))
    return forward is not None and getattr(forward, "__func__", None) is not type(module).forward


def _move(module: nn.Module, target: type[nn.Module]) -> None:
    previous = type(module).forward
    module.__class__ = target
    # accelerate's device hooks keep the bound method on the instance.
    for name in ("forward", "_old_forward"):
        if getattr(vars(module).get(name), "__func__", None) is previous:
            vars(module)[name] = MethodType(target.forward, module)


def apply(module: nn.Module, replacement: type[Replacement]) -> None:
    bases: tuple[type, type] = (replacement, type(module))
    _move(module, _patched_class(*bases))


def can_revert(module: Replacement) -> bool:
    """False once another library, such as FSDP2, has subclassed the patched class."""
    return Replacement in type(module).__bases__[0].__bases__


def revert(module: Replacement) -> None:
    _move(module, type(module).__bases__[1])
