"""Gated linear units. csrc/ops/glu/entries.h has the shapes."""

from typing import NamedTuple

from torch import Tensor
from torch.nn import functional

from hopkern._runtime import Outputs, operator
from hopkern._runtime.gradients import pull_back
from hopkern.ops.tensors import contiguous_like, widen


class GluArgs(NamedTuple):
    x: Tensor
    gate: Tensor
    is_silu: bool  # or else a sigmoid


class GluBackwardArgs(NamedTuple):
    layer: GluArgs
    grad_out: Tensor


def _forward(args: GluArgs) -> Outputs:
    x, gate, is_silu = args
    factor = functional.silu(widen(gate)) if is_silu else widen(gate).sigmoid()
    return {"out": (x * factor).to(x.dtype)}


def _backward(args: GluBackwardArgs) -> Outputs:
    return pull_back(_forward, args.layer, ("x", "gate"), {"out": args.grad_out})


@operator(reference=_forward)
def glu(args: GluArgs) -> Outputs:
    return {"out": contiguous_like(args.x)}


@operator(reference=_backward, outputs=("x", "gate"))
def glu_backward(args: GluBackwardArgs) -> Outputs:
    return {"x": contiguous_like(args.layer.x), "gate": contiguous_like(args.layer.gate)}
