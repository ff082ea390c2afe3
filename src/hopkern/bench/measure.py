"""One row, inside the worker process: check every provider, then time them in turns."""

from __future__ import annotations

import dataclasses
import gc
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch

from hopkern.bench import machine, peers
from hopkern.bench.case import Case, MissingError, RefusedError, Runner
from hopkern.bench.results import DETERMINISTIC, OURS, Cell, Header, Role, Row
from hopkern.bench.shapes import Rehearsal, Shape
from hopkern.bench.timer import DeviceLostError, Timer, peak_bytes, synchronize
from hopkern.bench.worker import announce, describe

# Peers make none of our promises of accuracy. They only have to compute the same function.
_PEER_LIMIT = 3e-2


class _Entrant(NamedTuple):
    cell: Cell
    runner: Runner
    timer: Timer


def new_cell(provider: str) -> Cell:
    roles: dict[str, Role] = {OURS: "ours", "floor": "floor"}
    peer: Role = "deterministic" if provider.endswith(DETERMINISTIC) else "peer"
    return Cell(provider, roles.get(provider, peer))


def rehearse(device: torch.device, rehearsal: Rehearsal) -> None:
    """Fills the disk caches, in a process that will time nothing."""
    try:
        with peers.compiling_only(device):
            rehearsal.shape.build(machine.inputs(device)).providers[rehearsal.provider]().calls[0]()
    except Exception:  # the row itself will report it
        traceback.print_exc()
    release(device)


def measure(
    device: torch.device, header: Header, row: Row, shape: Shape, repeats: int | None
) -> Row:
    """Fills in those cells of `row` that have not failed yet."""
    _fill(device, header, row, shape, repeats)
    announce("")
    release(device)
    return row


def _fill(
    device: torch.device, header: Header, row: Row, shape: Shape, repeats: int | None
) -> None:
    case = shape.build(machine.inputs(device))
    row.flops, row.bytes_moved, row.note = case.flops, case.bytes_moved, case.note
    row.metric = "device" if device.type == "cuda" and not case.latency else "eager"
    if header.copy_gbps:
        row.roof_us = max(
            case.flops / header.matmul_tflops[case.precision] / 1e6,
            case.bytes_moved / header.copy_gbps / 1e3,
        )

    entrants: list[_Entrant] = []
    for cell in row.cells:
        if cell.status == "ok":
            with attempt(cell, device):
                entrants += _enter(cell, case, device)

    waiting = entrants
    while waiting := [e for e in waiting if e.cell.status == "ok" and e.timer.wants_more(repeats)]:
        for cell, runner, timer in waiting:
            with attempt(cell, device), runner.context():
                timer.sample()
        waiting = waiting[1:] + waiting[:1]  # nobody is always first

    for cell, runner, timer in entrants:
        if cell.status == "ok":
            cell.device_us = timer.device_us and timer.device_us / runner.steps
            cell.eager_us = timer.eager_us / runner.steps


def _enter(cell: Cell, case: Case, device: torch.device) -> list[_Entrant]:
    """Checks a provider, called eagerly and replayed, and readies it for timing if it is right."""
    runner = case.providers[cell.provider]()
    cell.note = runner.note
    with runner.context():
        with machine.watch_backend(cell, device):
            result = runner.calls[0]()
        if not _is_right(cell, runner, result):
            return []
        del result
        cell.peak_bytes = peak_bytes(runner.calls[0], device)
        timer = Timer(runner.calls, device, latency=case.latency, lead=runner.lead)
        if device.type == "cuda" and runner.capturable:
            timer.capture()
            if timer.replayed is not None and not _is_right(cell, runner, timer.replayed):
                cell.note = f"in a graph, {cell.note}"
                return []
    return [_Entrant(cell, runner, timer)]


def _is_right(cell: Cell, runner: Runner, result: Any) -> bool:
    errors = runner.check(result) if runner.check else []
    if cell.role != "ours":
        errors = [dataclasses.replace(e, limit=max(e.limit, _PEER_LIMIT)) for e in errors]
    cell.judge(errors)
    return cell.status == "ok"


@contextmanager
def attempt(cell: Cell, device: torch.device) -> Iterator[None]:
    """Runs a provider's code, and notes in its cell whatever that raises."""
    announce(cell.provider)
    try:
        with ExitStack() as stack:
            if cell.role == "ours":
                stack.enter_context(machine.our_backend(device))
            yield
        synchronize(device)
    except DeviceLostError:
        raise
    except MissingError as error:
        cell.fail("missing", str(error))
    except RefusedError as error:
        cell.fail("refused", str(error))
    except Exception as error:
        traceback.print_exc()
        message = describe(error)
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or "allocate memory" in message:
            cell.fail("out of memory", "")
        else:
            cell.fail("failed" if cell.role == "ours" else "refused", message)
        synchronize(device)  # raises again after a faulting kernel, and the process is replaced


def release(device: torch.device) -> None:
    gc.collect()
    gc.freeze()  # the next collection need not walk the libraries again
    if device.type == "cuda":
        torch.cuda.empty_cache()
