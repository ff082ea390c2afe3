"""A recorder's failures, on a stand-in for CUDA's graphs that has PyTorch's rules."""

import gc
from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from hopkern.blocks.decoding.replay import Recorder


@pytest.fixture
def cuda(monkeypatch):
    state = SimpleNamespace(seed=None, open_pools=[], is_capturing=False, is_invalid=False)

    class Graph:
        def register_generator_state(self, generator):
            state.seed = torch.empty(1) if state.seed is None else state.seed

        def capture_begin(self, pool, capture_error_mode):
            self.register_generator_state(None)
            state.seed.fill_(1)
            assert pool not in state.open_pools
            own = state.pool = pool or object()
            self.pool = lambda: own
            state.open_pools.append(own)
            state.is_capturing = True

        def capture_end(self):
            assert not gc.isenabled()  # It could destroy another graph.
            state.is_capturing = False
            if state.is_invalid:
                raise RuntimeError("the capture was invalidated")
            state.open_pools.remove(self.pool())

    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(torch.cuda, "default_generators", [None])
    monkeypatch.setattr(torch.cuda, "Stream", mock.Mock())
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    monkeypatch.setattr(torch.cuda, "empty_cache", mock.Mock())
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: state.is_capturing)
    return state


def test_other_graphs_may_come_from_inside_or_outside_inference_mode(cuda):
    recorder = Recorder(torch.device("cuda", 0))
    with torch.inference_mode():
        recorder.capture(mock.Mock())
        assert not cuda.seed.is_inference()
        cuda.seed = torch.zeros(1)
    recorder.capture(mock.Mock())
    assert cuda.seed == 1


def test_cached_memory_is_given_up_before_a_capture_fails(cuda):
    step = mock.Mock(side_effect=[torch.OutOfMemoryError, None])
    Recorder(torch.device("cuda", 0)).capture(step)
    assert (step.call_count, torch.cuda.empty_cache.call_count) == (2, 1)


def test_a_pool_outlives_an_interruption_but_not_an_invalid_capture(cuda):
    recorder = Recorder(torch.device("cuda", 0))
    with pytest.raises(KeyboardInterrupt):
        recorder.capture(mock.Mock(side_effect=KeyboardInterrupt))
    first, cuda.is_invalid = cuda.pool, True
    with pytest.raises(RuntimeError, match="invalidated"):
        recorder.capture(mock.Mock())
    assert cuda.pool is first
    assert gc.isenabled()
    cuda.is_invalid = False
    recorder.capture(mock.Mock())
    assert cuda.pool is not first
