"""Attention in plain PyTorch, with every option. All of it is differentiable."""

import math

import torch
from torch import Tensor

from hopkern.ops.attention.args import NO_EXTRAS, AttentionArgs, Extras, MergeArgs
from hopkern.ops.attention.reference import dense, ragged


def attention(args: AttentionArgs, extras: Extras = NO_EXTRAS) -> dict[str, Tensor]:
    """Rows outside every sequence get zeros, and an LSE of -inf."""
    q, with_lse, rows = args.q, args.with_lse, None
    with torch.autocast(q.device.type, enabled=False):
        if (block := _as_block(args)) is not None:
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


def is_one_call(args: AttentionArgs) -> bool:
    """Whether this is one call of PyTorch's attention, which a tracer can follow."""
    block = _as_block(args)
    return block is not None and dense.is_one_call(block, args, NO_EXTRAS, args.with_lse)


def merge_attention(args: MergeArgs) -> dict[str, Tensor]:
    """A part whose LSE is -inf adds nothing, whatever its output holds."""
    out_a, lse_a, out_b, lse_b = args
    lses = torch.stack([lse_a, lse_b], dim=-1).to(torch.promote_types(out_a.dtype, torch.float32))
    weights, lse = dense.softmax_with_lse(lses)
    absent = lses == -math.inf
    out = out_a.masked_fill(absent[..., :1], 0) * weights[..., :1]
    out = out + out_b.masked_fill(absent[..., 1:], 0) * weights[..., 1:]
    return {"out": out.to(out_a.dtype), "lse": lse.float()}


def _as_block(args: AttentionArgs) -> dense.Block | None:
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
    # An empty first part gives a batch of no sequences its shapes, and a gradient.
    nothing = q[:0].sum(dim=-1)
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
