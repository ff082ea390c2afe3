"""Attention in plain PyTorch, with every option. All of it is differentiable."""

import math

import torch
from torch import Tensor

from hopkern.reference.attention import dense, ragged
from hopkern.reference.attention.args import NO_EXTRAS, AttentionArgs, Extras


def attention(
    args: AttentionArgs,
    with_lse: bool,
    out: Tensor | None = None,
    lse: Tensor | None = None,
    extras: Extras = NO_EXTRAS,
) -> dense.Result:
    """Returns the output and the LSE, in `out` and `lse` where those are given.

    Rows outside every sequence are left as they are in those, and are otherwise zero and -inf.
    """
    q, rows = args.q, None
    with torch.autocast(q.device.type, enabled=False):
        if (block := _as_block(args)) is not None:
            values, sums = dense.attend(block, args, extras, with_lse)
        else:
            ranges = ragged.query_ranges(args)
            values, sums = _attend_each(args, ranges, extras, with_lse)
            rows = ragged.row_indices(ranges, q.device) if q.ndim == 3 else None

    def place(result: Tensor, target: Tensor | None, fill: float) -> Tensor:
        if rows is None:
            return result.contiguous() if target is None else target.copy_(result)
        if target is None:
            target = result.new_full((q.shape[0], *result.shape[1:]), fill)
        return target.index_copy_(0, rows, result)

    return place(values, out, 0), None if sums is None else place(sums, lse, -math.inf)


def is_one_call(args: AttentionArgs, with_lse: bool) -> bool:
    """Whether this is one call of PyTorch's attention, which the compiler can trace."""
    block = _as_block(args)
    return block is not None and dense.is_one_call(block, args, NO_EXTRAS, with_lse)


def merge_attention(
    out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor
) -> tuple[Tensor, Tensor]:
    """A part whose LSE is -inf adds nothing, whatever its output holds."""
    lses = torch.stack([lse_a, lse_b], dim=-1).to(torch.promote_types(out_a.dtype, torch.float32))
    weights, lse = dense.softmax_with_lse(lses)
    absent = lses == -math.inf
    out = out_a.masked_fill(absent[..., :1], 0) * weights[..., :1]
    out = out + out_b.masked_fill(absent[..., 1:], 0) * weights[..., 1:]
    return out.to(out_a.dtype), lse.float()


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
    for b, block in enumerate(ragged.sequences(args, ranges)):
        slopes = extras.alibi_slopes
        own = extras if slopes is None else extras._replace(alibi_slopes=slopes[b : b + 1])
        out, lse = dense.attend(block, args, own, with_lse)
        outs.append((out if q.ndim == 4 else out[0]).to(q.dtype))
        if lse is not None:
            lses.append(lse if q.ndim == 4 else lse[0])
    return torch.cat(outs), torch.cat(lses) if with_lse else None
