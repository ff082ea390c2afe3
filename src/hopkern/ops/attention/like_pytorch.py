"""Attention for models that were written for `scaled_dot_product_attention`."""

from torch import Tensor

from hopkern.ops.attention.dispatch import dispatch_dense, dispatch_extras
from hopkern.reference.attention.args import AttentionArgs, Extras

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
    bias = None
    if mask is not None and mask.is_floating_point():
        mask, bias = None, mask
    options = (scale, softcap, sinks, causal, None, None, mask)
    if bias is None and dropout == 0:
        return dispatch_dense(q, k, v, options, _NAMES)
    args = AttentionArgs(q, k, v, *options)
    return dispatch_extras(args, Extras(dropout, bias), _NAMES, False)[0]
