"""transformers' DINOv2: attention."""

from typing import Any

from torch import Tensor

from hopkern.models._replacement import Replacement
from hopkern.models._transformers import attend_projected, wants_weights


class SelfAttention(Replacement):
    replaces = "Dinov2SelfAttention"
    change = "attention"
    needs = ("query", "key", "value", "attention_head_size", "scaling", "dropout_prob", "config")
    knows = ("num_attention_heads", "all_head_size", "is_causal")

    def forward(self: Any, hidden_states: Tensor, **kwargs: Any) -> Any:
        if wants_weights(self, kwargs):
            return super().forward(hidden_states, **kwargs)
        projected = self.query(hidden_states), self.key(hidden_states), self.value(hidden_states)
        dropout = self.dropout_prob if self.training else 0.0
        size = self.attention_head_size
        return attend_projected(projected, size, self.scaling, None, dropout), None


REPLACEMENTS = (SelfAttention,)
