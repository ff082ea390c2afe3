"""aiter's `extend_attention` module."""

from torch import Tensor

from hopkern.compat.aiter.prefill_attention import context_attention_fwd, either_spelling
from hopkern.compat.sglang._arguments import positive, read_cache, read_mask
from hopkern.compat.sglang._extend import EXTEND_NAMES, count_sequences, write
from hopkern.ops.attention import require_tensors
from hopkern.ops.attention.args import AttentionArgs, Rows

__all__ = ["context_attention_fwd", "extend_attention_fwd"]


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
    is_causal: bool | None = None,
    mask_indptr: Tensor | None = None,
    max_len_extend: int = 0,
    sm_scale: float | None = None,
    logit_cap: float = 0.0,
    skip_prefix_custom_mask: bool = True,
    config: object = None,
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
    sliding_window_size: int = -1,
    sinks: Tensor | None = None,
    window_kv_offsets: Tensor | None = None,
    xai_temperature_len: int = -1,
    *,
    causal: bool | None = None,
) -> None:
    """SGLang's function of this name, in aiter's order, with a window that only reaches back.

    `config` is a hint, and is not read.
    """
    chosen = either_spelling(is_causal, causal)
    if chosen is None:
        raise TypeError("is_causal must be given, under that name or as causal, got None")
    require_tensors(o_extend=o_extend, qo_indptr=qo_indptr, kv_indptr=kv_indptr)
    batch, window = count_sequences(qo_indptr), positive(sliding_window_size)
    offsets = None if window is None else window_kv_offsets
    mask = read_mask(custom_mask, mask_indptr, offsets, skip_prefix_custom_mask, batch)
    args = AttentionArgs(
        q_extend,
        k_extend,
        v_extend,
        scale=sm_scale or None,
        softcap=positive(logit_cap),
        sinks=sinks,
        causal=chosen if mask is None else False,
        window_left=window,
        rows=Rows(qo_indptr, None, qo_indptr, None, positive(xai_temperature_len)),
        cache=read_cache(q_extend, k_buffer, v_buffer, kv_indptr, kv_indices, k_scale, v_scale),
        packed_mask=mask,
        spelling=EXTEND_NAMES,
    )
    write([args], qo_indptr, o_extend, None)
