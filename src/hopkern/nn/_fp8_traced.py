"""An FP8 layer's `weight` in `torch.compile` and `torch.export`, where it cannot refer to a module.

A write could not reach the layer, so these and their views refuse it.
"""

import re
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_leaves, tree_map_only

from hopkern.nn._fp8_weight import dequantize, linear_arguments, written
from hopkern.ops.linear import fp8_linear

NO_WRITES = (
    "compiled or exported code cannot write to an FP8 weight: run the model eagerly once first, or "
    "name this layer in quantize's skip"
)


class _ReadOnly(Tensor):
    @property
    def data(self) -> Tensor:
        return self

    @data.setter
    def data(self, value: Tensor) -> None:
        raise RuntimeError(NO_WRITES)


def _layout(x: Tensor) -> dict[str, Any]:
    place = {"strides": x.stride(), "storage_offset": x.storage_offset(), "device": x.device}
    return {"size": x.shape, **place}


class TracedFP8Weight(_ReadOnly):
    """`F.linear` runs in FP8, and any other function gets the dequantized matrix.

    In a view, `codes` is that view of the dequantized matrix, and there is no scale.
    """

    def __new__(cls, codes: Tensor, scale: Tensor | None, dtype: torch.dtype) -> Self:
        if scale is None:
            return Tensor._make_wrapper_subclass(cls, **_layout(codes), dtype=dtype)
        return Tensor._make_wrapper_subclass(cls, codes.shape, dtype=dtype, device=codes.device)

    def __init__(self, codes: Tensor, scale: Tensor | None, dtype: torch.dtype) -> None:
        self.codes, self.scale, self.reads_as = codes, scale, dtype

    def __tensor_flatten__(self) -> tuple[list[str], torch.dtype]:
        return ["codes"] if self.scale is None else ["codes", "scale"], self.reads_as

    @staticmethod
    def __tensor_unflatten__(parts: dict[str, Tensor], dtype: torch.dtype, *layout: Any) -> Tensor:
        return TracedFP8Weight(parts["codes"], parts.get("scale"), dtype)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"TracedFP8Weight({list(self.codes.shape)})"

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is functional.linear:
            x, weight, bias = linear_arguments(*args, **kwargs)
            if isinstance(weight, cls) and weight.scale is not None:
                return fp8_linear(x, weight.codes, weight.scale, bias=bias)
        if func is Tensor.__setitem__ and isinstance(args[0], cls):
            raise RuntimeError(NO_WRITES)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if any(isinstance(tensor, cls) for tensor in written(func, args, kwargs or {})):
            raise RuntimeError(NO_WRITES)
        if func in (torch.ops.aten.detach.default, torch.ops.aten.alias.default):
            return cls(args[0].codes, args[0].scale, args[0].reads_as)
        is_view = func.is_view and isinstance(args[0], cls)
        # In inference mode, `to` and `reshape` arrive whole, and may or may not copy.
        if is_view and (result := func.decompose(*args, **kwargs or {})) is not NotImplemented:
            return result
        args, kwargs = tree_map_only(cls, _plain, (args, kwargs or {}))
        result = func(*args, **kwargs)
        return tree_map_only(Tensor, lambda x: cls(x, None, x.dtype), result) if is_view else result


def _plain(weight: TracedFP8Weight) -> Tensor:
    if weight.scale is None:
        return weight.codes
    return dequantize(weight.codes, weight.scale, weight.reads_as)


class ExportedFP8Weight(_ReadOnly):
    """`export` traces no subclass that is made in a forward pass, so it only sees `matrix`."""

    matrix: Tensor

    def __new__(cls, matrix: Tensor) -> Self:
        self: Self = Tensor._make_wrapper_subclass(cls, **_layout(matrix), dtype=matrix.dtype)
        self.matrix = matrix
        return self

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        held = [x.matrix for x in tree_leaves((args, kwargs)) if isinstance(x, cls)]
        versions = [x._version for x in held]
        # These count no writes to a fake tensor.
        is_bulk_write = re.match(r"_foreach_\w+_\b", getattr(func, "__name__", ""))
        if is_bulk_write and any(isinstance(x, cls) for x in args[0]):
            raise RuntimeError(NO_WRITES)
        args, kwargs = tree_map_only(cls, lambda x: x.matrix, (args, kwargs or {}))
        result = func(*args, **kwargs)
        if versions != [x._version for x in held]:
            raise RuntimeError(NO_WRITES)

        def guarded(x: Tensor) -> Tensor:
            is_view = any(x.untyped_storage() is each.untyped_storage() for each in held)
            return cls(x) if is_view else x

        return tree_map_only(Tensor, guarded, result)

    __torch_dispatch__ = __torch_function__  # type: ignore[assignment]
