"""timm: the attention layer of its vision transformers."""

from typing import Any

from torch import Tensor

from hopkern.models._replacement import Replacement
from hopkern.nn._attention import project
from hopkern.ops.attention.like_pytorch import attend


class Attention(Replacement):
    replaces = "Attention"
    change = "attention"
    needs = (
        *("qkv", "q_norm", "k_norm", "norm", "proj"),
        *("num_heads", "fused_attn", "attn_drop", "proj_drop"),
    )
    knows = ("scale", "head_dim", "attn_dim", "gate")

    def forward(
        self: Any, x: Tensor, attn_mask: Tensor | None = None, is_causal: bool = False
    ) -> Any:
        if not self.fused_attn:  # People turn it off to see the attention weights.
            return super().forward(x, attn_mask, *([is_causal] if is_causal else []))
        dropout = self.attn_drop.p if self.training else 0.0
        out = attend(*project(self, x), attn_mask, dropout, causal=is_causal)
        out = self.norm(out.flatten(2))
        if getattr(self, "gate", None) is not None:  # Older versions have none.
            out = out * self.gate(x).sigmoid()
        return self.proj_drop(self.proj(out))


REPLACEMENTS = (Attention,)
