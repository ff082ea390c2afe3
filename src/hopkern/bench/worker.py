"""A process that runs functions for the sweep, so that a crash or a hang costs one cell."""

from __future__ import annotations

import mmap
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from hopkern.bench.files import printable

# A new process takes seconds, so a provider is left out of a workload after this many crashes.
MOST_CRASHES = 2

_START_SECONDS = 120.0  # importing PyTorch from a slow disk
_ACTIVITY_BYTES = 64
# Ctrl-C is for the parent, which saves its rows and then stops the workers.
_PROGRAM = """
import signal, sys
signal.signal(signal.SIGINT, signal.SIG_IGN)
sys.path[:] = sys.argv[3:]
from hopkern.bench.worker import serve
serve(int(sys.argv[1]), int(sys.argv[2]))
"""

_activity: mmap.mmap | None = None  # in a worker: memory shared with the parent


class WorkerError(Exception):
    """The function raised, or its process died or hung. The worker has been stopped."""

    def __init__(self, message: str, activity: str) -> None:
        super().__init__(message)
        self.activity = activity


def announce(activity: str) -> None:
    """Says who is to blame if this process now dies. It does not wake the parent."""
    if _activity is not None:
        _activity[:] = activity.encode().ljust(_ACTIVITY_BYTES)[:_ACTIVITY_BYTES]


def describe(error: BaseException) -> str:
    """An exception in one short line."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    text = printable(lines[0] if lines else type(error).__name__)
    return text if len(text) <= 200 else text[:197] + "..."


class Worker:
    """Starts at once with `start(*arguments)`. Neither that nor `submit` waits for the process."""

    def __init__(self, timeout: float, start: Callable[..., None], *arguments: object) -> None:
        self._timeout = timeout
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        # Peers' warnings would tear the tables.
        output = sys.__stderr__ if os.environ.get("HOPKERN_BENCH_VERBOSE") else self._log
        self._pipe, theirs = multiprocessing.Pipe()
        with theirs, tempfile.TemporaryFile() as shared:
            shared.truncate(_ACTIVITY_BYTES)
            self._activity = mmap.mmap(shared.fileno(), _ACTIVITY_BYTES)
            handles = (theirs.fileno(), shared.fileno())
            self._process = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM, *map(str, (*handles, *sys.path))],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=handles,
            )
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
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(30)
        self._pipe.close()
        self._log.close()

    def _receive(self, timeout: float) -> Any:
        activity, since = self._activity[:], time.monotonic()
        try:
            while not self._pipe.poll(0.5) and self._process.poll() is None:
                if self._activity[:] != activity:
                    activity, since = self._activity[:], time.monotonic()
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
        return WorkerError(message, self._activity[:].decode(errors="replace").strip("\0 "))

    def _obituary(self) -> str:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        code = self._process.returncode or 0
        cause = signal.strsignal(-code) if code < 0 else f"exit code {code}"
        lines: list[str] = []
        if not self._log.closed and (code > 0 or code == -signal.SIGABRT):  # these say why
            self._log.seek(0)
            lines = self._log.read().decode(errors="replace").strip().splitlines()
        last = f". Its last output: {printable(lines[-1])[:120]}" if lines else ""
        return f"its process died ({cause}){last}"


def serve(pipe_handle: int, activity_handle: int) -> None:
    """A worker's main loop."""
    global _activity
    _activity = mmap.mmap(activity_handle, _ACTIVITY_BYTES)
    pipe = Connection(pipe_handle)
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
