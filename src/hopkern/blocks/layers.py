"""A decoder's blocks with frozen weights, each one node of the autograd graph.

A step is otherwise bound by the host. Activations are `[rows, channels]`, row after row of the
batch. A block's outputs and gradients lie side by side in one matrix, which is split into views.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from hopkern import _backend
from hopkern.blocks.guards import Unchanged, refuse_second_derivative
from hopkern.blocks.projection import Projection
from hopkern.ops import decoder, delta_rule_passes
from hopkern.reference.decoder import Norm

Tensors = tuple[Tensor, ...]


class Block(Protocol):
    @property
    def projections(self) -> tuple[Projection, ...]: ...

    def forward(self, inputs: Tensors) -> tuple[Tensors, Tensors]:
        """The outputs, and what to save."""

    def backward(self, saved: Tensors, grads: Tensors) -> Tensors:
        """The gradients of the inputs, and then of the projections' adapters."""


def run(block: Block, *inputs: Tensor, reads: Sequence[Tensor]) -> Tensors:
    """`reads` are the parameters and masks that the block holds, and its backward pass reads."""
    adapters = [x for projection in block.projections for x in projection.adapters]
    outputs: Tensors = _Node.apply(block, len(inputs), *inputs, *adapters)  # type: ignore[no-untyped-call]
    if (ctx := outputs[0].grad_fn) is not None:
        ctx.unchanged = Unchanged(reads)  # type: ignore[attr-defined]
    return outputs


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, block: Block, count: int, *tensors: Tensor) -> Tensors:
        outputs, saved = block.forward(tensors[:count])
        ctx.save_for_backward(*saved)
        ctx.block, ctx.backend = block, _backend.current()
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        ctx.unchanged.check()
        with _backend.backend(ctx.backend):
            return None, None, *ctx.block.backward(ctx.saved_tensors, grads)


def _heads(x: Tensor, size: int) -> Tensor:
    return x.view(x.shape[0], -1, size)


@dataclass
class Entry:
    """How every block begins: a norm, and then its projections."""

    norm: Norm
    projection: Projection
    mask: Tensor | None = None  # [rows, 1], zero for padding

    def forward(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        operand, x = self.projection.new_operand(hidden)
        decoder.rms_norm(hidden, self.norm, x)
        if self.mask is not None:
            x *= self.mask
        return operand, self.projection.forward(operand, x)

    def backward(
        self, hidden: Tensor, operand: Tensor, grad_y: Tensor, grad_residual: Tensor | None
    ) -> Tensors:
        grad_x, grad_adapters = self.projection.backward(operand, grad_y)
        if self.mask is not None:
            grad_x *= self.mask
        grad = torch.empty_like(hidden)
        decoder.rms_norm_backward(hidden, self.norm, grad_x, grad, grad_residual=grad_residual)
        return grad, *grad_adapters

    def split(self, y: Tensor) -> Tensors:
        return y.split_with_sizes(self.projection.sizes, dim=1)


@dataclass
class Mlp:
    entry: Entry  # gate, up
    exit: Projection

    @property
    def projections(self) -> tuple[Projection, ...]:
        return self.entry.projection, self.exit

    def forward(self, inputs: Tensors) -> tuple[Tensors, Tensors]:
        (hidden,) = inputs
        first, y, last, gated = self._activate(hidden)
        return (self.exit.forward(last, gated, hidden),), (hidden, first, y, last)

    def replay(self, hidden: Tensor) -> Tensors:
        """What the forward pass saves, without its output."""
        first, y, last, gated = self._activate(hidden)
        self.exit.complete_operand(last, gated)
        return hidden, first, y, last

    def backward(self, saved: Tensors, grads: Tensors) -> Tensors:
        (hidden, first, y, last), (grad,) = saved, grads
        grad_gated, grad_exit = self.exit.backward(last, grad)
        grad_y = torch.empty_like(y)
        (gate, up), (grad_gate, grad_up) = self.entry.split(y), self.entry.split(grad_y)
        decoder.glu_backward(up, gate, grad_gated, grad_up, grad_gate, is_silu=True)
        return *self.entry.backward(hidden, first, grad_y, grad), *grad_exit

    def _activate(self, hidden: Tensor) -> Tensors:
        first, y = self.entry.forward(hidden)
        gate, up = self.entry.split(y)
        last, gated = self.exit.new_operand(hidden)
        decoder.glu(up, gate, gated, is_silu=True)
        return first, y, last, gated


@dataclass
class DeltaNet:
    entry: Entry  # qkv, z, a, b
    conv_weight: Tensor
    a_log: Tensor
    dt_bias: Tensor
    norm: Norm
    exit: Projection
    key_size: int
    length: int  # of a row of the batch
    offsets: Tensor | None  # of packed documents
    positions: Tensor | None  # within them

    @property
    def projections(self) -> tuple[Projection, ...]:
        return self.entry.projection, self.exit

    def forward(self, inputs: Tensors) -> tuple[Tensors, Tensors]:
        (hidden,) = inputs
        size = self.norm.weight.shape[0]
        first, y = self.entry.forward(hidden)
        qkv, z, a, b = self.entry.split(y)
        mixed = qkv.new_empty(qkv.shape)
        decoder.causal_conv(qkv, self.conv_weight, self.length, self.positions, mixed)
        out = delta_rule_passes.forward(*self._rule_call(mixed, a, b), False)[0].flatten(0, 1)
        last, gated = self.exit.new_operand(hidden)
        decoder.rms_norm(out, self.norm, _heads(gated, size), gate=_heads(z, size))
        return (self.exit.forward(last, gated, hidden),), (hidden, first, y, mixed, out, last)

    def backward(self, saved: Tensors, grads: Tensors) -> Tensors:
        (hidden, first, y, mixed, out, last), (grad,) = saved, grads
        size = self.norm.weight.shape[0]
        grad_y, grad_mixed, grad_out = map(torch.empty_like, (y, mixed, out))
        qkv, z, a, b = self.entry.split(y)
        grad_qkv, grad_z, grad_a, grad_b = self.entry.split(grad_y)

        grad_gated, grad_exit = self.exit.backward(last, grad)
        z, grad_z, grad_gated = (_heads(x, size) for x in (z, grad_z, grad_gated))
        decoder.rms_norm_backward(out, self.norm, grad_gated, grad_out, gate=z, grad_gate=grad_z)
        call = self._rule_call(mixed, a, b)
        into = self._rule_inputs(grad_mixed, grad_a, grad_b)
        delta_rule_passes.backward(*call, grad_out.view_as(call[2]), None, into=into)
        conv = (qkv, self.conv_weight, self.length, self.positions)
        decoder.causal_conv_backward(*conv, grad_mixed, grad_qkv)
        return *self.entry.backward(hidden, first, grad_y, grad), *grad_exit

    def _rule_inputs(self, mixed: Tensor, a: Tensor, b: Tensor) -> Tensors:
        rows, heads = a.shape
        batch = (rows // self.length, self.length) if self.offsets is None else (1, rows)
        values = self.entry.projection.sizes[1]
        keys = (mixed.shape[1] - values) // 2
        q, k, v = mixed.split_with_sizes((keys, keys, values), dim=1)
        q, k = q.view(*batch, -1, self.key_size), k.view(*batch, -1, self.key_size)
        return q, k, v.view(*batch, heads, -1), a.view(*batch, heads), b.view(*batch, heads)

    def _rule_call(self, mixed: Tensor, a: Tensor, b: Tensor) -> tuple[Any, ...]:
        inputs = (*self._rule_inputs(mixed, a, b), self.a_log, self.dt_bias, None)
        scale, normalize_qk, sigmoid_beta = None, True, True
        return *inputs, self.offsets, scale, normalize_qk, sigmoid_beta, False, False


@dataclass
class BeforeAttention:
    """Gives q, k, v and the output's gate, each `[rows, heads, size]`."""

    entry: Entry  # q and the gate, head by head; k; v
    q_norm: Norm
    k_norm: Norm
    rotation: decoder.Rotation

    @property
    def projections(self) -> tuple[Projection, ...]:
        return (self.entry.projection,)

    def forward(self, inputs: Tensors) -> tuple[Tensors, Tensors]:
        (hidden,) = inputs
        first, y = self.entry.forward(hidden)
        raw_q, raw_k, v, gate = self._split(y)
        q, k = y.new_empty(raw_q.shape), y.new_empty(raw_k.shape)
        decoder.rms_norm(raw_q, self.q_norm, q, rotation=self.rotation)
        decoder.rms_norm(raw_k, self.k_norm, k, rotation=self.rotation)
        return (q, k, v.contiguous(), gate), (hidden, first, y)

    def backward(self, saved: Tensors, grads: Tensors) -> Tensors:
        hidden, first, y = saved
        grad_y = torch.empty_like(y)
        raw, into = self._split(y), self._split(grad_y)
        for i, norm in enumerate((self.q_norm, self.k_norm)):
            decoder.rms_norm_backward(raw[i], norm, grads[i], into[i], rotation=self.rotation)
        into[2].copy_(grads[2])
        into[3].copy_(grads[3])
        return self.entry.backward(hidden, first, grad_y, None)

    def _split(self, y: Tensor) -> Tensors:
        size = self.q_norm.weight.shape[0]
        gated_q, k, v = self.entry.split(y)
        q, gate = _heads(gated_q, 2 * size).split_with_sizes((size, size), dim=2)
        return q, _heads(k, size), _heads(v, size), gate


@dataclass
class AfterAttention:
    """Takes the residual, attention's output and its gate."""

    exit: Projection

    @property
    def projections(self) -> tuple[Projection, ...]:
        return (self.exit,)

    def forward(self, inputs: Tensors) -> tuple[Tensors, Tensors]:
        hidden, out, gate = inputs
        last, gated = self.exit.new_operand(hidden)
        decoder.glu(out, gate, gated.view_as(out), is_silu=False)
        return (self.exit.forward(last, gated, hidden),), (out, gate, last)

    def backward(self, saved: Tensors, grads: Tensors) -> Tensors:
        (out, gate, last), (grad,) = saved, grads
        grad_gated, grad_exit = self.exit.backward(last, grad)
        grad_out, grad_gate = out.new_empty(out.shape), out.new_empty(out.shape)
        decoder.glu_backward(out, gate, grad_gated.view_as(out), grad_out, grad_gate, is_silu=False)
        return grad, grad_out, grad_gate, *grad_exit
