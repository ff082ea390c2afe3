"""The RMS norm. csrc/ops/norm/entries.h has the shapes."""

from hopkern._runtime import Outputs, operator
from hopkern.ops.norm import reference
from hopkern.ops.norm.reference import NormArgs, NormBackwardArgs
from hopkern.ops.tensors import contiguous_like


@operator(reference=reference.forward)
def rms_norm(args: NormArgs) -> Outputs:
    return {"out": contiguous_like(args.x)}


@operator(reference=reference.backward, outputs=("x", "gate"))
def rms_norm_backward(args: NormBackwardArgs) -> Outputs:
    x, gate = args.layer.x, args.layer.gate
    return {"x": contiguous_like(x)} | ({} if gate is None else {"gate": contiguous_like(gate)})
