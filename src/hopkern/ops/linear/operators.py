"""The FP8 product and the quantizer."""

import torch

from hopkern._runtime import Outputs, Split, operator
from hopkern.ops.linear import reference
from hopkern.ops.linear.reference import FP8, LinearArgs, QuantizeArgs

OUT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_FOR_INFERENCE = "FP8 layers are for inference, and have no gradient"


def _linear_splits(args: LinearArgs) -> list[Split]:
    """By rows, unless one scale has to be found for all of them."""
    scheme = reference.weight_scheme(
        args.weight.shape[0], args.x.shape[-1], args.weight_scale.shape
    )
    if args.padded_rows is not None or (args.input_scale is None and scheme == "tensor"):
        return []
    return [dict.fromkeys(("x", "input_scale", "out"), dim) for dim in range(args.x.ndim - 1)]


@operator(
    reference=reference.fp8_linear,
    backward=_FOR_INFERENCE,
    outputs=("out", "input_fp8"),
    splits=_linear_splits,
)
def fp8_linear(args: LinearArgs) -> Outputs:
    x, dtype = args.x, args.out_dtype
    if dtype not in OUT_DTYPES:
        raise TypeError(f"out_dtype must be one of {OUT_DTYPES}, got {dtype!r}")
    shape = [*x.shape]
    shape[-1] = args.weight.shape[0]
    # PyTorch parses separate sizes sooner than a tuple, and no keyword sooner than one.
    out = x.new_empty(*shape) if dtype is x.dtype else x.new_empty(*shape, dtype=dtype)
    if args.padded_rows is None:
        return {"out": out}
    return {"out": out, "input_fp8": x.new_empty(args.padded_rows, x.shape[-1], dtype=FP8)}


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
