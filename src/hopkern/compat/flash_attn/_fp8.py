"""FlashAttention-3's FP8 inputs. A cache is read as it is, and the rest is widened to bf16."""

import torch
from torch import Tensor

from hopkern.compat.flash_attn._options import Options
from hopkern.compat.flash_attn._sequences import Layout, count_sequences, places

FP8 = torch.float8_e4m3fn


def widen(
    q: Tensor, k: Tensor, v: Tensor, options: Options, layout: Layout
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """q, k and v for the kernels, with k's scale moved to q, and a factor for the output."""
    for name, x in (("k", k), ("v", v)):
        if x.dtype != FP8:
            raise TypeError(f"{name} must be {FP8} for FP8 attention or a descale, got {x.dtype}")
    if options.qv is not None:
        raise ValueError("qv must be None with FP8 keys")
    if q.ndim != 4 - (layout.cu_seqlens_q is not None) or k.ndim < 3:
        raise ValueError(f"q and k must have tokens and heads, got {[*q.shape]} and {[*k.shape]}")
    batch, kv_heads = count_sequences(q, layout.cu_seqlens_q), k.shape[-2]
    if not kv_heads or q.shape[-2] % kv_heads:
        raise ValueError(
            f"k must have a number of heads that divides {q.shape[-2]}, got {kv_heads}"
        )

    def for_each_row(name: str) -> Tensor | None:
        scale: Tensor | None = getattr(options, name)
        if scale is None or not batch:
            return None
        if list(scale.shape) != [batch, kv_heads] or scale.device != q.device:
            raise ValueError(
                f"{name} must have shape {[batch, kv_heads]} on {q.device}, "
                f"got {list(scale.shape)} on {scale.device}"
            )
        rows = scale[places(q, layout.cu_seqlens_q, batch).sequence]
        rows = rows if q.ndim == 4 else rows[0]
        return rows.repeat_interleave(q.shape[-2] // kv_heads, dim=-1)[..., None]

    dtype = torch.bfloat16 if q.dtype == FP8 else q.dtype
    for name in ("q_descale", "k_descale"):
        if (factor := for_each_row(name)) is not None:
            q = q.float() * factor
    if layout.page_table is None:
        k, v = k.to(dtype), v.to(dtype)
    return q.to(dtype), k, v, for_each_row("v_descale")
