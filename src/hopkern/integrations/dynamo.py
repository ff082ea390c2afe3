"""Keeps `torch.compile` out of the handlers of an FP8 weight that eager code has read, and has it
run `fall_back` as it traces, since a graph can hold no warning.

This waits for the compiler, since its decorators would import it, which takes a second.
"""

import torch

from hopkern._runtime.backend import fall_back
from hopkern.integrations._watcher import after_import
from hopkern.nn._fp8_weight import FP8Weight


def register_on_import() -> None:
    after_import("torch._dynamo", _register)


def _register() -> None:
    torch.compiler.assume_constant_result(fall_back)
    for name in ("__torch_function__", "__torch_dispatch__"):
        handler = torch.compiler.disable(getattr(FP8Weight, name).__func__)
        setattr(FP8Weight, name, classmethod(handler))
