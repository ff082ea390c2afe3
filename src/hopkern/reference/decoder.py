"""The layers of a decoder's training step, in plain PyTorch. Each rounds once, at its end."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional


class Norm(NamedTuple):
    """An RMS norm that scales by `offset + weight`."""

    weight: Tensor
    offset: float
    eps: float


class AdaptedLinear(NamedTuple):
    """A linear layer whose matrix is `weight + scale * b @ a`."""

    weight: Tensor
    a: Tensor | None = None
    b: Tensor | None = None
    scale: float = 1.0


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def rms_norm(
    x: Tensor, gate: Tensor | None, norm: Norm, cos: Tensor | None, sin: Tensor | None
) -> Tensor:
    y = functional.rms_norm(_wide(x), x.shape[-1:], eps=norm.eps)
    y = y * (norm.offset + norm.weight.to(y.dtype))
    if gate is not None:
        y = y * functional.silu(_wide(gate))
    if cos is not None and sin is not None:
        pairs = cos.shape[1]
        if x.ndim == 3:
            cos, sin = cos[:, None], sin[:, None]
        low, high, rest = y.tensor_split([pairs, 2 * pairs], dim=-1)
        y = torch.cat([low * cos - high * sin, high * cos + low * sin, rest], dim=-1)
    return y.to(x.dtype)


def glu(x: Tensor, gate: Tensor, is_silu: bool) -> Tensor:
    factor = functional.silu(_wide(gate)) if is_silu else _wide(gate).sigmoid()
    return (x * factor).to(x.dtype)


def causal_conv(x: Tensor, weight: Tensor, length: int, positions: Tensor | None) -> Tensor:
    tokens, taps = x.shape[0], weight.shape[1]
    if positions is None:
        positions = torch.arange(tokens, device=x.device) % length
    reach = positions.clamp_min(0)[:, None]
    padded = functional.pad(_wide(x), (0, 0, taps, 0))
    y = torch.zeros_like(padded[taps:])
    for back in range(taps):
        earlier = padded[taps - back :][:tokens].where(reach >= back, 0)
        y = y + earlier * weight[:, -1 - back]
    return functional.silu(y).to(x.dtype)


def causal_conv_step(x: Tensor, weight: Tensor, history: Tensor) -> tuple[Tensor, Tensor]:
    """The output, and the new history."""
    window = torch.cat([history[..., 1:], x[..., None]], dim=-1)
    return functional.silu((_wide(window) * weight).sum(-1)).to(x.dtype), window


def cross_entropy(logits: Tensor, labels: Tensor, ignored: int) -> tuple[Tensor, Tensor]:
    """Each row's loss, and its gradient."""
    counts = labels != ignored
    classes = labels.where(counts, 0).long()[:, None]
    logs = _wide(logits).log_softmax(dim=1)
    chosen = logs.gather(1, classes)
    gradient = logs.exp_().scatter_(1, classes, chosen.expm1())
    return (-chosen[:, 0]).where(counts, 0), gradient.masked_fill_(~counts[:, None], 0)


def pack_linears(linears: Sequence[AdaptedLinear], out: Tensor) -> None:
    width = linears[0].weight.shape[1]
    row, rank = 0, 0
    below = out.zero_()[sum(linear.weight.shape[0] for linear in linears) :, :width]
    for weight, a, b, scale in linears:
        rows = out[row : row + weight.shape[0]]
        rows[:, :width] = weight
        row += weight.shape[0]
        if a is not None and b is not None:
            below[rank : rank + a.shape[0]] = a
            rows[:, width + rank : width + rank + a.shape[0]] = _wide(b) * scale
            rank += a.shape[0]
