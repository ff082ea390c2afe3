"""Joins attention over two sets of keys."""

import json

from hopkern._runtime import Outputs, Split, operator
from hopkern.ops.attention import reference
from hopkern.ops.attention.args import MergeArgs
from hopkern.ops.tensors import contiguous_like

_NAMES = json.dumps({"a.out": "out_a", "a.lse": "lse_a", "b.out": "out_b", "b.lse": "lse_b"})


def _splits(args: MergeArgs) -> list[Split]:
    return [dict.fromkeys((*args._fields, "out", "lse"), dim) for dim in range(args.lse_a.ndim)]


@operator(
    reference=reference.merge_attention,
    backward=None,
    outputs=("out", "lse"),
    splits=_splits,
    spelling=lambda args: _NAMES,
)
def merge_attention(args: MergeArgs) -> Outputs:
    return {"out": contiguous_like(args.out_a), "lse": contiguous_like(args.lse_a)}
