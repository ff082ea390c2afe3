"""The gradients of a 16-bit linear layer, from PyTorch's matrix products."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from hopkern._runtime import Outputs
from hopkern.ops.linear.args import LinearArgs, Projection


def _through_activation(name: str, grad: Tensor, y: Tensor) -> Tensor:
    result: Tensor
    if name != "silu":
        result = torch.ops.aten.gelu_backward(
            grad, y, approximate="tanh" if name == "gelu_tanh" else "none"
        )
    elif torch.is_grad_enabled():  # PyTorch's kernel has no derivative.
        gate = y.float().sigmoid()
        result = (grad * gate * (1 + y * (1 - gate))).to(y.dtype)
    else:
        result = torch.ops.aten.silu_backward(grad, y)
    return result


def differentiate(
    linear: Callable[[LinearArgs], Outputs], args: LinearArgs, grad: Tensor
) -> Outputs:
    """`linear` recomputes what the activation was given."""
    if args.extras is not None:
        raise RuntimeError("a linear layer with a norm or a scale folded in is for inference")
    rows = math.prod(args.x.shape[:-1])
    x = args.x.reshape(rows, args.x.shape[-1])
    projections = {"": Projection(args.weight, bias=args.bias)}  # by their names' prefix
    if args.value is not None:
        projections["value_"] = args.value

    incoming = [grad.reshape(rows, grad.shape[-1]).to(x.dtype)]
    if args.activation is not None:
        ys = [linear(LinearArgs(x, p.weight, bias=p.bias))["out"] for p in projections.values()]
        (dy,) = incoming
        if args.activation == "swiglu":
            gate, value = ys if args.value is not None else ys[0].tensor_split(2, -1)
            incoming = [_through_activation("silu", dy * value, gate), dy * functional.silu(gate)]
            if args.value is None:
                incoming = [torch.cat(incoming, -1)]
        else:
            incoming = [_through_activation(args.activation, dy, ys[0])]

    found, dx = {"residual": grad}, None
    for (prefix, (weight, _, bias)), dy in zip(projections.items(), incoming, strict=True):
        if args.x.requires_grad:
            dx = dy @ weight if dx is None else dx.addmm(dy, weight)
            found["x"] = dx.view(args.x.shape)
        if weight.requires_grad:
            found[f"{prefix}weight"] = dy.T @ x
        if bias is not None and bias.requires_grad:
            found[f"{prefix}bias"] = dy.sum(0, dtype=torch.float32).to(bias.dtype)
    return found
