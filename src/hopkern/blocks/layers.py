"""A decoder layer's blocks. Each is one node of the autograd graph, or part of a checkpoint.

A step is otherwise bound by the host. Activations are `[rows, channels]`, row after row of the
batch. A block's outputs and gradients lie side by side in one matrix, which may have spare columns.
The residual stream may be fp32, as under autocast. All else is in `dtype`.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from hopkern.blocks import delta_net
from hopkern.blocks.dora import projection_of
from hopkern.blocks.node import Gradients, Tensors
from hopkern.blocks.projection_args import Normed
from hopkern.blocks.weights import AttentionWeights, DeltaWeights, MlpWeights
from hopkern.ops.glu import GluArgs, GluBackwardArgs, glu, glu_backward
from hopkern.ops.norm import NormArgs, NormBackwardArgs, rms_norm, rms_norm_backward

#: From the gradient of a block's output, to that of its input. It may be called once.
PullBack = Callable[[Tensor, Gradients], Tensor]


def _heads(x: Tensor, size: int) -> Tensor:
    return x.view(x.shape[0], -1, size)


class Mlp:
    """It always recomputes. The forward pass can then gate in the product's epilogue, and never
    stores what would be the layer's largest activation."""

    def __init__(self, weights: MlpWeights, dtype: torch.dtype) -> None:
        self.norm, self.entry = weights.norm, projection_of((weights.gate, weights.up), dtype)
        self.exit = projection_of((weights.down,), dtype)

    def forward(self, inputs: Tensors) -> tuple[Tensors, Tensors]:
        (hidden,), entry = inputs, self.entry
        last = self.exit.new_operand(hidden)
        entry.run(entry.new_operand(hidden), Normed(hidden, self.norm), None, True, last, None)
        t = last.new_empty(last.shape[0], self.exit.ranks)
        return (self.exit.added_to(hidden, last, t),), (hidden, t)

    def backward(self, saved: Tensors, grads: Tensors, gradients: Gradients) -> Tensors:
        (hidden, t), (grad,) = saved, grads
        first = self.entry.new_operand(hidden)
        y, call = self.entry.deferred(first, Normed(hidden, self.norm))
        self.exit.backward(
            y.new_empty(y.shape[0], self.exit.width), grad, gradients, None, t, y, call
        )
        return (self.entry.backward(first, y, gradients, Normed(hidden, self.norm, None, grad)),)


class DeltaNet:
    """`length` is a row's. Packed documents have `offsets`, and their tokens `positions`.

    `mask` is `[rows]` in fp32, and zero for padding.
    """

    def __init__(
        self,
        weights: DeltaWeights,
        dtype: torch.dtype,
        length: int,
        mask: Tensor | None,
        offsets: Tensor | None,
        positions: Tensor | None,
    ) -> None:
        self.norm, inputs, self.order, conv, a_log, dt_bias, out_norm, out, key_size = weights
        self.entry, self.exit = projection_of(inputs, dtype), projection_of((out,), dtype)
        self.layer = delta_net.Layer(
            conv, a_log, dt_bias, out_norm, key_size, length, offsets, positions
        )
        self.mask, self._has_backward = mask, torch.is_grad_enabled()

    def forward(self, inputs: Tensors) -> tuple[Tensors, Tensors]:
        out, first, last, saved = self._run(inputs[0], self._has_backward)
        return (out,), (*inputs, first, last, *[x for x in saved if x is not None])

    def backward(self, saved: Tensors, grads: Tensors, gradients: Gradients) -> Tensors:
        hidden, first, last, *rest = saved
        inner, grad_gated = delta_net.Saved(*rest), self.exit.backward(last, grads[0], gradients)
        grad_y = delta_net.backward(self.layer, inner, grad_gated, gradients, is_last_use=False)
        return (self._through_entry(hidden, first, grad_y, grads[0], gradients),)

    def first_pass(self, hidden: Tensor) -> tuple[Tensor, Tensors]:
        return self._run(hidden, False)[0], ()

    def second_pass(self, hidden: Tensor, kept: Tensors) -> tuple[Tensor, PullBack]:
        out, first, last, saved = self._run(hidden, True)

        def pull_back(grad: Tensor, gradients: Gradients) -> Tensor:
            nonlocal last
            grad_gated = self.exit.backward(last, grad, gradients)
            del last  # A step's memory peaks in the next call.
            grad_y = delta_net.backward(self.layer, saved, grad_gated, gradients, is_last_use=True)
            return self._through_entry(hidden, first, grad_y, grad, gradients)

        return out, pull_back

    def _run(self, hidden: Tensor, keeps: bool) -> tuple[Tensor, Tensor, Tensor, delta_net.Saved]:
        first, last = self.entry.new_operand(hidden), self.exit.new_operand(hidden)
        y = self.entry.forward(first, Normed(hidden, self.norm, self.mask))
        if self.order is not None:
            y = y.index_select(1, self.order)
        saved = delta_net.forward(self.layer, y, last, keeps_states=keeps)
        return self.exit.added_to(hidden, last), first, last, saved

    def _through_entry(
        self, hidden: Tensor, first: Tensor, grad_y: Tensor, grad: Tensor, gradients: Gradients
    ) -> Tensor:
        if self.order is not None:
            grad_y = grad_y.index_select(1, self.order.argsort())
        return self.entry.backward(
            first, grad_y, gradients, Normed(hidden, self.norm, self.mask, grad)
        )


class BeforeAttention:
    """Gives q, k, v and any gate of the output, each `[rows, heads, size]`."""

    def __init__(self, weights: AttentionWeights, cos: Tensor, sin: Tensor) -> None:
        self.entry = projection_of((weights.q, weights.k, weights.v), cos.dtype)
        self.weights, self.rotation = weights, (cos, sin)

    def forward(self, inputs: Tensors) -> tuple[Tensors, Tensors]:
        (hidden,) = inputs
        first = self.entry.new_operand(hidden)
        y = self.entry.forward(first, Normed(hidden, self.weights.norm))
        raw_q, raw_k, *rest = self.split(y)
        q = rms_norm(NormArgs(raw_q, self.weights.q_norm, None, *self.rotation))["out"]
        k = rms_norm(NormArgs(raw_k, self.weights.k_norm, None, *self.rotation))["out"]
        return (q, k, *rest), (hidden, first, y)

    def backward(
        self, saved: Tensors, grads: Tensors, gradients: Gradients, grad_y: Tensor | None = None
    ) -> Tensors:
        """`grad_y` already holds the gradients that `grads` lacks."""
        hidden, first, y = saved
        grad_y = torch.empty_like(y) if grad_y is None else grad_y
        raw, targets = self.split(y), self.split(grad_y)
        for i, norm in enumerate((self.weights.q_norm, self.weights.k_norm)):
            layer, into = NormArgs(raw[i], norm, None, *self.rotation), {"x": targets[i]}
            if norm is not None and gradients.wants(norm.weight):
                into["weight"] = torch.empty_like(norm.weight, dtype=torch.float32)
            rms_norm_backward(NormBackwardArgs(layer, grads[i], None, "weight" in into), into)
            if norm is not None and "weight" in into:
                gradients.add(norm.weight, into["weight"])
        for target, grad in zip(targets[2:], grads[2:], strict=False):
            target.copy_(grad)
        return (self.entry.backward(first, grad_y, gradients, Normed(hidden, self.weights.norm)),)

    def split(self, y: Tensor) -> Tensors:
        size, sizes = self.weights.head_size, self.entry.sizes
        heads = y.as_strided((y.shape[0], self.entry.outputs // size, size), (y.stride(0), size, 1))
        q, k, v = heads.split_with_sizes([each // size for each in sizes], 1)
        return (q[:, ::2], k, v, q[:, 1::2]) if self.weights.is_gated else (q, k, v)


class AfterAttention:
    """Takes the residual, attention's output and any gate of it."""

    def __init__(self, weights: AttentionWeights, dtype: torch.dtype) -> None:
        self.exit, self.head_size = projection_of((weights.out,), dtype), weights.head_size

    def forward(self, inputs: Tensors) -> tuple[Tensors, Tensors]:
        hidden, out, *gate = inputs
        if not gate:
            last = self.exit.operand_of(out.flatten(1))
            return (self.exit.added_to(hidden, last),), (last,)
        last = self.exit.new_operand(hidden)
        x = last.as_strided(out.shape, (last.stride(0), self.head_size, 1))
        glu(GluArgs(out, gate[0], is_silu=False), {"out": x})
        return (self.exit.added_to(hidden, last),), (last, out, *gate)

    def backward(
        self, saved: Tensors, grads: Tensors, gradients: Gradients, grad_gate: Tensor | None = None
    ) -> Tensors:
        (last, *gated), (grad,) = saved, grads
        grad_x = _heads(self.exit.backward(last, grad, gradients), self.head_size)
        if not gated:
            return grad, grad_x
        grad_gate = torch.empty_like(grad_x) if grad_gate is None else grad_gate
        args = GluBackwardArgs(GluArgs(gated[0], gated[1], is_silu=False), grad_x)
        glu_backward(args, {"x": grad_x, "gate": grad_gate})
        return grad, grad_x, grad_gate
