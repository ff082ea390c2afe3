"""What several operators do to a tensor."""

from typing import Any

import torch
from torch import Tensor

_CASTABLE = (torch.float32, torch.float16, torch.bfloat16)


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
