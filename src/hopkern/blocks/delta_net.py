"""What lies between a Gated DeltaNet's projections. csrc/blocks/delta_net/entries.h has the shapes.

Where that block cannot run, its operators run one by one, each on a kernel or on its reference.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, empty_like

from hopkern._runtime.library import binding
from hopkern.blocks.direct import refusal
from hopkern.blocks.node import Gradients
from hopkern.ops.conv import ConvArgs, ConvBackwardArgs, causal_conv, causal_conv_backward
from hopkern.ops.delta_rule.args import BackwardArgs, RuleArgs
from hopkern.ops.delta_rule.operators import gated_delta_rule, gated_delta_rule_backward
from hopkern.ops.norm import Norm, NormArgs, NormBackwardArgs, rms_norm, rms_norm_backward


class Layer(NamedTuple):
    conv: Tensor
    a_log: Tensor
    dt_bias: Tensor
    norm: Norm
    key_size: int
    length: int
    offsets: Tensor | None
    positions: Tensor | None


class Saved(NamedTuple):
    y: Tensor
    mixed: Tensor  # laid out as y is, with the rule's output in z's place
    kept_states: Tensor | None = None


class _Forward(NamedTuple):
    layer: Layer
    saved: Saved
    gated: Tensor


class _Backward(NamedTuple):
    layer: Layer
    saved: Saved
    grad_gated: Tensor
    grad_y: Tensor
    grad_a_log: Tensor | None
    grad_dt_bias: Tensor | None
    grad_conv: Tensor | None
    grad_norm: Tensor | None


def forward(layer: Layer, y: Tensor, gated: Tensor, *, keeps_states: bool) -> Saved:
    """Fills `gated`."""
    rows, heads, size, kept = y.shape[0], layer.a_log.shape[0], layer.norm.weight.shape[0], None
    if keeps_states:
        if layer.offsets is None:
            count = binding.kept_states_bytes(rows // layer.length, layer.length, heads, size, None)
        else:
            count = binding.kept_states_bytes(1, rows, heads, size, layer.offsets.shape[0] - 1)
        kept = y.new_empty(count, dtype=torch.uint8)
    saved = Saved(y, empty_like(y), kept)
    if refusal(binding.delta_net, _Forward(layer, saved, gated)) is None:
        return saved
    views = _Views(layer, saved)
    causal_conv(views.conv(), {"out": views.qkv(saved.mixed)})
    gated_delta_rule(views.rule(), {"out": views.batched(views.norm().x)})
    rms_norm(views.norm(), {"out": views.value_heads(gated)})
    return Saved(y, saved.mixed)


def backward(
    layer: Layer, saved: Saved, grad_gated: Tensor, gradients: Gradients, *, is_last_use: bool
) -> Tensor:
    """y's gradient. It may overwrite `grad_gated`, and in their last use the saved tensors."""
    wants, conv, scale = gradients.wants, layer.conv, layer.norm.weight
    grad_y = saved.mixed if is_last_use and not wants(scale) else empty_like(saved.y)
    args = _Backward(
        layer,
        saved,
        grad_gated,
        grad_y,
        empty_like(layer.a_log) if wants(layer.a_log) else None,
        empty_like(layer.dt_bias) if wants(layer.dt_bias) else None,
        empty_like(conv, dtype=torch.float32) if wants(conv) else None,
        empty_like(scale, dtype=torch.float32) if wants(scale) else None,
    )
    # Without those, the block has refused the forward pass, and might give up halfway.
    if saved.kept_states is None or refusal(binding.delta_net_backward, args) is not None:
        _backward_in_steps(args)
    for parameter, grad in zip((layer.a_log, layer.dt_bias, conv, scale), args[4:], strict=True):
        if grad is not None:
            gradients.add(parameter, grad)
    return grad_y


def _backward_in_steps(args: _Backward) -> None:
    layer, saved, grad_gated, grad_y, grad_a_log, grad_dt_bias, grad_conv, grad_norm = args
    views, grad_mixed = _Views(layer, saved), empty_like(saved.mixed)
    grad_out = views.value_heads(empty_like(grad_gated))
    into = {"x": grad_out, "gate": views.value_heads(grad_y, views.channels)}
    into |= {} if grad_norm is None else {"weight": grad_norm}
    incoming = views.value_heads(grad_gated)
    rms_norm_backward(NormBackwardArgs(views.norm(), incoming, None, "weight" in into), into)

    into = views.rule_inputs(grad_mixed, grad_y)
    into["a_log"] = empty_like(layer.a_log) if grad_a_log is None else grad_a_log
    into["dt_bias"] = empty_like(layer.dt_bias) if grad_dt_bias is None else grad_dt_bias
    gated_delta_rule_backward(BackwardArgs(views.rule(), views.batched(grad_out)), into)

    into = {"x": views.qkv(grad_y)} | ({} if grad_conv is None else {"weight": grad_conv[:, 0]})
    incoming = views.qkv(grad_mixed)
    causal_conv_backward(ConvBackwardArgs(views.conv(), incoming, "weight" in into), into)


class _Views:
    """The operators' views of the layer's matrices, and of their gradients."""

    def __init__(self, layer: Layer, saved: Saved) -> None:
        self.layer, self.saved = layer, saved
        self.heads, self.channels, self.values = (
            len(layer.a_log),
            len(layer.conv),
            len(layer.a_log) * len(layer.norm.weight),
        )

    def qkv(self, y: Tensor) -> Tensor:
        return y[:, : self.channels]

    def value_heads(self, matrix: Tensor, first: int = 0) -> Tensor:
        return torch.unflatten(matrix.narrow(1, first, self.values), 1, (self.heads, -1))

    def batched(self, rows: Tensor) -> Tensor:
        return torch.unflatten(
            rows, 0, (-1, self.layer.length if self.layer.offsets is None else len(rows))
        )

    def rule_inputs(self, mixed: Tensor, y: Tensor) -> dict[str, Any]:
        keys = self.channels - self.values
        q, k = mixed[:, :keys].unflatten(1, (-1, self.layer.key_size)).chunk(2, dim=1)
        g, beta = y.narrow(1, self.channels + self.values, 2 * self.heads).chunk(2, dim=1)
        inputs = {"q": q, "k": k, "v": self.value_heads(mixed, keys), "g": g, "beta": beta}
        return {name: self.batched(x) for name, x in inputs.items()}

    def rule(self) -> RuleArgs:
        return RuleArgs(
            **self.rule_inputs(self.saved.mixed, self.saved.y),
            a_log=self.layer.a_log,
            dt_bias=self.layer.dt_bias,
            cu_seqlens=self.layer.offsets,
            normalize_qk=True,
            sigmoid_beta=True,
        )

    def conv(self) -> ConvArgs:
        layer = self.layer
        return ConvArgs(self.qkv(self.saved.y), layer.conv[:, 0], layer.length, layer.positions)

    def norm(self) -> NormArgs:
        z = self.value_heads(self.saved.y, self.channels)
        return NormArgs(self.value_heads(self.saved.mixed, self.channels), self.layer.norm, z)
