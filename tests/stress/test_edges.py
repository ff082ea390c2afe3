"""The edge cases reach every kernel, are right, and are clean under compute-sanitizer."""

import os
import shutil
import sys

import pytest

from programs import environment, run
from stress.operators import FAMILIES, OPERATORS, each_spec
from stress.placement import Placed, guarded

EDGES = (sys.executable, "-m", "stress.edges")
TOOLS = ("memcheck", "racecheck", "synccheck", "initcheck")


@pytest.mark.native
@each_spec("edges")
def test_an_edge_is_right(device, backend, name, spec):
    OPERATORS[name].skip_unless_on(backend)
    placed = Placed(OPERATORS[name].problem(spec), device, guarded)
    placed.check(placed.run())


@pytest.mark.hopper
def test_the_edges_reach_every_kernel(backend):
    output = run(*EDGES, env=environment(HOPKERN_EMULATED_DRY_RUN="1"))
    assert output.partition("Not reached:")[1:] == ("Not reached:", "\n")


@pytest.mark.gpu
@pytest.mark.stress
@pytest.mark.parametrize("tool", TOOLS)
@pytest.mark.parametrize("family", FAMILIES)
def test_compute_sanitizer_is_silent(family, tool):
    folders = [os.environ["PATH"], f"{os.environ.get('CUDA_HOME', '/usr/local/cuda')}/bin"]
    program = shutil.which("compute-sanitizer", path=os.pathsep.join(folders))
    assert program, "compute-sanitizer is neither on the PATH nor under CUDA_HOME"
    options = [f"--tool={tool}", "--error-exitcode=1", "--print-limit=20"]
    if tool != "initcheck":  # That one has to see what PyTorch's kernels write.
        options.append("--kernel-name=kernel_substring=hopkern")
    uncached = environment(PYTORCH_NO_CUDA_MEMORY_CACHING="1")
    assert "Not reached:" in run(program, *options, *EDGES, *FAMILIES[family], env=uncached)
