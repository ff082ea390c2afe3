"""What a workload file makes of a shape: inputs, providers, and a check against float64."""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hopkern.bench.results import Error

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}

# Rotating through more sets than this would take longer to set up than to time.
_MOST_COPIES = 512

Call = Callable[[], Any]
Check = Callable[[Any], Sequence[Error]]


class MissingError(Exception):
    """The provider is not installed, or does not run on this kind of device."""


class RefusedError(Exception):
    """The provider does not serve this shape."""


@dataclass
class Runner:
    """A provider that is ready to be called."""

    calls: Sequence[Call]  # one for each set of inputs. Only the first one's result is checked
    check: Check | None  # None for a floor, which computes nothing of interest
    context: Callable[[], AbstractContextManager[Any]] = nullcontext  # entered outside the clock
    capturable: bool = True
    steps: int = 1  # of which a call takes this many. The row's times and work are one step's
    lead: Callable[[], float] = float  # the seconds that the last call spent before those steps
    note: str = ""


@dataclass
class Case:
    providers: Mapping[str, Callable[[], Runner]]
    flops: int = 0
    bytes_moved: int = 0  # each input read once, and each output written once
    precision: str = "16-bit"  # which matrix-product roof applies
    latency: bool = False  # judged by wall clock, with a sync after every call
    note: str = ""


class Inputs:
    """Seeded random inputs on the device under test."""

    def __init__(self, device: torch.device, cache_bytes: int) -> None:
        self.device = device
        self.on_gpu = device.type == "cuda"
        self.random = random.Random(0)
        self._cache_bytes = cache_bytes
        self._generator = torch.Generator(device).manual_seed(0)

    def normal(self, *size: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.randn(size, dtype=dtype, device=self.device, generator=self._generator)

    def permutation(self, size: int) -> Tensor:
        return torch.randperm(size, device=self.device, generator=self._generator)

    def poison(self, *size: int, dtype: torch.dtype) -> Tensor:
        """An output buffer, in which an unwritten element fails the check."""
        return torch.full(size, math.nan, device=self.device).to(dtype)

    def indices(self, values: Sequence[int], dtype: torch.dtype = torch.int32) -> Tensor:
        return torch.tensor(values, dtype=dtype, device=self.device)

    def sample(self, size: int, count: int) -> Tensor:
        """About `count` of the indices below `size`, always with the first and the last."""
        chosen = {0, size - 1, *self.random.sample(range(size), min(size, count))}
        return self.indices(sorted(chosen), torch.int64)

    def cold_copies(self, bytes_each: int) -> tuple[int, str]:
        """How many sets of inputs fill the cache three times, and a note if that is too many."""
        copies = max(2, -(-3 * self._cache_bytes // bytes_each))
        note = "too small to keep cold" if copies > _MOST_COPIES else ""
        return min(copies, _MOST_COPIES), note

    def need_gpu(self) -> None:
        if not self.on_gpu:
            raise MissingError("needs a GPU")


def precision(dtype: torch.dtype) -> str:
    return "fp32" if dtype == torch.float32 else "16-bit"


def relative_error(actual: Tensor, exact: Tensor) -> float | None:
    """The relative L2 error, or None if it is not a finite number."""
    if actual.shape != exact.shape:
        return None
    distance = torch.linalg.vector_norm(actual.detach().double() - exact).item()
    error: float = distance / (torch.linalg.vector_norm(exact).item() or 1.0)
    return error if math.isfinite(error) else None


def against_plain(name: str, actual: Tensor, exact: Tensor, plain: Tensor, least: float) -> Error:
    """Allows twice the error of `plain`, which is the formula in PyTorch at the same dtype."""
    baseline = relative_error(plain, exact)
    return Error(name, relative_error(actual, exact), max(2 * (baseline or 0.0), least), baseline)


def rounding(dtype: torch.dtype) -> float:
    """The error that a result of this dtype is always allowed."""
    return max(torch.finfo(dtype).eps / 2, 1e-6)
