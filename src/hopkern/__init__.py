"""Hopper kernels for attention, the gated delta rule, FP8 linear layers and Dynamic Tanh.

The public interface is what this module, `hopkern.nn` and the modules of `hopkern.compat` export.
"""

from hopkern import compat, nn
from hopkern._backend import FallbackWarning, backend

__version__ = "0.1.0"

__all__ = [
    "FallbackWarning",
    "backend",
    "compat",
    "nn",
]
