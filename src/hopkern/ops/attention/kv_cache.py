"""Appends a step's keys and values to a cache, in plain PyTorch and with no host sync."""

import torch
from torch import Tensor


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


def append(cache: Tensor, new: Tensor, table: Tensor, positions: Tensor) -> None:
    """Writes `[B, T, H, D]` rows at `[B, T]` positions of a cache whose pages `table` lists.

    Like the kernels, it clamps index data that the host has not seen.
    """
    page_size = cache.shape[1]
    positions = positions.clamp(0, table.shape[1] * page_size - 1)
    pages = torch.gather(table, 1, positions // page_size).clamp(0, cache.shape[0] - 1)
    cache[pages, positions % page_size] = new
