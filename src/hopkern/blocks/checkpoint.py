"""A decoder layer that is its own gradient checkpoint, as one node of the autograd graph.

PyTorch's checkpoint would plan the layer again, pass every saved tensor through Python, and repeat
the last product, whose result the backward pass does not read.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from hopkern.blocks.layers import AfterAttention, BeforeAttention, DeltaNet, Mlp, Tensors
from hopkern.blocks.projection import Projection


@dataclass
class Attention:
    """Both blocks around attention, which keeps a graph of its own."""

    before: BeforeAttention
    attend: Callable[[Tensor, Tensor, Tensor], Tensor]
    after: AfterAttention

    @property
    def projections(self) -> tuple[Projection, ...]:
        return *self.before.projections, *self.after.projections

    def forward(self, inputs: Tensors) -> tuple[Tensors, Tensors]:
        (*qkv, gate), first = self.before.forward(inputs)
        qkv = [x.detach().requires_grad_() for x in qkv]
        with torch.enable_grad():
            out = self.attend(*qkv)
        outputs, last = self.after.forward((*inputs, out.detach(), gate))
        return outputs, (*qkv, out, *first, *last)

    def backward(self, saved: Tensors, grads: Tensors) -> Tensors:
        qkv, out, first, last = saved[:3], saved[3], saved[4:7], saved[7:]
        grad_residual, grad_out, grad_gate, *grad_after = self.after.backward(last, grads)
        grad_qkv = torch.autograd.grad(out, qkv, grad_out)
        grad, *grad_before = self.before.backward(first, (*grad_qkv, grad_gate))
        grad += grad_residual  # Rounded as autograd would, so that a checkpoint changes no bit.
        return grad, *grad_before, *grad_after


@dataclass
class Checkpoint:
    """Saves only the layer's input."""

    mixer: DeltaNet | Attention
    mlp: Mlp

    @property
    def projections(self) -> tuple[Projection, ...]:
        return *self.mixer.projections, *self.mlp.projections

    def forward(self, inputs: Tensors) -> tuple[Tensors, Tensors]:
        return self.mlp.forward(self.mixer.forward(inputs)[0])[0], inputs

    def backward(self, saved: Tensors, grads: Tensors) -> Tensors:
        for projection in self.projections:
            projection.pack_until_backward()
        (middle,), mixed = self.mixer.forward(saved)
        grad, *grad_mlp = self.mlp.backward(self.mlp.replay(middle), grads)
        del middle
        return *self.mixer.backward(mixed, (grad,)), *grad_mlp
