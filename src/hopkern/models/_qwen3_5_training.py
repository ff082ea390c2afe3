"""transformers' Qwen3.5: its layer and its loss. Pickles name them by this file."""

from transformers.models.qwen3_5 import modeling_qwen3_5 as stock

from hopkern.models import _causal_lm, _decoder_layer
from hopkern.models._layer_weights import Parts


class DecoderLayer(_decoder_layer.DecoderLayer):
    replaces = "Qwen3_5DecoderLayer"
    parts = Parts(
        *(stock.Qwen3_5Attention, stock.Qwen3_5MLP, stock.Qwen3_5RMSNorm),
        is_zero_centered=True,
        has_qk_norm=True,
        is_gated=True,
        delta_net=stock.Qwen3_5GatedDeltaNet,
        gated_norm=stock.Qwen3_5RMSNormGated,
    )


class CausalLM(_causal_lm.FusedLoss):
    replaces = "Qwen3_5ForCausalLM"


class MultimodalLM(_causal_lm.FusedLoss):
    replaces = "Qwen3_5ForConditionalGeneration"
