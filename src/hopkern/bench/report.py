"""The one report. Rows print as they end, so columns have fixed widths, within 80 in all."""

from __future__ import annotations

import re
from collections.abc import Sequence

from rich.console import Console
from rich.text import Text

from hopkern.bench import summary
from hopkern.bench.results import METRICS, Cell, Error, Header, Results, Row
from hopkern.bench.summary import Change, Standing

_NAME = 26
_KERNEL = {"device µs": 10, "eager µs": 10, "peak MB": 9, "TFLOP/s": 9, "GB/s": 8, "roof": 6}
_STEP = {"step ms": 10, "peak GB": 10, "loss": 9, "TFLOP/s": 9, "roof": 6}
_MEANS = {"rows": 8, "device": 10, "worst": 9, "eager": 10, "worst ": 10}
_CHANGES = {"device µs": 10, "was": 9, "gain": 7, "eager µs": 10, "was ": 10, "gain ": 8}
# Left out on a CPU. Their twins for eager time end in a space.
_DEVICE_COLUMNS = ("device µs", "roof", "device", "worst", "was", "gain")


class Report:
    def __init__(self, console: Console, *, device_times: bool = True) -> None:
        self._console = console
        self._hidden = () if device_times else _DEVICE_COLUMNS
        self._title = ""

    def header(self, header: Header) -> None:
        roofs = ", ".join(f"{name} {number(rate)}" for name, rate in header.matmul_tflops.items())
        self._say(f"hopkern bench on {header.device}", "bold")
        self._say(", ".join(f"{name} {version}" for name, version in header.versions.items()))
        if header.copy_gbps:
            self._say(f"Roofs: copy {number(header.copy_gbps)} GB/s; matmul {roofs} TFLOP/s")
        for note in header.notes:
            self._say(note, "yellow")

    def row(self, row: Row) -> None:
        is_step = _is_step(row)
        self._section(row, _STEP if is_step else _KERNEL)
        self._say(row.shape + (f" ({row.note})" if row.note else ""), "cyan")
        absent: dict[str, list[str]] = {}
        for cell in row.cells:
            if cell.status == "missing":
                absent.setdefault(cell.note, []).append(cell.provider)
            elif cell.status != "ok":
                self._failure(cell)
            else:
                self._timed(row, cell, is_step)
        if absent:
            self._say("; ".join(f"{', '.join(v)}: {k}" for k, v in absent.items()), "dim", 2)
        verdicts = [
            f"{_times(speedup)} {best.provider} ({metric})"
            for metric in METRICS
            if (best := row.best_peer(metric)) and (speedup := row.speedup(best, metric))
        ]
        if verdicts:
            self._say(f"speed-up: {', '.join(verdicts)}", "bold", 2)

    def summary(self, results: Results) -> None:
        self._heading(
            "Summary: our speed-up over each peer (geometric mean, and worst row)", _MEANS
        )
        for title, rows in summary.sections(results.rows).items():
            backends = {row.ours.backend for row in rows if row.ours and row.ours.status == "ok"}
            self._say(title + (f" [{', '.join(sorted(backends))}]" if backends else ""), "cyan")
            standings = summary.against_peers(rows)
            for standing in standings:
                self._standing(standing, len(rows))
            if not standings:
                self._say("no row has both our time and a peer's", "dim", 2)
        steps = [row.ours for row in results.rows if _is_step(row) and row.ours and row.ours.errors]
        if steps:
            self._say(
                "The step's error against fp32, with non-zero adapters and weak gates", "cyan"
            )
            for error in steps[0].errors:
                self._step_error(error)
        self._outcome(results)

    def comparison(self, old: Results, new: Results) -> None:
        for name, header in (("Old", old.header), ("New", new.header)):
            self._say(f"{name}: {header.started} on {header.device}", "bold")
        if old.header.device != new.header.device:
            self._say("The devices differ, so a gain says little about the code.", "yellow")
        for library in {**old.header.versions, **new.header.versions}:
            was, now = (run.header.versions.get(library, "absent") for run in (old, new))
            if was != now:
                self._say(f"{library}: {was} -> {now}")

        paired = summary.changes(old.rows, new.rows)
        for index, change in enumerate(paired):
            if index == 0 or change.row is not paired[index - 1].row:
                self._section(change.row, _CHANGES)
                self._say(change.row.shape, "cyan")
            self._change(change)
        self._heading("Summary: the new run's speed-up (geometric mean, and worst row)", _MEANS)
        for title, rows in summary.sections(new.rows).items():
            standings = summary.against_old([c for c in paired if summary.title(c.row) == title])
            if standings:
                self._say(title, "cyan")
            for standing in standings:
                self._standing(standing, len(rows))
        before, after = ({(row.workload, row.shape) for row in run.rows} for run in (old, new))
        self._say(
            f"\nRows in both runs: {len(before & after)}. Only in the old: {len(before - after)}. "
            f"Only in the new: {len(after - before)}."
        )

    def _timed(self, row: Row, cell: Cell, is_step: bool) -> None:
        name = f"{cell.provider} [{cell.backend}]" if cell.backend else summary.label(cell)
        style = {"ours": "bold", "peer": ""}.get(cell.role, "dim")
        tflops, gbps, share = row.rates(cell)
        roof = f"{share:.0%}" if share else "-"
        if is_step:
            loss = "-" if cell.loss is None else f"{cell.loss:.4f}"
            values = [number(cell.eager_us, 1e3), number(cell.peak_bytes, 1e9), loss]
            self._columns(name, [*values, number(tflops), roof], _STEP, style)
        else:
            values = [number(cell.device_us), number(cell.eager_us)]
            values += [number(cell.peak_bytes, 1e6), number(tflops), number(gbps)]
            self._columns(name, [*values, roof], _KERNEL, style)
        if (images := re.search(r"\bimages=(\d{1,12})\b", row.shape)) and cell.eager_us:
            self._say(f"{number(int(images[1]) * 1e6 / cell.eager_us)} images a second", "dim", 4)
        if cell.note:
            self._say(cell.note, "dim", 4)

    def _failure(self, cell: Cell) -> None:
        serious = cell.status == "wrong" or cell.role == "ours"
        status = cell.status.upper() if serious else cell.status
        text = f"{cell.provider}: {status}" + (f": {cell.note}" if cell.note else "")
        self._say(text, "bold red" if serious else "dim", 2)

    def _standing(self, standing: Standing, total: int) -> None:
        count = max(ratios.rows for ratios in standing.ratios.values())
        values = [str(count) if count == total else f"{count}/{total}"]
        for metric in METRICS:
            ratios = standing.ratios.get(metric)
            values += [_times(ratios.mean), _times(ratios.worst)] if ratios else ["-", "-"]
        self._columns(standing.name, values, _MEANS)

    def _step_error(self, error: Error) -> None:
        text = f"{error.name}: " + ("not finite" if error.value is None else f"{error.value:.2e}")
        if error.value is not None and error.baseline:
            text += f", stock {error.baseline:.2e} ({error.value / error.baseline:.2f}x)"
        self._say(text, "" if error.passes else "bold red", 2)

    def _change(self, change: Change) -> None:
        old, new = change.old, change.new
        if old.status != new.status:
            self._say(f"{new.provider}: was {old.status}, now {new.status}", "yellow", 2)
            return
        values = []
        for metric in METRICS:
            gain = _times(change.speedup(metric))
            values += [number(new.time(metric)), number(old.time(metric)), gain]
        self._columns(new.provider, values, _CHANGES, "bold" if new.role == "ours" else "")
        if old.backend != new.backend:
            self._say(f"back end: {old.backend} -> {new.backend}", "yellow", 4)

    def _outcome(self, results: Results) -> None:
        self._console.print()
        for note in results.header.notes:
            self._say(note, "yellow")
        if any(cell.role == "recorded" for row in results.rows for cell in row.cells):
            self._say("Recorded peers did not run here: their times are from another such card.")
        if len(results.rows) < results.planned_rows:
            done = f"{len(results.rows)} of {results.planned_rows}"
            self._say(f"The run was stopped after {done} rows.", "bold yellow")
        failed = [row for row in results.rows if row.failed]
        for row in failed:
            self._say(f"{row.workload} {row.shape}", "red")
            for cell in row.cells:
                if cell.status == "wrong" or (cell.role == "ours" and cell.status != "ok"):
                    self._failure(cell)
        if failed:
            self._say(f"{len(failed)} of {len(results.rows)} rows failed.", "bold red")
        else:
            self._say("Every timed result passed its check.", "green")

    def _section(self, row: Row, columns: dict[str, int]) -> None:
        if summary.title(row) != self._title:
            self._title = summary.title(row)
            self._heading(self._title, columns)

    def _heading(self, title: str, columns: dict[str, int]) -> None:
        self._say(f"\n{title}", "bold underline")
        self._columns("", list(columns), columns, "dim")

    def _columns(
        self, name: str, values: Sequence[str], widths: dict[str, int], style: str = ""
    ) -> None:
        columns = zip(values, widths, strict=True)
        cells = (f" {v}".rjust(widths[key]) for v, key in columns if key not in self._hidden)
        line = f"  {name}".ljust(_NAME) + "".join(cells)
        self._console.print(Text(line.rstrip(), style), soft_wrap=True)

    def _say(self, text: str, style: str = "", indent: int = 0) -> None:
        for line in Text(text, style).wrap(self._console, max(self._console.width - indent, 20)):
            line.rstrip()
            self._console.print(Text(" " * indent) + line, soft_wrap=True)


def _is_step(row: Row) -> bool:
    return row.shape.startswith("step ")


def number(value: float | None, unit: float = 1.0) -> str:
    """At least three significant digits, and no exponent."""
    if value is None:
        return "-"
    value /= unit
    return f"{value:,.{sum(0 < value < bound for bound in (99.95, 9.995, 0.9995))}f}"


def _times(ratio: float | None) -> str:
    return "-" if ratio is None else f"{ratio:.{2 if ratio < 100 else 0}f}x"
