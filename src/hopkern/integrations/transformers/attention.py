"""`attn_implementation="hopkern"`."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn
from transformers.masking_utils import AttentionMaskInterface, sdpa_mask
from transformers.modeling_utils import AttentionInterface

from hopkern.ops.attention import varlen_attention
from hopkern.ops.attention.like_pytorch import attend


def attention_forward(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """From `[B, H, T, D]` to `[B, T, H, D]`. The masks are those made for "sdpa"."""
    if kwargs.get("output_attentions"):
        message = 'hopkern has no attention weights to return: use attn_implementation="eager"'
        warnings.warn(message, stacklevel=2)
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    mask, queries = attention_mask, q.shape[1]
    is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    options: dict[str, Any] = {"scale": scaling, "softcap": softcap or None, "causal": False}
    options["sinks"] = None if s_aux is None else s_aux.float()
    if is_causal and mask is None and queries > 1:  # A mask holds the causal part too.
        options["causal"] = True
        # Here more keys than queries means a static cache's first call: the rest is unused.
        k, v = k[:, :queries], v[:, :queries]

    offsets = kwargs.get("cu_seq_lens_q"), kwargs.get("cu_seq_lens_k")
    if mask is None and offsets[0] is not None and offsets[1] is not None:
        if dropout != 0 or position_bias is not None:
            raise ValueError("cu_seq_lens_q must come with position_ids for dropout or a bias")
        q, k, v = q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1)
        out = varlen_attention(q, k, v, offsets[0], offsets[1], **options)
        return out.unflatten(0, (query.shape[0], queries)), None
    if position_bias is not None:
        mask = _with_bias(mask, position_bias[..., : k.shape[1]])
    return attend(q, k, v, mask, dropout, **options), None


def _with_bias(mask: Tensor | None, bias: Tensor) -> Tensor:
    if mask is None:
        return bias
    return bias + mask if mask.is_floating_point() else bias.where(mask, -torch.inf)


def register() -> None:
    AttentionMaskInterface.register("hopkern", sdpa_mask)
    AttentionInterface.register("hopkern", attention_forward)
