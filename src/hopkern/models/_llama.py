"""transformers' Llama, and the models that are published as one, such as SmolLM2."""

from transformers.models.llama import modeling_llama as stock
from transformers.models.llama.configuration_llama import LlamaConfig

from hopkern.models import _causal_lm, _decoder, _decoder_layer
from hopkern.models._decoder_trial import decoder_family
from hopkern.models._layer_weights import Parts


class DecoderLayer(_decoder_layer.DecoderLayer):
    replaces = "LlamaDecoderLayer"
    parts = Parts(stock.LlamaAttention, stock.LlamaMLP, stock.LlamaRMSNorm)


class TextModel(_decoder.TextModel):
    replaces = "LlamaModel"
    takes_masks = False


class CausalLM(_causal_lm.FusedLoss):
    replaces = "LlamaForCausalLM"


FAMILY = decoder_family(stock.LlamaForCausalLM, LlamaConfig, (DecoderLayer, TextModel, CausalLM))
