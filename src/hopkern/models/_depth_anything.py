"""Depth Anything 3: its backbone's attention, with the QK norm and 2D RoPE."""

from torch import Tensor

from hopkern.models._replacement import Replacement
from hopkern.nn._attention import attention_block


class Attention(Replacement):
    replaces = "Attention"
    change = "attention"
    needs = (
        *("qkv", "q_norm", "k_norm", "rope", "proj"),
        *("num_heads", "fused_attn", "attn_drop", "proj_drop"),
    )
    knows = ("scale",)

    def forward(
        self, x: Tensor, pos: Tensor | None = None, attn_mask: Tensor | None = None
    ) -> Tensor:
        if not self.fused_attn:  # People turn it off to see the attention weights.
            return super().forward(x, pos, attn_mask)  # type: ignore[no-any-return]
        return attention_block(self, x, pos, attn_mask)


REPLACEMENTS = (Attention,)
