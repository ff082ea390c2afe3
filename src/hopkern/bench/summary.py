"""Geometric means: of our speed-up over each peer, and of one run over another."""

from __future__ import annotations

import statistics
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from hopkern.bench.results import METRICS, Cell, Metric, Row

BEST_PEER = "the best of each row"


class Ratios(NamedTuple):
    mean: float  # geometric
    worst: float
    rows: int


class Standing(NamedTuple):
    """Speed-ups over the rows of one section that have both times."""

    name: str
    ratios: dict[Metric, Ratios]


class Change(NamedTuple):
    """One provider on a row that two runs share."""

    row: Row
    old: Cell
    new: Cell

    def speedup(self, metric: Metric) -> float | None:
        old, new = self.old.time(metric), self.new.time(metric)
        return old / new if old and new else None


def sections(rows: Iterable[Row]) -> dict[str, list[Row]]:
    grouped: dict[str, list[Row]] = {}
    for row in rows:
        grouped.setdefault(title(row), []).append(row)
    return grouped


def title(row: Row) -> str:
    return f"{row.workload}: {row.section}"


def label(cell: Cell) -> str:
    return f"{cell.provider} (recorded)" if cell.role == "recorded" else cell.provider


def against_peers(rows: Sequence[Row]) -> list[Standing]:
    speedups = [
        (label(cell), metric, row.speedup(cell, metric))
        for row in rows
        for cell in row.cells
        for metric in METRICS
        if cell.role != "ours"
    ]
    standings = _standings(speedups)
    timed = {c.provider for row in rows for c in row.cells if c.role == "peer" and c.status == "ok"}
    best = {metric: ratios for metric in METRICS if (ratios := against_best(rows, metric))}
    return [*standings, Standing(BEST_PEER, best)] if best and len(timed) > 1 else standings


def against_best(rows: Iterable[Row], metric: Metric) -> Ratios | None:
    """Our speed-up over each row's fastest peer."""
    speedups = (row.speedup(best, metric) for row in rows if (best := row.best_peer(metric)))
    return _ratios(known) if (known := [speedup for speedup in speedups if speedup]) else None


def changes(old: Sequence[Row], new: Sequence[Row]) -> list[Change]:
    """Pairs the cells that are timed in either run. Rows match by workload and shape."""
    before = {(row.workload, row.shape, label(cell)): cell for row in old for cell in row.cells}
    return [
        Change(row, earlier, cell)
        for row in new
        for cell in row.cells
        if (earlier := before.get((row.workload, row.shape, label(cell))))
        and cell.role != "recorded"
        and (earlier.status != cell.status or cell.status == "ok")
    ]


def against_old(paired: Sequence[Change]) -> list[Standing]:
    return _standings([(c.new.provider, m, c.speedup(m)) for c in paired for m in METRICS])


def _standings(speedups: Iterable[tuple[str, Metric, float | None]]) -> list[Standing]:
    grouped: dict[str, dict[Metric, list[float]]] = {}
    for name, metric, speedup in speedups:
        if speedup is not None:
            grouped.setdefault(name, {}).setdefault(metric, []).append(speedup)
    return [
        Standing(name, {metric: _ratios(speedups) for metric, speedups in values.items()})
        for name, values in grouped.items()
    ]


def _ratios(speedups: Sequence[float]) -> Ratios:
    return Ratios(statistics.geometric_mean(speedups), min(speedups), len(speedups))
