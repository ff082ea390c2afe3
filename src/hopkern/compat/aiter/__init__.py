"""The signatures of aiter's Triton attention kernels, here and in modules named as aiter's are."""

from hopkern.compat.aiter import extend_attention, prefill_attention
from hopkern.compat.aiter.extend_attention import extend_attention_fwd
from hopkern.compat.aiter.prefill_attention import context_attention_fwd

__all__ = ["context_attention_fwd", "extend_attention", "extend_attention_fwd", "prefill_attention"]
