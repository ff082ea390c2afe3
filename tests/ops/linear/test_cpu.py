"""What the CPU kernels cover beyond the Hopper kernels, on both of their paths."""

import pytest
import torch

import hopkern
from checks import assert_accurate, assert_same_with_any_threads
from ops.linear.oracle import ACTIVATIONS, FP8, SCHEMES, Problem

pytestmark = pytest.mark.cpu


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("m", [*range(1, 14), 300])
def test_fp32_output(device, m, scheme):
    problem = Problem.random(device, m, 304, 150, scheme, torch.float32)
    for activation in ACTIVATIONS:
        result = problem.call(activation=activation, out_dtype=torch.float32)
        assert_accurate(result, problem.exact(activation))


@pytest.mark.parametrize("m", [1, 20])
@pytest.mark.parametrize("flush", [False, True])
def test_every_fp8_weight_even_if_subnormals_are_flushed(device, m, flush):
    weight = torch.zeros(256, 16, dtype=torch.uint8)
    weight[:, 5] = torch.arange(256)
    weight, x, one = weight.view(FP8), torch.ones(m, 16).to(FP8), torch.ones(())
    expected = weight[:, 5].float().expand(m, 256)
    torch.set_flush_denormal(flush)
    try:
        out = hopkern.fp8_linear(x, weight, one, input_scale=one, out_dtype=torch.float32)
    finally:
        torch.set_flush_denormal(False)
    torch.testing.assert_close(out, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("m", [3, 300])
def test_any_number_of_threads(device, m, scheme):
    problem = Problem.random(device, m, 600, 200, scheme, static=False)
    assert_same_with_any_threads(lambda: [problem.call(out_dtype=torch.float32)])
