"""A decoder layer that is its own gradient checkpoint, as one node of the autograd graph.

PyTorch's checkpoint would plan the layer again, pass every saved tensor through Python, and repeat
the last product, whose result the backward pass does not read.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from hopkern.blocks.layers import AfterAttention, BeforeAttention, DeltaNet, Mlp
from hopkern.blocks.node import Gradients, Tensors


class Attention:
    """Both blocks around attention, which keeps a graph of its own."""

    def __init__(
        self, before: BeforeAttention, attend: Callable[..., Tensor], after: AfterAttention
    ) -> None:
        self.before, self.attend, self.after = before, attend, after
        self.entry, self.exit = before.entry, after.exit

    def forward(self, inputs: Tensors) -> tuple[Tensors, Tensors]:
        heads, first = self.before.forward(inputs)
        qkv = [x.detach().requires_grad_() for x in heads[:3]]
        with torch.enable_grad():
            out = self.attend(*qkv)
        outputs, last = self.after.forward((*inputs, out.detach(), *heads[3:]))
        return outputs, (*qkv, out, *first, *last)

    def backward(self, saved: Tensors, grads: Tensors, gradients: Gradients) -> Tensors:
        qkv, out, first, last = saved[:3], saved[3], saved[4:7], saved[7:]
        grad_residual, grad_out, *grad_gate = self.after.backward(last, grads, gradients)
        grad_qkv = torch.autograd.grad(out, qkv, grad_out)
        (grad,) = self.before.backward(first, (*grad_qkv, *grad_gate), gradients)
        grad += grad_residual  # Rounded as autograd would, so that a checkpoint changes no bit.
        return (grad,)


class Checkpoint:
    """Saves only the layer's input."""

    def __init__(self, mixer: DeltaNet | Attention, mlp: Mlp) -> None:
        self.mixer, self.mlp = mixer, mlp

    def forward(self, inputs: Tensors) -> tuple[Tensors, Tensors]:
        return self.mlp.forward(self.mixer.forward(inputs)[0])[0], inputs

    def backward(self, saved: Tensors, grads: Tensors, gradients: Gradients) -> Tensors:
        for block in (self.mixer, self.mlp):
            block.entry.projection.pack_until_backward()
            block.exit.pack_until_backward()
        (middle,), mixed = self.mixer.forward(saved)
        grads = self.mlp.backward(self.mlp.replay(middle), grads, gradients)
        del middle
        return self.mixer.backward(mixed, grads, gradients)
