"""Launches that stand for several PyTorch operations, which write to more than one tensor.

Those operations stay the way for a compiler, for the CPU, and for naming a fault.
"""

from typing import Any

from torch import is_grad_enabled

from hopkern._runtime.backend import current
from hopkern._runtime.library import binding
from hopkern._runtime.modes import is_watched
from hopkern._runtime.outputs import Outputs


def try_launch(name: str, args: tuple[Any, ...], written: Outputs) -> bool:
    """Whether a kernel took the call. If none did, nothing is written."""
    if is_watched():
        return False
    try:
        answer = getattr(binding, name)(current(), args, written, None, is_grad_enabled())
    except (TypeError, ValueError):
        return False
    return type(answer) is dict
