"""The short causal convolution. csrc/ops/conv/entries.h has the shapes."""

from hopkern._runtime import Outputs, operator
from hopkern.ops.conv import reference
from hopkern.ops.conv.reference import ConvArgs, ConvBackwardArgs, ConvStepArgs
from hopkern.ops.tensors import contiguous_like


@operator(reference=reference.forward)
def causal_conv(args: ConvArgs) -> Outputs:
    return {"out": contiguous_like(args.x)}


@operator(reference=reference.backward, outputs=("x",))
def causal_conv_backward(args: ConvBackwardArgs) -> Outputs:
    return {"x": contiguous_like(args.layer.x)}


@operator(reference=reference.step, mutates="history")
def causal_conv_step(args: ConvStepArgs) -> Outputs:
    """For generation: moves each sequence's history on by its new token."""
    return {"out": contiguous_like(args.x)}
