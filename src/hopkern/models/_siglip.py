"""transformers' SigLIP, both towers."""

from typing import ClassVar

from transformers.models.siglip import modeling_siglip as stock

from hopkern.blocks import vision
from hopkern.models._encoder import (
    AttentionForm,
    EncoderAttention,
    EncoderLayer,
    encoder_family,
    read_attention,
)
from hopkern.models._vision import MLPS, MlpForm, read_mlp

MLPS[stock.SiglipMLP] = MlpForm("fc1", "fc2", "activation_fn")


class Attention(EncoderAttention):
    replaces = "SiglipAttention"
    form = AttentionForm(out="out_proj", scale="scale", dropout="dropout")
    needs = form.needs


class Layer(EncoderLayer):
    replaces = "SiglipEncoderLayer"
    attention_name = "self_attn"
    attention_kind: ClassVar[type] = stock.SiglipAttention

    def read(self) -> tuple[vision.Attention, vision.Mlp]:
        parts = self._modules
        norm = parts["layer_norm1"]
        attention = read_attention(parts["self_attn"], self.attention_kind, Attention.form, norm)
        return attention, read_mlp(parts["mlp"], parts["layer_norm2"], None)


FAMILY = encoder_family((Attention, Layer), stock.SiglipEncoderLayer)
