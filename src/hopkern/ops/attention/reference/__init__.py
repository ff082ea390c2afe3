"""Attention in plain PyTorch, with every option. All of it is differentiable."""

import math

import torch
from torch import Tensor

from hopkern.ops.attention.args import (
    NO_EXTRAS,
    AttentionArgs,
    Extras,
    MergeArgs,
    MergeBackwardArgs,
)
from hopkern.ops.attention.reference import dense, ragged


def attention(args: AttentionArgs, extras: Extras = NO_EXTRAS) -> dict[str, Tensor]:
    """Rows outside every sequence get zeros, and an LSE of -inf."""
    q, with_lse, rows = args.q, args.with_lse, None
    with torch.autocast(q.device.type, enabled=False):
        if (block := as_block(args)) is not None:
            values, sums = dense.attend(block, args, extras, with_lse)
        else:
            ranges = ragged.query_ranges(args)
            values, sums = _attend_each(args, ranges, extras, with_lse)
            rows = ragged.row_indices(ranges, q.device) if q.ndim == 3 else None

    def place(result: Tensor, fill: float) -> Tensor:
        if rows is None:
            return result.contiguous()
        return result.new_full((q.shape[0], *result.shape[1:]), fill).index_copy_(0, rows, result)

    return {"out": place(values, 0)} | ({} if sums is None else {"lse": place(sums, -math.inf)})


def merge_attention(args: MergeArgs) -> dict[str, Tensor]:
    """A part whose LSE is -inf adds nothing, whatever its output holds."""
    (out_a, out_b), weights, lse = _weigh(args)
    out = out_a * weights[..., :1] + out_b * weights[..., 1:]
    return {"out": out.to(out_a.dtype), "lse": lse.float()}


def merge_attention_backward(args: MergeBackwardArgs) -> dict[str, Tensor]:
    """Autograd can differentiate this again."""
    (out_a, out_b), weights, lse = _weigh(args.parts)
    blind = lse == -math.inf
    grad_out = args.grad_out.to(weights.dtype).masked_fill(blind[..., None], 0)
    grad_lse = args.grad_lse.masked_fill(blind, 0)
    share_a, share_b = weights.unbind(-1)
    difference = (grad_out * (out_a.to(weights.dtype) - out_b)).sum(-1)
    return {
        "out_a": (grad_out * share_a[..., None]).to(out_a.dtype),
        "lse_a": (share_a * (grad_lse + share_b * difference)).float(),
        "out_b": (grad_out * share_b[..., None]).to(out_a.dtype),
        "lse_b": (share_b * (grad_lse - share_a * difference)).float(),
    }


def _weigh(args: MergeArgs) -> tuple[tuple[Tensor, Tensor], Tensor, Tensor]:
    """The outputs, with zeros where they are absent, their `[..., 2]` shares, and the LSE."""
    out_a, lse_a, out_b, lse_b = args
    lses = torch.stack([lse_a, lse_b], dim=-1).to(torch.promote_types(out_a.dtype, torch.float32))
    absent = lses == -math.inf
    outs = out_a.masked_fill(absent[..., :1], 0), out_b.masked_fill(absent[..., 1:], 0)
    return outs, *dense.softmax_with_lse(lses)


def as_block(args: AttentionArgs) -> dense.Block | None:
    """The call as one block, if no index tensor has to be read."""
    if args.k is None or args.v is None or args.rows is not None:
        return None
    return dense.Block(args.q, args.k, args.v, args.mask, args.k.shape[1] - args.q.shape[1], 0)


def _attend_each(
    args: AttentionArgs, ranges: list[range], extras: Extras, with_lse: bool
) -> dense.Result:
    """Every sequence's results, one after another in q's layout."""
    q, values = args.q, args.v if args.cache is None else args.cache.v
    assert values is not None
    # An empty first part gives a batch of no sequences its shapes, and its gradients.
    others = [x[:0].sum() for x in (args.k, args.v, args.sinks) if x is not None]
    nothing = sum(others, q[:0].sum(dim=-1))
    outs, lses = [nothing[..., None].expand(*nothing.shape, values.shape[-1])], [nothing.float()]
    misplaced = ragged.misplaced(args, ranges)
    for b, block in enumerate(ragged.sequences(args, ranges)):
        slopes = extras.alibi_slopes
        own = extras if slopes is None else extras._replace(alibi_slopes=slopes[b : b + 1])
        out, lse = dense.attend(block, args, own, with_lse)
        if misplaced[b]:
            out, lse = out * math.nan, None if lse is None else lse * math.nan
        outs.append((out if q.ndim == 4 else out[0]).to(q.dtype))
        if lse is not None:
            lses.append(lse if q.ndim == 4 else lse[0])
    return torch.cat(outs), torch.cat(lses) if with_lse else None
