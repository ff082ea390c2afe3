"""How one module's forward pass is replaced, and put back.

A module is patched by moving it to a subclass of its own class. Its parameters, children and
hooks stay where they are, other instances are unaffected, and PyTorch's compiler sees a plain
method.

A pickle of a patched model names `_allocate` and each `Replacement`, so none of them may move.
"""

import functools
import inspect
import warnings
from typing import Any, ClassVar, NamedTuple, SupportsIndex, cast

import torch
from torch import nn

from hopkern._runtime.backend import FallbackWarning
from hopkern.models import _wrappers
from hopkern.nn._quantize import CALIBRATING


class Obstacle(NamedTuple):
    """Why a module runs its stock code."""

    cause: str  # a clause, or if there is a part, its predicate
    part: nn.Module | None = None

    def describe(self, owner: nn.Module) -> str:
        if self.part is None:
            return self.cause
        name = next((name for name, each in owner.named_modules() if each is self.part), "")
        return f"{name or type(self.part).__name__} {self.cause}"


class Replacement(nn.Module):
    """A forward pass for another library's module. `super().forward` is the stock one."""

    #: Name of the class whose forward pass this replaces.
    replaces: ClassVar[str]
    #: What the report calls the change.
    change: ClassVar[str]
    #: Attributes of the module that this forward pass reads.
    needs: ClassVar[tuple[str, ...]] = ()
    #: Whether `patch` may go on without it, where other code has replaced the forward pass.
    is_optional: ClassVar[bool] = False

    # The module's name, and the causes that its model has warned of. Older pickles have neither.
    _hopkern: tuple[str, set[str]] = ("", set())

    def adopt(self) -> None:
        """Takes over the stock module's state, as it is patched or unpickled.

        What it adds to the instance has a name that begins with `_hopkern`.
        """

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self.adopt()

    def obstacle(self) -> Obstacle | None:
        """What would keep a training call on the stock code, as the module stands."""
        return None

    def fall_back(self, obstacle: Obstacle) -> None:
        """Warns, once for each cause in a model."""
        if torch.compiler.is_compiling():  # A warning would break the graph.
            return
        if CALIBRATING.get():  # The hooks are hopkern's own, and will go.
            return
        name, warned = self._hopkern
        if obstacle.cause not in warned:
            subject = f"the {self.change} of {name or type(self).__name__}"
            message = f"hopkern: {subject} is not in use, because {obstacle.describe(self)}"
            warnings.warn(message, FallbackWarning, stacklevel=2)
            warned.add(obstacle.cause)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        # The patched class has no importable name, so a copy is rebuilt from its two bases.
        return _allocate, type(self).__bases__, self.__getstate__()  # type: ignore[no-untyped-call]


@functools.cache
def _patched_class(replacement: Any, stock: Any) -> type[Replacement]:
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        # A wrapper may hold on to this function after `unpatch`.
        owner = replacement if isinstance(self, replacement) else stock
        return owner.forward(self, *args, **kwargs)

    # Trainer and `generate` choose their arguments by it. With `functools.wraps`, accelerate's
    # `unwrap_model` would strip this function too.
    forward.__signature__ = inspect.signature(stock.forward)  # type: ignore[attr-defined]
    forward.__doc__ = stock.forward.__doc__
    # transformers, accelerate and FSDP look classes up by name, so the name is kept.
    names = {"__module__": stock.__module__, "__qualname__": stock.__qualname__}
    members = {"forward": forward, "_hopkern_stock": stock}
    return type(stock.__name__, (replacement, stock), names | members)


def _allocate(replacement: type, stock: type) -> Replacement:
    return object.__new__(_patched_class(replacement, stock))


def forward_owner(module: nn.Module) -> type[nn.Module]:
    """The class that defines the module's forward pass, or with none, the module's own.

    That is never a subclass that FSDP2 or a parametrization made, although transformers gives each
    subclass of a layer a `forward`.
    """
    owners = [base for base in type(module).__mro__ if "forward" in vars(base)]
    if owners == [nn.Module]:
        owners = [*type(module).__mro__[: type(module).__mro__.index(nn.Module) + 1]]
    return next((base for base in owners if not base.__module__.startswith("torch.")), owners[0])


def stock_class(module: nn.Module) -> type:
    """The class that the module has when it is not patched."""
    stock: type = vars(type(module)).get("_hopkern_stock", type(module))
    return stock


def can_revert(module: Replacement) -> bool:
    """False once another library, such as FSDP2, has subclassed the patched class."""
    return "_hopkern_stock" in vars(type(module))


def is_overridden(module: nn.Module, replacement: type[Replacement]) -> bool:
    """Whether other code has given the instance a forward pass that would not reach ours."""
    return _wrappers.is_overridden(module, _forwards(replacement, type(module)))


def apply(module: nn.Module, replacement: type[Replacement], name: str, warned: set[str]) -> None:
    bases: tuple[type, type] = (replacement, type(module))
    module.__class__ = _patched_class(*bases)
    vars(module)["_hopkern"] = name, warned
    cast(Replacement, module).adopt()
    _wrappers.rebind_methods(module, _forwards(*bases))
    _wrappers.rebind_decorator(module, _forwards(*bases))


def revert(module: Replacement) -> None:
    replacement, stock = type(module).__bases__
    module.__class__ = stock
    for name in [name for name in vars(module) if name.startswith("_hopkern")]:
        del vars(module)[name]
    _wrappers.rebind_methods(module, _forwards(replacement, stock))


def _forwards(replacement: type, stock: Any) -> tuple[_wrappers.Forward, ...]:
    return stock.forward, _patched_class(replacement, stock).forward
