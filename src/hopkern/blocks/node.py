"""A block with its own backward pass, as one node of the autograd graph."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from hopkern._runtime.backend import backend, current
from hopkern.blocks.guards import Unchanged, refuse_second_derivative

Tensors = tuple[Tensor, ...]


class Gradients:
    """Those of the trained parameters, which are known by identity: several may share one."""

    def __init__(self, trained: Sequence[int]) -> None:
        self.found: dict[int, Tensor | None] = dict.fromkeys(trained)

    def wants(self, parameter: Tensor | None) -> bool:
        return id(parameter) in self.found

    def add(self, parameter: Tensor | None, gradient: Tensor) -> None:
        if (key := id(parameter)) in self.found:
            earlier = self.found[key]
            self.found[key] = gradient if earlier is None else earlier + gradient


class Block(Protocol):
    def forward(self, inputs: Tensors) -> tuple[Tensors, Tensors]:
        """The outputs, and what to save."""

    def backward(self, saved: Tensors, grads: Tensors, gradients: Gradients) -> Tensors:
        """The inputs' gradients. The parameters' go to `gradients`."""


def run(block: Block, *inputs: Tensor, reads: Sequence[Tensor]) -> Tensors:
    """`reads` are the parameters and masks that the block holds, and its backward pass reads."""
    trained = {id(x): x for x in reads if x.requires_grad}
    outputs: Tensors = _Node.apply(block, [*trained], *trained.values(), *inputs)  # type: ignore[no-untyped-call]
    if (ctx := outputs[0].grad_fn) is not None:
        ctx.unchanged = Unchanged(reads)  # type: ignore[attr-defined]
    return outputs


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, block: Block, trained: list[int], *tensors: Tensor) -> Tensors:
        outputs, saved = block.forward(tensors[len(trained) :])
        ctx.save_for_backward(*saved)
        ctx.block, ctx.trained, ctx.backend = block, trained, current()
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        ctx.unchanged.check()
        gradients = Gradients(ctx.trained)
        # A backward pass may be started under any autocast, and the blocks choose their own dtypes.
        with backend(ctx.backend), torch.autocast(grads[0].device.type, enabled=False):
            grad_inputs = ctx.block.backward(ctx.saved_tensors, grads, gradients)
        return None, None, *gradients.found.values(), *grad_inputs
