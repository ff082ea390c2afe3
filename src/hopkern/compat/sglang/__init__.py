"""The signatures of SGLang's Triton kernels for attention and the gated delta rule."""

from hopkern.compat.sglang._decode import decode_attention_fwd
from hopkern.compat.sglang._delta_rule import (
    chunk_gated_delta_rule,
    fused_recurrent_gated_delta_rule_packed_decode,
    fused_sigmoid_gating_delta_rule_update,
)
from hopkern.compat.sglang._extend import context_attention_fwd, extend_attention_fwd

__all__ = [
    "chunk_gated_delta_rule",
    "context_attention_fwd",
    "decode_attention_fwd",
    "extend_attention_fwd",
    "fused_recurrent_gated_delta_rule_packed_decode",
    "fused_sigmoid_gating_delta_rule_update",
]
