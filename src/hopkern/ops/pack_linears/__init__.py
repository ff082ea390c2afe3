"""Layers and their adapters as one matrix. csrc/ops/pack_linears/entries.h has the shapes."""

from hopkern._runtime import Outputs, operator
from hopkern.ops.pack_linears import reference
from hopkern.ops.pack_linears.reference import PackArgs


@operator(reference=reference.pack_linears)
def pack_linears(args: PackArgs) -> Outputs:
    return {"out": args.first.weight.new_empty(*args.shape())}
