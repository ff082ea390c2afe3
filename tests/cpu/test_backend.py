"""Choosing the CPU back end, its instruction set and its threads."""

import os
import subprocess
import sys
import warnings

import pytest
import torch

import hopkern
from checks import available_isas
from hopkern._runtime import library
from hopkern._runtime.backend import warned


def dyt(dtype=torch.float32, device="cpu"):
    x = torch.linspace(-3, 3, 999, dtype=dtype, device=device)
    return hopkern.dyt(x, x[:1], x)


def test_cpu_tensors_take_the_kernels_by_default():
    warned.clear()
    with warnings.catch_warnings(action="error"):
        found = dyt()
    with hopkern.backend("cpu"):
        assert torch.equal(found, dyt())


def test_float64_falls_back_unless_forbidden():
    warned.clear()
    with pytest.warns(hopkern.FallbackWarning, match="no kernel takes float64"):
        dyt(torch.float64)
    with hopkern.backend("cpu"), pytest.raises(RuntimeError, match="on the cpu back end: no kern"):
        dyt(torch.float64)


def test_the_cpu_kernels_never_stand_in_for_hopper():
    with hopkern.backend("hopper"), pytest.raises(RuntimeError, match="not on an NVIDIA GPU"):
        dyt()


@pytest.mark.gpu
def test_the_hopper_kernels_never_stand_in_for_the_cpu():
    with hopkern.backend("cpu"), pytest.raises(RuntimeError, match="not on the CPU"):
        dyt(device="cuda")


def test_choosing_an_instruction_set(monkeypatch):
    for isa in available_isas():
        monkeypatch.setenv("HOPKERN_CPU_ISA", isa)
        assert library.cpu_isa() == isa
    monkeypatch.setenv("HOPKERN_CPU_ISA", "sve")
    with pytest.raises(ValueError, match=r'HOPKERN_CPU_ISA must be baseline.* got "sve"'):
        dyt()


COUNT_THREADS = """
import os, threading, torch, hopkern

x, one = torch.empty(512, 1024), torch.ones(1024)

def new_threads(count, warm):
    torch.set_num_threads(count)
    def work():
        if warm:
            x.fill_(1)
        before = set(os.listdir("/proc/self/task"))
        hopkern.dyt(x, one[:1], one)
        print(len(set(os.listdir("/proc/self/task")) - before))
    thread = threading.Thread(target=work)
    thread.start()
    thread.join()

new_threads(1, False), new_threads(3, False), new_threads(3, True)
"""


def test_threads_are_as_many_as_pytorchs_and_the_same_ones():
    """Each call is the first of a new Python thread, to which OpenMP would give five."""
    command = [sys.executable, "-c", COUNT_THREADS]
    environment = os.environ | {"OMP_NUM_THREADS": "5"}
    output = subprocess.check_output(command, env=environment, text=True, timeout=120)
    assert output.split() == ["0", "2", "0"]
