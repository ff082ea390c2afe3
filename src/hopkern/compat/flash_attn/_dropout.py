"""Attention that shows what its dropout did, for tests. It holds every score."""

import math

import torch
from torch import Tensor
from torch.nn.functional import dropout, pad

from hopkern.ops.attention.args import AttentionArgs, Extras
from hopkern.ops.attention.reference import as_block, dense, ragged

_TILE = 128  # flash-attn rounds both lengths up to this


def attend_and_show(args: AttentionArgs, extras: Extras) -> tuple[Tensor, Tensor, Tensor]:
    """The output, the LSE, and `[B, H, Tq, Tk]` weights that are negative where dropped."""
    q, ranges = args.q, ragged.query_ranges(args)
    whole = as_block(args)
    blocks = list(ragged.sequences(args, ranges)) if whole is None else [whole]
    lengths = [(0, 0), *((block.q.shape[1], block.k.shape[1]) for block in blocks)]
    size = [-(-max(sides) // _TILE) * _TILE for sides in zip(*lengths, strict=True)]
    shown = q.new_zeros(len(ranges), q.shape[-2], *size)
    values = args.v if args.cache is None else args.cache.v
    assert values is not None
    out = q.new_zeros(*q.shape[:-1], values.shape[-1])
    lse = q.new_full(q.shape[:-1], -math.inf, dtype=torch.float32)
    for first, block in enumerate(blocks):
        b = slice(first, first + block.q.shape[0])
        with torch.autocast(q.device.type, enabled=False):
            slopes = None if extras.alibi_slopes is None else extras.alibi_slopes[b]
            scores = _scores(block, args, slopes)
            weights, sums = dense.softmax_with_lse(pad(scores, (0, 1), value=-math.inf))
            kept = dropout(torch.ones_like(scores), extras.dropout)
            result = (weights[..., :-1] * kept) @ _by_query_head(block.v, q.shape[-2])
        where = b if q.ndim == 4 else (None, slice(ranges[first].start, ranges[first].stop))
        out[where], lse[where] = result.transpose(1, 2), sums.mT
        weights = _unnormalised(scores.detach(), q.shape[-1])
        shown[b, :, : scores.shape[2], : scores.shape[3]] = weights.where(kept > 0, -weights)
    return out, lse, shown


def _by_query_head(x: Tensor, heads: int) -> Tensor:
    """`[B, T, Hkv, D]` as `[B, H, T, D]`, in at least fp32."""
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    return x.transpose(1, 2).repeat_interleave(heads // x.shape[2], dim=1)


def _scores(block: dense.Block, args: AttentionArgs, slopes: Tensor | None) -> Tensor:
    q, k = (_by_query_head(x, block.q.shape[2]) for x in (block.q, block.k))
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if args.scale is None else args.scale)
    if args.softcap is not None:
        scores = args.softcap * torch.tanh(scores / args.softcap)
    positions = torch.arange(q.shape[2], device=q.device)[:, None] + block.first_query
    ahead = torch.arange(k.shape[2], device=q.device) - positions
    if slopes is not None:
        scores = scores - slopes[..., None, None] * ahead.abs()
    left, right = args.window_left, 0 if args.causal else args.window_right
    hidden = (ahead < (-math.inf if left is None else -left)) | (
        ahead > (math.inf if right is None else right)
    )
    return scores.masked_fill(hidden, -math.inf)


def _unnormalised(scores: Tensor, head_size: int) -> Tensor:
    """exp(score - max so far), as flash-attn's kernel has it. That goes from the last tile back."""
    step = 128 if head_size <= 32 else 32 if 96 < head_size <= 128 else 64
    keys = scores.shape[-1]
    tiles: Tensor = pad(scores, (0, step - keys % step), value=-math.inf).unflatten(-1, (-1, step))
    top = tiles.amax(-1, keepdim=True).flip(-2).cummax(-2).values.flip(-2)
    return (tiles - top.nan_to_num(neginf=0)).exp().flatten(-2)[..., :keys]
