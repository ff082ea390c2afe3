"""Depth Anything 3: its backbone's attention, with the QK norm and 2D RoPE."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from hopkern.models._family import Family
from hopkern.models._packed_attention import PackedAttention, require_known_parts
from hopkern.models._replacement import forward_owner
from hopkern.nn._attention import RotaryPositionEmbedding2D, attention_block


class Attention(PackedAttention):
    replaces = "Attention"
    needs = (
        *("qkv", "q_norm", "k_norm", "rope", "proj"),
        *("num_heads", "fused_attn", "attn_drop", "proj_drop"),
    )

    def forward(
        self,
        x: Tensor,
        pos: Tensor | None = None,
        attn_mask: Tensor | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if not self.takes(args, kwargs):
            return super().forward(x, pos, attn_mask, *args, **kwargs)
        return attention_block(self, x, pos, attn_mask)


def _build(modules: Sequence[Any]) -> nn.Module:
    # The library's class of this name is fused, and so must be tried. Any other is called.
    kinds = (type(module.rope) for module in modules)
    name = RotaryPositionEmbedding2D.__name__
    rope = next((kind for kind in kinds if kind.__name__ == name), RotaryPositionEmbedding2D)
    twin = forward_owner(modules[0])(32, 2, qkv_bias=True, qk_norm=True, rope=rope())
    return require_known_parts(modules, twin)


def _run(module: Any) -> list[Tensor]:
    module.fused_attn, x = True, torch.randn(2, 5, 32, dtype=torch.float32)
    mask = (torch.rand(2, 5, 5) < 0.5) | torch.eye(5, dtype=torch.bool)
    return [module(x), module(x, torch.randint(9, (2, 5, 2)), mask)]


FAMILY = Family((Attention,), _build, _run)
