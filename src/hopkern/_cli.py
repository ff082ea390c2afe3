"""The `hopkern` command."""

import io
import sys

from hopkern.bench.commands import app
from hopkern.bench.results import BenchError

_BAD_USAGE = 2


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # an ASCII terminal has no µ
    try:
        app(prog_name="hopkern")
    except BenchError as error:
        _stop(str(error))


def _stop(message: str) -> None:
    print(f"hopkern: {message}", file=sys.stderr)
    raise SystemExit(_BAD_USAGE)
