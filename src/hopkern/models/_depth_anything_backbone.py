"""Depth Anything 3: what its backbone does around the blocks.

For one view, the stock code's einops calls take the host as long as the fused blocks do. And it
copies its positions from the host, which waits for the GPU and cannot be captured in a graph.
"""

import functools
from collections.abc import Sequence
from itertools import chain
from typing import Any

import torch
from depth_anything_3.model.dinov2.layers import PatchEmbed  # type: ignore[import-not-found]
from torch import Tensor, nn

from hopkern.blocks.vision import TokensArgs
from hopkern.models._family import Family
from hopkern.models._patch_embedding import is_inference, read_tokens, run_tokens
from hopkern.models._replacement import Replacement, forward_owner
from hopkern.models._vision import attributes_of
from hopkern.models._vision_runs import OPENING, Opening, run_in_turn

_FIRST_JOINED = {"local": 0, "global": 1}  # of the two of [batch, views, tokens] that become one
_STEPS = {"_get_intermediate_layers_not_chunked", "process_attention"}  # that one view skips


class Backbone(Replacement):
    replaces = "DinoVisionTransformer"
    change = "views and positions"
    needs = ("process_attention", "_prepare_rope", "rope", "patch_size", "patch_start_idx")

    def get_intermediate_layers(self: Any, x: Any, n: Any = 1, *args: Any, **kwargs: Any) -> Any:
        if not args and self._is_one_view(x, kwargs):
            blocks = [*self._modules["blocks"]._modules.values()]
            wanted = range(len(blocks) - n, len(blocks)) if isinstance(n, int) else n
            if taken := {*wanted}.intersection(range(len(blocks))):
                return self._run_one_view(x, blocks, taken), []
        return super().get_intermediate_layers(x, n, *args, **kwargs)  # type: ignore[misc]

    def _is_one_view(self: Any, x: Any, options: dict[str, Any]) -> bool:
        """In inference, with no option that is in force."""
        for name, value in options.items():
            is_unset = value is None or (type(value) is list and not value)
            if not is_unset and name != "ref_view_strategy":  # One view is its own reference.
                return False
        is_stock = _STEPS.isdisjoint(vars(self)) and _has_stock_loop(self.__class__)
        return is_stock and self.cat_token and is_inference(x) and x.ndim == 5 and x.shape[1] == 1

    def _run_one_view(self: Any, images: Tensor, blocks: list[Any], taken: set[int]) -> Any:
        """Local and global blocks then differ only in their positions, and can share a call."""
        (batch, _, _, height, width), start = images.shape, self.alt_start
        turns_from = len(blocks) if self.rope is None else max(self.rope_start, 0)
        opened = min(OPENING, turns_from, len(blocks) if start < 0 else start, *taken)
        x = local = self._open(images, blocks[:opened])
        # Those after which this loop has work to do.
        stops = {start - 1, turns_from - 1, len(blocks) - 1, *taken, *(i - 1 for i in taken)}
        results, calls, positions = [], [], [None, None]
        for i, block in enumerate(blocks[opened:], opened):
            if i == turns_from:
                positions = [p[:, 0] for p in self._prepare_rope(batch, 1, height, width, x.device)]
            if i == start:
                x[:, 0] = self.camera_token[:, 0]
            is_global = 0 <= start <= i and i % 2 == 1
            calls.append((block, {"pos": positions[is_global], "attn_mask": None}))
            if i in stops:
                x, calls = run_in_turn(calls, x, i + 1 - len(calls)), []
                local = local if is_global else x
            if i in taken:
                first, second = local[:, None], x[:, None]
                camera = torch.cat([first[:, :, 0], second[:, :, 0]], -1)
                features = torch.cat([first, self.norm(second)], -1)
                results.append((features[:, :, 1 + self.num_register_tokens :], camera))
        return tuple(results)

    def _open(self: Any, images: Tensor, blocks: list[Any]) -> Tensor:
        """The tokens after these local blocks, which have no positions."""
        opening = Opening(self, images.squeeze(1), len(blocks))
        if opening.result is not None:
            return opening.result
        calls = [(block, {"pos": None, "attn_mask": None}) for block in blocks]
        embed = self.prepare_tokens_with_masks
        x = run_in_turn(calls, embed(images).squeeze(1))
        if getattr(embed, "__func__", None) is Backbone.prepare_tokens_with_masks:
            others = chain((self, self.blocks), self.patch_embed.modules())
            opening.remember(self._read_tokens, calls, others)
        return x

    def prepare_tokens_with_masks(self: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
        is_simple = not (args or kwargs) and is_inference(x) and x.ndim == 5
        if is_simple and (out := run_tokens(self._read_tokens, x.flatten(0, 1))) is not None:
            return out.view(*x.shape[:2], *out.shape[1:])
        return super().prepare_tokens_with_masks(x, *args, **kwargs)  # type: ignore[misc]

    def _read_tokens(self: Any, images: Tensor) -> TokensArgs | None:
        cutter = attributes_of(self._modules["patch_embed"], PatchEmbed)
        attributes_of(cutter["_modules"]["norm"], nn.Identity)
        (_, _, height, width), (high, wide) = images.shape, cutter["patch_size"]
        first = self._parameters["cls_token"]
        is_cut_whole = height % high == 0 and width % wide == 0
        if not (is_cut_whole and cutter["flatten_embedding"] and images.dtype is first.dtype):
            return None
        conv = cutter["_modules"]["proj"]
        return read_tokens(images, conv, first, self.register_tokens, self.interpolate_pos_encoding)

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


@functools.cache
def _has_stock_loop(kind: type) -> bool:
    """Whether no subclass has a loop of its own."""
    return sum("_get_intermediate_layers_not_chunked" in vars(base) for base in kind.__mro__) == 1


def _build(modules: Sequence[Any]) -> nn.Module:
    sizes = {"img_size": 8, "patch_size": 4, "embed_dim": 32, "num_heads": 2, "depth": 4}
    return forward_owner(modules[0])(**sizes, alt_start=1, qknorm_start=0, rope_start=1)


@torch.no_grad()
def _run(backbone: Any) -> list[Tensor]:
    images = (torch.randn(2, views, 3, 8, 12).float() for views in (1, 2))
    return [
        x for each in images for pair in backbone.get_intermediate_layers(each, 3)[0] for x in pair
    ]


FAMILY = Family((Backbone,), _build, _run)
