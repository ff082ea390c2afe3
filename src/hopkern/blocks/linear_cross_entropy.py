"""A language model's last layer and its loss, a few rows of logits at a time."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hopkern._runtime.backend import backend, current
from hopkern._runtime.library import binding
from hopkern.blocks.direct import refusal
from hopkern.blocks.guards import refuse_second_derivative
from hopkern.blocks.head import Head
from hopkern.blocks.products import add_wide_product, wide_product
from hopkern.ops.cross_entropy import CrossEntropyArgs, cross_entropy

# Each chunk reads the whole weight twice, so smaller ones leave the tensor cores waiting.
_CHUNK_ROWS = 1024
# The logits' gradient is rounded before the loss scale is known, and fp16 would flush small
# probabilities to 0. It is at most 1, so this is the largest power of two that cannot overflow.
_FP16_SCALE = 2.0**15


class FusedArgs(NamedTuple):
    """The loss as the epilogue of the logits' product. csrc/ops/cross_entropy/entries.h has it."""

    x: Tensor
    weight: Tensor
    labels: Tensor
    ignored: int
    gradient: Tensor
    factors: Tensor
    losses: Tensor


def linear_cross_entropy(
    head: Head, labels: Tensor, ignored: int, rows: Tensor | None = None, *, summed: bool = True
) -> Tensor:
    """The loss of each token, which is 0 where its label is `ignored`, or their sum.

    `labels` is flat. `rows`, if given, are the only tokens whose label is not ignored.
    """
    x = head.x.flatten(0, -2)
    if labels.shape != x.shape[:1]:
        raise ValueError(f"labels must number {x.shape[0]}, one a token, got {labels.numel()}")
    x, chosen = (x, labels) if rows is None else (x.index_select(0, rows), labels[rows])
    wanted = [torch.is_grad_enabled() and each.requires_grad for each in (x, *head.parts)]
    function = _Sum if summed else _Each
    loss: Tensor = function.apply(head.weight, chosen, ignored, wanted, x, *head.parts)  # type: ignore[no-untyped-call]
    return loss if summed or rows is None else loss.new_zeros(len(labels)).index_copy(0, rows, loss)


def _scale(x: Tensor) -> float:
    return _FP16_SCALE if x.dtype == torch.float16 else 1.0


def _sweep(
    head: Head, labels: Tensor, ignored: int, wanted: Sequence[bool], factors: Tensor | None = None
) -> tuple[Tensor, list[Tensor | None]]:
    """Each row's loss, and those that are `wanted` of the gradients of x and the parts.

    They are the gradients of the sum of the losses times `factors`, times `_scale`, in fp32.
    There are `factors` only where a part is wanted.
    """
    x, weight, parts = head
    grad_x, *grad_parts = (
        torch.zeros_like(each, dtype=torch.float32) if is_wanted else None
        for each, is_wanted in zip((x, *parts), wanted, strict=True)
    )
    losses, classes = x.new_empty(x.shape[0], dtype=torch.float32), weight.shape[0]
    buffer = x.new_empty(min(x.shape[0], _CHUNK_ROWS), classes + -classes % 8)  # aligned rows
    for first in range(0, x.shape[0], _CHUNK_ROWS):
        rows = slice(first, first + _CHUNK_ROWS)
        chunk = x[rows]
        logits, own = buffer[: chunk.shape[0], :classes], losses[rows]
        fused = FusedArgs(chunk, weight, labels[rows], ignored, logits, torch.empty_like(own), own)
        # A part's gradient would need a pass over the logits' for their factors.
        if not any(wanted[1:]) and refusal(binding.linear_cross_entropy, fused) is None:
            if grad_x is not None:
                torch.mul(wide_product(logits, weight), fused.factors[:, None], out=grad_x[rows])
            continue
        torch.mm(chunk, weight.T, out=logits)
        cross_entropy(CrossEntropyArgs(logits, fused.labels, ignored, _scale(x)), {"losses": own})
        if factors is not None:
            logits *= factors[rows, None]
        if grad_x is not None:
            grad_x[rows] = wide_product(logits, weight)
        for grad, columns in zip(grad_parts, head.columns(), strict=True):
            if grad is not None:
                add_wide_product(grad, logits.T, chunk[:, columns])
    return losses, [grad_x, *grad_parts]


class _Sum(torch.autograd.Function):
    """Takes the gradients while it has the logits. The backward pass only scales them."""

    @staticmethod
    def forward(
        ctx: Any, weight: Tensor, labels: Tensor, ignored: int, wanted: list[bool], *leaves: Tensor
    ) -> Tensor:
        losses, gradients = _sweep(Head(leaves[0], weight, leaves[1:]), labels, ignored, wanted)
        ctx.save_for_backward(*gradients)
        ctx.scale = _scale(weight)
        return losses.sum()

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        factor = grad_loss / ctx.scale
        return None, None, None, None, *(x if x is None else x * factor for x in ctx.saved_tensors)


class _Each(torch.autograd.Function):
    """A row of x's gradient is known but for its factor. The parts' need the logits again."""

    @staticmethod
    def forward(
        ctx: Any, weight: Tensor, labels: Tensor, ignored: int, wanted: list[bool], *leaves: Tensor
    ) -> Tensor:
        head, now = Head(leaves[0], weight, leaves[1:]), [wanted[0]] + [False] * len(wanted[1:])
        losses, (grad_x, *_) = _sweep(head, labels, ignored, now)
        ctx.save_for_backward(grad_x, *((weight, labels, *leaves) if any(wanted[1:]) else ()))
        ctx.scale, ctx.ignored, ctx.later = _scale(weight), ignored, [False, *wanted[1:]]
        ctx.backend = current()
        return losses

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        grad_x, *rest = ctx.saved_tensors
        found = [None if grad_x is None else grad_x * (grad[:, None] / ctx.scale)]
        if not rest:
            return None, None, None, None, *found, *[None] * len(ctx.later[1:])
        weight, labels, x, *parts = rest
        # The factors multiply 16-bit values, so the largest of them is taken out.
        unit = torch.nn.functional.pad(grad.abs(), (0, 1), value=torch.finfo(grad.dtype).tiny).max()
        with backend(ctx.backend):
            head = Head(x, weight, tuple(parts))
            _, (_, *grad_parts) = _sweep(head, labels, ctx.ignored, ctx.later, grad / unit)
        found += [each if each is None else each.mul_(unit / ctx.scale) for each in grad_parts]
        return None, None, None, None, *found
