"""What several operators do to a tensor."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

_CASTABLE = (torch.float32, torch.float16, torch.bfloat16)


class Norm(NamedTuple):
    """An RMS norm that scales by `offset + weight`."""

    weight: Tensor
    offset: float
    eps: float


def contiguous_like(x: Tensor) -> Tensor:
    if x.is_contiguous():  # PyTorch takes longer to parse the keyword than to answer this.
        return torch.empty_like(x)
    return torch.empty_like(x, memory_format=torch.contiguous_format)


def is_castable(x: object) -> bool:
    """Whether autocast would convert it."""
    return isinstance(x, Tensor) and x.dtype in _CASTABLE


def cast(x: Any, dtype: torch.dtype) -> Any:
    return x.to(dtype) if is_castable(x) else x


def widen(x: Tensor) -> Tensor:
    """x in the precision that the references compute in."""
    return x if x.dtype == torch.float64 else x.float()


def rms_normed(x: Tensor, norm: Norm) -> Tensor:
    """Over the last dimension, and not rounded."""
    y = torch.nn.functional.rms_norm(widen(x), x.shape[-1:], eps=norm.eps)
    return y * (norm.offset + norm.weight.to(y.dtype))
