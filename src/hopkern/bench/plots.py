"""A picture for each workload: every provider's time on every row, a panel to a section."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

from hopkern.bench import summary
from hopkern.bench.results import BenchError, Results, Row

_MARKERS = "sD^v<>Ph"
_INCHES_A_ROW, _INCHES_A_PANEL, _MOST_INCHES = 0.26, 1.1, 200


def draw(results: Results, folder: Path) -> list[Path]:
    """Writes `<workload>.png` into `folder`, and returns the files. None is overwritten."""
    timed = [row for row in results.rows if any(cell.time(row.metric) for cell in row.cells)]
    workloads = dict.fromkeys(row.workload for row in timed)
    paths = [folder / (re.sub(r"\W", "_", name)[:50] + ".png") for name in workloads]
    for path in paths:
        if path.exists():
            raise BenchError(f"{path} already exists: choose another folder for the plots")
    with matplotlib.rc_context({"text.parse_math": False, "font.size": 9}):
        for workload, path in zip(workloads, paths, strict=True):
            figure = _figure([row for row in timed if row.workload == workload])
            figure.suptitle(f"hopkern bench on {results.header.device}: left is faster")
            try:
                folder.mkdir(parents=True, exist_ok=True)
                with path.open("xb") as file:
                    figure.savefig(file, format="png", dpi=110)
            except OSError as error:
                raise BenchError(f"cannot write {path}: {error.strerror}") from None
    return paths


def _figure(rows: Sequence[Row]) -> Figure:
    sections = summary.sections(rows)
    heights = [_INCHES_A_ROW * (len(members) + 1) for members in sections.values()]
    height = min(sum(heights) + _INCHES_A_PANEL * len(heights) + 0.4, _MOST_INCHES)
    figure = Figure((12, height), layout="constrained")
    panels = figure.subplots(len(sections), 1, height_ratios=heights, squeeze=False)[:, 0]
    names = dict.fromkeys(summary.label(cell) for row in rows for cell in row.cells)
    legend: dict[str, Artist] = {}
    for axes, (title, members) in zip(panels, sections.items(), strict=True):
        _panel(axes, title, members, list(names))
        handles, labels = axes.get_legend_handles_labels()
        legend.update(zip(labels, handles, strict=True))
    figure.legend(list(legend.values()), list(legend), loc="outside lower center", ncols=8)
    return figure


def _panel(axes: Axes, title: str, rows: Sequence[Row], names: Sequence[str]) -> None:
    for index, name in enumerate(names):
        points = [
            (time, place, cell.role)
            for place, row in enumerate(rows)
            for cell in row.cells
            if summary.label(cell) == name and (time := cell.time(row.metric))
        ]
        if points:
            times, places, roles = zip(*points, strict=True)
            ours = roles[0] == "ours"
            marker = "o" if ours else _MARKERS[index % len(_MARKERS)]
            color = "black" if ours else f"C{index % 10}"
            fill = "none" if roles[0] in ("recorded", "floor") else "full"
            axes.plot(
                times, places, marker, color=color, fillstyle=fill, label=name, zorder=2 + ours
            )
    axes.set_title(title, loc="left", fontweight="bold")
    axes.set_yticks(range(len(rows)), [row.shape for row in rows])
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.set_xscale("log")
    low, high = axes.get_xlim()
    axes.set_xlim(low / 1.5, high * 1.5)
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.10g}"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.set_xlabel(" or ".join(dict.fromkeys(row.metric for row in rows)) + " time, µs")
    axes.grid(alpha=0.3)
