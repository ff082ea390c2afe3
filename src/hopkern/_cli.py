"""The `hopkern` command. What it needs beyond the library is the `bench` extra."""

import importlib.util
import io
import sys

_EXTRA = ("typer", "rich", "matplotlib")
_BAD_USAGE = 2


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # an ASCII terminal has no µ
    if missing := [name for name in _EXTRA if importlib.util.find_spec(name) is None]:
        _stop(f"this command needs {', '.join(missing)}: pip install 'hopkern[bench]'")

    from hopkern import _native
    from hopkern.bench.commands import app
    from hopkern.bench.results import BenchError

    try:
        _native.library_path()
    except ImportError as error:
        _stop(str(error))
    try:
        app(prog_name="hopkern")
    except BenchError as error:
        _stop(str(error))


def _stop(message: str) -> None:
    print(f"hopkern: {message}", file=sys.stderr)
    raise SystemExit(_BAD_USAGE)
