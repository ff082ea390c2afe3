"""The signatures of flash-attn 2. Dropout and ALiBi run on the reference."""

import json
from typing import Any

import torch
from torch import Tensor

from hopkern.ops.attention import kv_cache, require_tensors
from hopkern.ops.attention.args import AttentionArgs, Cache, Extras, Rows
from hopkern.ops.attention.operators import attention, dispatch_extras

__all__ = [
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
]

_SHARED_NAMES = {"scale": "softmax_scale", "window": "window_size"}
_NAMES = json.dumps(_SHARED_NAMES)
_PACKED_NAMES = json.dumps(_SHARED_NAMES | {"q": "qkv"})
_VARLEN_NAMES = json.dumps(
    {
        **_SHARED_NAMES,
        "q_rows.starts": "cu_seqlens_q",
        "k_rows.starts": "cu_seqlens_k",
        "cache.k": "k",
        "cache.v": "v",
        "cache.indices": "block_table",
        "cache.rows.lengths": "cu_seqlens_k's differences",
    }
)
_KVCACHE_NAMES = json.dumps(
    {
        **_SHARED_NAMES,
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


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`hopkern.attention`. `return_attn_probs` adds the `[B, H, Tq]` LSE and an empty tensor."""
    args = _arguments(q, k, v, softmax_scale, causal, window_size, softcap, _NAMES)
    return _run(args, dropout_p, alibi_slopes, deterministic, return_attn_probs)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` on one `[B, T, 3, H, D]` tensor, which is read in place."""
    if qkv.ndim != 5 or qkv.shape[2] != 3:
        raise ValueError(f"qkv must have shape [*, *, 3, *, *], got {list(qkv.shape)}")
    q, k, v = qkv.unbind(2)
    args = _arguments(q, k, v, softmax_scale, causal, window_size, softcap, _PACKED_NAMES)
    return _run(args, dropout_p, alibi_slopes, deterministic, return_attn_probs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """`hopkern.varlen_attention`. With a `block_table`, k and v are paged caches.

    The two maximum lengths are hints, and are not read.
    """
    require_tensors(cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k)
    args = _arguments(q, k, v, softmax_scale, causal, window_size, softcap, _VARLEN_NAMES)
    if block_table is None:
        args = args._replace(rows=Rows(cu_seqlens_q, None, cu_seqlens_k))
    else:
        cache = Cache(k, v, block_table, lengths=cu_seqlens_k.diff())
        args = args._replace(k=None, v=None, rows=Rows(cu_seqlens_q), cache=cache)
    return _run(args, dropout_p, alibi_slopes, deterministic, return_attn_probs)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Appends k and v to the caches in place, then attends to them. `num_splits` is a hint."""
    _check_step(q, k_cache, v_cache, k, v, cache_seqlens, rotary_cos, rotary_sin)
    if block_table is not None and (cache_batch_idx is not None or cache_leftpad is not None):
        raise ValueError("block_table must be None with cache_batch_idx or cache_leftpad")
    batch, page_size, device = q.shape[0], k_cache.shape[1], q.device
    capacity = page_size * (1 if block_table is None else block_table.shape[-1])
    if rotary_cos is not None and rotary_cos.shape[0] < capacity:
        raise ValueError(
            f"rotary_cos must cover the {capacity} positions that a sequence has room for, "
            f"got {rotary_cos.shape[0]}"
        )
    if cache_seqlens is None:
        cache_seqlens = capacity
    if not isinstance(cache_seqlens, Tensor):
        cache_seqlens = torch.full((batch,), cache_seqlens, dtype=torch.int32, device=device)
    lengths = cache_seqlens
    if k is not None:  # A negative length stays one, so that the kernel sees the fault.
        lengths = torch.add(lengths, lengths >= 0, alpha=k.shape[1])

    # Without a block table, each sequence's row of the cache is its one page.
    table = block_table if cache_batch_idx is None else cache_batch_idx[:, None]
    is_dense = table is None and cache_leftpad is None and k_cache.shape[0] == batch
    if table is None and (k is not None or not is_dense):
        table = torch.arange(batch, device=device)[:, None]
    args = _arguments(
        q, k_cache, v_cache, softmax_scale, causal, window_size, softcap, _KVCACHE_NAMES
    )
    if is_dense or table is None:
        args = args._replace(rows=Rows(k_lengths=lengths))
    else:
        cache = Cache(k_cache, v_cache, table, lengths=lengths)
        if cache_leftpad is not None:
            slots = torch.arange(k_cache.shape[0] * page_size, device=device)
            starts = table[:, 0].long() * page_size + cache_leftpad
            # A sequence that runs past its row must not find the next one's keys there.
            fits = (cache_leftpad >= 0) & (lengths <= page_size)
            cache = Cache(
                k_cache, v_cache, slots, starts, (lengths - cache_leftpad).where(fits, -1)
            )
        args = args._replace(k=None, v=None, rows=Rows(), cache=cache)
    extras = _extras(args, 0.0, alibi_slopes)

    if k is not None and v is not None and table is not None:
        attention.prepare(args)  # Bad arguments must leave the caches as they are.
        ends = cache_seqlens[:, None].long()
        positions = ends + torch.arange(k.shape[1], device=device)
        if rotary_cos is not None and rotary_sin is not None:
            is_local = args.window_left is not None or args.window_right is not None
            steps = torch.arange(q.shape[1], device=device) * int(causal or is_local)
            q = kv_cache.rotate(q, rotary_cos, rotary_sin, ends + steps, rotary_interleaved)
            k = kv_cache.rotate(k, rotary_cos, rotary_sin, positions, rotary_interleaved)
        with torch.no_grad():
            kv_cache.append((k_cache, v_cache), (k, v), table, positions)
    with torch.no_grad():  # flash-attn has no backward pass for this function.
        out, lse = dispatch_extras(args._replace(q=q, with_lse=return_softmax_lse), extras)
    return out if lse is None else (out, lse.transpose(1, 2).contiguous())


def _check_step(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    cache_seqlens: object,
    cos: Tensor | None,
    sin: Tensor | None,
) -> None:
    """The checks of what the binding does not see."""
    for name, tensor in (("q", q), ("k_cache", k_cache), ("v_cache", v_cache)):
        if tensor.ndim != 4:
            raise ValueError(f"{name} must have 4 dimensions, got shape {list(tensor.shape)}")
    if k is not None or v is not None or cos is not None or sin is not None:
        require_tensors(k=k, v=v, cache_seqlens=cache_seqlens)
    if k is not None and v is not None:
        for name, new, cache in (("k", k, k_cache), ("v", v, v_cache)):
            shape = [q.shape[0], *k.shape[1:2], *cache.shape[2:]]
            if list(new.shape) != shape:
                raise ValueError(f"{name} must have shape {shape}, got {list(new.shape)}")
            if new.dtype != cache.dtype:
                raise TypeError(f"{name} must be {cache.dtype}, got {new.dtype}")
            if new.device != cache.device:
                raise ValueError(f"{name} must be on {cache.device}, got {new.device}")
    if cos is not None or sin is not None:
        require_tensors(rotary_cos=cos, rotary_sin=sin)
    if cos is None or sin is None:
        return
    if cos.ndim != 2 or cos.shape != sin.shape or 2 * cos.shape[1] > q.shape[3]:
        raise ValueError(
            f"rotary_cos and rotary_sin must both have shape [positions, at most "
            f"{q.shape[3] // 2}], got {list(cos.shape)} and {list(sin.shape)}"
        )


def _arguments(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None,
    causal: bool,
    window_size: tuple[int, int],
    softcap: float,
    spelling: str,
) -> AttentionArgs:
    if not isinstance(window_size, tuple | list) or len(window_size) != 2:
        raise TypeError(f"window_size must be a pair (left, right), got {window_size!r}")
    left, right = (None if bound < 0 else bound for bound in window_size)
    cap = softcap if softcap > 0 else None
    return AttentionArgs(q, k, v, scale, cap, None, causal, left, right, spelling=spelling)


def _extras(args: AttentionArgs, dropout_p: float, slopes: Tensor | None) -> Extras:
    if slopes is None:
        return Extras(dropout_p)
    starts = None if args.rows is None else args.rows.q_starts
    shape = [args.q.shape[0] if starts is None else starts.shape[0] - 1, args.q.shape[-2]]
    if list(slopes.shape) not in (shape, shape[1:]):
        raise ValueError(
            f"alibi_slopes must have shape {shape[1:]} or {shape}, got {list(slopes.shape)}"
        )
    return Extras(dropout_p, alibi_slopes=slopes.expand(shape))


def _run(
    args: AttentionArgs,
    dropout_p: float,
    slopes: Tensor | None,
    deterministic: bool,
    return_attn_probs: bool,
) -> Any:
    if return_attn_probs and dropout_p > 0:
        raise ValueError("return_attn_probs must be False with dropout, got True")
    # With an LSE the reference uses plain products, whose gradients are the same on every run.
    if return_attn_probs or (deterministic and torch.is_grad_enabled()):
        args = args._replace(with_lse=True)
    out, lse = dispatch_extras(args, _extras(args, dropout_p, slopes))
    if lse is None or not return_attn_probs:
        return out
    return out, lse.transpose(-1, -2).contiguous(), out.new_empty(0)
