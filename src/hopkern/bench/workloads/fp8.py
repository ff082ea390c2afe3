"""`fp8`: a linear layer with bias on FP8 weights, at the sizes of robot policies and decoders."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

import hopkern
from hopkern.bench import peers
from hopkern.bench.case import DTYPES, Call, Case, Inputs, RefusedError, Runner
from hopkern.bench.results import OURS, Error
from hopkern.bench.shapes import Sections, Shape, Workload, require
from hopkern.bench.workloads.linear import ACTIVATIONS, SAMPLED_ROWS, random_sizes, rounded_once
from hopkern.compat import flashrt

_FP8 = torch.float8_e4m3fn
_LARGEST = 448.0
_BLOCK = 128
# A power of two, so that a bare cast with a scale of 1 gives a peer nearly the same values.
_INPUT_SCALE = 1 / 16

_SIZES = (  # M, K, N
    (1, 2048, 2048),  # decode
    (8, 1536, 1536),
    (51, 1536, 4608),  # GR00T's DiT
    (51, 1536, 1536),
    (64, 2048, 2048),
    (105, 2048, 4096),  # GR00T's backbone
    (105, 2048, 2048),
    (128, 1152, 3456),  # SigLIP
    (256, 1536, 1536),  # prefill
    (512, 2048, 2048),
)

# Binds one layer's input, the index of its weights, and its output buffer.
Layer = Callable[[Tensor, int, Tensor], Call]


@dataclass(frozen=True, kw_only=True)
class Linear(Shape):
    providers = (OURS, "cublaslt", "addmm", "addmm-compiled")
    always_shown = ("input", "weights")

    m: int
    k: int
    n: int
    input: Literal["fp8", "16bit"] = "fp8"
    weights: Literal["cold", "hot"] = "cold"
    scales: Literal["tensor", "channel", "block"] = "tensor"
    activation: Literal["none", "gelu", "gelu_tanh", "silu"] = "none"
    chain: int = 1  # layers, each of which reads the previous one's output

    def __post_init__(self) -> None:
        require(self.dtype != "fp32", "fp8 writes bf16 or fp16, but dtype is fp32")
        fits = self.chain == 1 or (self.k == self.n and self.input == "16bit")
        require(fits, "a chain needs k = n and input=16bit")

    def build(self, inputs: Inputs) -> Case:
        problem = _Problem(self, inputs)
        each = self.m * (self.k * (1 if self.input == "fp8" else 2) + self.n * 2) + self.n * self.k
        return Case(
            {
                OURS: problem.ours,
                "cublaslt": problem.cublaslt,
                "addmm": lambda: problem.addmm(compiled=False),
                "addmm-compiled": lambda: problem.addmm(compiled=True),
            },
            flops=2 * self.m * self.k * self.n * self.chain,
            bytes_moved=each * self.chain,
            precision="fp8",
            note=problem.note,
        )


class _Problem:
    def __init__(self, shape: Linear, inputs: Inputs) -> None:
        self.shape, self.inputs, self.dtype = shape, inputs, DTYPES[shape.dtype]
        self.activate = ACTIVATIONS[shape.activation]
        self.copies, self.note = 1, ""
        if shape.weights == "cold":
            self.copies, self.note = inputs.cold_copies(shape.n * shape.k * shape.chain)
        self.x = inputs.normal(shape.m, shape.k, dtype=self.dtype)
        self.x8, self.input_scale = self.quantize(self.x)
        self.bias = (inputs.normal(shape.n) * 0.1).to(self.dtype)
        self.rows = inputs.sample(shape.m, SAMPLED_ROWS)

        # Weights fill FP8's range, and their scales give each layer a gain of about one.
        blocks = (-(-shape.n // _BLOCK), -(-shape.k // _BLOCK))
        size = {"tensor": (1,), "channel": (shape.n, 1), "block": blocks}[shape.scales]
        self.weight_scale = (inputs.normal(*size) * 0.1).exp() / (64 * shape.k**0.5)
        self.spread_scale = self.weight_scale
        if shape.scales == "block":
            rows = self.weight_scale.repeat_interleave(_BLOCK, 0)[: shape.n]
            self.spread_scale = _spread(rows, shape.k)
        layers = [_to_fp8(inputs.normal(shape.n, shape.k) * 64) for _ in range(shape.chain)]
        self.weights = self.replicate(layers)

    def replicate(self, layers: list[Tensor]) -> list[Tensor]:
        return layers + [layer.clone() for _ in range(self.copies - 1) for layer in layers]

    def quantize(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """With one static scale, or dynamic ones for each token or each 128 values of a token."""
        x, depth = x.float(), x.shape[1]
        if self.shape.scales == "tensor":
            scale = x.new_full((1,), _INPUT_SCALE)
        else:
            group = depth if self.shape.scales == "channel" else _BLOCK
            largest = functional.pad(x.abs(), (0, -depth % group)).unflatten(1, (-1, group)).amax(2)
            scale = largest / torch.full_like(largest, _LARGEST)
        return _to_fp8(x * _spread(scale.reciprocal(), depth)), scale

    def runner(self, x: Tensor, layer: Layer, *, quantized: bool = True) -> Runner:
        """Chains `layer` over each copy of the weights. A call returns every layer's output."""
        shape = self.shape
        dtype = self.dtype if quantized else x.dtype
        outs = [self.inputs.poison(shape.m, shape.n, dtype=dtype) for _ in range(shape.chain)]

        def bind(copy: int) -> Call:
            steps = [
                layer([x, *outs][depth], copy * shape.chain + depth, outs[depth])
                for depth in range(shape.chain)
            ]
            return steps[0] if shape.chain == 1 else lambda: [step() for step in steps]

        def check(result: Tensor | list[Tensor]) -> list[Error]:
            results = result if isinstance(result, list) else [result]
            sources = [self.x, *results]
            return [self.error(i, sources[i], y, quantized) for i, y in enumerate(results)]

        return Runner([bind(copy) for copy in range(self.copies)], check)

    def error(self, depth: int, x: Tensor, y: Tensor, quantized: bool) -> Error:
        """Against float64 on the quantized values. A chain's layers are judged one by one."""
        x = x[self.rows]
        if quantized:
            values, scale = self.quantize(x)
            x = values.double() * _spread(scale, self.shape.k)
        weight = self.weights[depth].double() * self.spread_scale
        exact = self.activate(x.double() @ weight.T + self.bias)
        name = "output" if depth == 0 else f"layer {depth + 1}"
        return rounded_once(name, y, self.rows, exact, self.dtype)

    def ours(self) -> Runner:
        shape, from_fp8 = self.shape, self.shape.input == "fp8"
        input_scale = self.input_scale if from_fp8 or shape.scales == "tensor" else None
        staging = torch.empty_like(self.x8)

        def flashrt_layer(x: Tensor, index: int, out: Tensor) -> Call:
            operands = (x, self.weights[index], self.bias, self.input_scale, self.weight_scale)
            if from_fp8:
                return functools.partial(flashrt.fp8_linear_bias_bf16, *operands, out=out)
            function = flashrt.bf16_fp8_linear_bias_bf16
            return functools.partial(function, *operands, input_fp8=staging, out=out)

        def general_layer(x: Tensor, index: int, out: Tensor) -> Call:
            return functools.partial(
                hopkern.fp8_linear,
                *(x, self.weights[index], self.weight_scale),
                input_scale=input_scale,
                bias=self.bias,
                activation=None if shape.activation == "none" else shape.activation,
                out=out,
            )

        plain = (shape.dtype, shape.scales, shape.activation) == ("bf16", "tensor", "none")
        return self.runner(
            self.x8 if from_fp8 else self.x, flashrt_layer if plain else general_layer
        )

    def cublaslt(self) -> Runner:
        self.inputs.need_gpu()
        shape, from_fp8 = self.shape, self.shape.input == "fp8"
        if not from_fp8 and shape.scales != "tensor":
            raise RefusedError("has no quantizer for these scales")
        staging = self.x8 if from_fp8 else torch.empty_like(self.x8)
        scale_a = self.input_scale if from_fp8 else torch.ones_like(self.input_scale)
        scale_b = self.weight_scale
        if shape.scales == "block":
            scale_a = scale_a.T.contiguous().T
            # cuBLASLt reads rows padded to four scales, but PyTorch insists on dense strides.
            padded = functional.pad(scale_b, (0, -scale_b.shape[1] % 4))
            scale_b = padded.as_strided(scale_b.shape, scale_b.stride())
        scale_b = scale_b.t()

        def layer(x: Tensor, index: int, out: Tensor) -> Call:
            multiply = functools.partial(
                torch._scaled_mm,
                *(staging, self.weights[index].T, scale_a, scale_b, self.bias),
                out_dtype=self.dtype,
                use_fast_accum=False,
                out=out,
            )

            def cast_and_multiply() -> Tensor:
                staging.copy_(x)
                return multiply()

            return self.activated(multiply if from_fp8 else cast_and_multiply)

        runner = self.runner(self.x, layer)
        runner.note = "" if from_fp8 else "with a cast first"
        return runner

    def addmm(self, *, compiled: bool) -> Runner:
        dtype = self.dtype if self.inputs.on_gpu else torch.float32
        layers = self.weights[: self.shape.chain]
        weights = self.replicate([(w.float() * self.spread_scale).to(dtype) for w in layers])
        bias = self.bias.to(dtype)
        if compiled and self.shape.chain > 1:
            raise RefusedError("cannot write a chain's buffers in place")

        def layer(x: Tensor, index: int, out: Tensor) -> Call:
            operands = (bias, x, weights[index].T)
            if compiled:
                return functools.partial(peers.compiled(_addmm), *operands, self.shape.activation)
            return self.activated(functools.partial(torch.addmm, *operands, out=out))

        return self.runner(self.x.to(dtype), layer, quantized=False)

    def activated(self, multiply: Call) -> Call:
        """Adds the activation as one launch in place, which is the least that it can cost."""
        if self.shape.activation == "none":
            return multiply
        if self.shape.activation == "silu":
            return lambda: functional.silu(multiply(), inplace=True)
        approximate = "tanh" if self.shape.activation == "gelu_tanh" else "none"
        return lambda: torch.ops.aten.gelu_(multiply(), approximate=approximate)


def _addmm(bias: Tensor, x: Tensor, weight: Tensor, activation: str) -> Tensor:
    return ACTIVATIONS[activation](torch.addmm(bias, x, weight))


def _to_fp8(values: Tensor) -> Tensor:
    return values.clamp(-_LARGEST, _LARGEST).to(_FP8)


def _spread(scale: Tensor, depth: int) -> Tensor:
    """Makes the scales of a row's blocks broadcast over its values."""
    return scale if scale.shape[-1] == 1 else scale.repeat_interleave(_BLOCK, 1)[:, :depth]


def _rows(full: bool, on_gpu: bool) -> Sections:
    sizes: Sequence[tuple[int, int, int]] = _SIZES if full else (_SIZES[0], _SIZES[2], _SIZES[9])
    if not on_gpu:
        sizes = tuple((m, k // 2, n // 2) for m, k, n in sizes if m < 256)
    sections = {
        f"{'FP8' if source == 'fp8' else '16-bit'} input, {weights} weights": [
            Linear(m=m, k=k, n=n, input=source, weights=weights)
            for m, k, n in (sizes if full or (source, weights) == ("fp8", "cold") else sizes[1:2])
        ]
        for source, weights in _VARIANTS[: 4 if full else 3]
    }
    drawn = [Linear(m=m, k=k, n=n) for m, k, n in random_sizes(120, 1024, seed=0)]
    return {**sections, "FP8 input, random shapes": drawn if full and on_gpu else []}


_VARIANTS: Sequence[tuple[Literal["fp8", "16bit"], Literal["cold", "hot"]]] = (
    ("fp8", "cold"),
    ("16bit", "cold"),
    ("fp8", "hot"),
    ("16bit", "hot"),
)


WORKLOAD = Workload("fp8", (Linear,), _rows)
