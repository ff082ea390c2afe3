"""Loads the C++ library and calls it."""

import ctypes
import os
import warnings
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch
import tvm_ffi

import hopkern
from hopkern._backend import NAMES, FallbackWarning, current

_LIBRARY = "libhopkern_binding.so"
BACKEND_NUMBERS = {name: number for number, name in enumerate(NAMES)}
_warned: set[tuple[str, str]] = set()


class Build(NamedTuple):
    version: str
    compiler: str
    cuda: str  # the toolkit's version, "emulated", or empty in a CPU-only build


class Kernel(NamedTuple):
    name: str
    registers: int
    shared_bytes: int
    spill_bytes: int


def library_path() -> Path:
    """The installed library, or the one in the build folder that HOPKERN_BUILD_DIR names."""
    override = os.environ.get("HOPKERN_BUILD_DIR")
    folders = [Path(override)] if override else [Path(root, "lib") for root in hopkern.__path__]
    for folder in folders:
        if (folder / _LIBRARY).is_file():
            return (folder / _LIBRARY).resolve()
    raise ImportError(f"there is no {_LIBRARY} in {folders[0]}: build it with `pip install .`")


@cache
def _library() -> tvm_ffi.Module:
    tvm_ffi.register_error("hopkern.OutOfMemoryError", torch.OutOfMemoryError)
    return tvm_ffi.load_module(str(library_path()))


@cache
def function(name: str) -> Callable[..., str | int | None]:
    """An operator takes a back end's number first, and returns text only if it did not run."""
    general: Callable[..., str | int | None] = _library().get_function(name)
    symbols = ctypes.PyDLL(str(library_path()))
    if not hasattr(symbols, "hopkern_shortcut"):
        return general
    symbols.hopkern_shortcut.restype = ctypes.py_object
    exchange = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
    objects = (general, _library().get_function("reraise"), torch.Tensor, exchange)
    shortcut: Callable[..., str | int | None] = symbols.hopkern_shortcut(
        symbols[f"__tvm_ffi_{name}"], *map(ctypes.py_object, objects)
    )
    return shortcut


def run(name: str, *arguments: object, backend: str | None = None) -> bool:
    """Checks the arguments and runs the native kernel. False means: run the reference.

    `backend` stands in for this thread's choice. A backward pass gives its forward pass's.
    """
    choice = backend or current()
    reason = function(name)(BACKEND_NUMBERS[choice], *arguments)
    if not isinstance(reason, str):
        return True
    fall_back(name, reason, choice)
    return False


def fall_back(name: str, reason: str, backend: str | None = None) -> None:
    """Before the reference stands in for a kernel: raises if that is forbidden, else warns."""
    choice = backend or current()
    if choice in ("hopper", "cpu"):
        raise RuntimeError(f"{name} cannot run on the {choice} back end: {reason}")
    if choice == "auto" and (name, reason) not in _warned:
        _warned.add((name, reason))
        message = f"hopkern: {name} runs on the PyTorch reference, because {reason}"
        warnings.warn(message, FallbackWarning, stacklevel=2)


def _query(name: str, *arguments: object) -> str:
    return str(function(name)(*arguments))


def _gpu_index(device: torch.device) -> int | None:
    if device.type != "cuda":
        return None
    if device.index is None and torch.cuda.is_available():
        return torch.cuda.current_device()
    return device.index or 0


def build() -> Build:
    return Build(*_query("build_info").split("\t"))


def cpu_isa() -> str:
    """The instruction set that the CPU kernels run on. Empty in the emulator's build."""
    return _query("cpu_isa")


def hopper_obstacle(device: torch.device) -> str:
    """Why the Hopper kernels cannot run on `device`. Empty if they can."""
    return _query("hopper_obstacle", _gpu_index(device))


def kernels(device: torch.device) -> list[Kernel]:
    """Every Hopper kernel. Raises RuntimeError if they cannot run on `device`."""
    rows = (line.split("\t") for line in _query("kernel_info", _gpu_index(device)).splitlines())
    return sorted(Kernel(name, *map(int, numbers)) for name, *numbers in rows)
