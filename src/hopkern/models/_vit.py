"""transformers' ViT."""

from transformers.models.vit import modeling_vit as stock

from hopkern.blocks import vision
from hopkern.models._encoder import EncoderAttention, EncoderLayer, encoder_family, read_attention
from hopkern.models._vision import MLPS, MlpForm, read_mlp, require_idle

MLPS[stock.ViTMLP] = MlpForm("fc1", "fc2", "activation_fn")


class Attention(EncoderAttention):
    replaces = "ViTAttention"


class Layer(EncoderLayer):
    replaces = "ViTLayer"

    def read(self) -> tuple[vision.Attention, vision.Mlp]:
        parts = self._modules
        require_idle(parts["dropout"])
        norm = parts["layernorm_before"]
        attention = read_attention(parts["attention"], stock.ViTAttention, Attention.form, norm)
        return attention, read_mlp(parts["mlp"], parts["layernorm_after"], None)


FAMILY = encoder_family((Attention, Layer), stock.ViTLayer)
