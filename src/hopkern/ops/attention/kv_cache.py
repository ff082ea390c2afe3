"""Appends a step's keys and values to a cache, with no host sync.

`launch` does it all at once. Where it cannot, the other two do it in plain PyTorch.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hopkern._runtime.fused import try_launch


class AppendArgs(NamedTuple):
    """csrc/ops/cache_append/entries.h describes these."""

    q: Tensor
    k: Tensor
    v: Tensor
    q_starts: Tensor | None
    k_starts: Tensor | None
    table: Tensor | None
    cached: Tensor
    cos: Tensor | None
    sin: Tensor | None
    origins: Tensor | None
    interleaved: bool
    queries_advance: bool


def launch(args: AppendArgs, k_cache: Tensor, v_cache: Tensor) -> tuple[Tensor, Tensor] | None:
    """The queries and the new lengths, or None if no kernel takes the call."""
    lengths = args.cached.new_empty(args.cached.shape, dtype=torch.int32)
    written = {"k_cache": k_cache, "v_cache": v_cache, "lengths": lengths}
    if args.cos is not None:
        written["out"] = args.q.new_empty(args.q.shape)
    is_done = try_launch("cache_append", args, written)
    return (written.get("out", args.q), lengths) if is_done else None


def rotate(x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, interleaved: bool) -> Tensor:
    """Turns the first 2 * cos.shape[1] channels of `[B, T, H, D]` by `[B, T]` positions."""
    half = cos.shape[1]
    positions = positions.clamp(0, cos.shape[0] - 1)
    cos, sin = cos[positions][:, :, None].float(), sin[positions][:, :, None].float()
    if interleaved:
        first, second = slice(0, 2 * half, 2), slice(1, 2 * half, 2)
    else:
        first, second = slice(0, half), slice(half, 2 * half)
    turned = x.clone()
    turned[..., first] = x[..., first] * cos - x[..., second] * sin
    turned[..., second] = x[..., first] * sin + x[..., second] * cos
    return turned


def append(
    caches: Sequence[Tensor], news: Sequence[Tensor], table: Tensor, positions: Tensor
) -> None:
    """Writes `[B, T, H, D]` rows at `[B, T]` positions of caches whose pages `table` lists.

    The host has not seen the index data. A row that has no place in the caches is left out.
    """
    page_count, page_size = caches[0].shape[:2]
    capacity = table.shape[1] * page_size
    if positions.numel() == 0 or capacity == 0 or page_count == 0:
        return
    inside = positions.clamp(0, capacity - 1)
    listed = torch.gather(table, 1, inside // page_size)
    pages = listed.clamp(0, page_count - 1)
    fits = ((inside == positions) & (pages == listed)).flatten()

    # Selecting rows would sync. So one that does not fit repeats the write of one that does, and
    # if none does, all write back what is there.
    any_fits, stand_in = fits.max(0)
    rows = torch.where(fits, torch.arange(fits.numel(), device=fits.device), stand_in)
    slots = pages.flatten()[rows], inside.flatten()[rows] % page_size
    for cache, new in zip(caches, news, strict=True):
        cache[slots] = torch.where(any_fits, new.flatten(0, 1)[rows], cache[slots])
