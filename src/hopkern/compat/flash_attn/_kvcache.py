"""A decoding step: rotate, append to the caches, and attend to them."""

import json
from typing import NamedTuple

import torch
from torch import Tensor

from hopkern._runtime.index_checks import is_checked
from hopkern.compat.flash_attn._call import SHARED_NAMES, Call, Result, describe, run
from hopkern.compat.flash_attn._fp8 import FP8
from hopkern.compat.flash_attn._options import Options, bounds
from hopkern.compat.flash_attn._sequences import (
    Layout,
    check_indices,
    count_sequences,
    is_shifted,
    places,
)
from hopkern.ops.attention import kv_cache, require_tensors
from hopkern.ops.attention.operators import attention

_NAMES = json.dumps(
    SHARED_NAMES
    | {
        "k": "k_cache",
        "v": "v_cache",
        "k_rows.lengths": "cache_seqlens",
        "cache.k": "k_cache",
        "cache.v": "v_cache",
        "cache.indices": "block_table or cache_batch_idx",
        "cache.rows.starts": "cache_batch_idx or cache_leftpad",
        "cache.rows.lengths": "cache_seqlens",
    }
)


class Step(NamedTuple):
    q: Tensor
    k_cache: Tensor
    v_cache: Tensor
    k: Tensor | None
    v: Tensor | None
    rotary_cos: Tensor | None
    rotary_sin: Tensor | None
    cache_seqlens: int | Tensor | None
    cache_batch_idx: Tensor | None
    cache_leftpad: Tensor | None
    table: Tensor | None
    rotary_interleaved: bool
    cu_seqlens_q: Tensor | None
    cu_seqlens_k_new: Tensor | None
    rotary_seqlens: Tensor | None


@torch.no_grad()  # flash-attn has no backward pass for this function.
def take_step(step: Step, options: Options) -> Result:
    q, k_cache, v_cache, k, v = step.q, step.k_cache, step.v_cache, step.k, step.v
    batch, capacity = _check(step)
    cached = capacity if step.cache_seqlens is None else step.cache_seqlens
    if not isinstance(cached, Tensor):
        cached = torch.full((batch,), cached, dtype=torch.int32, device=q.device)
    window = bounds(options.window_size)
    is_dense = (
        step.table is None
        and step.cache_batch_idx is None
        and step.cache_leftpad is None
        and step.cu_seqlens_q is None
        and not (options.attention_chunk or is_shifted(*window))
        and k_cache.shape[0] == batch
        and k_cache.dtype != FP8
    )
    table = None if is_dense else _table(step, batch)

    def described(q: Tensor, lengths: Tensor) -> Call:
        layout = Layout(step.cu_seqlens_q, None, None, lengths, table, step.cache_leftpad)
        return describe(q, k_cache, v_cache, options, layout, _NAMES, window)

    if k is None or v is None or not batch:
        return run(described(q, cached))
    advances = options.causal or window != (None, None) or options.attention_chunk > 0
    if not is_checked(cached):
        attention.prepare(described(q, cached).args)  # Bad arguments must leave the caches alone.
        args = kv_cache.AppendArgs(
            *(q, k, v, step.cu_seqlens_q, step.cu_seqlens_k_new, table, cached),
            *(step.rotary_cos, step.rotary_sin, step.rotary_seqlens),
            *(bool(step.rotary_interleaved), bool(advances)),
        )
        if (done := kv_cache.launch(args, k_cache, v_cache)) is not None:
            return run(described(*done))

    # A negative length stays one, so that the kernel sees the fault.
    if step.cu_seqlens_k_new is None:
        lengths = torch.add(cached, cached >= 0, alpha=k.shape[1])
    else:
        lengths = cached + (cached >= 0) * step.cu_seqlens_k_new.diff()
    if step.rotary_cos is not None:
        origins = cached if step.rotary_seqlens is None else step.rotary_seqlens
        q = _rotate(step, q, step.cu_seqlens_q, origins, advances)
        k = _rotate(step, k, step.cu_seqlens_k_new, origins, True)
    call = described(q, lengths)
    attention.prepare(call.args)
    pages = _table(step, batch) if table is None else table
    own = places(k, step.cu_seqlens_k_new, batch)
    positions = cached[own.sequence] + own.offset
    if step.cu_seqlens_k_new is not None:  # All sequences' pages then count as one's.
        fits = own.belongs & (positions >= 0) & (positions < capacity)
        positions = (own.sequence * capacity + positions).where(fits, -1)
        pages, k, v = pages.reshape(1, -1), k[None], v[None]
    kv_cache.append((k_cache, v_cache), (k, v), pages, positions)
    return run(call)


def _table(step: Step, batch: int) -> Tensor:
    """Without a block table, each sequence's row of the cache is its one page."""
    table, rows = step.table, step.cache_batch_idx
    if table is None:
        return (torch.arange(batch, device=step.q.device) if rows is None else rows)[:, None]
    if rows is None:  # FlashAttention-3's table may have spare rows.
        return table[:batch] if table.shape[0] > batch else table
    inside = rows.clamp(0, table.shape[0] - 1)
    return table[inside].where((inside == rows)[:, None], -1)


def _rotate(
    step: Step, x: Tensor, offsets: Tensor | None, origins: Tensor, advances: bool
) -> Tensor:
    assert step.rotary_cos is not None
    assert step.rotary_sin is not None
    if x.numel() == 0 or origins.numel() == 0:
        return x
    own = places(x, offsets, origins.shape[0])
    positions = origins[own.sequence] + own.offset * int(advances)
    rows = (x if offsets is None else x[None]).to(torch.float32 if x.dtype == FP8 else x.dtype)
    turned = kv_cache.rotate(
        rows, step.rotary_cos, step.rotary_sin, positions, step.rotary_interleaved
    )
    return (turned if offsets is None else turned[0]).to(x.dtype)


def _check(step: Step) -> tuple[int, int]:
    """What the binding does not see. Returns the number of sequences, and the room of each."""
    q, k, v, cos, sin = step.q, step.k, step.v, step.rotary_cos, step.rotary_sin
    ranks = (("q", q, 4 if step.cu_seqlens_q is None else 3), ("k_cache", step.k_cache, 4))
    for name, tensor, rank in (*ranks, ("v_cache", step.v_cache, 4)):
        if tensor.ndim != rank:
            raise ValueError(f"{name} must have {rank} dimensions, got shape {list(tensor.shape)}")
    batch, table = count_sequences(q, step.cu_seqlens_q), step.table
    if table is not None and (table.ndim != 2 or (batch and not table.shape[0])):
        raise ValueError(f"block_table must have shape [{batch}, pages], got {list(table.shape)}")
    capacity = step.k_cache.shape[1] * (1 if table is None else table.shape[1])
    if k is not None or v is not None or cos is not None or sin is not None:
        require_tensors(k=k, v=v, cache_seqlens=step.cache_seqlens)
    if k is not None or step.cache_batch_idx is not None or step.cache_leftpad is not None:
        for name, extra in (
            *(("cache_seqlens", 0), ("cache_batch_idx", 0), ("rotary_seqlens", 0)),
            *(("cu_seqlens_q", 1), ("cu_seqlens_k_new", 1)),
        ):
            if isinstance(indices := getattr(step, name), Tensor):
                check_indices(name, indices, [batch + extra], q.device)
    if k is not None and v is not None:
        rows = [batch, *k.shape[1:2]] if step.cu_seqlens_k_new is None else [*k.shape[:1]]
        for name, new, cache in (("k", k, step.k_cache), ("v", v, step.v_cache)):
            if list(new.shape) != (shape := [*rows, *cache.shape[2:]]):
                raise ValueError(f"{name} must have shape {shape}, got {list(new.shape)}")
            if new.dtype != cache.dtype:
                raise TypeError(f"{name} must be {cache.dtype}, got {new.dtype}")
            if new.device != cache.device:
                raise ValueError(f"{name} must be on {cache.device}, got {new.device}")
    if cos is not None or sin is not None:
        require_tensors(rotary_cos=cos, rotary_sin=sin)
    if cos is not None and sin is not None:
        half = min(q.shape[-1], step.k_cache.shape[-1]) // 2
        if cos.ndim != 2 or cos.shape != sin.shape or cos.shape[1] > half:
            raise ValueError(
                f"rotary_cos and rotary_sin must both have shape [positions, at most "
                f"{half}], got {list(cos.shape)} and {list(sin.shape)}"
            )
        if cos.shape[0] < capacity:
            raise ValueError(
                f"rotary_cos must cover the {capacity} positions that a sequence has room for, "
                f"got {cos.shape[0]}"
            )
    return batch, capacity
