"""Joins attention over two sets of keys."""

import json

import torch

from hopkern._runtime import Outputs, Split, operator
from hopkern._runtime.backend import fall_back
from hopkern.ops.attention import reference
from hopkern.ops.attention.args import MergeArgs, MergeBackwardArgs
from hopkern.ops.tensors import contiguous_like

_NAMES = json.dumps({"a.out": "out_a", "a.lse": "lse_a", "b.out": "out_b", "b.lse": "lse_b"})


def _splits(args: MergeArgs) -> list[Split]:
    return [dict.fromkeys((*args._fields, "out", "lse"), dim) for dim in range(args.lse_a.ndim)]


def _differentiate(args: MergeArgs, grads: Outputs) -> Outputs:
    grad_out = grads["out"] if "out" in grads else torch.zeros_like(args.out_a)
    grad_lse = grads["lse"] if "lse" in grads else torch.zeros_like(args.lse_a)
    return merge_attention_backward(MergeBackwardArgs(args, grad_out, grad_lse))


@operator(
    reference=reference.merge_attention,
    backward=_differentiate,
    outputs=("out", "lse"),
    splits=_splits,
    spelling=lambda args: _NAMES,
)
def merge_attention(args: MergeArgs) -> Outputs:
    return {"out": contiguous_like(args.out_a), "lse": contiguous_like(args.lse_a)}


def _second_derivatives(args: MergeBackwardArgs, is_traced: bool) -> Outputs:
    fall_back("merge_attention_backward", "no kernel has second derivatives")
    return reference.merge_attention_backward(args)


@operator(
    reference=reference.merge_attention_backward,
    backward=None,
    with_gradients=_second_derivatives,
    outputs=MergeArgs._fields,
)
def merge_attention_backward(args: MergeBackwardArgs) -> Outputs:
    return dict(zip(MergeArgs._fields, map(contiguous_like, args.parts), strict=True))
