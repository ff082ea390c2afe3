"""Attention for one sequence, straight from its definition."""

import math
from typing import NamedTuple

import torch

from checks import assert_accurate, rounding


class Sequence(NamedTuple):
    """One sequence's inputs, with every key that counts towards its positions."""

    q: torch.Tensor  # [Tq, H, D]
    k: torch.Tensor  # [Tk, Hkv, D]
    v: torch.Tensor
    mask: torch.Tensor | None = None  # broadcasts to [H, Tq, Tk]
    bias: torch.Tensor | None = None


def formula(
    sequence,
    dtype=torch.float64,
    *,
    causal=False,
    scale=None,
    window=None,
    softcap=None,
    sinks=None,
    temperature_length=None,
    rows=None,
    trace=None,
):
    """The output and the LSE of the queries in `rows` (all of them by default), in `dtype`.

    `trace` gets the `[H, Tq, Tk]` products, the scores and their weights, with the sink's last.
    """
    q, k, v = (x.to(dtype).transpose(0, 1) for x in sequence[:3])
    heads, queries, size = q.shape
    keys = k.shape[1]
    shared = torch.arange(heads, device=q.device) // (heads // k.shape[0])
    rows = torch.arange(queries, device=q.device) if rows is None else rows
    position = (rows + keys - queries)[:, None]
    key = torch.arange(keys, device=q.device)

    products = q[:, rows] @ k[shared].transpose(1, 2)
    scores = products * (size**-0.5 if scale is None else scale)
    if softcap is not None:
        scores = softcap * (scores / softcap).tanh()
    if temperature_length is not None:
        factor = position.double().log2() / math.log2(temperature_length)
        scores = scores * torch.where(position > temperature_length, factor, 1).to(dtype)
    if sequence.bias is not None:
        scores = scores + sequence.bias.expand(heads, queries, keys)[:, rows].to(dtype)

    left, right = window or (None, None)
    visible = torch.ones_like(scores, dtype=torch.bool)
    if causal:
        visible = visible & (key <= position)
    if left is not None:
        visible = visible & (position - key <= left)
    if right is not None:
        visible = visible & (key - position <= right)
    if sequence.mask is not None:
        visible = visible & sequence.mask.expand(heads, queries, keys)[:, rows]

    # One more column holds the sink. In a row that sees nothing, it takes all the weight.
    blind = ~visible.any(dim=-1, keepdim=True)
    extra = torch.where(blind, 0, -math.inf) if sinks is None else sinks[:, None, None]
    scores = torch.cat([scores.where(visible, -math.inf), extra.to(dtype).expand_as(blind)], -1)
    weights = scores.softmax(dim=-1)
    if trace is not None:
        trace.update(products=products, scores=scores, weights=weights)
    out = weights[..., :-1] @ v[shared]
    lse = scores.logsumexp(dim=-1)
    if sinks is None:
        lse = lse.masked_fill(blind[..., 0], -math.inf)
    return out.transpose(0, 1), lse.transpose(0, 1)


def assert_sequence(sequence, out, lse=None, **options):
    """`out` and `lse` are as accurate as promised, as a whole and in their worst row."""
    exact, exact_lse = formula(sequence, **options)
    plain, plain_lse = formula(sequence, out.dtype, **options)
    assert out.shape == exact.shape
    if out.numel() == 0:
        return
    errors = (out.double() - exact).norm(dim=-1).nan_to_num(math.inf)
    worst_plain = (plain.double() - exact).norm(dim=-1).max()
    allowed = 4 * worst_plain + 2 * rounding(out.dtype) * exact.norm(dim=-1).max()
    wrong = (errors > allowed).nonzero().tolist()
    assert not wrong, (
        f"{len(wrong)} of {errors.numel()} rows are wrong, with {len(sequence.k)} keys. "
        f"[token, head] from {wrong[:4]} to {wrong[-1]}, worst {errors.max():.3g} > {allowed:.3g}"
    )
    assert_accurate(out, exact, plain)
    blind = exact_lse == -math.inf
    assert (out[blind] == 0).all()
    if lse is not None:
        assert lse.dtype == torch.float32
        assert torch.equal(lse == -math.inf, blind)
        assert_accurate(lse[~blind], exact_lse[~blind], plain_lse[~blind])


def assert_dense(q, k, v, out, lse=None, *, mask=None, bias=None, **options):
    shape = (q.shape[0], q.shape[2], q.shape[1], k.shape[1])
    assert out.shape == (*q.shape[:3], v.shape[3])
    assert out.dtype == q.dtype
    for b in range(q.shape[0]):
        terms = (None if x is None else x.expand(shape)[b] for x in (mask, bias))
        sequence = Sequence(q[b], k[b], v[b], *terms)
        assert_sequence(sequence, out[b], None if lse is None else lse[b], **options)


def exact_merge(out_a, lse_a, out_b, lse_b):
    lse = torch.logaddexp(lse_a.double(), lse_b.double())
    return (lse_a - lse).exp()[..., None] * out_a + (lse_b - lse).exp()[..., None] * out_b, lse
