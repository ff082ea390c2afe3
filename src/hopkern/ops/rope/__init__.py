"""A LayerNorm over each head of the queries and keys, then a 2D rotary embedding."""

from hopkern._runtime import Outputs, operator
from hopkern.ops.rope import reference
from hopkern.ops.rope.reference import RopeArgs
from hopkern.ops.tensors import contiguous_like


@operator(
    reference=reference.qk_norm_rope,
    backward=None,
    outputs=("q", "k"),
    splits=lambda args: [{"q": 0, "k": 0, "positions": 0}, {"q": 2, "k": 2}],
)
def qk_norm_rope(args: RopeArgs) -> Outputs:
    return {"q": contiguous_like(args.q), "k": contiguous_like(args.k)}
