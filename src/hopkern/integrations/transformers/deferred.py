"""A tensor that is computed only if someone reads it.

transformers hands masks and cached keys from function to function as whole tensors. Our attention
needs only their descriptions, but a model's own code may read them on the way.
"""

import inspect
import re
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

# What says nothing of the values. The compiler asks for most of it.
_PROPERTIES = [
    x
    for name, x in inspect.getmembers(Tensor, inspect.isgetsetdescriptor)
    if name not in ("T", "mT", "H", "mH", "data", "real", "imag")
]
_METHODS = r"_?is_(?!nonzero)\w+|size|dim|numel|stride|storage_offset|untyped_storage|data_ptr"
_METADATA = (
    *(access for x in _PROPERTIES for access in (x.__get__, x.__set__)),
    *(getattr(Tensor, name) for name in dir(Tensor) if re.fullmatch(_METHODS, name)),
    torch.is_floating_point,
)
_MOVES = (Tensor.to, Tensor.detach, Tensor.contiguous)  # as by offloading and checkpointing


class Source(Protocol):
    def read(self) -> Tensor:
        """The values."""

    def derived(self, result: Tensor) -> Tensor:
        """What to return for `result`, which was computed from the values."""


def defer(source: Source, shape: tuple[int, ...], scalar: Tensor) -> Tensor:
    """A tensor that stands for `source.read()`. `scalar` is its dtype, device and only memory."""
    deferred = scalar.expand(shape).as_subclass(Deferred)
    deferred.scalar = scalar
    return with_source(deferred, source)


def with_source(x: Tensor, source: Source) -> Tensor:
    x.hopkern_source = source  # type: ignore[attr-defined]
    return x


def source_of(x: Tensor | None) -> Any:
    return getattr(x, "hopkern_source", None)


def plain(x: Any) -> Any:
    """x, with values in the place of each deferred tensor."""
    if isinstance(x, Deferred):
        return source_of(x).read().to(x.device, x.dtype)
    return type(x)([plain(each) for each in x]) if type(x) in (list, tuple) else x


class Deferred(Tensor):
    scalar: Tensor | None = None  # None if it holds its values after all.

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _METADATA:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        first = args[0] if args else None
        if isinstance(first, Deferred) and not torch.compiler.is_compiling():
            same = _unchanged(first, func, args[1:], kwargs)
            if same is not None:
                return same
        result = func(*plain(tuple(args)), **{name: plain(x) for name, x in kwargs.items()})
        found = [x for x in (*args, *kwargs.values()) if isinstance(x, Deferred)]
        if found and isinstance(result, Tensor) and not torch.compiler.is_compiling():
            return source_of(found[0]).derived(result)
        return result


def _unchanged(x: Deferred, func: Any, args: Any, kwargs: Any) -> Tensor | None:
    """The result, still deferred, if `func` at most moves x to another device or precision."""
    if func is Tensor.__getitem__:
        parts = args[0] if isinstance(args[0], tuple) else args
        if all(part is Ellipsis or isinstance(part, slice) for part in parts):
            return x if torch.empty(x.shape, device="meta")[args[0]].shape == x.shape else None
    if func not in _MOVES or x.scalar is None:
        return None
    scalar = func(x.scalar, *plain(args), **kwargs)
    return defer(source_of(x), x.shape, scalar) if scalar.is_floating_point() else None
