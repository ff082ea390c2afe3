"""transformers' Qwen3-Next: Qwen3.5's mixture of experts, with other projections into the rule."""

from typing import Any, ClassVar

import torch
from torch import Tensor
from transformers.models.qwen3_next import modeling_qwen3_next as stock
from transformers.models.qwen3_next.configuration_qwen3_next import Qwen3NextConfig

from hopkern.models import _causal_lm, _decoder, _decoder_layer, _delta_net
from hopkern.models._decoder_trial import EXPERTS, HYBRID, decoder_family
from hopkern.models._layer_weights import Parts


class GatedDeltaNet(_delta_net.GatedDeltaNet):
    """Its projections give each key head's q, k, v and z together, and each one's b and a."""

    replaces = "Qwen3NextGatedDeltaNet"
    modeling: ClassVar = stock
    projections = ("in_proj_qkvz", "in_proj_ba")

    def channel_order(self: Any, device: torch.device) -> Tensor:
        sizes = [2 * (self.key_dim + self.value_dim), 2 * self.num_v_heads]
        qkv, z, b, a = self._sorted(
            *torch.arange(sum(sizes), device=device)[None, None].split(sizes, -1)
        )
        return torch.cat([qkv, z, a, b], dim=-1).flatten()

    def project(self: Any, x: Tensor) -> tuple[Tensor, ...]:
        return self._sorted(self.in_proj_qkvz(x), self.in_proj_ba(x))  # type: ignore[no-any-return]

    def _sorted(self: Any, qkvz: Tensor, ba: Tensor) -> tuple[Tensor, ...]:
        *qkv, z, b, a = (x.flatten(2) for x in self.fix_query_key_value_ordering(qkvz, ba))
        return torch.cat(qkv, dim=-1), z, b, a


class DecoderLayer(_decoder_layer.DecoderLayer):
    replaces = "Qwen3NextDecoderLayer"
    parts = Parts(
        *(stock.Qwen3NextAttention, stock.Qwen3NextMLP, stock.Qwen3NextRMSNorm),
        is_zero_centered=True,
        has_qk_norm=True,
        is_gated=True,
        delta_net=stock.Qwen3NextGatedDeltaNet,
        gated_norm=stock.Qwen3NextRMSNormGated,
        experts=stock.Qwen3NextSparseMoeBlock,
    )


class TextModel(_decoder.TextModel):
    replaces = "Qwen3NextModel"


class CausalLM(_causal_lm.FusedLoss):
    replaces = "Qwen3NextForCausalLM"


FAMILY = decoder_family(
    stock.Qwen3NextForCausalLM,
    Qwen3NextConfig,
    (GatedDeltaNet, DecoderLayer, TextModel, CausalLM),
    **HYBRID | EXPERTS,
    decoder_sparse_step=2,
    mlp_only_layers=[],
)
