"""Results as JSON, which is read back and checked, and as CSV."""

from __future__ import annotations

import contextlib
import csv
import datetime
import io
import itertools
import json
import types
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from hopkern.bench.results import BenchError, Cell, Results, Row

FORMAT = "hopkern-bench"
VERSION = 1
JSON_NAME = "results.json"
CSV_NAME = "results.csv"

# Far outside anything measured, and small enough that ratios of two numbers stay finite.
_SMALLEST, _LARGEST = 1e-60, 1e60


@contextlib.contextmanager
def claim(out: Path | None) -> Iterator[Path]:
    """A folder that no other run has or can get: `out`, or a new one named after the time."""
    if out is None:
        stem = f"bench-results/{datetime.datetime.now():%Y-%m-%d_%H-%M-%S}"
        folders = (Path(f"{stem}_{n}" if n > 1 else stem) for n in itertools.count(1))
        out = next(filter(_take, folders))
    elif not _take(out):
        raise BenchError(f"{out} belongs to another run: choose another folder with --out")
    try:
        yield out
    finally:
        if not (out / JSON_NAME).exists():  # nothing was measured, so the next run may have it
            (out / CSV_NAME).unlink(missing_ok=True)


def _take(folder: Path) -> bool:
    """Of all who try to create the folder's CSV file, the system lets one succeed."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if not (folder / JSON_NAME).exists():
            with contextlib.suppress(FileExistsError):
                (folder / CSV_NAME).touch(exist_ok=False)
                return True
    except OSError as error:
        raise BenchError(f"cannot write to the folder {folder}: {error.strerror}") from None
    return False


def save(results: Results, folder: Path) -> None:
    document = {"format": FORMAT, "version": VERSION, **vars(results)}
    # A row to a line. Indenting would take seconds over a run that saves after every row.
    text = json.dumps(document, default=vars, allow_nan=False)
    _replace(folder / JSON_NAME, text.replace('{"workload":', '\n{"workload":') + "\n")
    _replace(folder / CSV_NAME, _csv(results))


def load(path: Path) -> Results:
    """Reads a JSON file, or the one in a run's folder."""
    if path.is_dir():
        path = path / JSON_NAME
    try:
        document = json.loads(path.read_bytes())
    except OSError as error:
        raise BenchError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise BenchError(f"{path} is damaged, or is not a run's {JSON_NAME}: {error}") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise BenchError(f"{path} is not a result file of hopkern bench")
    version = document.get("version")
    if type(version) is not int or version < 1:
        raise BenchError(f"{path} is damaged: its format version is {version!r}")
    if version > VERSION:
        raise BenchError(
            f"{path} has format version {version}, and this hopkern reads up to {VERSION}: "
            "upgrade hopkern"
        )
    try:
        results: Results = _decode(Results, document, "")
    except ValueError as error:
        raise BenchError(f"{path} is damaged: {error}") from None
    return results


def _replace(path: Path, text: str) -> None:
    """Writes so that a run killed at any moment leaves a whole file."""
    partial = path.with_name(path.name + ".partial")
    try:
        partial.write_text(text, encoding="utf-8", newline="")
        partial.replace(path)
    except OSError as error:
        raise BenchError(f"cannot write {path}: {error.strerror}") from None


def _decode(kind: Any, value: Any, where: str) -> Any:
    """Builds the annotated type `kind` from JSON. Unknown keys are ignored."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):  # only `T | None` occurs
        return None if value is None else _decode(arguments[0], value, where)
    if origin is Literal:
        _expect(value in arguments, where, "one of " + ", ".join(arguments), value)
        return value
    if origin is list:
        _expect(isinstance(value, list), where, "a list", value)
        return [_decode(arguments[0], item, f"{where}[{i}]") for i, item in enumerate(value)]
    if kind is str:
        _expect(isinstance(value, str), where, "text", value)
        return printable(value)
    if kind in (int, float):
        fits = type(value) in (int, float) and (value == 0 or _SMALLEST <= value <= _LARGEST)
        _expect(fits, where, "a finite number, not negative", value)
        return kind(value)
    _expect(isinstance(value, dict), where, "an object", value)
    if origin is dict:
        return {printable(k): _decode(arguments[1], v, f"{where}.{k}") for k, v in value.items()}
    members = {}
    for name, member in typing.get_type_hints(kind).items():
        place = f"{where}.{name}".lstrip(".")
        if name not in value:
            raise ValueError(f"{place} is missing")
        members[name] = _decode(member, value[name], place)
    return kind(**members)


def _expect(holds: bool, where: str, what: str, value: object) -> None:
    if not holds:
        raise ValueError(f"{where} must be {what}, but is {value!r:.40}")


def printable(text: str) -> str:
    """Replaces control characters, which a terminal would obey."""
    return "".join(character if character.isprintable() else " " for character in text)


def _csv(results: Results) -> str:
    records = [_record(row, cell) for row in results.rows for cell in row.cells]
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerows([list(record) for record in records[:1]])
    writer.writerows([_inert(value) for value in record.values()] for record in records)
    return text.getvalue()


def _record(row: Row, cell: Cell) -> dict[str, object]:
    tflops, gbps, share = row.rates(cell)
    is_ours = cell.role == "ours"
    return {
        "workload": row.workload,
        "section": row.section,
        "shape": row.shape,
        "provider": cell.provider,
        "role": cell.role,
        "status": cell.status,
        "backend": cell.backend,
        "device_us": cell.device_us,
        "eager_us": cell.eager_us,
        "peak_bytes": cell.peak_bytes,
        "tflops": tflops,
        "gbps": gbps,
        "roof_share": share,
        "our_device_speedup": None if is_ours else row.speedup(cell, "device"),
        "our_eager_speedup": None if is_ours else row.speedup(cell, "eager"),
        "error": max((e.value for e in cell.errors if e.value is not None), default=None),
        "loss": cell.loss,
        "note": cell.note,
    }


def _inert(value: object) -> object:
    """Keeps a spreadsheet from taking text for a formula."""
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return "'" + value
    return value
