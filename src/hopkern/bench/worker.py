"""A process that runs functions for the sweep, so that a crash or a hang costs one cell."""

from __future__ import annotations

import gc
import multiprocessing
import os
import pickle
import signal
import tempfile
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from hopkern.bench.files import printable

# A new process takes seconds, so a provider is left out of a workload after this many crashes.
MOST_CRASHES = 2

_START_SECONDS = 120.0  # importing PyTorch from a slow disk
_ACTIVITY_BYTES = 64

_start_method = "spawn"
_activity: Any = None  # in a worker: memory shared with the parent


class WorkerError(Exception):
    """The function raised, or its process died or hung. The worker has been stopped."""

    def __init__(self, message: str, activity: str) -> None:
        super().__init__(message)
        self.activity = activity


def announce(activity: str) -> None:
    """Says who is to blame if this process now dies. It does not wake the parent."""
    if _activity is not None:
        _activity.value = activity.encode()[: _ACTIVITY_BYTES - 1]


def describe(error: BaseException) -> str:
    """An exception in one short line."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    text = printable(lines[0] if lines else type(error).__name__)
    return text if len(text) <= 200 else text[:197] + "..."


def share_imports(modules: Sequence[str]) -> None:
    """Makes workers forks of one process that has imported `modules`, and has done nothing else.

    Twenty processes that each import PyTorch's compiler take a minute.
    """
    global _start_method
    _start_method = "forkserver"
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # CUDA, once started, is lost to forks
    multiprocessing.set_forkserver_preload(list(modules))


def stop_sharing_imports() -> None:
    """For when one of those imports crashes, or starts CUDA after all."""
    global _start_method
    _start_method = "spawn"


class Worker:
    """Starts at once with `start(*arguments)`. Neither that nor `submit` waits for the process."""

    def __init__(self, timeout: float, start: Callable[..., None], *arguments: object) -> None:
        self._timeout = timeout
        context: Any = multiprocessing.get_context(_start_method)
        self._activity = context.RawArray("c", _ACTIVITY_BYTES)
        self._log = tempfile.NamedTemporaryFile(prefix="hopkern-bench-")  # noqa: SIM115
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(
            target=_serve, args=(theirs, self._activity, self._log.name), daemon=True
        )
        with theirs:
            self._process.start()
        self._started = False
        self.submit(start, *arguments)

    def call(self, function: Callable[..., Any], *arguments: object) -> Any:
        self.submit(function, *arguments)
        return self.result()

    def submit(self, function: Callable[..., Any], *arguments: object) -> None:
        # Plain pickle sends tensors by value. The pipe's own would need shared memory.
        with suppress(OSError):  # `result` reports a dead process
            self._pipe.send_bytes(pickle.dumps((function, arguments)))

    def result(self) -> Any:
        """Waits for the oldest submitted call. The time limit starts anew with each activity."""
        if not self._started:
            self._receive(max(self._timeout, _START_SECONDS))
            self._started = True
        return self._receive(self._timeout)

    def kill(self) -> None:
        self._process.kill()

    def close(self) -> None:
        """Returns once the process is gone, and its device memory with it."""
        self.kill()
        self._process.join(30)
        self._pipe.close()
        self._log.close()

    def _receive(self, timeout: float) -> Any:
        activity, since = self._activity.value, time.monotonic()
        try:
            while not self._pipe.poll(0.5) and self._process.is_alive():
                if self._activity.value != activity:
                    activity, since = self._activity.value, time.monotonic()
                elif time.monotonic() - since > timeout:
                    raise self._lost(f"no answer in {timeout:g} s (see --timeout)")
            if not self._pipe.poll():
                raise EOFError
            succeeded, value = pickle.loads(self._pipe.recv_bytes())
        except (EOFError, OSError):
            raise self._lost(self._obituary()) from None
        if not succeeded:
            raise self._lost(value)
        return value

    def _lost(self, message: str) -> WorkerError:
        self.close()
        return WorkerError(message, self._activity.value.decode(errors="replace"))

    def _obituary(self) -> str:
        self._process.join(5)
        code = self._process.exitcode or 0
        cause = signal.strsignal(-code) if code < 0 else f"exit code {code}"
        lines: list[str] = []
        if not self._log.closed and (code > 0 or code == -signal.SIGABRT):  # these say why
            lines = self._log.read().decode(errors="replace").strip().splitlines()
        last = f". Its last output: {printable(lines[-1])[:120]}" if lines else ""
        return f"its process died ({cause}){last}"


def _serve(pipe: Connection, activity: Any, log: str) -> None:
    global _activity
    _activity = activity
    gc.freeze()  # a collection would copy every page of the shared libraries' objects
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent saves its rows, then stops us
    multiprocessing.set_start_method("fork", force=True)  # else libraries' locks leak on a kill
    if not os.environ.get("HOPKERN_BENCH_VERBOSE"):  # peers' warnings would tear the tables
        output = os.open(log, os.O_WRONLY | os.O_APPEND)
        os.dup2(output, 1)
        os.dup2(output, 2)
    while True:
        try:
            request = pipe.recv_bytes()
        except EOFError:
            return
        announce("")
        try:
            function, arguments = pickle.loads(request)
            answer = pickle.dumps((True, function(*arguments)))
        except Exception as error:
            traceback.print_exc()
            answer = pickle.dumps((False, describe(error)))
        pipe.send_bytes(answer)
