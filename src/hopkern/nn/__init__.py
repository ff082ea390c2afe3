"""Modules built on the operators."""

from hopkern.nn._attention import Attention, RotaryPositionEmbedding2D
from hopkern.nn._convert_norms import convert_norms
from hopkern.nn._dyt import Derf, DyT
from hopkern.nn._fp8_linear import FP8Linear

__all__ = [
    "Attention",
    "Derf",
    "DyT",
    "FP8Linear",
    "RotaryPositionEmbedding2D",
    "convert_norms",
]
