"""Gated linear units in plain PyTorch, rounded once."""

from typing import NamedTuple

from torch import Tensor
from torch.nn import functional

from hopkern._runtime.gradients import pull_back
from hopkern.ops.tensors import widen


class GluArgs(NamedTuple):
    x: Tensor
    gate: Tensor
    is_silu: bool  # or else a sigmoid


class GluBackwardArgs(NamedTuple):
    layer: GluArgs
    grad_out: Tensor


def forward(args: GluArgs) -> dict[str, Tensor]:
    x, gate, is_silu = args
    factor = functional.silu(widen(gate)) if is_silu else widen(gate).sigmoid()
    return {"out": (x * factor).to(x.dtype)}


def backward(args: GluBackwardArgs) -> dict[str, Tensor]:
    return pull_back(forward, args.layer, ("x", "gate"), {"out": args.grad_out})
