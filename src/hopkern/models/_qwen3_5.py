"""transformers' Qwen3.5, in which most layers have a Gated DeltaNet in attention's place."""

from typing import ClassVar

from transformers.models.qwen3_5 import modeling_qwen3_5 as stock
from transformers.models.qwen3_5.configuration_qwen3_5 import Qwen3_5TextConfig

from hopkern.models import _decoder, _delta_net
from hopkern.models._decoder_trial import HYBRID, decoder_family
from hopkern.models._qwen3_5_training import CausalLM, DecoderLayer, MultimodalLM


class GatedDeltaNet(_delta_net.GatedDeltaNet):
    replaces = "Qwen3_5GatedDeltaNet"
    modeling: ClassVar = stock


class TextModel(_decoder.TextModel):
    replaces = "Qwen3_5TextModel"


class VisionModel(_decoder.VisionModel):
    replaces = "Qwen3_5VisionModel"


FAMILY = decoder_family(
    stock.Qwen3_5ForCausalLM,
    Qwen3_5TextConfig,
    (GatedDeltaNet, DecoderLayer, TextModel, VisionModel, CausalLM, MultimodalLM),
    **HYBRID,
)
