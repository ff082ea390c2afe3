"""transformers' DINOv2: attention."""

from typing import Any

from torch import Tensor
from transformers.models.dinov2 import modeling_dinov2

from hopkern.models import _vit
from hopkern.models._family import Family
from hopkern.models._transformers import (
    EncoderAttention,
    build_encoder_attention,
    run_encoder_attention,
)


class Attention(_vit.Attention):
    """From 5.18 on, it is ViT's."""

    replaces = "Dinov2Attention"


class SelfAttention(EncoderAttention):
    """In 5.17, `Dinov2Attention` holds this and the output's projection."""

    replaces = "Dinov2SelfAttention"
    needs = ("query", "key", "value", "attention_head_size", "scaling", "dropout_prob", "config")

    def forward(self: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not self.takes(None, args, kwargs):
            return super().forward(hidden_states, *args, **kwargs)
        k, v, q = self.key(hidden_states), self.value(hidden_states), self.query(hidden_states)
        return self.attend((q, k, v), self.attention_head_size, None, self.dropout_prob), None


_REPLACEMENT = SelfAttention if SelfAttention.replaces in vars(modeling_dinov2) else Attention
FAMILY = Family((_REPLACEMENT,), build_encoder_attention, run_encoder_attention)
