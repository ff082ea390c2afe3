"""Builds and runs programs, as a user would."""

import os
import subprocess
import sys
from pathlib import Path

from hopkern._runtime import library

ROOT = Path(__file__).parents[1]
COMPILER = os.environ.get("CXX", "c++")


def environment(**variables):
    """This process's, with `variables`. A Python program can import the tests' modules."""
    paths = [str(ROOT / "tests"), *filter(None, [os.environ.get("PYTHONPATH")])]
    return os.environ | variables | {"PYTHONPATH": os.pathsep.join(paths)}


def run(*command, **options):
    """Returns all that the command printed. It must succeed."""
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    done = subprocess.run([*map(str, command)], text=True, **streams, **options)
    assert done.returncode == 0, f"{command}\n{done.stdout}"
    return done.stdout


def build_with_hopkern(source, program):
    """Links C++ source to the library that Python has loaded."""
    folder = library.library_path().parent
    link = (f"-L{folder}", f"-Wl,-rpath,{folder}", "-lhopkern", "-o", program)
    run(COMPILER, "-std=c++20", f"-I{ROOT / 'include'}", "-xc++", "-", *link, input=source)
    return program


def torchrun(processes, *arguments):
    """Starts a program's processes on this machine, talking over its loopback interface."""
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={processes}"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    loopback = environment(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    return run(*command, *arguments, env=loopback)
