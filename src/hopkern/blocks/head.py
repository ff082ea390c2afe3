"""A language model's last layer as one product, whatever adapts it.

    logits = sum of x_i W_i^T = [x_0 x_1 ...] [W_0 W_1 ...]^T

An adapter, a bias and new tokens' rows each add a narrow term, whose small factors autograd
follows. So the loss needs to know only the one product, and which of its W_i are trained.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from hopkern.blocks.weights import Adapter, Linear
from hopkern.ops.pack import dense


class Head(NamedTuple):
    x: Tensor  # [..., K]
    weight: Tensor  # [classes, K], outside the graph
    parts: tuple[Tensor, ...]  # its blocks of columns, in the graph. Then come zeros

    def columns(self) -> list[slice]:
        end = 0
        return [slice(end, end := end + part.shape[1]) for part in self.parts]


def head_of(x: Tensor, linear: Linear, dtype: torch.dtype) -> Head:
    x, weight = x.to(dtype), dense(linear.weight, dtype)
    terms = [term for adapter in linear.adapters for term in _adapted(x, weight, adapter)]
    if linear.new_rows is not None:
        indices, values = linear.new_rows
        places = torch.arange(len(weight), device=x.device)[:, None] == indices
        weight = weight.index_fill(0, indices, 0)
        terms.append((x @ values.to(dtype).T, places))
    if linear.bias is not None:
        terms.append((torch.ones_like(x[..., :1]), linear.bias[:, None]))
    if not terms:
        return Head(x, weight.detach(), (weight,))

    xs, parts = (
        [each.to(dtype) for each in side] for side in zip((x, weight), *terms, strict=True)
    )
    spare = -sum(part.shape[1] for part in parts) % 8  # so that rows are aligned
    joined = torch.cat(
        [*(part.detach() for part in parts), weight.new_zeros(len(weight), spare)], 1
    )
    return Head(torch.cat([*xs, x.new_zeros(*x.shape[:-1], spare)], -1), joined, tuple(parts))


def _adapted(x: Tensor, weight: Tensor, adapter: Adapter) -> list[tuple[Tensor, Tensor]]:
    x = functional.dropout(x, adapter.dropout) if adapter.dropout else x
    t, side = x @ adapter.a.to(x.dtype).T, adapter.b * adapter.scale
    if adapter.magnitude is not None:  # dora.py has the formula.
        with torch.no_grad():
            adapted = torch.addmm(weight, side.to(x.dtype), adapter.a.to(x.dtype))
            norms = torch.linalg.vector_norm(adapted, dim=1, dtype=torch.float32)
        c = (adapter.magnitude / norms)[:, None]
        return [(t, c * side), (x, (c - 1).to(x.dtype) * weight)]
    if adapter.bias is None:
        return [(t, side)]
    return [(t, side), (torch.ones_like(x[..., :1]), adapter.bias[:, None] * adapter.scale)]
