"""Importing peers, and keeping their compilers' time out of the sweep.

Triton compiles every configuration of an autotuned kernel in turn, and then times each. Here the
compilation is done beforehand on many cores, into the disk caches. The tuning is left as each peer
ships it, and happens in the measuring process, alone on the GPU.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.util
import os
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from hopkern.bench.case import MissingError
from hopkern.bench.worker import describe

# Triton's front end holds the GIL. Its passes and ptxas, most of the time, do not.
_COMPILING_THREADS = 6

_broken: dict[str, str] = {}


def installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def load(*modules: str) -> Any:
    """Imports the first of `modules` that will, since peers move theirs between releases."""
    for module in modules:
        if module not in _broken and installed(module.partition(".")[0]):
            try:
                return importlib.import_module(module)
            except Exception as error:  # a binary for another PyTorch can raise anything
                # FlashAttention 2 and 4 share a package, so a module can be absent from it.
                if not (isinstance(error, ModuleNotFoundError) and error.name == module):
                    _broken[module] = f"does not import: {describe(error)}"
    raise MissingError(next((_broken[m] for m in modules if m in _broken), "not installed"))


@contextlib.contextmanager
def hidden(*packages: str) -> Iterator[None]:
    """Makes importing these packages fail for a while."""
    modules: dict[str, Any] = sys.modules
    before = {package: modules[package] for package in packages if package in modules}
    modules.update(dict.fromkeys(packages))
    try:
        yield
    finally:
        for package in packages:
            del modules[package]
        modules.update(before)


def configure_compilers() -> None:
    """Gives all of a run's processes the same caches, and none of them background threads."""
    # Left unset, this is redirected by torch.compile's first kernel, in mid-process.
    home = Path(os.environ.get("TRITON_HOME") or Path.home())
    os.environ.setdefault("TRITON_CACHE_DIR", str(home / ".triton" / "cache"))
    # So is this, and the assembler's version is part of every key in Triton's cache.
    if (triton := importlib.util.find_spec("triton")) and triton.origin:
        ptxas = Path(triton.origin).parent / "backends" / "nvidia" / "bin" / "ptxas"
        if ptxas.exists():
            os.environ.setdefault("TRITON_PTXAS_PATH", str(ptxas))
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    os.environ.setdefault("FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED", "1")
    os.environ["FLA_FLASH_QLA"] = "0"  # or fla would hand over to FlashQLA, a peer of its own


def configure_inductor() -> None:
    """Tuning done in a rehearsal, on a shared GPU, must not be remembered."""
    load("torch._inductor.config").autotune_local_cache = False


@functools.cache
def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.compile`, specialised for each shape."""
    dynamo = load("torch._dynamo.config")
    dynamo.recompile_limit = dynamo.accumulated_recompile_limit = 10_000
    configure_inductor()
    load("torch._functorch.config").donated_buffer = False  # or backward could run only once
    return torch.compile(function, dynamic=False, fullgraph=True)


@contextlib.contextmanager
def compiling_only(device: torch.device) -> Iterator[None]:
    """Inside, an autotuned kernel compiles all its configurations on threads, and runs none."""
    autotuner = load("triton.runtime.autotuner").Autotuner

    def build(kernel: Any, arguments: Any, options: Any, with_launcher: bool) -> None:
        binary = kernel.run(*arguments, **{**options, "warmup": True})
        if with_launcher:  # a C file that the configurations share
            _ = binary.run

    def run(tuner: Any, *arguments: Any, **options: Any) -> None:
        tuner.nargs = dict(zip(tuner.arg_names, arguments, strict=False))
        for index, config in enumerate(tuner.prune_configs(options)):
            # Nobody asks for the result: the real tuner skips a configuration that fails, too.
            threads.submit(build, tuner.fn, arguments, options | config.all_kwargs(), index == 0)

    with ThreadPoolExecutor(
        _COMPILING_THREADS, initializer=torch.cuda.set_device, initargs=(device,)
    ) as threads:
        real, autotuner.run = autotuner.run, run
        try:
            yield
        finally:
            autotuner.run = real
