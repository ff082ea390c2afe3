"""aiter's `extend_attention` module."""

from torch import Tensor

from hopkern.compat import sglang
from hopkern.compat.aiter.prefill_attention import context_attention_fwd, either_spelling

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
    """SGLang's function of this name, in aiter's order. `config` is a hint, and is not read."""
    chosen = either_spelling(is_causal, causal)
    if chosen is None:
        raise TypeError("is_causal must be given, under that name or as causal, got None")
    sglang.extend_attention_fwd(
        *(q_extend, k_extend, v_extend, o_extend, k_buffer, v_buffer),
        qo_indptr=qo_indptr,
        kv_indptr=kv_indptr,
        kv_indices=kv_indices,
        custom_mask=custom_mask,
        is_causal=chosen,
        mask_indptr=mask_indptr,
        max_len_extend=max_len_extend,
        k_scale=k_scale,
        v_scale=v_scale,
        sm_scale=sm_scale,
        logit_cap=logit_cap,
        skip_prefix_custom_mask=skip_prefix_custom_mask,
        sliding_window_size=sliding_window_size,
        sinks=sinks,
        window_kv_offsets=window_kv_offsets,
        xai_temperature_len=xai_temperature_len,
        page_size=k_buffer.shape[1] if getattr(k_buffer, "ndim", 0) == 4 else 1,
    )
