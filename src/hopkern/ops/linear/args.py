"""The operators' arguments. include/hopkern/linear.h gives their shapes and dtypes."""

from typing import NamedTuple

import torch
from torch import Tensor


class Projection(NamedTuple):
    weight: Tensor
    scale: Tensor | None = None
    bias: Tensor | None = None


class InputNorm(NamedTuple):
    centered: bool  # a layer norm, or else an RMS norm
    epsilon: float
    weight: Tensor | None = None
    weight_offset: float = 0.0
    bias: Tensor | None = None


class Extras(NamedTuple):
    """What a model's block can fold into the call, for inference."""

    norm: InputNorm | None = None  # of x
    channel_scale: Tensor | None = None  # before the residual
    output_scale: Tensor | None = None  # for an FP8 `out_dtype`
    coarse: bool = False  # lets FP8 sums stay in the tensor cores


class LinearArgs(NamedTuple):
    x: Tensor
    weight: Tensor
    weight_scale: Tensor | None = None
    bias: Tensor | None = None
    activation: str | None = None
    residual: Tensor | None = None
    value: Projection | None = None  # SwiGLU's, if `weight` is the gate alone
    input_scale: Tensor | None = None
    out_dtype: torch.dtype | None = None
    padded_rows: int | None = None  # of `input_fp8`, an output: the quantized x, and then zeros
    extras: Extras | None = None


class QuantizeArgs(NamedTuple):
    x: Tensor
    scale: Tensor | None  # None makes it an output
    granularity: str


def result_dtype(args: LinearArgs) -> torch.dtype:
    if args.out_dtype is not None:
        return args.out_dtype
    return (args.weight if args.residual is None else args.residual).dtype
