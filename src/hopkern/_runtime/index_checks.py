"""When the host may look at index data."""

import os

import torch
from torch import Tensor

from hopkern._runtime import library
from hopkern._runtime.modes import is_watched

_IS_EMULATED = library.build().cuda == "emulated"  # Its CPU tensors stand for a GPU's.


def is_checked(indices: Tensor) -> bool:
    """Whether the host reads index data, as the kernels' own checks do."""
    if is_watched() or type(indices) is not Tensor or indices.is_meta:
        return False
    if indices.is_cpu and not _IS_EMULATED:
        return True
    is_asked = os.environ.get("HOPKERN_CHECK") == "1"
    return is_asked and not (indices.is_cuda and torch.cuda.is_current_stream_capturing())
