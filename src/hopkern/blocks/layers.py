"""A decoder layer's blocks. Each is one node of the autograd graph, or part of a checkpoint.

A step is otherwise bound by the host. Activations are `[rows, channels]`, row after row of the
batch. A block's outputs and gradients lie side by side in one matrix, which is split into views.
The residual stream may be fp32, as under autocast. All else is in `dtype`.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hopkern.blocks.dora import projection_of
from hopkern.blocks.node import Gradients, Tensors
from hopkern.blocks.weights import AttentionWeights, DeltaWeights, Linear, MlpWeights
from hopkern.ops.conv import ConvArgs, ConvBackwardArgs, causal_conv, causal_conv_backward
from hopkern.ops.delta_rule.args import BackwardArgs, RuleArgs
from hopkern.ops.delta_rule.operators import gated_delta_rule, gated_delta_rule_backward
from hopkern.ops.glu import GluArgs, GluBackwardArgs, glu, glu_backward
from hopkern.ops.norm import Norm, NormArgs, NormBackwardArgs, rms_norm, rms_norm_backward


def _heads(x: Tensor, size: int) -> Tensor:
    return x.view(x.shape[0], -1, size)


def _through_norm(
    layer: NormArgs,
    grad_out: Tensor,
    into: dict[str, Tensor],
    gradients: Gradients,
    grad_residual: Tensor | None = None,
) -> None:
    weight = layer.norm.weight if layer.norm and gradients.wants(layer.norm.weight) else None
    if weight is not None:
        into["weight"] = torch.empty_like(weight, dtype=torch.float32)
    rms_norm_backward(NormBackwardArgs(layer, grad_out, grad_residual, weight is not None), into)
    if weight is not None:
        gradients.add(weight, into["weight"])


class Entry:
    """How every block begins: a norm, and then its projections."""

    def __init__(
        self, norm: Norm, linears: Sequence[Linear], dtype: torch.dtype, mask: Tensor | None = None
    ) -> None:
        self.norm, self.projection = norm, projection_of(linears, dtype)
        self.mask = mask  # [rows, 1], zero for padding

    def forward(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        operand, x = self.projection.new_operand(hidden)
        rms_norm(NormArgs(hidden, self.norm, dtype=x.dtype), {"out": x})
        if self.mask is not None:
            x *= self.mask
        return operand, self.projection.forward(operand, x)

    def backward(
        self,
        hidden: Tensor,
        operand: Tensor,
        grad_y: Tensor,
        grad_residual: Tensor | None,
        gradients: Gradients,
    ) -> Tensors:
        grad_x, grad = (
            self.projection.backward(operand, grad_y, gradients),
            torch.empty_like(hidden),
        )
        if self.mask is not None:
            grad_x *= self.mask
        _through_norm(NormArgs(hidden, self.norm), grad_x, {"x": grad}, gradients, grad_residual)
        return (grad,)

    def split(self, y: Tensor) -> Tensors:
        return y.split_with_sizes(self.projection.sizes, dim=1)


class Mlp:
    def __init__(self, weights: MlpWeights, dtype: torch.dtype) -> None:
        self.entry = Entry(weights.norm, (weights.gate, weights.up), dtype)
        self.exit = projection_of((weights.down,), dtype)

    def forward(self, inputs: Tensors) -> tuple[Tensors, Tensors]:
        (hidden,) = inputs
        first, y, last, gated = self._activate(hidden)
        return (self.exit.forward(last, gated, hidden),), (hidden, first, y, last)

    def replay(self, hidden: Tensor) -> Tensors:
        """What the forward pass saves, without its output."""
        first, y, last, gated = self._activate(hidden)
        self.exit.complete_operand(last, gated)
        return hidden, first, y, last

    def backward(self, saved: Tensors, grads: Tensors, gradients: Gradients) -> Tensors:
        (hidden, first, y, last), (grad,) = saved, grads
        grad_gated, grad_y = self.exit.backward(last, grad, gradients), torch.empty_like(y)
        (gate, up), (grad_gate, grad_up) = self.entry.split(y), self.entry.split(grad_y)
        into = {"x": grad_up, "gate": grad_gate}
        glu_backward(GluBackwardArgs(GluArgs(up, gate, is_silu=True), grad_gated), into)
        return self.entry.backward(hidden, first, grad_y, grad, gradients)

    def _activate(self, hidden: Tensor) -> Tensors:
        first, y = self.entry.forward(hidden)
        gate, up = self.entry.split(y)
        last, gated = self.exit.new_operand(hidden)
        glu(GluArgs(up, gate, is_silu=True), {"out": gated})
        return first, y, last, gated


class DeltaNet:
    """`length` is a row's. Packed documents have `offsets`, and their tokens `positions`."""

    def __init__(
        self,
        weights: DeltaWeights,
        dtype: torch.dtype,
        length: int,
        mask: Tensor | None,
        offsets: Tensor | None,
        positions: Tensor | None,
    ) -> None:
        self.entry = Entry(weights.norm, weights.inputs, dtype, mask)
        self.exit = projection_of((weights.out,), dtype)
        self.weights, self.length, self.offsets, self.positions = (
            weights,
            length,
            offsets,
            positions,
        )
        heads = weights.a_log.shape[0]
        self.sizes = (weights.conv.shape[0], self.exit.width, heads, heads)  # qkv, z, a, b
        self.taps, self.value_size = weights.conv.detach().squeeze(1), self.exit.width // heads

    def forward(self, inputs: Tensors) -> tuple[Tensors, Tensors]:
        (hidden,), size = inputs, self.value_size
        first, y = self.entry.forward(hidden)
        if (order := self.weights.order) is not None:
            y = y.index_select(1, order)
        qkv, z, a, b = y.split_with_sizes(self.sizes, dim=1)
        mixed = causal_conv(self._conv_args(qkv))["out"]
        out = gated_delta_rule(self._rule_args(mixed, a, b))["out"].flatten(0, 1)
        last, gated = self.exit.new_operand(hidden)
        rms_norm(
            NormArgs(out, self.weights.out_norm, _heads(z, size)), {"out": _heads(gated, size)}
        )
        return (self.exit.forward(last, gated, hidden),), (hidden, first, y, mixed, out, last)

    def backward(self, saved: Tensors, grads: Tensors, gradients: Gradients) -> Tensors:
        (hidden, first, y, mixed, out, last), (grad,), weights = saved, grads, self.weights
        grad_y, grad_mixed, grad_out = map(torch.empty_like, (y, mixed, out))
        qkv, z, a, b = y.split_with_sizes(self.sizes, dim=1)
        grad_qkv, grad_z, grad_a, grad_b = grad_y.split_with_sizes(self.sizes, dim=1)

        grad_gated = self.exit.backward(last, grad, gradients)
        z, grad_z, grad_gated = (_heads(x, self.value_size) for x in (z, grad_z, grad_gated))
        into = {"x": grad_out, "gate": grad_z}
        _through_norm(NormArgs(out, weights.out_norm, z), grad_gated, into, gradients)

        rule, gates = (
            self._rule_args(mixed, a, b),
            {"a_log": weights.a_log, "dt_bias": weights.dt_bias},
        )
        into = self._rule_inputs(grad_mixed, grad_a, grad_b)
        into |= {name: torch.empty_like(x) for name, x in gates.items()}
        gated_delta_rule_backward(BackwardArgs(rule, grad_out.view_as(rule.v)), into)
        for name, x in gates.items():
            gradients.add(x, into[name])

        self._through_conv(qkv, grad_mixed, grad_qkv, gradients)
        if weights.order is not None:
            grad_y = grad_y.index_select(1, weights.order.argsort())
        return self.entry.backward(hidden, first, grad_y, grad, gradients)

    def _through_conv(self, x: Tensor, grad: Tensor, grad_x: Tensor, gradients: Gradients) -> None:
        into, trains = {"x": grad_x}, gradients.wants(self.weights.conv)
        if trains:
            into["weight"] = torch.empty_like(self.taps, dtype=torch.float32)
        causal_conv_backward(ConvBackwardArgs(self._conv_args(x), grad, trains), into)
        if trains:
            gradients.add(self.weights.conv, into["weight"][:, None])

    def _conv_args(self, qkv: Tensor) -> ConvArgs:
        return ConvArgs(qkv, self.taps, self.length, self.positions)

    def _rule_inputs(self, mixed: Tensor, a: Tensor, b: Tensor) -> dict[str, Any]:
        (rows, heads), values, key_size = a.shape, self.exit.width, self.weights.key_size
        batch = (rows // self.length, self.length) if self.offsets is None else (1, rows)
        keys = (mixed.shape[1] - values) // 2
        q, k, v = mixed.split_with_sizes((keys, keys, values), dim=1)
        q, k = q.view(*batch, -1, key_size), k.view(*batch, -1, key_size)
        v, a, b = v.view(*batch, heads, -1), a.view(*batch, heads), b.view(*batch, heads)
        return {"q": q, "k": k, "v": v, "g": a, "beta": b}

    def _rule_args(self, mixed: Tensor, a: Tensor, b: Tensor) -> RuleArgs:
        return RuleArgs(
            **self._rule_inputs(mixed, a, b),
            a_log=self.weights.a_log,
            dt_bias=self.weights.dt_bias,
            cu_seqlens=self.offsets,
            normalize_qk=True,
            sigmoid_beta=True,
        )


class BeforeAttention:
    """Gives q, k, v and any gate of the output, each `[rows, heads, size]`."""

    def __init__(self, weights: AttentionWeights, cos: Tensor, sin: Tensor) -> None:
        self.entry = Entry(weights.norm, (weights.q, weights.k, weights.v), cos.dtype)
        self.weights, self.rotation = weights, (cos, sin)

    def forward(self, inputs: Tensors) -> tuple[Tensors, Tensors]:
        (hidden,) = inputs
        first, y = self.entry.forward(hidden)
        raw_q, raw_k, v, *gate = self._split(y)
        q = rms_norm(NormArgs(raw_q, self.weights.q_norm, None, *self.rotation))["out"]
        k = rms_norm(NormArgs(raw_k, self.weights.k_norm, None, *self.rotation))["out"]
        return (q, k, v.contiguous(), *gate), (hidden, first, y)

    def backward(self, saved: Tensors, grads: Tensors, gradients: Gradients) -> Tensors:
        hidden, first, y = saved
        grad_y = torch.empty_like(y)
        raw, into = self._split(y), self._split(grad_y)
        for i, norm in enumerate((self.weights.q_norm, self.weights.k_norm)):
            layer = NormArgs(raw[i], norm, None, *self.rotation)
            _through_norm(layer, grads[i], {"x": into[i]}, gradients)
        for target, grad in zip(into[2:], grads[2:], strict=True):
            target.copy_(grad)
        return self.entry.backward(hidden, first, grad_y, None, gradients)

    def _split(self, y: Tensor) -> Tensors:
        size = self.weights.head_size
        q, k, v = self.entry.split(y)
        if not self.weights.is_gated:
            return _heads(q, size), _heads(k, size), _heads(v, size)
        q, gate = _heads(q, 2 * size).split_with_sizes((size, size), dim=2)
        return q, _heads(k, size), _heads(v, size), gate


class AfterAttention:
    """Takes the residual, attention's output and any gate of it."""

    def __init__(self, weights: AttentionWeights, dtype: torch.dtype) -> None:
        self.exit, self.head_size = projection_of((weights.out,), dtype), weights.head_size

    def forward(self, inputs: Tensors) -> tuple[Tensors, Tensors]:
        hidden, out, *gate = inputs
        if not gate:
            last, x = self.exit.operand_of(out.flatten(1))
            return (self.exit.forward(last, x, hidden),), (last,)
        last, x = self.exit.new_operand(hidden)
        glu(GluArgs(out, gate[0], is_silu=False), {"out": x.view_as(out)})
        return (self.exit.forward(last, x, hidden),), (last, out, *gate)

    def backward(self, saved: Tensors, grads: Tensors, gradients: Gradients) -> Tensors:
        (last, *gated), (grad,) = saved, grads
        grad_x = _heads(self.exit.backward(last, grad, gradients), self.head_size)
        if not gated:
            return grad, grad_x
        found = glu_backward(GluBackwardArgs(GluArgs(gated[0], gated[1], is_silu=False), grad_x))
        return grad, found["x"], found["gate"]
