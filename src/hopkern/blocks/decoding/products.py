"""A layer's products for inference, in as few launches as their rows allow.

| Case | Launches |
|---|---|
| One 16-bit weight, or SwiGLU's two | One of the linear engine's |
| Anything else, for a few rows | One `project`, and one before it if there are adapters |
| The same for more rows | The engine's for each weight, and two `project`s for all adapters |
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hopkern._runtime import library
from hopkern.blocks.weights import Linear
from hopkern.ops.glu import GluArgs, glu
from hopkern.ops.linear.args import Extras, InputNorm, LinearArgs, Projection
from hopkern.ops.linear.operators import fp8_linear, linear
from hopkern.ops.norm import Norm, NormArgs, rms_norm
from hopkern.ops.project import Part, ProjectArgs, project

# `project` reads the weights once for this many rows, and has no tensor cores for more.
FEW_ROWS = 4


class Input(NamedTuple):
    """norm(x) * activation(gate), where that is SiLU after a norm, and else a sigmoid."""

    x: Tensor  # [rows, K], or with a gate [rows, heads, K / heads]
    norm: Norm | None = None
    gate: Tensor | None = None

    def computed(self) -> "Input":
        x, norm, gate = self
        if norm is not None:
            x = rms_norm(NormArgs(x, norm, gate))["out"]
        elif gate is not None:
            x = glu(GluArgs(x, gate, is_silu=False))["out"]
        return Input(x.flatten(1))

    def arguments(self, parts: Sequence[Part]) -> ProjectArgs:
        args = ProjectArgs(self.x, *parts)  # type: ignore[arg-type]
        return args._replace(norm=self.norm, gate=self.gate, is_silu=self.norm is not None)


@functools.cache
def has_gpu_kernels(device: torch.device) -> bool:
    return not library.hopper_obstacle(device)


def multiply(
    h: Input,
    linears: Sequence[Linear],
    *,
    is_swiglu: bool = False,
    residual: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The results of up to four `linears` side by side, or SwiGLU of two, plus `residual`.

    Each has at most one adapter. `out` may be fp32.
    """
    x, first, last = h.x, linears[0], linears[-1]
    is_adapted = any(each.adapters for each in linears)
    is_one = not is_adapted and (len(linears) == 1 or (is_swiglu and are_alike(first, last)))
    on_gpu = has_gpu_kernels(x.device)
    is_one_launch = is_one and h.gate is None and first.weight.scale is None
    # The engine has no fp32, in which `patch` tries a family.
    projects = (on_gpu and x.shape[0] <= FEW_ROWS and not is_one_launch) or x.dtype is torch.float32
    if not projects and (h.gate is not None or (on_gpu and not is_one)):
        h = h.computed()
    if is_one and not projects:
        return _on_engine(h, first, last if is_swiglu else None, residual, out)

    low = None
    if is_adapted:
        lows = [Part(one.a.shape[0], one.a) for each in linears for one in each.adapters]
        low = project(h.arguments(lows)._replace(is_fp32=True))["out"]
    parts = [_part(each, projects) for each in linears]
    if not projects:
        widths = [part.channels for part in parts]
        products = x.new_empty(x.shape[0], sum(widths))
        for each, columns in zip(linears, products.split(widths, 1), strict=True):
            _on_engine(h, each, None, None, columns)
        if not is_adapted and not is_swiglu and residual is None and out is None:
            return products
        h = Input(products)
    is_fp32 = out is not None and out.dtype is torch.float32
    args = h.arguments(parts)._replace(
        low=low, is_swiglu=is_swiglu, residual=residual, is_fp32=is_fp32
    )
    return project(args, None if out is None else {"out": out})["out"]


def are_alike(gate: Linear, up: Linear) -> bool:
    """Whether the engine can take them as a pair, which it gives the same quantized input."""
    shapes = [getattr(each.weight.scale, "shape", None) for each in (gate, up)]
    return shapes[0] == shapes[1] and gate.input_scale is up.input_scale


def _part(layer: Linear, with_weight: bool) -> Part:
    values, scale = layer.weight.values, layer.weight.scale
    b, lora_scale = next(((each.b, each.scale) for each in layer.adapters), (None, 1.0))
    if not with_weight:
        return Part(values.shape[0], lora_b=b, lora_scale=lora_scale)
    if scale is not None and scale.ndim != 2:
        scale = scale.reshape(-1, 1)
    return Part(values.shape[0], values, scale, layer.bias, b, lora_scale)


def _on_engine(
    h: Input, layer: Linear, up: Linear | None, residual: Tensor | None, out: Tensor | None
) -> Tensor:
    x, norm, _ = h
    extras = norm and Extras(InputNorm(False, norm.eps, norm.weight, norm.offset))
    args = LinearArgs(
        x,
        layer.weight.values,
        layer.weight.scale,
        layer.bias,
        activation=None if up is None else "swiglu",
        residual=residual,
        value=up and Projection(up.weight.values, up.weight.scale, up.bias),
        input_scale=layer.input_scale,
        out_dtype=x.dtype if out is None else out.dtype,
        extras=extras,
    )
    product = linear if layer.weight.scale is None else fp8_linear
    return product(args, None if out is None else {"out": out})["out"]
