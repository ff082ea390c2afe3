"""An FP8 layer's `weight` inside `torch.compile`, where a tensor cannot refer to a module."""

from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from hopkern.nn._fp8_weight import dequantize, linear_arguments, written
from hopkern.ops.fp8_linear import fp8_linear

_NO_WRITES = (
    "compiled code cannot write to an FP8 weight: run the model once before compiling it, or name "
    "this layer in quantize's skip"
)


class TracedFP8Weight(Tensor):
    """`F.linear` runs in FP8, and any other function gets the dequantized matrix."""

    def __new__(cls, codes: Tensor, scale: Tensor, dtype: torch.dtype) -> Self:
        return Tensor._make_wrapper_subclass(cls, codes.shape, dtype=dtype, device=codes.device)

    def __init__(self, codes: Tensor, scale: Tensor, dtype: torch.dtype) -> None:
        self.codes, self.scale, self.reads_as = codes, scale, dtype

    def __tensor_flatten__(self) -> tuple[list[str], torch.dtype]:
        return ["codes", "scale"], self.reads_as

    @staticmethod
    def __tensor_unflatten__(parts: dict[str, Tensor], dtype: torch.dtype, *layout: Any) -> Tensor:
        return TracedFP8Weight(parts["codes"], parts["scale"], dtype)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"TracedFP8Weight({list(self.codes.shape)})"

    @property
    def data(self) -> Tensor:
        return self

    @data.setter
    def data(self, value: Tensor) -> None:
        raise RuntimeError(_NO_WRITES)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is functional.linear:
            x, weight, bias = linear_arguments(*args, **kwargs)
            if isinstance(weight, cls):
                return fp8_linear(x, weight.codes, weight.scale, bias=bias)
        if func is Tensor.__setitem__ and isinstance(args[0], cls):  # which writes to a view
            raise RuntimeError(_NO_WRITES)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if any(isinstance(tensor, cls) for tensor in written(func, args, kwargs or {})):
            raise RuntimeError(_NO_WRITES)
        if func in (torch.ops.aten.detach.default, torch.ops.aten.alias.default):
            return cls(args[0].codes, args[0].scale, args[0].reads_as)
        args, kwargs = tree_map_only(cls, _plain, (args, kwargs or {}))
        return func(*args, **kwargs)


def _plain(weight: TracedFP8Weight) -> Tensor:
    return dequantize(weight.codes, weight.scale, weight.reads_as)
