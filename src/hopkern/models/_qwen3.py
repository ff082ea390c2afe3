"""transformers' Qwen3: Llama with a norm on each head of q and k, and optional windows."""

from transformers.models.qwen3 import modeling_qwen3 as stock
from transformers.models.qwen3.configuration_qwen3 import Qwen3Config

from hopkern.models import _causal_lm, _decoder, _decoder_layer
from hopkern.models._decoder_trial import decoder_family
from hopkern.models._layer_weights import Parts


class DecoderLayer(_decoder_layer.DecoderLayer):
    replaces = "Qwen3DecoderLayer"
    parts = Parts(stock.Qwen3Attention, stock.Qwen3MLP, stock.Qwen3RMSNorm, has_qk_norm=True)


class TextModel(_decoder.TextModel):
    replaces = "Qwen3Model"


class CausalLM(_causal_lm.FusedLoss):
    replaces = "Qwen3ForCausalLM"


FAMILY = decoder_family(
    stock.Qwen3ForCausalLM,
    Qwen3Config,
    (DecoderLayer, TextModel, CausalLM),
    layer_types=["sliding_attention", "full_attention"],
    use_sliding_window=True,
    sliding_window=4,
)
