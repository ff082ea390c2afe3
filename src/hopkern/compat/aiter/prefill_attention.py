"""aiter's `prefill_attention` module."""

from torch import Tensor

from hopkern.compat import sglang

__all__ = ["context_attention_fwd"]


def context_attention_fwd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    o: Tensor,
    b_start_loc: Tensor,
    b_seq_len: Tensor,
    max_input_len: int,
    is_causal: bool | None = None,
    sm_scale: float | None = None,
    *,
    causal: bool | None = None,
) -> None:
    """SGLang's function of this name. It is causal unless `is_causal` or `causal` is False."""
    chosen = either_spelling(is_causal, causal)
    chosen = True if chosen is None else chosen
    sglang.context_attention_fwd(
        q, k, v, o, b_start_loc, b_seq_len, max_input_len, chosen, sm_scale
    )


def either_spelling(is_causal: bool | None, causal: bool | None) -> bool | None:
    if is_causal is not None and causal is not None and is_causal != causal:
        raise ValueError(f"causal must agree with is_causal={is_causal}, got {causal}")
    return causal if is_causal is None else is_causal
