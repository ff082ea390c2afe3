"""The signatures of SGLang's Triton attention kernels."""

import json
from collections.abc import Sequence

import torch
from torch import Tensor

from hopkern.ops.attention import indexed_cache, require_tensors
from hopkern.ops.attention.args import AttentionArgs, PackedMask, Rows
from hopkern.ops.attention.operators import dispatch

__all__ = ["context_attention_fwd", "extend_attention_fwd"]

_SHARED_NAMES = {"scale": "sm_scale", "causal": "is_causal"}
_CONTEXT_NAMES = json.dumps(
    {
        **_SHARED_NAMES,
        "out": "o",
        "q_rows.starts": "b_start_loc",
        "q_rows.lengths": "b_seq_len",
        "k_rows.starts": "b_start_loc",
        "k_rows.lengths": "b_seq_len",
    }
)
_EXTEND_NAMES = json.dumps(
    {
        **_SHARED_NAMES,
        "q": "q_extend",
        "k": "k_extend",
        "v": "v_extend",
        "out": "o_extend",
        "lse": "lse_extend",
        "q_rows.starts": "qo_indptr",
        "k_rows.starts": "qo_indptr",
        "cache.k": "k_buffer",
        "cache.v": "v_buffer",
        "cache.rows.starts": "kv_indptr",
        "cache.indices": "kv_indices",
        "cache.k_scale": "k_scale",
        "cache.v_scale": "v_scale",
        "packed_mask.values": "custom_mask",
        "packed_mask.starts": "mask_indptr",
        "packed_mask.offsets": "window_kv_offsets",
        "packed_mask.ignore_cached": "skip_prefix_custom_mask",
        "softcap": "logit_cap",
        "window": "sliding_window_size",
        "temperature_length": "xai_temperature_len",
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
) -> None:
    """`hopkern.extend_attention`, written to `o_extend` and `lse_extend`.

    `max_len_extend` and `extend_seq_lens_cpu` are hints, and are not read.
    """
    for name, value in (("score_mod", score_mod), ("aux_tensors", aux_tensors)):
        if value is not None:
            raise ValueError(f"{name} must be None, got a {type(value).__name__}")
    require_tensors(o_extend=o_extend, qo_indptr=qo_indptr, kv_indptr=kv_indptr)
    if isinstance(k_buffer, Tensor) and k_buffer.ndim == 4 and k_buffer.shape[1] != page_size:
        raise ValueError(f"page_size must be k_buffer's, {k_buffer.shape[1]}, got {page_size}")
    if identity_kv_indices:  # SGLang then does not read kv_indices, so it may hold anything.
        kv_indices = torch.arange(k_buffer.shape[:-2].numel(), device=k_buffer.device)
    if skip_extend and k_extend.shape[0] == 0:  # Never read, but their rows fix the positions.
        k_extend = k_extend.new_empty(q_extend.shape[0], *k_extend.shape[1:])
        v_extend = v_extend.new_empty(q_extend.shape[0], *v_extend.shape[1:])

    left = sliding_window_size if (sliding_window_size or 0) > 0 else None
    mask = None
    if custom_mask is not None:
        if mask_indptr is None:
            raise ValueError("mask_indptr must be given with custom_mask, got None")
        offsets = None if left is None else window_kv_offsets
        if offsets is not None:  # Under CUDA graphs, SGLang passes a buffer for its largest batch.
            offsets = offsets[: qo_indptr.shape[0] - 1]
        mask = PackedMask(custom_mask, mask_indptr, offsets, skip_prefix_custom_mask)
    temperature = xai_temperature_len if (xai_temperature_len or 0) > 0 else None
    args = AttentionArgs(
        q_extend,
        k_extend,
        v_extend,
        scale=sm_scale or None,
        softcap=logit_cap if (logit_cap or 0) > 0 else None,
        sinks=sinks,
        causal=is_causal if mask is None else False,
        window_left=left,
        rows=Rows(qo_indptr, None, qo_indptr, None, temperature, skip_prefix, skip_extend),
        cache=indexed_cache(k_buffer, v_buffer, kv_indptr, kv_indices, k_scale, v_scale),
        packed_mask=mask,
        with_lse=lse_extend is not None,
        spelling=_EXTEND_NAMES,
    )
    if not _is_wider(o_extend, q_extend):
        dispatch(args, o_extend, lse_extend)
        return
    out = o_extend.new_empty(o_extend.shape, dtype=q_extend.dtype)
    dispatch(args, out, lse_extend)
    rows = torch.arange(out.shape[0], device=out.device)[:, None, None]
    torch.where((rows >= qo_indptr[0]) & (rows < qo_indptr[-1]), out, o_extend, out=o_extend)


def _is_wider(out: Tensor, q: Tensor) -> bool:
    """SGLang keeps partial results in fp32, to merge them across ranks."""
    narrow = getattr(q, "dtype", None) in (torch.float16, torch.bfloat16)
    return narrow and getattr(out, "dtype", None) == torch.float32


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
