"""The two products, which differ in what PyTorch may do with them, and the quantizer."""

import json

import torch

from hopkern._runtime import Outputs, Split, operator
from hopkern.ops.linear import backward, reference
from hopkern.ops.linear.args import LinearArgs, QuantizeArgs, result_dtype
from hopkern.ops.linear.reference import FP8
from hopkern.ops.tensors import cast

_FOR_INFERENCE = "FP8 layers are for inference, and have no gradient"
_PAIRS = json.dumps(
    {"value_weight": "weight[1]", "value_scale": "weight_scale[1]", "value_bias": "bias[1]"}
)


def _allocate(args: LinearArgs, dtype: torch.dtype | None) -> Outputs:
    x = args.x
    shape = [*x.shape]
    shape[-1] = args.weight.shape[0]
    if args.activation == "swiglu" and args.value is None:
        shape[-1] //= 2
    # PyTorch parses separate sizes sooner than a tuple, and no keyword sooner than one.
    out = x.new_empty(*shape) if dtype is x.dtype else x.new_empty(*shape, dtype=dtype)
    if args.padded_rows is None:
        return {"out": out}
    return {"out": out, "input_fp8": x.new_empty(args.padded_rows, x.shape[-1], dtype=FP8)}


def _row_splits(args: LinearArgs) -> list[Split]:
    names = ("x", "input_scale", "residual", "out")
    return [dict.fromkeys(names, dim) for dim in range(args.x.ndim - 1)]


def _autocast(args: LinearArgs, dtype: torch.dtype, into: Outputs | None) -> LinearArgs:
    """A norm reads fp32 as it is, and a residual of another dtype makes the sum fp32."""
    x, residual, value = args.x, args.residual, args.value
    has_norm = args.extras is not None and args.extras.norm is not None
    if getattr(residual, "dtype", dtype) != dtype:
        residual = cast(residual, torch.float32)
    return args._replace(
        x=x if has_norm and x.dtype == torch.float32 else cast(x, dtype),
        weight=cast(args.weight, dtype),
        residual=residual,
        value=None if value is None else value._replace(weight=cast(value.weight, dtype)),
    )


def _differentiate(args: LinearArgs, grads: Outputs) -> Outputs:
    return backward.differentiate(linear, args, grads["out"])


@operator(
    reference=reference.linear,
    backward=_differentiate,
    unsaved=("residual",),
    autocast=_autocast,
    splits=_row_splits,
    spelling=lambda args: _PAIRS,
)
def linear(args: LinearArgs) -> Outputs:
    return _allocate(args, result_dtype(args))


def _fp8_splits(args: LinearArgs) -> list[Split]:
    """By rows, unless one scale has to be found for all of them."""
    if args.weight_scale is None or args.padded_rows is not None:
        return []
    scheme = reference.weight_scheme(
        args.weight.shape[0], args.x.shape[-1], args.weight_scale.shape
    )
    return [] if args.input_scale is None and scheme == "tensor" else _row_splits(args)


@operator(
    reference=reference.linear,
    backward=_FOR_INFERENCE,
    outputs=("out", "input_fp8"),
    splits=_fp8_splits,
    spelling=lambda args: _PAIRS,
)
def fp8_linear(args: LinearArgs) -> Outputs:
    return _allocate(args, args.out_dtype)


def _quantize_splits(args: QuantizeArgs) -> list[Split]:
    if args.scale is None and args.granularity == "tensor":
        return []
    return [dict.fromkeys(("x", "scale", "values"), dim) for dim in range(args.x.ndim - 1)]


@operator(
    reference=reference.quantize,
    backward=_FOR_INFERENCE,
    outputs=("values", "scale"),
    splits=_quantize_splits,
)
def quantize_fp8(args: QuantizeArgs) -> Outputs:
    x, scale, granularity = args
    values = x.new_empty(x.shape, dtype=FP8)
    if scale is not None:
        return {"values": values}
    shape = list(x.shape) if granularity != "tensor" else []
    if shape:
        shape[-1] = reference.count_blocks(shape[-1]) if granularity == "block" else 1
    return {"values": values, "scale": x.new_empty(shape, dtype=torch.float32)}
