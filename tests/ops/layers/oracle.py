"""The per-head LayerNorm and 2D RoPE, from their definitions."""

import torch


def normalized(x, weight, bias, eps=1e-5):
    centred = x - x.mean(dim=-1, keepdim=True)
    y = centred / (centred.square().mean(dim=-1, keepdim=True) + eps).sqrt()
    y = y if weight is None else y * weight.to(x.dtype)
    return y if bias is None else y + bias.to(x.dtype)


def turned(x, positions, base=100.0):
    """`x` is [B, N, H, D], and `positions` is [B, N, 2]."""
    halves = []
    for axis, half in enumerate(x.chunk(2, dim=-1)):
        size = half.shape[-1]
        exponents = torch.arange(0, size, 2, device=x.device).double().repeat(2) / size
        angles = positions[..., axis, None, None] / base**exponents
        low, high = half.chunk(2, dim=-1)
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        halves.append(half * cos + torch.cat([-high, low], dim=-1) * sin)
    return torch.cat(halves, dim=-1)
