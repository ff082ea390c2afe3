"""A language model's last layer and its loss, a few rows of logits at a time."""

from typing import Any

import torch
from torch import Tensor

from hopkern.blocks.guards import refuse_second_derivative
from hopkern.blocks.projection import wide_product
from hopkern.ops.cross_entropy import CrossEntropyArgs, cross_entropy

# Each chunk reads the whole weight twice, so smaller ones leave the tensor cores waiting.
_CHUNK_ROWS = 1024
# The logits' gradient is rounded before the loss scale is known, and fp16 would flush small
# probabilities to 0. It is at most 1, so this is the largest power of two that cannot overflow.
_FP16_SCALE = 2.0**15


def linear_cross_entropy(x: Tensor, weight: Tensor, labels: Tensor, ignored: int) -> Tensor:
    """The summed loss of the logits `x @ weight.T`, over the rows whose label is not `ignored`."""
    if labels.shape != x.shape[:1]:
        raise ValueError(f"labels must number {x.shape[0]}, one a token, got {labels.numel()}")
    loss: Tensor = _Loss.apply(x, weight, labels, ignored)  # type: ignore[no-untyped-call]
    return loss


class _Loss(torch.autograd.Function):
    """Takes the gradients while it has the logits. The backward pass only scales them."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, labels: Tensor, ignored: int) -> Tensor:
        grad_x, grad_weight = (
            torch.zeros_like(each, dtype=torch.float32) if is_needed else None
            for each, is_needed in zip((x, weight), ctx.needs_input_grad, strict=False)
        )
        ctx.scale = _FP16_SCALE if x.dtype == torch.float16 else 1.0
        losses = x.new_empty(x.shape[0], dtype=torch.float32)
        buffer = x.new_empty(min(x.shape[0], _CHUNK_ROWS), weight.shape[0])
        for first in range(0, x.shape[0], _CHUNK_ROWS):
            rows = slice(first, first + _CHUNK_ROWS)
            chunk = x[rows]
            logits = torch.mm(chunk, weight.T, out=buffer[: chunk.shape[0]])
            args = CrossEntropyArgs(logits, labels[rows], ignored, gradient_scale=ctx.scale)
            cross_entropy(args, {"losses": losses[rows]})
            if grad_x is not None:
                grad_x[rows] = wide_product(logits, weight)
            if grad_weight is not None:
                grad_weight += wide_product(logits.T, chunk)
        ctx.save_for_backward(grad_x, grad_weight)
        return losses.sum()

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        factor = grad_loss / ctx.scale
        return *(None if x is None else x * factor for x in ctx.saved_tensors), None, None
