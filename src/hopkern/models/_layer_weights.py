"""Reads a decoder layer of transformers into `LayerWeights`, for any family."""

from typing import Any, ClassVar, NamedTuple

from torch import nn
from transformers.activations import SiLUActivation

from hopkern.blocks.weights import AttentionWeights, DeltaWeights, LayerWeights, Linear, MlpWeights
from hopkern.models._delta_net import SILU, GatedDeltaNet
from hopkern.models._fusable import (
    require,
    require_plain,
)
from hopkern.models._reader import Reader
from hopkern.models._replacement import Replacement, stock_class
from hopkern.ops.norm import Norm


class Parts(NamedTuple):
    """A family's classes, and how its layers differ from Llama's."""

    attention: type[nn.Module]
    mlp: type[nn.Module]
    norm: type[nn.Module]
    is_zero_centered: bool = False  # Its norms scale by 1 + weight, in fp32.
    has_qk_norm: bool = False
    is_gated: bool = False
    delta_net: type[nn.Module] | None = None
    gated_norm: type[nn.Module] | None = None
    experts: type[nn.Module] | None = None  # in the MLP's place


class ReadableLayer(Replacement):
    needs = ("input_layernorm", "post_attention_layernorm", "mlp")
    parts: ClassVar[Parts]

    def weights(self: Any, reader: Reader) -> LayerWeights:
        """Raises UnfusableError if the layer does more than those describe."""
        # The MLP goes first, so that both kinds of layer name the same cause.
        modules, mlp = self._modules, None
        if type(modules["mlp"]) is not self.parts.experts:
            mlp = self._mlp(reader, reader.in_use(modules["mlp"]))
        norm = self.read_norm(reader, modules["input_layernorm"])
        if "self_attn" in modules:
            return LayerWeights(self._attention(reader, modules["self_attn"], norm), mlp)
        return LayerWeights(self._delta_net(reader, modules["linear_attn"], norm), mlp)

    @classmethod
    def read_norm(cls, reader: Reader, module: Any) -> Norm:
        module = reader.in_use(module)
        require_plain(module, cls.parts.norm)
        if cls.parts.is_zero_centered:
            return Norm(reader.parameter(module, "weight"), 1.0, module.eps)
        weight = reader.parameter(module, "weight", may_be_fp32=False)
        return Norm(weight, 0.0, module.variance_epsilon)

    def _mlp(self: Any, reader: Reader, module: Any) -> MlpWeights:
        require_plain(module, self.parts.mlp)
        linears = _linears(reader, module, ("gate_proj", "up_proj", "down_proj"))
        activation = module.act_fn
        require(isinstance(activation, nn.Module), "has a function for its activation", module)
        require_plain(activation, nn.SiLU if type(activation) is nn.SiLU else SiLUActivation)
        norm = self.read_norm(reader, self._modules["post_attention_layernorm"])
        return MlpWeights(norm, *linears)

    def _attention(self: Any, reader: Reader, module: Any, norm: Norm) -> AttentionWeights:
        require_plain(module, self.parts.attention)
        require(module.head_dim % 8 == 0, "has a head size that is no multiple of 8", module)
        q, k, v, out = _linears(reader, module, ("q_proj", "k_proj", "v_proj", "o_proj"))
        q_norm, k_norm = (
            self.read_norm(reader, module._modules[name]) if self.parts.has_qk_norm else None
            for name in ("q_norm", "k_norm")
        )
        is_gated = self.parts.is_gated
        return AttentionWeights(norm, q, k, v, out, q_norm, k_norm, module.head_dim, is_gated)

    def _delta_net(self: Any, reader: Reader, module: Any, norm: Norm) -> DeltaWeights:
        is_ours = isinstance(module, GatedDeltaNet) and stock_class(module) is self.parts.delta_net
        require_plain(module, type(module) if is_ours else None)
        conv, gated_norm = (reader.in_use(module._modules[name]) for name in ("conv1d", "norm"))
        require_plain(conv, nn.Conv1d)
        require(
            conv.bias is None and conv.kernel_size == (4,), "has a bias, or is not 4 wide", conv
        )
        require_plain(gated_norm, self.parts.gated_norm)
        is_silu = module.activation in SILU and getattr(gated_norm, "activation", "silu") in SILU
        require(is_silu, "has another activation than SiLU", module)
        is_aligned = module.head_k_dim % 8 == 0 and module.head_v_dim % 8 == 0
        require(is_aligned, "has a head size that is no multiple of 8", module)
        *inputs, out = _linears(reader, module, (*module.projections, "out_proj"))
        return DeltaWeights(
            norm=norm,
            inputs=tuple(inputs),
            order=module.channel_order(reader.device),
            conv=reader.parameter(conv, "weight"),
            a_log=reader.parameter(module, "A_log"),
            dt_bias=reader.parameter(module, "dt_bias"),
            out_norm=Norm(reader.parameter(gated_norm, "weight"), 0.0, gated_norm.variance_epsilon),
            out=out,
            key_size=module.head_k_dim,
        )


def _linears(reader: Reader, owner: nn.Module, names: tuple[str, ...]) -> list[Linear]:
    linears = [reader.linear(owner._modules.get(name)) for name in names]
    require(all(x.new_rows is None for x in linears), "has a layer with new tokens", owner)
    return linears
