"""Runs the same tests on each back end that this machine and build offer.

A test that takes `device` runs inside `hopkern.backend(...)`, once for each of them:
  reference  on the CPU
  hopper     on a Hopper GPU, or on the CPU if HOPKERN_BUILD_DIR names the emulator's build
"""

import inspect

import pytest
import torch
from hypothesis import HealthCheck, settings

import hopkern
from hopkern import _native

EMULATED = _native.build().cuda == "emulated"
HAS_HOPPER = not EMULATED and not _native.hopper_obstacle(torch.device("cuda"))

settings.register_profile(
    "hopkern",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=25,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("hopkern")


def pytest_generate_tests(metafunc):
    if "backend" not in metafunc.fixturenames:
        return
    marks = {mark.name for mark in metafunc.definition.iter_markers()}
    names = [] if EMULATED or marks & {"gpu", "native"} else ["reference"]
    if HAS_HOPPER or (EMULATED and "gpu" not in marks):
        names.append("hopper")
    skipped = pytest.param("hopper", marks=pytest.mark.skip(reason="needs the Hopper kernels"))
    metafunc.parametrize("backend", names or [skipped], indirect=True)


def pytest_collection_modifyitems(config, items):
    if EMULATED:  # the other tests run no kernel, and the ordinary build covers them
        items[:] = [item for item in items if "backend" in item.fixturenames]
    for item in items:
        if item.get_closest_marker("gpu") and not HAS_HOPPER:
            item.add_marker(pytest.mark.skip(reason="needs a Hopper GPU"))


@pytest.fixture
def backend(request):
    with hopkern.backend(request.param):
        yield request.param


@pytest.fixture
def device(backend):
    return torch.device("cuda" if backend == "hopper" and not EMULATED else "cpu")


@pytest.fixture
def few_multiprocessors(monkeypatch):
    """On the emulator, makes small shapes take several waves."""
    monkeypatch.setenv("HOPKERN_EMULATED_SMS", "4")


@pytest.fixture
def plain_pytorch_rule(monkeypatch):
    """transformers binds fla at import, if it is installed."""
    from transformers.models.qwen3_5 import modeling_qwen3_5

    rules = ("torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule")
    for name in rules:
        monkeypatch.setattr(modeling_qwen3_5, name, inspect.unwrap(getattr(modeling_qwen3_5, name)))


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
