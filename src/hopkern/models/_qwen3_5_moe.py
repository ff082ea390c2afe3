"""transformers' Qwen3.5 with a mixture of experts, which stay transformers'."""

from typing import ClassVar

from transformers.models.qwen3_5_moe import modeling_qwen3_5_moe as stock
from transformers.models.qwen3_5_moe.configuration_qwen3_5_moe import Qwen3_5MoeTextConfig

from hopkern.models import _causal_lm, _decoder, _decoder_layer, _delta_net
from hopkern.models._decoder_trial import EXPERTS, HYBRID, decoder_family
from hopkern.models._layer_weights import Parts


class GatedDeltaNet(_delta_net.GatedDeltaNet):
    replaces = "Qwen3_5MoeGatedDeltaNet"
    modeling: ClassVar = stock


class DecoderLayer(_decoder_layer.DecoderLayer):
    replaces = "Qwen3_5MoeDecoderLayer"
    parts = Parts(
        *(stock.Qwen3_5MoeAttention, stock.Qwen3_5MoeMLP, stock.Qwen3_5MoeRMSNorm),
        is_zero_centered=True,
        has_qk_norm=True,
        is_gated=True,
        delta_net=stock.Qwen3_5MoeGatedDeltaNet,
        gated_norm=stock.Qwen3_5MoeRMSNormGated,
        experts=stock.Qwen3_5MoeSparseMoeBlock,
    )


class TextModel(_decoder.TextModel):
    replaces = "Qwen3_5MoeTextModel"


class VisionModel(_decoder.VisionModel):
    replaces = "Qwen3_5MoeVisionModel"


class CausalLM(_causal_lm.FusedLoss):
    replaces = "Qwen3_5MoeForCausalLM"


class MultimodalLM(_causal_lm.FusedLoss):
    replaces = "Qwen3_5MoeForConditionalGeneration"


FAMILY = decoder_family(
    stock.Qwen3_5MoeForCausalLM,
    Qwen3_5MoeTextConfig,
    (GatedDeltaNet, DecoderLayer, TextModel, VisionModel, CausalLM, MultimodalLM),
    **HYBRID | EXPERTS,
)
