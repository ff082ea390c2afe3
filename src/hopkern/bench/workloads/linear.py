"""`linear`: a 16-bit linear layer with bias on cold weights, and the step that follows it."""

from __future__ import annotations

import functools
import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

import hopkern
from hopkern.bench import peers
from hopkern.bench.case import DTYPES, Case, Inputs, Runner, relative_error, rounding
from hopkern.bench.results import OURS, Error
from hopkern.bench.shapes import Rehearsal, Sections, Shape, Workload, require

Activation = Literal["none", "gelu", "gelu_tanh", "silu", "swiglu"]
SAMPLED_ROWS = 64


def _swiglu(y: Tensor) -> Tensor:
    gate, value = y.chunk(2, -1)
    return functional.silu(gate) * value


ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda y: y,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
    "swiglu": _swiglu,
}


@dataclass(frozen=True, kw_only=True)
class Linear(Shape):
    providers = (OURS, "addmm-compiled", "addmm")

    m: int
    k: int
    n: int  # the weight's rows, of which SwiGLU gives half
    activation: Activation = "none"
    residual: bool = False

    def __post_init__(self) -> None:
        require(self.dtype != "fp32", "linear takes bf16 or fp16, but dtype is fp32")
        require(self.activation != "swiglu" or self.n % 2 == 0, "swiglu needs an even n")

    @property
    def has_epilogue(self) -> bool:
        return self.residual or self.activation != "none"

    def rehearsals(self) -> Sequence[Rehearsal]:
        return [Rehearsal(self, "addmm-compiled")] if self.has_epilogue else []

    def build(self, inputs: Inputs) -> Case:
        m, k, n, dtype = self.m, self.k, self.n, DTYPES[self.dtype]
        width = n // 2 if self.activation == "swiglu" else n
        copies, note = inputs.cold_copies(2 * n * k)
        weight = inputs.normal(n, k, dtype=dtype).mul_(k**-0.5)
        weights = [weight, *(weight.clone() for _ in range(copies - 1))]
        x, bias = inputs.normal(m, k, dtype=dtype), inputs.normal(n, dtype=dtype) * 0.1
        residual = inputs.normal(m, width, dtype=dtype) if self.residual else None
        rows = inputs.sample(m, SAMPLED_ROWS)

        @functools.cache
        def exact() -> Tensor:
            y = x[rows].double() @ weight.double().T + bias
            return _epilogue(y, self.activation, None if residual is None else residual[rows])

        def runner(layer: Callable[[Tensor], Tensor]) -> Runner:
            calls = [functools.partial(layer, each) for each in weights]
            return Runner(calls, lambda y: [rounded_once("output", y, rows, exact(), dtype)])

        def peer(epilogue: Callable[..., Tensor]) -> Runner:
            """cuBLAS adds the bias."""
            return runner(
                lambda weight: epilogue(
                    functional.linear(x, weight, bias), self.activation, residual
                )
            )

        activation = None if self.activation == "none" else self.activation
        return Case(
            {
                OURS: lambda: runner(
                    lambda w: hopkern.linear(x, w, bias, activation=activation, residual=residual)
                ),
                "addmm-compiled": lambda: peer(
                    peers.compiled(_epilogue) if self.has_epilogue else _epilogue
                ),
                "addmm": lambda: peer(_epilogue),
            },
            flops=2 * m * k * n,
            bytes_moved=2 * (m * k + n * k + m * width * (1 + self.residual)),
            note=note,
        )


def _epilogue(y: Tensor, activation: str, residual: Tensor | None) -> Tensor:
    y = ACTIVATIONS[activation](y)
    return y if residual is None else y + residual


def rounded_once(name: str, y: Tensor, rows: Tensor, exact: Tensor, dtype: torch.dtype) -> Error:
    """`exact` holds those rows of y. The others must be finite."""
    baseline = relative_error(exact.to(dtype), exact)
    limit = max(1.25 * (baseline or 0.0), rounding(dtype))
    value = relative_error(y[rows], exact) if y.isfinite().all() else None
    return Error(name, value, limit, baseline)


def random_sizes(count: int, most_rows: int, seed: int) -> Iterator[tuple[int, int, int]]:
    """M, K and N that no kernel was tuned on. Every second K and N are multiples of only 16."""
    draw = random.Random(seed)

    def side(aligned: bool) -> int:
        if aligned:
            return 256 * draw.randint(3, 56)  # 768 to 14,336
        return 256 * draw.randint(3, 55) + 16 * draw.randint(1, 15)

    for aligned in (True, False) * (count // 2):
        yield round(most_rows ** draw.random()), side(aligned), side(aligned)


_FEW_ROWS = (  # Qwen3.5's projections, as it generates
    Linear(m=1, k=1024, n=8224),
    Linear(m=1, k=1024, n=7168, activation="swiglu"),
    Linear(m=1, k=3584, n=1024, residual=True),
    Linear(m=32, k=1024, n=7168, activation="swiglu"),
    Linear(m=32, k=9216, n=2560, residual=True),
)
_MANY_ROWS = (  # ViT-L's on one image and on eight, and Qwen3.5's in training
    Linear(m=1370, k=1024, n=3072),
    Linear(m=1370, k=1024, n=4096, activation="gelu"),
    Linear(m=1370, k=4096, n=1024, residual=True),
    Linear(m=10960, k=1024, n=4096, activation="gelu"),
    Linear(m=8192, k=1024, n=7168, activation="swiglu"),
    Linear(m=8192, k=3584, n=1024, residual=True),
)
# An odd number of them, so that each meets both kinds of K and N.
_EPILOGUES: Sequence[tuple[Activation, bool]] = (
    ("none", False),
    ("gelu", False),
    ("swiglu", False),
    ("none", True),
    ("gelu_tanh", False),
    ("silu", False),
    ("gelu", True),
)


def _rows(full: bool, on_gpu: bool) -> Sections:
    if not on_gpu:
        return {"few rows": _FEW_ROWS[:3] if full else _FEW_ROWS[1:3]}
    if not full:
        return {"few rows": _FEW_ROWS[1:3], "many rows": _MANY_ROWS[1:3]}
    pairs = zip(random_sizes(100, 8192, seed=1), itertools.cycle(_EPILOGUES))
    drawn = [
        Linear(m=m, k=k, n=n, activation=activation, residual=residual)
        for (m, k, n), (activation, residual) in pairs
    ]
    return {"few rows": _FEW_ROWS, "many rows": _MANY_ROWS, "random shapes": drawn}


WORKLOAD = Workload("linear", (Linear,), _rows)
