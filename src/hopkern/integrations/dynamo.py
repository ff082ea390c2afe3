"""Keeps `torch.compile` out of the handlers of an FP8 weight that eager code has read.

This waits for the compiler, since `torch.compiler.disable` would import it, which takes a second.
"""

import torch

from hopkern.integrations._watcher import after_import
from hopkern.nn._fp8_weight import FP8Weight


def register_on_import() -> None:
    after_import("torch._dynamo", _register)


def _register() -> None:
    for name in ("__torch_function__", "__torch_dispatch__"):
        handler = torch.compiler.disable(getattr(FP8Weight, name).__func__)
        setattr(FP8Weight, name, classmethod(handler))
