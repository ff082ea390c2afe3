"""Attention for models that were written for `scaled_dot_product_attention`."""

from torch import Tensor

from hopkern.ops.attention.dispatch import dispatch_extras
from hopkern.reference.attention.args import NO_EXTRAS, AttentionArgs, Extras

_NAMES = {"mask": "attn_mask"}


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    *,
    causal: bool = False,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """`attention`, with dropout, and with a mask that is added to the scores unless it is bool."""
    extras = NO_EXTRAS
    if mask is not None and mask.is_floating_point():
        mask, extras = None, Extras(dropout, mask)
    elif dropout != 0:
        extras = Extras(dropout)
    args = AttentionArgs(q, k, v, scale, softcap, sinks, causal, None, None, mask)
    return dispatch_extras(args, extras, _NAMES, False)[0]
