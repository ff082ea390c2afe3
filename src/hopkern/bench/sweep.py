"""A run: start the processes, let the peers compile, then measure the rows one at a time."""

from __future__ import annotations

import collections
import contextlib
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass

import torch

from hopkern.bench import machine, measure, peers
from hopkern.bench.plan import Entry
from hopkern.bench.results import BenchError, Cell, Header, Row
from hopkern.bench.worker import MOST_CRASHES, Worker, WorkerError
from hopkern.bench.workloads.delta import Step
from hopkern.bench.workloads.step import StepBench

# The package behind each peer that compiles.
_COMPILERS = {"liger": "liger_kernel", "fla": "fla", "compiled": "triton"}
# A compiling process holds a CUDA context and a row's inputs, and the libraries in host memory.
_BYTES_A_COMPILER = 4 << 30


@dataclass(frozen=True)
class Settings:
    device: torch.device
    timeout: float
    repeats: int | None = None
    model: str | None = None


class Sweep:
    """Only one process at a time is at work once `prepare` has returned."""

    def __init__(self, entries: Sequence[Entry], settings: Settings) -> None:
        self._entries = entries
        self._settings = settings
        self._worker: Worker | None = None
        self._steps: dict[str, StepBench] = {}  # by dtype
        self._crashes: collections.Counter[tuple[str, str]] = collections.Counter()

    def prepare(self, progress: Callable[[int, int], None]) -> Header:
        """Does all that needs no quiet machine, in parallel, and then measures the roofs."""
        device, timeout = self._settings.device, self._settings.timeout
        wanted = {e.workload: e.providers for e in self._entries if not isinstance(e.shape, Step)}
        self._worker = Worker(timeout, machine.enter, device)
        self._worker.submit(measure.preload, device, list(wanted.items()))
        for entry in self._entries:
            if isinstance(entry.shape, Step) and entry.shape.dtype not in self._steps:
                self._steps[entry.shape.dtype] = StepBench(
                    entry.shape, entry.providers, device, self._settings.model, timeout
                )
        if device.type == "cuda":
            self._rehearse(progress)
        for bench in self._steps.values():
            bench.wait()
        try:
            self._worker.result()
        except WorkerError:  # a peer's import will fail again in its own cell
            self._worker = None
        try:
            header: Header = self._measurer().call(machine.header, device)
        except WorkerError as error:
            raise BenchError(f"cannot measure on {device}: {error}") from None
        return header

    def measure(self, entry: Entry, header: Header) -> Row:
        cells = [measure.new_cell(provider) for provider in entry.providers]
        row = Row(entry.workload.name, entry.section, str(entry.shape), "eager", cells)
        if isinstance(entry.shape, Step):
            self._steps[entry.shape.dtype].measure(row, entry.shape, self._settings.repeats)
        else:
            row = self._measure(header, row, entry)
        if header.device == machine.RECORDED_ON:
            _add_recorded(row, entry)
        return row

    def close(self) -> None:
        for owner in (self._worker, *self._steps.values()):
            if owner is not None:
                owner.close()

    def _measurer(self) -> Worker:
        if self._worker is None:
            self._worker = Worker(self._settings.timeout, machine.enter, self._settings.device)
        return self._worker

    def _measure(self, header: Header, row: Row, entry: Entry) -> Row:
        """After a crash, measures the row again in a new process, without the culprit."""
        settings = self._settings
        for cell in row.cells:
            if self._crashes[row.workload, cell.provider] >= MOST_CRASHES:
                cell.fail("failed", f"left out after {MOST_CRASHES} crashes")
        while running := [cell for cell in row.cells if cell.status == "ok"]:
            try:
                measured: Row = self._measurer().call(
                    measure.measure, settings.device, header, row, entry.shape, settings.repeats
                )
                return measured
            except WorkerError as error:
                self._worker = None
                culprits = [cell for cell in running if cell.provider == error.activity]
                self._crashes.update((row.workload, cell.provider) for cell in culprits)
                for cell in culprits or running:  # else the inputs could not be made
                    cell.fail("failed", str(error))
        return row

    def _rehearse(self, progress: Callable[[int, int], None]) -> None:
        device, timeout = self._settings.device, self._settings.timeout
        rehearsals = dict.fromkeys(
            rehearsal
            for entry in self._entries
            for rehearsal in entry.shape.rehearsals()
            if any(provider.startswith(rehearsal.provider) for provider in entry.providers)
            and peers.installed(_COMPILERS[rehearsal.provider])
        )
        longest_first = sorted(rehearsals, key=lambda rehearsal: -rehearsal.parts)
        tasks = collections.deque((r, part) for r in longest_first for part in range(r.parts))
        total, count = len(tasks), min(len(tasks), _compiler_count(device))
        if count < 2:
            return

        def drain(worker: Worker) -> None:
            # Whatever a crash leaves out, the measuring process compiles for itself.
            with contextlib.closing(worker), contextlib.suppress(WorkerError, IndexError):
                while True:
                    worker.call(measure.rehearse, device, *tasks.popleft())

        progress(0, total)
        workers = [Worker(timeout, machine.enter, device) for _ in range(count)]
        with ThreadPoolExecutor(count) as threads:
            try:
                busy = {threads.submit(drain, worker) for worker in workers}
                while busy := wait(busy, timeout=1).not_done:
                    progress(max(total - len(tasks) - len(busy), 0), total)
            finally:
                for worker in workers:
                    worker.kill()


def _compiler_count(device: torch.device) -> int:
    memory = min(
        torch.cuda.get_device_properties(device).total_memory * 3 // 4,
        os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
    )
    return int(min(len(os.sched_getaffinity(0)), memory // _BYTES_A_COMPILER))


def _add_recorded(row: Row, entry: Entry) -> None:
    figures = entry.shape.recorded()
    for index, cell in enumerate(row.cells):
        if cell.status == "missing" and cell.provider in figures:
            row.cells[index] = Cell(cell.provider, "recorded", device_us=figures[cell.provider])
