"""What other code gets when it reads an FP8 layer's `weight`: the matrix, and never bare codes.

Models cast their input to a weight's dtype, multiply by it themselves, and merge adapters into it.
"""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._pytree import tree_leaves, tree_map_only

from hopkern.ops.linear import fp8_linear
from hopkern.ops.linear.reference import BLOCK, weight_scheme

# These go to a tensor's memory without passing through the dispatcher.
_NEED_MEMORY = {"numpy", "tolist", "__array__", "__deepcopy__", "__reduce_ex__", "__repr__"}


def spread(scale: Tensor, shape: torch.Size) -> Tensor:
    """A weight's scales, such that they broadcast over a matrix of its shape."""
    rows, columns = shape
    if weight_scheme(rows, columns, scale.shape) == "block":
        return scale.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)[:rows, :columns]
    return scale.reshape(-1, 1)


def dequantize(codes: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    return (codes.float() * spread(scale, codes.shape)).to(dtype).contiguous()


def linear_arguments(input: Tensor, weight: Any, bias: Any = None) -> tuple[Tensor, Any, Any]:
    return input, weight, bias


def written(operator: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that a call changes."""
    schema = operator._schema.arguments
    given = dict(zip((each.name for each in schema), args, strict=False)) | kwargs
    return tree_leaves(
        [given.get(x.name) for x in schema if x.alias_info and x.alias_info.is_write]
    )


class FP8Weight(Tensor):
    """A layer's matrix or a view of it, with no memory of its own.

    Its shape, dtype and device cost nothing. `F.linear` runs in FP8, and any other operator gets
    the dequantized values. A write makes the layer an `nn.Linear` first: FP8 would round it away.
    """

    layer: Any
    like: Any  # the layer's `weight_like`, through which we find the matrix after a write
    view_of: Callable[[Tensor], Tensor] | None = None

    def __new__(cls, layer: Any, like: nn.Parameter, **layout: Any) -> Self:
        layout = layout or {"size": (layer.out_features, layer.in_features), "dtype": like.dtype}
        self: Self = Tensor._make_wrapper_subclass(cls, **layout, device=like.device)
        self.layer, self.like = layer, like
        return self

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        if self.view_of is not None:
            raise RuntimeError("cannot set the data of a view of an FP8 weight: clone it first")
        self.layer.weight = nn.Parameter(_plain(value).detach(), requires_grad=False)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is functional.linear:
            x, weight, bias = linear_arguments(*args, **kwargs)
            if isinstance(weight, cls) and weight.view_of is None and not _was_written(weight):
                # The layer's static input scale was not measured on this x, so it is not used.
                return fp8_linear(x, weight.layer.weight_codes, weight.layer._scale(), bias=bias)
        if getattr(func, "__name__", None) in _NEED_MEMORY:
            return func(_plain(args[0]), *args[1:], **kwargs)
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **kwargs)
        return _plain(result) if isinstance(result, cls) and _was_written(result) else result

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if func.is_view and isinstance(args[0], cls):
            # In inference mode, `to` and `reshape` arrive whole, and may or may not copy.
            result = func.decompose(*args, **kwargs)
            return _view(func, args, kwargs) if result is NotImplemented else result
        for weight in written(func, args, kwargs):
            if isinstance(weight, cls) and not _was_written(weight):
                weight.layer._become_linear()
        args, kwargs = tree_map_only(cls, _plain, (args, kwargs))
        return func(*args, **kwargs)


def _was_written(weight: FP8Weight) -> bool:
    return hasattr(weight.like, "successor")


def _plain(weight: Tensor) -> Tensor:
    if not isinstance(weight, FP8Weight):
        return weight
    whole: Tensor = weight.like.successor if _was_written(weight) else weight.layer.dequantize()
    return whole if weight.view_of is None else weight.view_of(whole)


def _view(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Views stay tied to the layer, since `weight.data[0].zero_()` is a write too."""
    base, *rest = args

    def views_of(whole: Tensor) -> Any:
        return func(base.view_of(whole) if base.view_of else whole, *rest, **kwargs)

    def wrap(layout: Tensor, view_of: Callable[[Tensor], Tensor]) -> FP8Weight:
        place = {"strides": layout.stride(), "storage_offset": layout.storage_offset()}
        view = FP8Weight(base.layer, base.like, size=layout.shape, dtype=layout.dtype, **place)
        view.view_of = view_of
        return view

    def one_of(index: int) -> Callable[[Tensor], Tensor]:
        return lambda whole: views_of(whole)[index]

    shape = base.layer.out_features, base.layer.in_features
    with torch.inference_mode(base.is_inference()):
        layouts = views_of(torch.empty(shape, dtype=base.like.dtype, device="meta"))
        if isinstance(layouts, Tensor):
            return wrap(layouts, views_of)
        return [wrap(layout, one_of(index)) for index, layout in enumerate(layouts)]
