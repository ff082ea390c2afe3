"""From the command line's choices to the list of rows."""

from __future__ import annotations

import dataclasses
import typing
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from hopkern.bench import shapes
from hopkern.bench.shapes import DType, Shape, Workload, require
from hopkern.bench.workloads import (
    backward,
    delta,
    dyt,
    extend,
    fp8,
    generate,
    linear,
    serving,
    vision,
    vit,
)

WORKLOADS = {
    module.WORKLOAD.name: module.WORKLOAD
    for module in (vit, extend, serving, backward, delta, linear, fp8, dyt, generate, vision)
}


class Entry(NamedTuple):
    workload: Workload
    section: str
    shape: Shape
    providers: tuple[str, ...]


def plan(
    names: Sequence[str] = (),
    *,
    on_gpu: bool,
    full: bool = False,
    own_shapes: Sequence[str] = (),
    sections: Sequence[str] = (),
    dtype: str | None = None,
    providers: Sequence[str] = (),
) -> list[Entry]:
    _require_known("workload", names, WORKLOADS)
    _require_known("dtype", [dtype] if dtype is not None else [], typing.get_args(DType))
    workloads = [WORKLOADS[name] for name in dict.fromkeys(names or WORKLOADS)]
    known = [name for workload in workloads for kind in workload.kinds for name in kind.providers]
    _require_known("provider", providers, known)
    require(not own_shapes or len(workloads) == 1, "--shape needs one workload: name it")
    require(not (own_shapes and full), "--shape and --full each choose the rows: give one of them")

    rows: list[tuple[Workload, str, Shape]] = []
    for workload in workloads:
        if own_shapes:
            usual = dtype or next(iter(workload.rows(False, on_gpu).values()))[0].dtype
            for text in own_shapes:
                found = shapes.parse(text, workload.kinds, {"dtype": usual})
                rows += [(workload, "own shapes", shape) for shape in found]
            continue
        for section, members in workload.rows(full, on_gpu).items():
            for shape in members:
                changes: dict[str, typing.Any] = {"dtype": dtype} if dtype else {}
                rows.append((workload, section, dataclasses.replace(shape, **changes)))

    titles = "; ".join(dict.fromkeys(section for _, section, _ in rows))
    for part in sections:
        found_one = any(part.lower() in section.lower() for _, section, _ in rows)
        require(found_one, f"no section's title holds {part!r}. The sections: {titles}")
    entries = [
        Entry(workload, section, shape, chosen)
        for workload, section, shape in dict.fromkeys(rows)
        if not sections or any(part.lower() in section.lower() for part in sections)
        if (chosen := tuple(p for p in shape.providers if not providers or p in providers))
    ]
    require(bool(entries), "none of the chosen rows has one of the chosen providers")
    return entries


def _require_known(what: str, names: Iterable[str], known: Iterable[str]) -> None:
    choices = dict.fromkeys(known)
    for name in names:
        require(name in choices, f"unknown {what} {name!r}. Known: {', '.join(choices)}")
