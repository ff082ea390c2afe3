"""Attention for models that were written for `scaled_dot_product_attention`."""

import json
from typing import NamedTuple

import torch
from torch import Tensor

from hopkern._runtime import Outputs, operator
from hopkern.ops.attention import reference
from hopkern.ops.attention.args import AttentionArgs, Extras
from hopkern.ops.attention.operators import dispatch, dispatch_extras
from hopkern.ops.tensors import cast

_NAMES = json.dumps({"mask": "attn_mask"})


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
    args = AttentionArgs(q, k, v, scale, softcap, sinks, causal, None, None, mask, spelling=_NAMES)
    if bias is None and dropout == 0:
        return dispatch(args)[0]
    return dispatch_extras(args, Extras(dropout, bias))[0]


class QkvArgs(NamedTuple):
    qkv: Tensor  # [B, N, 3 H D]
    heads: int


def _split(args: QkvArgs) -> AttentionArgs:
    q, k, v = args.qkv.unflatten(2, (3, args.heads, -1)).unbind(2)
    return AttentionArgs(q, k, v)


def _autocast(args: QkvArgs, dtype: torch.dtype, into: Outputs | None) -> QkvArgs:
    return QkvArgs(cast(args.qkv, dtype), args.heads)


@operator(
    reference=lambda args: {"out": reference.attention(_split(args))["out"].flatten(2)},
    backward=None,
    with_gradients=lambda args, is_traced: {"out": dispatch(_split(args))[0].flatten(2)},
    autocast=_autocast,
    splits=lambda args: [{"qkv": 0, "out": 0}],
)
def qkv_attention(args: QkvArgs) -> Outputs:
    """Plain attention from one projection to `[B, N, H D]`, with no views made in Python."""
    batch, tokens, width = args.qkv.shape
    return {"out": args.qkv.new_empty(batch, tokens, width // 3)}
