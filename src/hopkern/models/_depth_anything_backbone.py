"""Depth Anything 3: what its backbone does around the blocks.

For one view, the stock code's einops calls take the host as long as the fused blocks do. And it
copies its positions from the host, which waits for the GPU and cannot be captured in a graph.
"""

import functools
from collections.abc import Sequence
from itertools import chain
from typing import Any

import torch
from depth_anything_3.model.dinov2.layers import PatchEmbed, PositionGetter  # type: ignore[import-not-found]
from torch import Tensor, nn

from hopkern.blocks.vision import TokensArgs
from hopkern.models._family import Family
from hopkern.models._patch_embedding import is_inference, read_tokens, run_tokens
from hopkern.models._replacement import Replacement, forward_owner
from hopkern.models._vision import attributes_of
from hopkern.models._vision_runs import OPENING, Opening, run_in_turn

_FIRST_JOINED = {"local": 0, "global": 1}  # of the two of [batch, views, tokens] that become one
# The methods that one view skips.
_STEPS = {"_get_intermediate_layers_not_chunked", "process_attention", "_prepare_rope"}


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
        loop = getattr(self._get_intermediate_layers_not_chunked, "__qualname__", "")
        is_stock = loop.startswith(f"{self.replaces}.") and _STEPS.isdisjoint(vars(self))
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
                positions = self._view_positions(batch, height, width, x.device)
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

    def _view_positions(self: Any, batch: int, height: int, width: int, device: Any) -> list[Any]:
        """For one view. Making them takes the host as long as four blocks take the GPU."""
        size, specials = self.patch_size, self.patch_start_idx
        is_stock = type(self.position_getter) is PositionGetter and specials > 0
        if not is_stock or _is_capturing(device):
            return [x[:, 0] for x in self._prepare_rope(batch, 1, height, width, device)]
        both = _kept_positions(height // size, width // size, specials, device)
        return [x if batch == 1 else x.expand(batch, -1, -1) for x in both]

    def _open(self: Any, images: Tensor, blocks: list[Any]) -> Tensor:
        """The tokens after these local blocks, which have no positions."""
        opening = Opening(self, self, images.squeeze(1), len(blocks))
        if opening.result is not None:
            return opening.result
        calls = [(block, {"pos": None, "attn_mask": None}) for block in blocks]
        embed = self.prepare_tokens_with_masks
        x = run_in_turn(calls, embed(images).squeeze(1))
        if getattr(embed, "__func__", None) is Backbone.prepare_tokens_with_masks:
            others = chain((self, self.blocks), self.patch_embed.modules())
            opening.remember(calls, others)
        return x

    def prepare_tokens_with_masks(self: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
        is_simple = not (args or kwargs) and is_inference(x) and x.ndim == 5
        if is_simple and (out := run_tokens(self.read_tokens, x.flatten(0, 1))) is not None:
            return out.view(*x.shape[:2], *out.shape[1:])
        return super().prepare_tokens_with_masks(x, *args, **kwargs)  # type: ignore[misc]

    def read_tokens(self: Any, images: Tensor) -> TokensArgs | None:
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
        getter = self.position_getter
        if type(getter) is PositionGetter and _is_capturing(device):
            getter = PositionGetter()  # What it keeps would be empty until the graph runs.
        pos = getter(batch * views, height // size, width // size, device=device)
        pos = _after_specials(pos, specials).view(batch, views, -1, 2)
        return pos, pos.sign()


def _is_capturing(device: Any) -> bool:
    return torch.device(device).type == "cuda" and torch.cuda.is_current_stream_capturing()


@functools.cache  # for each size of image, as the stock code keeps its own
def _kept_positions(rows: int, columns: int, specials: int, device: Any) -> tuple[Tensor, Tensor]:
    """They come from the host, so they are whole before any stream reads them."""
    pos = _after_specials(PositionGetter()(1, rows, columns, "cpu"), specials)
    return pos.to(device), pos.sign().to(device)


def _after_specials(pos: Tensor, specials: int) -> Tensor:
    return nn.functional.pad(pos + 1, (0, 0, specials, 0))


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
