"""Results made up for the tests, and a workload whose providers misbehave on purpose."""

import os
import signal
import time
from dataclasses import dataclass

import torch

from hopkern.bench import measure, peers
from hopkern.bench.case import Case, RefusedError, Runner, relative_error
from hopkern.bench.results import Cell, Error, Header, Results, Row
from hopkern.bench.shapes import Shape, Workload

CPU = torch.device("cpu")


def header(device="Test card"):
    roofs = {"fp8": 1600.0, "16-bit": 800.0, "fp32": 50.0}
    return Header("2026-01-01T00:00:00+00:00", device, {"torch": "2.11"}, 3000.0, roofs)


def results(scale=1.0):
    """We are 2 and 8 times faster than `slow`, and 1 and 0.25 times as fast as `quick`."""

    def row(tokens, ours, slow, quick):
        cells = [
            Cell("hopkern", "ours", "ok", "", "hopper", ours * scale, 20.0, 2_000_000),
            Cell("slow", "peer", device_us=slow, eager_us=60.0, peak_bytes=0),
            Cell("quick", "peer", device_us=quick, eager_us=80.0),
            Cell("floor", "floor", device_us=0.5, eager_us=1.0),
            Cell("absent", "peer", "missing", "not installed"),
        ]
        cells[0].errors = [Error("output", 1e-3, 4e-3, 2e-3)]
        return Row("vit", "alone", f"tokens={tokens}", "device", cells, 4 * 10**9, 10**7, 5.0)

    return Results(header(), [row(256, 10.0, 20.0, 10.0), row(529, 20.0, 160.0, 5.0)], 2)


def measured(shape, providers=None, device=CPU, repeats=1):
    """A row measured in this process, with its cells by provider."""
    cells = [measure.new_cell(name) for name in providers or shape.providers]
    row = Row("test", "test", str(shape), "eager", cells)
    measure.measure(device, header(), row, shape, repeats)
    return row, {cell.provider: cell for cell in cells}


def _raise(error):
    raise error


@dataclass(frozen=True, kw_only=True)
class Doubling(Shape):
    providers = ("hopkern", "right")

    size: int = 8

    def build(self, inputs):
        x = inputs.normal(self.size)

        def check(y):
            return [Error("output", relative_error(y, 2 * x.double()), 1e-6)]

        def runner(call):
            return lambda: Runner([call], check)

        return Case(
            {
                "hopkern": runner(lambda: x + x),
                "right": runner(lambda: 2 * x),
                "rough": runner(lambda: 2.002 * x),
                "wrong": runner(lambda: 3 * x),
                "nan": runner(lambda: x * torch.nan),
                "short": runner(lambda: 2 * x[:1]),
                "missing": lambda: peers.load("a_package_that_nobody_has.kernels"),
                "picky": lambda: _raise(RefusedError("needs even sizes")),
                "raises": runner(lambda: _raise(RuntimeError("no kernel\nand a long story"))),
                "greedy": runner(lambda: _raise(torch.OutOfMemoryError("80 GB"))),
                "crashes": runner(lambda: os.kill(os.getpid(), signal.SIGKILL)),
                "hangs": runner(lambda: time.sleep(600)),
            },
            flops=8 * 10**8,
            bytes_moved=6 * 10**6,
        )


def _rows(full, on_gpu):
    return {"all": [Doubling()]}


WORKLOAD = Workload("doubling", (Doubling,), _rows)
