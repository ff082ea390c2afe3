"""The RMS norm. csrc/ops/norm/entries.h has the shapes."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from hopkern._runtime import Outputs, operator
from hopkern._runtime.gradients import pull_back
from hopkern.ops.tensors import Norm as Norm
from hopkern.ops.tensors import contiguous_like, rms_normed, widen


class NormArgs(NamedTuple):
    x: Tensor
    norm: Norm | None  # None leaves the gate or the rotation alone
    gate: Tensor | None = None
    cos: Tensor | None = None
    sin: Tensor | None = None
    dtype: torch.dtype | None = None  # the result's, where an fp32 x gives 16 bits
    mask: Tensor | None = None


class NormBackwardArgs(NamedTuple):
    layer: NormArgs
    grad_out: Tensor
    grad_residual: Tensor | None = None  # added to x's gradient
    with_weight: bool = False


class _Leaves(NamedTuple):
    x: Tensor
    gate: Tensor | None
    weight: Tensor | None


def _forward(args: NormArgs) -> Outputs:
    x, norm, gate, cos, sin, dtype, mask = args
    y = widen(x) if norm is None else rms_normed(x, norm)
    if gate is not None:
        y = y * functional.silu(widen(gate))
    if cos is not None and sin is not None:
        pairs = cos.shape[1]
        if x.ndim == 3:
            cos, sin = cos[:, None], sin[:, None]
        low, high, rest = y.tensor_split([pairs, 2 * pairs], dim=-1)
        y = torch.cat([low * cos - high * sin, high * cos + low * sin, rest], dim=-1)
    if mask is not None:
        y = y * mask.view(-1, *[1] * (x.ndim - 1))
    return {"out": y.to(dtype or x.dtype)}


def _backward(args: NormBackwardArgs) -> Outputs:
    layer, norm = args.layer._replace(dtype=args.grad_out.dtype), args.layer.norm

    def formula(leaves: _Leaves) -> Outputs:
        given = (
            norm if norm is None or leaves.weight is None else norm._replace(weight=leaves.weight)
        )
        return _forward(layer._replace(x=leaves.x, gate=leaves.gate, norm=given))

    leaves = _Leaves(layer.x, layer.gate, widen(norm.weight) if norm and args.with_weight else None)
    gradients = pull_back(formula, leaves, _Leaves._fields, {"out": args.grad_out})
    if args.grad_residual is not None:
        gradients["x"] = gradients["x"] + args.grad_residual
    return gradients


@operator(reference=_forward)
def rms_norm(args: NormArgs) -> Outputs:
    x, dtype = args.x, args.dtype
    return {"out": contiguous_like(x) if dtype is None else x.new_empty(x.shape, dtype=dtype)}


@operator(reference=_backward, outputs=_Leaves._fields)
def rms_norm_backward(args: NormBackwardArgs) -> Outputs:
    x, gate = args.layer.x, args.layer.gate
    outputs = {"x": contiguous_like(x)} | ({} if gate is None else {"gate": contiguous_like(gate)})
    if args.with_weight:
        outputs["weight"] = x.new_empty(x.shape[-1], dtype=torch.float32)
    return outputs
