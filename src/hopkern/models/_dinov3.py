"""transformers' DINOv3, whose RoPE skips the class and register tokens."""

from typing import Any

import torch
from torch import Tensor
from transformers.models.dinov3_vit import modeling_dinov3_vit as stock

from hopkern.blocks import vision
from hopkern.models._encoder import (
    TOKENS,
    WIDTH,
    AttentionForm,
    EncoderAttention,
    EncoderLayer,
    encoder_family,
    masked_calls,
    read_attention,
)
from hopkern.models._vision import (
    DROP_RATES,
    LAYER_SCALES,
    MLPS,
    MlpForm,
    read_layer_scale,
    read_mlp,
    require_idle,
)

LAYER_SCALES[stock.DINOv3ViTLayerScale] = "lambda1"
DROP_RATES[stock.Dinov3ViTDropPath] = "drop_prob"
MLPS[stock.DINOv3ViTMLP] = MlpForm("up_proj", "down_proj", "act_fn")
MLPS[stock.DINOv3ViTGatedMLP] = MlpForm("gate_proj", "down_proj", "act_fn", True, "up_proj")


class Attention(EncoderAttention):
    replaces = "DINOv3ViTAttention"
    form = AttentionForm(dropout="dropout")
    needs = form.needs

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Any = None,
        position_embeddings: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        x, mask, rope = hidden_states, attention_mask, position_embeddings
        if not self.takes(mask, args, kwargs):
            return super(EncoderAttention, self).forward(x, mask, rope, *args, **kwargs)
        q, k, v = self.project(x)
        q, k = stock.apply_rotary_pos_emb(q.transpose(1, 2), k.transpose(1, 2), *rope)
        return self.attend((q.transpose(1, 2), k.transpose(1, 2), v), mask)


class Layer(EncoderLayer):
    replaces = "DINOv3ViTLayer"

    def read(self) -> tuple[vision.Attention, vision.Mlp]:
        parts = self._modules
        require_idle(parts["drop_path"])
        scale = read_layer_scale(parts["layer_scale1"])
        kind = stock.DINOv3ViTAttention
        attention = read_attention(parts["attention"], kind, Attention.form, parts["norm1"], scale)
        scale = read_layer_scale(parts["layer_scale2"])
        return attention, read_mlp(parts["mlp"], parts["norm2"], scale)

    def _turned_tokens(self, x: Tensor, rope: Any, *rest: Any) -> vision.Tokens:
        cos, sin = rope
        tables = vision.Tables(cos, sin, x.shape[-2] - sin.shape[-2])
        return vision.Tokens(self.read_tokens(*rest).mask, tables=tables)

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Any = None,
        position_embeddings: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        x, mask, rope = hidden_states, attention_mask, position_embeddings
        out = self.fused(x, self._turned_tokens, x, rope, mask, args, kwargs)
        if out is None:
            return super(EncoderLayer, self).forward(x, mask, rope, *args, **kwargs)
        return out


def _calls() -> list[dict[str, Any]]:
    rope = tuple(torch.randn(2, TOKENS - 2, WIDTH // 2, dtype=torch.float32))
    return [call | {"position_embeddings": rope} for call in masked_calls()]


FAMILY = encoder_family((Attention, Layer), stock.DINOv3ViTLayer, _calls)
