"""transformers' ViT: attention."""

from typing import Any

from torch import Tensor

from hopkern.models._family import Family
from hopkern.models._transformers import (
    EncoderAttention,
    build_encoder_attention,
    run_encoder_attention,
)


class Attention(EncoderAttention):
    replaces = "ViTAttention"
    needs = (
        *("q_proj", "k_proj", "v_proj", "o_proj"),
        *("head_dim", "scaling", "attention_dropout", "config"),
    )

    def forward(
        self: Any, hidden_states: Tensor, attention_mask: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        x, mask = hidden_states, attention_mask
        if not self.takes(mask, args, kwargs):
            return super().forward(x, mask, *args, **kwargs)
        projected = self.q_proj(x), self.k_proj(x), self.v_proj(x)
        out = self.attend(projected, self.head_dim, mask, self.attention_dropout)
        return self.o_proj(out), None


FAMILY = Family((Attention,), build_encoder_attention, run_encoder_attention)
