"""The one timer: device time by graph replay, eager time by wall clock, and peak memory."""

from __future__ import annotations

import gc
import itertools
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from hopkern.bench.case import Call

DEFAULT_ROUNDS = 5

# One sample's length in seconds. On a GPU it is 400 times a sync. A CPU's clock is far noisier.
_SAMPLE = {"cuda": 0.004, "cpu": 0.02}
# Unless the user sets the rounds, slow calls stop early: (samples, seconds spent on them).
_ENOUGH = ((3, 0.15), (2, 0.6), (1, 2.0))


class DeviceLostError(Exception):
    """This process can no longer use the device."""


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def wall_seconds(work: Callable[[], object], device: torch.device) -> float:
    synchronize(device)
    start = time.perf_counter()
    work()
    synchronize(device)
    return time.perf_counter() - start


def peak_bytes(call: Call, device: torch.device) -> int:
    """The most memory that one call holds beyond its inputs, with the outputs that it allocates."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        call()
        return torch.cuda.max_memory_allocated(device) - before
    # The CPU's allocator keeps no statistics, but tells the profiler of every block.
    profiler: Any = torch.autograd.profiler
    with profiler.profile(profile_memory=True) as profile:
        call()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate((int(event.nbytes()) for event in events), initial=0))


class Timer:
    """Samples one provider, whose calls have run at least once. Times are in µs a call."""

    def __init__(
        self,
        calls: Sequence[Call],
        device: torch.device,
        *,
        latency: bool = False,
        lead: Callable[[], float] = float,
    ):
        self._calls = calls
        self._rotation = itertools.cycle(calls)
        self._device = device
        self._latency, self._lead = latency, lead
        self._graph: torch.cuda.CUDAGraph | None = None
        self._graph_calls = 0
        self._replays = 1
        self._lead_in = False
        self._spent = 0.0
        self._device_samples: list[float] = []
        self._eager_samples: list[float] = []
        self.replayed: Any = None  # the first call's result, as the graph last left it

        self._seconds = self._eager(1)
        if self._seconds < _SAMPLE[device.type] / 4:
            self._seconds = self._eager(4)

    def capture(self) -> None:
        """Records many calls in one graph on the current stream, unless the call synchronises."""
        if _synchronises(self._calls[0]):
            return
        # Eager time bounds device time from above, so short calls get at least ten a graph.
        wanted = max(_SAMPLE["cuda"] / self._seconds, min(10, 0.02 / self._seconds), 1)
        turns = -(-int(min(wanted, 200)) // len(self._calls))
        # Results live until their inputs' next turn, so cold calls write cold memory too.
        results: list[Any] = [None] * len(self._calls)
        graph = torch.cuda.CUDAGraph()
        with _collector_paused():
            graph.capture_begin()
            try:
                for _ in range(turns):
                    for index in reversed(range(len(results))):  # ends with the checked call
                        results[index] = None
                        results[index] = self._calls[index]()
            finally:
                try:
                    graph.capture_end()
                except RuntimeError as error:  # PyTorch's allocator stays in capture mode
                    raise DeviceLostError(f"cannot be captured in a graph: {error}") from error
        self._graph, self._graph_calls, self.replayed = graph, turns * len(results), results[0]
        # A launch that escaped the capture would take no time, and leave an earlier result behind.
        for output in results[0] if isinstance(results[0], list | tuple) else results[:1]:
            if output is not None:
                output.fill_(torch.nan)
        graph.replay()  # the first replay also uploads the graph
        seconds = wall_seconds(graph.replay, self._device)
        self._replays = max(1, int(_SAMPLE["cuda"] / 2 / seconds))
        self._lead_in = seconds < 0.005

    def wants_more(self, repeats: int | None) -> bool:
        taken = len(self._eager_samples)
        if repeats is not None:
            return taken < repeats
        enough = any(taken >= samples and self._spent >= spent for samples, spent in _ENOUGH)
        return taken < DEFAULT_ROUNDS and not enough

    def sample(self) -> None:
        if not self._eager_samples:
            self._settle()
        start = time.perf_counter()
        with _collector_paused():
            count = max(1, int(_SAMPLE[self._device.type] / self._seconds))
            if count > 1:
                self._eager(1)  # the previous provider has just had the caches
            self._eager_samples.append(self._eager(count) * 1e6)
            self._seconds = self.eager_us / 1e6  # The first call timed may have recorded a graph.
            if self._graph is not None:
                self._device_samples.append(self._replay(self._graph) * 1e6)
        self._spent += time.perf_counter() - start

    @property
    def device_us(self) -> float | None:
        return statistics.median(self._device_samples) if self._device_samples else None

    @property
    def eager_us(self) -> float:
        return statistics.median(self._eager_samples)

    def _settle(self) -> None:
        """The others' set-up has moved the allocator's addresses, which a call may have cached."""
        if count := min(4, int(10 * _SAMPLE["cuda"] / self._seconds)):
            self._eager(count)

    def _eager(self, count: int) -> float:
        calls = list(itertools.islice(self._rotation, count))
        if self._latency:
            return statistics.median(
                wall_seconds(call, self._device) - self._lead() for call in calls
            )

        def back_to_back() -> None:
            for call in calls:
                call()

        return wall_seconds(back_to_back, self._device) / count

    def _replay(self, graph: torch.cuda.CUDAGraph) -> float:
        event: Any = torch.cuda.Event
        start, end = event(enable_timing=True), event(enable_timing=True)
        if self._lead_in:
            graph.replay()  # keeps the device busy while the timed replays are queued
        start.record()
        for _ in range(self._replays):
            graph.replay()
        end.record()
        end.synchronize()
        milliseconds: float = start.elapsed_time(end)
        return milliseconds / 1e3 / (self._replays * self._graph_calls)


def _synchronises(call: Call) -> bool:
    """Finds out before a capture, because one that fails takes the process with it."""
    torch.cuda.set_sync_debug_mode("error")
    try:
        call()
    except RuntimeError as error:
        if "synchroniz" not in str(error):
            raise
        return True
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return False


@contextmanager
def _collector_paused() -> Iterator[None]:
    """A collection takes longer than a sample, and may free an old graph during a capture."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
