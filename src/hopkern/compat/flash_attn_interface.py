"""The signatures of FlashAttention-3. They take the keywords that `flash_attn` takes."""

from typing import Any

from torch import Tensor

from hopkern.compat import flash_attn
from hopkern.compat.flash_attn._options import Window
from hopkern.compat.flash_attn.cute import flash_attn_combine, get_scheduler_metadata

__all__ = [
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    *,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    return_attn_probs: bool = False,
    **others: Any,
) -> Any:
    """The output, or with `return_attn_probs` the output and the `[B, H, Tq]` LSE."""
    usual = 0.0, softmax_scale, causal, window_size, softcap
    others.setdefault("return_lse", return_attn_probs)
    return flash_attn.flash_attn_func(q, k, v, *usual, **others)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    *,
    num_heads_q: int | None = None,
    **others: Any,
) -> Any:
    """On `[B, T, 3, H, D]`, or with `num_heads_q` on `[B, T, H + 2 Hkv, D]`."""
    if qkv.ndim == 5 and qkv.shape[2] == 3:
        q, k, v = qkv.unbind(2)
    elif qkv.ndim == 4 and 0 < (num_heads_q or 0) < qkv.shape[2]:
        q, kv = qkv[:, :, :num_heads_q], qkv[:, :, num_heads_q:]
        k, v = kv.tensor_split(2, dim=2)
    else:
        raise ValueError(
            "qkv must have shape [*, *, 3, *, *] or [*, *, num_heads_q + 2 KV heads, *], "
            f"got {list(qkv.shape)}"
        )
    return flash_attn_func(q, k, v, softmax_scale, causal, **others)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int | None,
    max_seqlen_k: int | None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    *,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    return_attn_probs: bool = False,
    **others: Any,
) -> Any:
    """`flash_attn_func` for packed sequences. The LSE is `[H, tokens]`."""
    others.setdefault("return_lse", return_attn_probs)
    return flash_attn.flash_attn_varlen_func(
        *(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k),
        *(0.0, softmax_scale, causal, window_size, softcap),
        seqused_q=seqused_q,
        seqused_k=seqused_k,
        **others,
    )


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    **others: Any,
) -> Any:
    """`flash_attn.flash_attn_with_kvcache`, with all further arguments by name."""
    return flash_attn.flash_attn_with_kvcache(q, k_cache, v_cache, k, v, **others)
