"""Depth Anything 3: what its backbone does between the blocks.

For one view, the stock code's einops calls take the host as long as the fused blocks do. And it
copies its positions from the host, which waits for the GPU and cannot be captured in a graph.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from hopkern.models._family import Family
from hopkern.models._replacement import Replacement, forward_owner

_FIRST_JOINED = {"local": 0, "global": 1}  # of the two of [batch, views, tokens] that become one


class Backbone(Replacement):
    replaces = "DinoVisionTransformer"
    change = "views and positions"
    needs = ("process_attention", "_prepare_rope", "rope", "patch_size", "patch_start_idx")

    def process_attention(
        self,
        x: Tensor,
        block: Any,
        attn_type: str = "global",
        pos: Tensor | None = None,
        attn_mask: Tensor | None = None,
    ) -> Any:
        first = _FIRST_JOINED.get(attn_type)
        if first is None:
            return super().process_attention(x, block, attn_type, pos, attn_mask)  # type: ignore[misc]
        pos = None if pos is None else pos.flatten(first, first + 1)
        out = block(x.flatten(first, first + 1), pos=pos, attn_mask=attn_mask)
        return torch.unflatten(out, first, (x.shape[first], -1))

    def _prepare_rope(
        self: Any, batch: int, views: int, height: int, width: int, device: Any
    ) -> Any:
        """For the local blocks each token's (y, x), and for the global ones 1 for a patch."""
        size, specials = self.patch_size, self.patch_start_idx
        if self.rope is None or specials <= 0:
            return super()._prepare_rope(batch, views, height, width, device)  # type: ignore[misc]
        pos = self.position_getter(batch * views, height // size, width // size, device=device)
        pos = nn.functional.pad(pos + 1, (0, 0, specials, 0)).view(batch, views, -1, 2)
        return pos, pos.sign()


def _build(modules: Sequence[Any]) -> nn.Module:
    sizes = {"img_size": 8, "patch_size": 4, "embed_dim": 32, "num_heads": 2, "depth": 2}
    return forward_owner(modules[0])(**sizes, alt_start=1, qknorm_start=0, rope_start=0)


def _run(backbone: Any) -> list[Tensor]:
    [(features, _)], _ = backbone.get_intermediate_layers(torch.randn(2, 2, 3, 8, 12).float())
    return [features]


FAMILY = Family((Backbone,), _build, _run)
