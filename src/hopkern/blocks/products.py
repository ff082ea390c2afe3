"""The matrix products of the fused blocks."""

import torch
from torch import Tensor

from hopkern._runtime.library import hopper_obstacle
from hopkern.ops.linear.args import LinearArgs
from hopkern.ops.linear.operators import linear


def product(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, residual: Tensor | None = None
) -> Tensor:
    """`x @ weight.T + bias + residual`, in the residual's dtype if there is one."""
    if x.dtype is not torch.float32 and not hopper_obstacle(x.device):
        return linear(LinearArgs(x, weight, None, bias, None, residual))["out"]
    if bias is None and residual is not None and residual.dtype is x.dtype:
        return torch.addmm(residual, x, weight.T)
    y = torch.nn.functional.linear(x, weight, None if bias is None else bias.to(x.dtype))
    return y if residual is None else residual + y


def wide_product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b`, without rounding its fp32 sums."""
    if a.is_cuda:
        return torch.mm(a, b, out_dtype=torch.float32)
    with torch.autocast(a.device.type, enabled=False):
        return a.float() @ b.float()
