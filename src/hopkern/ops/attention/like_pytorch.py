"""Attention for models that were written for `scaled_dot_product_attention`."""

import torch
from torch import Tensor
from torch.compiler import is_compiling

from hopkern._backend import current
from hopkern._native import BACKEND_NUMBERS, function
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


def try_packed(qkv: Tensor, heads: int) -> Tensor | None:
    """Plain attention from `[B, N, 3 H D]` to `[B, N, H D]`, or None if it takes `attend`."""
    if is_compiling() or type(qkv) is not Tensor or qkv.requires_grad:
        return None
    if torch.is_autocast_enabled("cuda" if qkv.is_cuda else "cpu"):
        return None
    batch, tokens, width = qkv.shape
    out = qkv.new_empty(batch, tokens, width // 3)
    return (
        None if function("packed_attention")(BACKEND_NUMBERS[current()], qkv, heads, out) else out
    )
