"""A decoder's blocks with frozen weights, each one node of the autograd graph.

A step is otherwise bound by the host. Activations are `[rows, channels]`, row after row of the
batch. A block's outputs and gradients lie side by side in one matrix, which is split into views.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from hopkern._runtime.backend import backend, current
from hopkern.blocks.guards import Unchanged, refuse_second_derivative
from hopkern.blocks.projection import Projection
from hopkern.ops.conv import ConvArgs, ConvBackwardArgs, causal_conv, causal_conv_backward
from hopkern.ops.delta_rule.args import BackwardArgs, RuleArgs
from hopkern.ops.delta_rule.operators import gated_delta_rule, gated_delta_rule_backward
from hopkern.ops.glu import GluArgs, GluBackwardArgs, glu, glu_backward
from hopkern.ops.norm import Norm, NormArgs, NormBackwardArgs, rms_norm, rms_norm_backward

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
        ctx.block, ctx.backend = block, current()
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        ctx.unchanged.check()
        with backend(ctx.backend):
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
        rms_norm(NormArgs(hidden, self.norm), {"out": x})
        if self.mask is not None:
            x *= self.mask
        return operand, self.projection.forward(operand, x)

    def backward(
        self, hidden: Tensor, operand: Tensor, grad_y: Tensor, grad_residual: Tensor | None
    ) -> Tensors:
        grad_x, grad_adapters = self.projection.backward(operand, grad_y)
        if self.mask is not None:
            grad_x *= self.mask
        grad = rms_norm_backward(
            NormBackwardArgs(NormArgs(hidden, self.norm), grad_x, grad_residual)
        )["x"]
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
        into = {"x": grad_up, "gate": grad_gate}
        glu_backward(GluBackwardArgs(GluArgs(up, gate, is_silu=True), grad_gated), into)
        return *self.entry.backward(hidden, first, grad_y, grad), *grad_exit

    def _activate(self, hidden: Tensor) -> Tensors:
        first, y = self.entry.forward(hidden)
        gate, up = self.entry.split(y)
        last, gated = self.exit.new_operand(hidden)
        glu(GluArgs(up, gate, is_silu=True), {"out": gated})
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
        mixed = causal_conv(self._conv_args(qkv))["out"]
        out = gated_delta_rule(self._rule_args(mixed, a, b))["out"].flatten(0, 1)
        last, gated = self.exit.new_operand(hidden)
        rms_norm(NormArgs(out, self.norm, _heads(z, size)), {"out": _heads(gated, size)})
        return (self.exit.forward(last, gated, hidden),), (hidden, first, y, mixed, out, last)

    def backward(self, saved: Tensors, grads: Tensors) -> Tensors:
        (hidden, first, y, mixed, out, last), (grad,) = saved, grads
        size = self.norm.weight.shape[0]
        grad_y, grad_mixed, grad_out = map(torch.empty_like, (y, mixed, out))
        qkv, z, a, b = self.entry.split(y)
        grad_qkv, grad_z, grad_a, grad_b = self.entry.split(grad_y)

        grad_gated, grad_exit = self.exit.backward(last, grad)
        z, grad_z, grad_gated = (_heads(x, size) for x in (z, grad_z, grad_gated))
        rms_norm_backward(
            NormBackwardArgs(NormArgs(out, self.norm, z), grad_gated),
            {"x": grad_out, "gate": grad_z},
        )
        rule = self._rule_args(mixed, a, b)
        into = self._rule_inputs(grad_mixed, grad_a, grad_b)
        into |= {"a_log": torch.empty_like(self.a_log), "dt_bias": torch.empty_like(self.dt_bias)}
        gated_delta_rule_backward(BackwardArgs(rule, grad_out.view_as(rule.v)), into)
        causal_conv_backward(ConvBackwardArgs(self._conv_args(qkv), grad_mixed), {"x": grad_qkv})
        return *self.entry.backward(hidden, first, grad_y, grad), *grad_exit

    def _conv_args(self, qkv: Tensor) -> ConvArgs:
        return ConvArgs(qkv, self.conv_weight, self.length, self.positions)

    def _rule_inputs(self, mixed: Tensor, a: Tensor, b: Tensor) -> dict[str, Any]:
        rows, heads = a.shape
        batch = (rows // self.length, self.length) if self.offsets is None else (1, rows)
        values = self.entry.projection.sizes[1]
        keys = (mixed.shape[1] - values) // 2
        q, k, v = mixed.split_with_sizes((keys, keys, values), dim=1)
        q, k = q.view(*batch, -1, self.key_size), k.view(*batch, -1, self.key_size)
        v, a, b = v.view(*batch, heads, -1), a.view(*batch, heads), b.view(*batch, heads)
        return {"q": q, "k": k, "v": v, "g": a, "beta": b}

    def _rule_args(self, mixed: Tensor, a: Tensor, b: Tensor) -> RuleArgs:
        return RuleArgs(
            **self._rule_inputs(mixed, a, b),
            a_log=self.a_log,
            dt_bias=self.dt_bias,
            cu_seqlens=self.offsets,
            normalize_qk=True,
            sigmoid_beta=True,
        )


@dataclass
class BeforeAttention:
    """Gives q, k, v and the output's gate, each `[rows, heads, size]`."""

    entry: Entry  # q and the gate, head by head; k; v
    q_norm: Norm
    k_norm: Norm
    rotation: tuple[Tensor, Tensor]  # cosines and sines

    @property
    def projections(self) -> tuple[Projection, ...]:
        return (self.entry.projection,)

    def forward(self, inputs: Tensors) -> tuple[Tensors, Tensors]:
        (hidden,) = inputs
        first, y = self.entry.forward(hidden)
        raw_q, raw_k, v, gate = self._split(y)
        q = rms_norm(NormArgs(raw_q, self.q_norm, None, *self.rotation))["out"]
        k = rms_norm(NormArgs(raw_k, self.k_norm, None, *self.rotation))["out"]
        return (q, k, v.contiguous(), gate), (hidden, first, y)

    def backward(self, saved: Tensors, grads: Tensors) -> Tensors:
        hidden, first, y = saved
        grad_y = torch.empty_like(y)
        raw, into = self._split(y), self._split(grad_y)
        for i, norm in enumerate((self.q_norm, self.k_norm)):
            layer = NormArgs(raw[i], norm, None, *self.rotation)
            rms_norm_backward(NormBackwardArgs(layer, grads[i]), {"x": into[i]})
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
        glu(GluArgs(out, gate, is_silu=False), {"out": gated.view_as(out)})
        return (self.exit.forward(last, gated, hidden),), (out, gate, last)

    def backward(self, saved: Tensors, grads: Tensors) -> Tensors:
        (out, gate, last), (grad,) = saved, grads
        grad_gated, grad_exit = self.exit.backward(last, grad)
        found = glu_backward(
            GluBackwardArgs(GluArgs(out, gate, is_silu=False), grad_gated.view_as(out))
        )
        return grad, found["x"], found["gate"], *grad_exit
