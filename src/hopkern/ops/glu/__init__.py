"""Gated linear units. csrc/ops/glu/entries.h has the shapes."""

from hopkern._runtime import Outputs, operator
from hopkern.ops.glu import reference
from hopkern.ops.glu.reference import GluArgs, GluBackwardArgs
from hopkern.ops.tensors import contiguous_like


@operator(reference=reference.forward)
def glu(args: GluArgs) -> Outputs:
    return {"out": contiguous_like(args.x)}


@operator(reference=reference.backward, outputs=("x", "gate"))
def glu_backward(args: GluBackwardArgs) -> Outputs:
    return {"x": contiguous_like(args.layer.x), "gate": contiguous_like(args.layer.gate)}
