"""Products that stay PyTorch's."""

import torch
from torch import Tensor


def wide_product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b`, without rounding its fp32 sums."""
    if a.is_cuda and a.dtype is not torch.float32:
        return torch.mm(a, b, out_dtype=torch.float32)
    with torch.autocast(a.device.type, enabled=False):
        return a.float() @ b.float()


def add_wide_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    """Adds that to an fp32 `total`, with no matrix in between."""
    if a.is_cuda and a.dtype is not torch.float32:
        torch.addmm(total, a, b, out_dtype=torch.float32, out=total)
    else:
        total += wide_product(a, b)
