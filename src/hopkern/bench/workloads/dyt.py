"""`dyt`: Dynamic Tanh, forward and backward, on cold inputs."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

import hopkern
from hopkern.bench import peers
from hopkern.bench.case import DTYPES, Call, Case, Inputs, Runner, against_plain, rounding
from hopkern.bench.results import OURS, Error
from hopkern.bench.shapes import Rehearsal, Sections, Shape, Workload

Pass = Literal["forward", "backward", "both"]

_NAMES = ("output", "x's gradient", "alpha's gradient", "weight's gradient", "bias's gradient")
_SAMPLED_ROWS = 64
_ELEMENTS_AT_ONCE = 1 << 24  # bounds the memory of the float64 sums


@dataclass(frozen=True, kw_only=True)
class DyT(Shape):
    providers = (OURS, "liger", "compiled", "eager", "floor")
    always_shown = ("rows", "passes")

    rows: int = 4096
    hidden: int
    bias: bool = False
    passes: Pass = "both"

    def rehearsals(self) -> Sequence[Rehearsal]:
        both = dataclasses.replace(self, passes="both")
        return Rehearsal(both, "liger"), Rehearsal(both, "compiled")

    def build(self, inputs: Inputs) -> Case:
        dtype = DTYPES[self.dtype]
        tensor_bytes = self.rows * self.hidden * dtype.itemsize
        copies, note = inputs.cold_copies(tensor_bytes)
        xs = [inputs.normal(self.rows, self.hidden, dtype=dtype) for _ in range(copies)]
        # Leaning towards x keeps alpha's gradient, a single sum, from cancelling to nothing.
        dys = [inputs.normal(*x.shape, dtype=dtype).add_(x, alpha=0.25) for x in xs]
        parameters = [inputs.normal(1) * 0.05 + 0.5, inputs.normal(self.hidden) * 0.2 + 1]
        parameters += [inputs.normal(self.hidden) * 0.2] if self.bias else []
        check = _checker(xs[0], dys[0], parameters, inputs.sample(self.rows, _SAMPLED_ROWS))

        def runner(function: Callable[..., Tensor]) -> Runner:
            pairs = zip(xs, dys, strict=True)
            return Runner(
                [_call(self.passes, function, x, dy, parameters) for x, dy in pairs], check
            )

        def liger() -> Runner:
            inputs.need_gpu()
            return runner(peers.load("liger_kernel.ops.dyt").LigerDyTFunction.apply)

        def floor(index: int) -> tuple[Tensor | None, ...]:
            other = (index + copies // 2) % copies  # the add's inputs are cold too
            return (
                xs[index].clone() if self.passes != "backward" else None,
                xs[other] + dys[other] if self.passes != "forward" else None,
            )

        tensors = {"forward": 2, "backward": 3, "both": 5}[self.passes]
        return Case(
            {
                OURS: lambda: runner(hopkern.dyt),
                "liger": liger,
                "compiled": lambda: runner(peers.compiled(_formula)),
                "eager": lambda: runner(_formula),
                "floor": lambda: Runner([functools.partial(floor, i) for i in range(copies)], None),
            },
            bytes_moved=tensors * tensor_bytes,
            note=note,
        )


def _formula(x: Tensor, alpha: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    y = weight * torch.tanh(alpha * x)
    return (y if bias is None else y + bias).to(x.dtype)


def _call(
    passes: Pass, function: Callable[..., Tensor], x: Tensor, dy: Tensor, parameters: list[Tensor]
) -> Call:
    """A call, as in training, that returns the output (or None) and any gradients."""
    leaves = [tensor.detach().requires_grad_() for tensor in (x, *parameters)]
    forward = functools.partial(function, *leaves, *[None] * (4 - len(leaves)))
    if passes == "forward":
        return lambda: (forward().detach(),)
    if passes == "backward":
        y = forward()
        return lambda: (None, *torch.autograd.grad(y, leaves, dy, retain_graph=True))

    def both() -> tuple[Tensor, ...]:
        y = forward()
        return y.detach(), *torch.autograd.grad(y, leaves, dy)

    return both


def _checker(
    x: Tensor, dy: Tensor, parameters: list[Tensor], rows: Tensor
) -> Callable[[Any], list[Error]]:
    def evaluate(x: Tensor, dy: Tensor, exact: bool) -> list[Tensor]:
        x, dy, *rest = (t.double() if exact else t for t in (x, dy, *parameters))
        return list(_call("both", _formula, x, dy, rest)())

    @functools.cache
    def formula(exact: bool) -> list[Tensor]:
        """The output and x's gradient on the sampled rows, and the parameters' whole gradients."""
        step = max(1, _ELEMENTS_AT_ONCE // x.shape[1])
        parts = zip(x.split(step), dy.split(step), strict=True)
        sums = zip(*(evaluate(*part, exact)[2:] for part in parts), strict=True)
        return evaluate(x[rows], dy[rows], exact)[:2] + [torch.stack(s).sum(0) for s in sums]

    def check(results: Sequence[Tensor | None]) -> list[Error]:
        errors = []
        for index, result in enumerate(results):
            if result is not None:
                least = rounding(x.dtype)
                if index < 2:
                    result = result[rows]
                elif x.dtype != torch.float32:
                    least = 5e-5
                exact, plain = formula(True)[index], formula(False)[index]
                errors.append(against_plain(_NAMES[index], result, exact, plain, least))
        return errors

    return check


def _rows(full: bool, on_gpu: bool) -> Sections:
    sizes: Sequence[int]
    if on_gpu:
        rows, sizes = 4096, range(1024, 16_385, 1024) if full else (1024, 16_384)
    else:
        rows, sizes = 1024, (1024, 4096) if full else (1024,)
    titles: dict[Pass, str] = {
        "both": "forward + backward",
        "forward": "forward",
        "backward": "backward",
    }
    return {
        title: [
            DyT(rows=rows, hidden=hidden, bias=bias, passes=passes)
            for hidden in sizes
            for bias in ((False, True) if full else (True,))
        ]
        for passes, title in titles.items()
    }


WORKLOAD = Workload("dyt", (DyT,), _rows)
