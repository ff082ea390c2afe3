"""A language model's loss, with logits that are computed only if someone reads them.

The logits are a tensor with a place in the autograd graph and no storage. So the wrappers that walk
a model's outputs can cast, clone and hook them for free, and any other operator fills them in.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from hopkern.blocks.guards import Unchanged
from hopkern.blocks.head import Head
from hopkern.blocks.linear_cross_entropy import linear_cross_entropy


def loss_and_logits(
    head: Head, labels: Tensor, ignored: int, rows: Tensor | None
) -> tuple[Tensor, "LazyLogits"]:
    """`linear_cross_entropy`, and the logits."""
    product = _Product(head.x, head.weight)
    logits = _Logits.apply(product, head.columns(), head.weight, head.x, *head.parts)  # type: ignore[no-untyped-call]
    loss = linear_cross_entropy(head, labels, ignored, rows)
    return _LossOfLogits.apply(loss, logits, labels, ignored), logits  # type: ignore[no-untyped-call]


class _Product:
    """`x @ weight.T`, which can be computed until the backward pass starts."""

    def __init__(self, x: Tensor, weight: Tensor) -> None:
        self.shape = (*x.shape[:-1], weight.shape[0])
        self.dtype, self.device = x.dtype, x.device
        self.operands: Unchanged | None = Unchanged((x.detach(), weight.detach()))
        self.readers: list[weakref.ref[LazyLogits]] = []
        self.is_watched = False  # whether someone wants the loss's gradient at the logits

    def obstacle(self) -> str | None:
        if self.operands is None:
            return "the backward pass has started, and the weights may have changed"
        if self.operands.tensors[1].untyped_storage().nbytes() == 0:
            return "FSDP has freed the last layer's weight"
        return None

    def compute(self) -> Tensor:
        if self.obstacle() or self.operands is None:
            raise RuntimeError(
                f"the logits cannot be computed now: {self.obstacle()}. To have them from the "
                "forward pass, call the model with return_logits=True"
            )
        self.operands.check()
        x, weight = self.operands.tensors
        return torch.matmul(x, weight.T, out=x.new_empty(self.shape))  # `out` keeps autocast off.

    def close(self) -> None:
        """An optimizer may change a weight with no trace, so this is the last safe moment."""
        for logits in (reader() for reader in self.readers):
            if logits is not None and logits.is_claimed and not self.obstacle():
                logits.read()
        self.operands = None


def _on_value(name: str) -> Callable[..., Any]:
    """For the methods of a tensor that reach its memory without an operator."""
    return lambda self, *args, **kwargs: getattr(self.read(), name)(*args, **kwargs)


class LazyLogits(Tensor):
    """`is_claimed` is set by whoever hands them to a user, who may use them at any later time."""

    product: _Product
    value: Tensor | None = None
    is_claimed = False

    def __new__(cls, product: _Product, dtype: torch.dtype, is_claimed: bool = False) -> Any:
        self: Any = Tensor._make_wrapper_subclass(
            cls, product.shape, dtype=dtype, device=product.device, storage_size=0
        )
        self.product, self.is_claimed = product, is_claimed
        product.readers.append(weakref.ref(self))
        return self

    def read(self) -> Tensor:
        """The numbers alone, outside the graph."""
        if self.value is None:
            with torch.inference_mode(False):  # A later use may need gradients.
                self.value = self.product.compute().to(self.dtype)
        return self.value

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = tree_map_only(cls, cls.read, (args, kwargs or {}))
        return function(*args, **kwargs)

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        """With `__tensor_unflatten__`, lets a compiled loss take the logits."""
        self.read()
        return ["value"], None

    @staticmethod
    def __tensor_unflatten__(parts: dict[str, Tensor], _: None, shape: Any, strides: Any) -> Any:
        value = parts["value"]
        options = {"dtype": value.dtype, "device": value.device}
        self: Any = Tensor._make_wrapper_subclass(LazyLogits, shape, strides, **options)  # type: ignore[arg-type]
        self.value = value
        return self

    tolist, numpy, data_ptr = _on_value("tolist"), _on_value("numpy"), _on_value("data_ptr")
    __repr__, __dlpack__ = _on_value("__repr__"), _on_value("__dlpack__")  # type: ignore[assignment]
    __reduce_ex__, __deepcopy__ = _on_value("__reduce_ex__"), _on_value("__deepcopy__")

    def float(self) -> Tensor:
        """accelerate's mixed precision calls this on every output."""
        is_free = self.value is None and not self.is_claimed and self.dtype != torch.float32
        return self._copy(torch.float32) if is_free else super().float()

    def to(self, *args: Any, **kwargs: Any) -> Tensor:
        """FSDP2's `output_dtype` undoes that cast."""
        is_free = self.value is None and args == (self.product.dtype,) != (self.dtype,)
        return self._copy(*args) if is_free and not kwargs else super().to(*args, **kwargs)

    def clone(self, **kwargs: Any) -> Tensor:
        """DDP calls this where it looks for unused parameters."""
        is_free = self.value is None and not self.is_claimed and not kwargs
        return self._copy(self.dtype) if is_free else super().clone(**kwargs)

    def register_hook(self, hook: Any) -> Any:
        self.product.is_watched |= self.is_claimed
        return super().register_hook(hook)  # type: ignore[no-untyped-call]

    def retain_grad(self) -> None:
        self.product.is_watched |= self.is_claimed
        super().retain_grad()

    def _copy(self, dtype: torch.dtype) -> Tensor:
        copy: Tensor = _Copy.apply(self, dtype)  # type: ignore[no-untyped-call]
        return copy


class _Logits(torch.autograd.Function):
    """Unless a loss has read the logits, its backward pass gets None."""

    @staticmethod
    def forward(
        ctx: Any, product: _Product, columns: list[slice], weight: Tensor, x: Tensor, *parts: Tensor
    ) -> Any:
        ctx.save_for_backward(x, weight)
        ctx.set_materialize_grads(False)
        ctx.product, ctx.columns = product, columns
        return LazyLogits(product, x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors  # This raises if either has changed.
        ctx.product.close()
        if grad is None:
            return (None,) * len(ctx.needs_input_grad)
        wants_x, *wants_parts = ctx.needs_input_grad[3:]
        grad_parts = (
            grad.flatten(0, -2).T @ x.flatten(0, -2)[:, columns] if is_wanted else None
            for columns, is_wanted in zip(ctx.columns, wants_parts, strict=True)
        )
        return None, None, None, grad @ weight if wants_x else None, *grad_parts


class _Copy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: LazyLogits, dtype: torch.dtype) -> Any:
        ctx.set_materialize_grads(False)
        return LazyLogits(logits.product, dtype, logits.is_claimed)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None]:
        return grad, None


class _LossOfLogits(torch.autograd.Function):
    """Sends the loss's gradient through the logits if they have a hook, and else around them."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, logits: LazyLogits, labels: Tensor, ignored: int) -> Tensor:
        ctx.save_for_backward(labels)
        ctx.product, ctx.ignored = logits.product, ignored
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if not ctx.product.is_watched:
            return grad, None, None, None
        logits, (labels,) = ctx.product.compute().requires_grad_(), ctx.saved_tensors
        with torch.enable_grad():
            rows = logits.flatten(0, -2).float()
            loss = nn.functional.cross_entropy(
                rows, labels, ignore_index=ctx.ignored, reduction="sum"
            )
        return None, *torch.autograd.grad(loss, logits, grad), None, None
