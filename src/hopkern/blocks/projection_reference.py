"""A projection's calls in PyTorch and the small operators. They too write in place."""

import torch
from torch import Tensor

from hopkern.blocks.products import wide_product
from hopkern.blocks.projection_args import AdaptedRowsArgs, BackwardArgs, ForwardArgs, Layers
from hopkern.ops.glu import GluArgs, GluBackwardArgs, glu, glu_backward
from hopkern.ops.norm import NormArgs, NormBackwardArgs, rms_norm, rms_norm_backward
from hopkern.ops.pack import dense


def _packed(layers: Layers, dtype: torch.dtype) -> Tensor:
    """`[W sB]`."""
    terms = list(layers.terms())
    weights = [dense(linear.weight, dtype) for linear in layers.linears]
    width, ranks = weights[0].shape[1], terms[-1].ranks.stop if terms else 0
    if len(weights) == 1 and not terms:
        return weights[0]
    packed = torch.nn.functional.pad(torch.cat(weights), (0, ranks))
    for adapter, rows, own, _ in terms:
        side = adapter.b * adapter.scale
        if layers.factors is not None and adapter.magnitude is not None:
            side = side * layers.factors[rows, None]
            packed[rows] *= 1 if adapter.dropout else layers.factors[rows, None]
        packed[rows, width:][:, own] = side
    return packed


@torch.no_grad()
def adapted_rows(args: AdaptedRowsArgs) -> None:
    layers, like, other, out = args
    packed, width = _packed(layers, like.dtype), layers.linears[0].weight.shape()[1]
    adapted, side = packed.tensor_split([width], dim=1)
    for term in layers.terms():
        adapted = torch.addmm(adapted, side[:, term.ranks], term.adapter.a.to(like.dtype))
    out.copy_(adapted.float().norm(dim=1) if other is None else (adapted * other).sum(1))


def forward(args: ForwardArgs) -> None:
    layers, operand, normed, bias, residual, is_swiglu, out, kept = args
    packed, width = _packed(layers, operand.dtype), layers.linears[0].weight.shape()[1]
    x, t = operand[:, :width], operand[:, width:]
    if t.numel():
        t.zero_()
    if normed is not None:
        rms_norm(NormArgs(normed.x, normed.norm, dtype=x.dtype, mask=normed.mask), {"out": x})
    for term in layers.terms():
        t[:, term.ranks] = layers.dropped(x, term) @ term.adapter.a.to(x.dtype).T
    if kept is not None:
        kept.copy_(t[:, : kept.shape[1]])
    bias = None if bias is None else bias.to(x.dtype)
    y = torch.nn.functional.linear(operand[:, : packed.shape[1]], packed, bias)
    if is_swiglu:
        gate, value = y.chunk(2, dim=1)
        y = glu(GluArgs(value, gate, is_silu=True))["out"]
    out[:, : y.shape[1]] = y if residual is None else residual + y


def backward(args: BackwardArgs) -> None:
    layers, operand, t, grad_y, addend, gate_and_value, source, normed, result, gradients = args
    if source is not None:
        forward(source)
    packed, width = _packed(layers, operand.dtype), layers.linears[0].weight.shape()[1]
    x, t = operand[:, :width], operand[:, width:] if t is None else t
    grad_y = grad_y[:, : len(packed)].to(x.dtype)
    grad_x, grad_t = (grad_y @ packed).tensor_split([width], dim=1)
    terms = list(layers.terms())
    addends = [
        layers.dropped(grad_t[:, each.ranks] @ each.adapter.a.to(x.dtype), each) for each in terms
    ]
    addends += [] if addend is None else [addend]
    if addends:
        grad_x = torch.stack([grad_x, *addends]).sum(0)

    if normed is not None:
        layer = NormArgs(normed.x, normed.norm, mask=normed.mask)
        weight = {} if normed.grad_weight is None else {"weight": normed.grad_weight}
        through = NormBackwardArgs(layer, grad_x, normed.grad_residual, bool(weight))
        rms_norm_backward(through, {"x": result, **weight})
    elif gate_and_value is not None:
        gate, value = gate_and_value[:, :width], gate_and_value[:, width : 2 * width]
        unit = GluArgs(value, gate, is_silu=True)
        x.copy_(glu(unit)["out"])
        found = glu_backward(GluBackwardArgs(unit, grad_x))
        gate.copy_(found["gate"])
        value.copy_(found["x"])
    else:
        result.copy_(grad_x)

    for term, into in zip(terms, gradients, strict=True):
        adapter, rows, ranks, _ = term
        into.a.copy_(wide_product(grad_t[:, ranks].T, layers.dropped(x, term)))
        grad_b = wide_product(grad_y[:, rows].T, t[:, ranks]) * adapter.scale
        if layers.factors is not None and adapter.magnitude is not None:
            grad_b *= layers.factors[rows, None]
        into.b.copy_(grad_b)
