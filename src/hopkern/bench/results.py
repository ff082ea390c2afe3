"""What a run finds. These classes are also the schema of the JSON file."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

OURS = "hopkern"
DETERMINISTIC = "-det"  # ends the name of a peer in its deterministic mode

Status = Literal["ok", "wrong", "missing", "refused", "out of memory", "failed"]
# A floor only moves the operator's bytes. Only hopkern 0.1.0 wrote recorded cells:
# times from another card. Neither counts as the best peer, and nor does a deterministic mode.
Role = Literal["ours", "peer", "deterministic", "floor", "recorded"]
Metric = Literal["device", "eager"]
METRICS: tuple[Metric, ...] = ("device", "eager")


class BenchError(Exception):
    """A mistake in the user's arguments or files. The message is all that they need."""


@dataclass
class Error:
    """The relative L2 error of one result. `value` is None for NaN and infinity."""

    name: str
    value: float | None
    limit: float
    baseline: float | None = None  # of plain PyTorch (or stock transformers) at the same dtype

    @property
    def passes(self) -> bool:
        return self.value is not None and self.value <= self.limit


@dataclass
class Cell:
    """One provider on one row."""

    provider: str
    role: Role
    status: Status = "ok"
    note: str = ""
    backend: str = ""
    device_us: float | None = None
    eager_us: float | None = None
    peak_bytes: int | None = None
    loss: float | None = None
    errors: list[Error] = field(default_factory=list)

    def time(self, metric: Metric) -> float | None:
        return self.device_us if metric == "device" else self.eager_us

    def judge(self, errors: Sequence[Error]) -> None:
        """Keeps the errors. A wrong result loses its times."""
        self.errors = list(errors)
        for error in errors:
            if not error.passes:
                size = "not finite" if error.value is None else f"off by {error.value:.2e}"
                self.fail("wrong", f"{error.name}: {size}, the limit is {error.limit:.2e}")
                return

    def fail(self, status: Status, note: str) -> None:
        self.status, self.note = status, note
        self.device_us = self.eager_us = self.peak_bytes = self.loss = None


@dataclass
class Row:
    """One shape of one workload."""

    workload: str
    section: str  # the rows of a section share a geometric mean
    shape: str  # as `--shape` takes it
    metric: Metric  # the time that rates and plots use
    cells: list[Cell]
    flops: int = 0
    bytes_moved: int = 0
    roof_us: float | None = None  # the least time that the measured roofs allow
    note: str = ""

    @property
    def ours(self) -> Cell | None:
        return next((cell for cell in self.cells if cell.role == "ours"), None)

    @property
    def failed(self) -> bool:
        """Whether any result is wrong, or ours could not run although it is installed."""
        ours = self.ours
        wrong = any(cell.status == "wrong" for cell in self.cells)
        return wrong or (ours is not None and ours.status not in ("ok", "missing"))

    def speedup(self, other: Cell, metric: Metric) -> float | None:
        """How many times faster than `other` we are."""
        ours, theirs = self.ours and self.ours.time(metric), other.time(metric)
        return theirs / ours if ours and theirs else None

    def best_peer(self, metric: Metric) -> Cell | None:
        peers = [cell for cell in self.cells if cell.role == "peer" and cell.time(metric)]
        return min(peers, key=lambda cell: cell.time(metric) or 0.0, default=None)

    def rates(self, cell: Cell) -> tuple[float | None, float | None, float | None]:
        """TFLOP/s, GB/s and the share of the roof."""
        time = cell.time(self.metric)
        if not time:
            return None, None, None
        return (
            self.flops / time / 1e6 if self.flops else None,
            self.bytes_moved / time / 1e3 if self.bytes_moved else None,
            self.roof_us / time if self.roof_us else None,
        )


@dataclass
class Header:
    """The machine of a run."""

    started: str
    device: str
    versions: dict[str, str]
    copy_gbps: float  # bytes read plus bytes written. 0 on a CPU, where no roof is measured
    matmul_tflops: dict[str, float]  # by "fp8", "16-bit" and "fp32"
    notes: list[str] = field(default_factory=list)


@dataclass
class Results:
    header: Header
    rows: list[Row]
    planned_rows: int  # more than there are rows when the run was stopped
