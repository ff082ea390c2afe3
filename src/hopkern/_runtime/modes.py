"""Whether something in PyTorch must see a call.

PyTorch has no public way to ask most of this, so the private ones stand here alone.
tests/runtime/test_modes.py fails if one of them changes.
"""

from collections.abc import Iterable

import torch
from torch import Tensor, is_autocast_enabled
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.utils._python_dispatch import is_in_torch_dispatch_mode


def is_watched() -> bool:
    """Whether a compiler, tracer, dispatch mode, `torch.func` transform or dual level is on."""
    return (
        is_dynamo_compiling()
        or _len_torch_dispatch_stack() > 0
        or is_in_torch_dispatch_mode()  # Those before autograd are not on that stack.
        or _is_tracing()
        or _are_functorch_transforms_active()
        or forward_ad._current_level >= 0
    )


def autocast_dtype(x: object) -> torch.dtype | None:
    """That of x's device, if autocast is on there."""
    if getattr(x, "is_cuda", False):  # The default device, which takes half the time to ask about.
        return torch.get_autocast_dtype("cuda") if is_autocast_enabled() else None
    return torch.get_autocast_dtype("cpu") if is_autocast_enabled("cpu") else None


def is_transforming() -> bool:
    """Whether one of `torch.func`'s transforms is on."""
    return _are_functorch_transforms_active()


def is_in_backward() -> bool:
    """Whether autograd is running a backward pass on this thread."""
    return torch._C._current_graph_task_id() != -1


def has_tangents(tensors: Iterable[Tensor]) -> bool:
    """Whether forward-mode AD may be following one of them. One transform can hide another's."""
    return forward_ad._current_level >= 0 and (
        is_transforming() or any(forward_ad.unpack_dual(x).tangent is not None for x in tensors)
    )
