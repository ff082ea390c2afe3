"""DyT's two passes."""

import torch
from torch import Tensor

from hopkern._runtime import Outputs, Split, operator
from hopkern._runtime.backend import fall_back
from hopkern.ops.dyt import reference
from hopkern.ops.dyt.reference import BackwardArgs, DytArgs

_PARAMETERS = ("alpha", "weight", "bias", "shift")


def _autocast(args: DytArgs, dtype: torch.dtype, into: Outputs | None) -> DytArgs:
    """x's dtype is then not the user's choice, so any 16-bit parameter will do."""
    misfits = [
        half for half in (torch.bfloat16, torch.float16) if half != getattr(args.x, "dtype", None)
    ]
    given: dict[str, Tensor] = {name: getattr(args, name) for name in _PARAMETERS}
    widened = {name: x.float() for name, x in given.items() if getattr(x, "dtype", None) in misfits}
    return args._replace(**widened) if widened else args  # type: ignore[arg-type]


def _splits(args: DytArgs) -> list[Split]:
    channels = args.x.ndim - 1 if args.channels_last else 1
    rows = [{"x": dim, "out": dim} for dim in range(args.x.ndim) if dim != channels]
    return [*rows, {"x": channels, "weight": 0, "bias": 0, "out": channels}]


def _differentiate(args: DytArgs, grads: Outputs) -> Outputs:
    _, alpha, weight, bias, shift, _ = args
    wants_bias = bias is not None and bias.requires_grad
    wants_shift = shift is not None and shift.requires_grad
    return dyt_backward(
        BackwardArgs(
            args, grads["out"], alpha.requires_grad, weight.requires_grad, wants_bias, wants_shift
        )
    )


@operator(reference=reference.forward, backward=_differentiate, autocast=_autocast, splits=_splits)
def dyt(args: DytArgs) -> Outputs:
    """Contiguous, like a LayerNorm's. Images keep their memory format."""
    x = args.x
    if args.channels_last and not x.is_contiguous():
        return {"out": x.new_empty(x.shape)}
    return {"out": torch.empty_like(x)}


def _second_derivatives(args: BackwardArgs, is_traced: bool) -> Outputs:
    fall_back("dyt_backward", "no kernel has second derivatives")
    return reference.backward(args)


@operator(
    reference=reference.backward,
    backward=None,
    with_gradients=_second_derivatives,
    outputs=("x", *_PARAMETERS),
)
def dyt_backward(args: BackwardArgs) -> Outputs:
    return {name: torch.empty_like(x) for name, x in args.wanted().items()}
