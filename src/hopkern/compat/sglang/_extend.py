"""SGLang's attention for prompts, with and without a cached prefix."""

import json
from collections.abc import Sequence

import torch
from torch import Tensor

from hopkern.compat.sglang._arguments import (
    CACHE_NAMES,
    SHARED_NAMES,
    first,
    is_wider,
    positive,
    read_cache,
    read_mask,
    refuse_score_mod,
)
from hopkern.ops.attention import require_tensors
from hopkern.ops.attention.args import AttentionArgs, Rows
from hopkern.ops.attention.operators import dispatch

_CONTEXT_NAMES = json.dumps(
    {
        **SHARED_NAMES,
        "out": "o",
        "q_rows.starts": "b_start_loc",
        "q_rows.lengths": "b_seq_len",
        "k_rows.starts": "b_start_loc",
        "k_rows.lengths": "b_seq_len",
    }
)
EXTEND_NAMES = json.dumps(
    {
        **CACHE_NAMES,
        "q": "q_extend",
        "k": "k_extend",
        "v": "v_extend",
        "out": "o_extend",
        "lse": "lse_extend",
        "q_rows.starts": "qo_indptr",
        "k_rows.starts": "qo_indptr",
        "packed_mask.values": "custom_mask",
        "packed_mask.starts": "mask_indptr",
        "packed_mask.offsets": "window_kv_offsets",
        "packed_mask.ignore_cached": "skip_prefix_custom_mask",
        "window": "sliding_window_size",
        "skip_cached": "skip_prefix",
        "skip_new": "skip_extend",
    }
)


def extend_attention_fwd(
    q_extend: Tensor,
    k_extend: Tensor,
    v_extend: Tensor,
    o_extend: Tensor,
    k_buffer: Tensor,
    v_buffer: Tensor,
    qo_indptr: Tensor,
    kv_indptr: Tensor,
    kv_indices: Tensor,
    custom_mask: Tensor | None,
    is_causal: bool,
    mask_indptr: Tensor | None,
    max_len_extend: int,
    k_scale: float | Tensor | None,
    v_scale: float | Tensor | None,
    sm_scale: float | None = None,
    logit_cap: float = 0.0,
    skip_prefix_custom_mask: bool = True,
    sliding_window_size: int = -1,
    sinks: Tensor | None = None,
    window_kv_offsets: Tensor | None = None,
    xai_temperature_len: int = -1,
    lse_extend: Tensor | None = None,
    skip_prefix: bool = False,
    skip_extend: bool = False,
    page_size: int = 1,
    score_mod: object = None,
    aux_tensors: object = None,
    extend_seq_lens_cpu: Sequence[int] | Tensor | None = None,
    identity_kv_indices: bool = False,
    bf16_dot: bool = False,
    block_boundaries: Tensor | None = None,
) -> None:
    """`hopkern.extend_attention`, written to `o_extend` and `lse_extend`.

    Without `is_causal`, the window reaches as far ahead as back. `max_len_extend`,
    `extend_seq_lens_cpu` and `bf16_dot` are hints, and are not read.
    """
    refuse_score_mod(score_mod, aux_tensors)
    require_tensors(o_extend=o_extend, qo_indptr=qo_indptr, kv_indptr=kv_indptr)
    if identity_kv_indices:  # SGLang then does not read kv_indices, so it may hold anything.
        kv_indices = torch.arange(k_buffer.shape[:-2].numel(), device=k_buffer.device)
    if skip_extend and k_extend.shape[0] == 0:  # Never read, but their rows fix the positions.
        k_extend = k_extend.new_empty(q_extend.shape[0], *k_extend.shape[1:])
        v_extend = v_extend.new_empty(q_extend.shape[0], *v_extend.shape[1:])
    if isinstance(kv_indices, Tensor) and kv_indices.numel() == 0:
        # With no cached key, context parallelism passes only its own heads of the new ones.
        k_buffer, v_buffer = (x[..., : k_extend.shape[1], :] for x in (k_buffer, v_buffer))

    batch, window = count_sequences(qo_indptr), positive(sliding_window_size)
    offsets = None if window is None else window_kv_offsets
    mask = read_mask(custom_mask, mask_indptr, offsets, skip_prefix_custom_mask, batch)
    temperature, kv_indptr = positive(xai_temperature_len), first(kv_indptr, batch + 1)
    args = AttentionArgs(
        q_extend,
        k_extend,
        v_extend,
        scale=sm_scale or None,
        softcap=positive(logit_cap),
        sinks=sinks,
        causal=is_causal if mask is None else False,
        window_left=window,
        window_right=None if is_causal else window,
        rows=Rows(qo_indptr, None, qo_indptr, None, temperature, skip_prefix, skip_extend),
        cache=read_cache(
            q_extend, k_buffer, v_buffer, kv_indptr, kv_indices, k_scale, v_scale, page_size
        ),
        packed_mask=mask,
        with_lse=lse_extend is not None,
        spelling=EXTEND_NAMES,
    )
    calls = [args]
    if block_boundaries is not None and args.causal:
        calls.append(_bidirectional_blocks(args, qo_indptr, kv_indptr, block_boundaries))
    write(calls, qo_indptr, o_extend, lse_extend)


def count_sequences(qo_indptr: Tensor) -> int:
    """The operator refuses offsets that are no vector."""
    return qo_indptr.numel() - 1 if isinstance(qo_indptr, Tensor) else 0


def write(calls: list[AttentionArgs], qo_indptr: Tensor, o: Tensor, lse: Tensor | None) -> None:
    """Runs the calls in order, and leaves the rows of no sequence alone."""
    q = calls[0].q
    out = o.new_empty(o.shape, dtype=q.dtype) if is_wider(o, q) else o
    for args in calls:
        dispatch(args, out, lse)
    if out is not o:
        tokens = torch.arange(out.shape[0], device=out.device)[:, None, None]
        torch.where((tokens >= qo_indptr[0]) & (tokens < qo_indptr[-1]), out, o, out=o)


def _bidirectional_blocks(
    args: AttentionArgs, qo_indptr: Tensor, kv_indptr: Tensor, boundaries: Tensor
) -> AttentionArgs:
    """A call for the rows that see ahead, in place of a tokens x tokens mask.

    A sequence's two boundaries end two blocks, whose queries see every key up to that end. So each
    block is a sequence of its own, and not causal. Its last query is also its last key, which
    keeps the positions as they were.
    """
    rows, cache = args.rows, args.cache
    assert rows is not None
    assert cache is not None
    starts, batch = qo_indptr[:-1, None], qo_indptr.shape[0] - 1
    if not isinstance(boundaries, Tensor) or boundaries.dtype not in (torch.int32, torch.int64):
        got = getattr(boundaries, "dtype", type(boundaries).__name__)
        raise TypeError(f"block_boundaries must be an int32 or int64 tensor, got {got}")
    if boundaries.shape != (batch, 2) or boundaries.device != starts.device:
        raise ValueError(
            f"block_boundaries must have shape [{batch}, 2] and be on {starts.device}, "
            f"got {list(boundaries.shape)} on {boundaries.device}"
        )

    cached = kv_indptr.diff()[:, None]
    ends = boundaries.long().cummax(1).values.masked_fill(boundaries[:, :1] < 0, 0)
    ends = (ends - cached).minimum(qo_indptr.diff()[:, None]).clamp(min=0)  # among new tokens
    begins = torch.nn.functional.pad(ends[:, :1], (1, 0))

    def each(x: Tensor) -> Tensor:
        return x.expand(batch, 2).flatten()

    return args._replace(
        causal=False,
        rows=rows._replace(
            q_starts=each(starts + begins),
            q_lengths=each(ends - begins),
            k_starts=each(starts),
            k_lengths=each(ends),
        ),
        cache=cache._replace(starts=each(kv_indptr[:-1, None]), lengths=each(cached)),
    )


def context_attention_fwd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    o: Tensor,
    b_start_loc: Tensor,
    b_seq_len: Tensor,
    max_input_len: int,
    is_causal: bool = True,
    sm_scale: float | None = None,
) -> None:
    """Self-attention for packed sequences, given by first row and length, written to `o`.

    `max_input_len` is a hint, and is not read.
    """
    require_tensors(o=o, b_start_loc=b_start_loc, b_seq_len=b_seq_len)
    rows = Rows(b_start_loc, b_seq_len, b_start_loc, b_seq_len)
    dispatch(
        AttentionArgs(q, k, v, sm_scale, causal=is_causal, rows=rows, spelling=_CONTEXT_NAMES), o
    )
