"""transformers' ViT: attention."""

from typing import Any

from torch import Tensor

from hopkern.models._replacement import Replacement
from hopkern.models._transformers import attend_projected, wants_weights


class Attention(Replacement):
    replaces = "ViTAttention"
    change = "attention"
    needs = (
        *("q_proj", "k_proj", "v_proj", "o_proj"),
        *("head_dim", "scaling", "attention_dropout", "config"),
    )

    def forward(self: Any, hidden_states: Tensor, attention_mask: Any = None, **kwargs: Any) -> Any:
        # The masks that transformers makes for flash-attn and FlexAttention suit only them.
        mask = attention_mask
        is_plain = mask is None or (isinstance(mask, Tensor) and mask.ndim == 4)
        if wants_weights(self, kwargs) or not is_plain:
            return super().forward(hidden_states, mask, **kwargs)
        x = hidden_states
        projected = self.q_proj(x), self.k_proj(x), self.v_proj(x)
        dropout = self.attention_dropout if self.training else 0.0
        out = attend_projected(projected, self.head_dim, self.scaling, mask, dropout)
        return self.o_proj(out), None


REPLACEMENTS = (Attention,)
