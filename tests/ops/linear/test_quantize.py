import math

import pytest
import torch

import hopkern
from ops.linear.oracle import FP8, dynamic_scale, quantized

GRANULARITIES = ["tensor", "token", "block"]


def assert_same_values(values, expected):
    assert values.dtype == FP8
    torch.testing.assert_close(values.double(), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("scale", [1.0, 0.3, 1e-3])
def test_every_16_bit_value(device, dtype, scale):
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16, device=device).view(dtype)
    scale = torch.tensor([scale], device=device)
    values, returned = hopkern.quantize_fp8(x, scale)
    assert returned is scale
    assert_same_values(values, quantized(x, scale))


def test_saturation_ties_and_nan(device):
    x = torch.tensor([1e9, -math.inf, math.nan, 17, 19, 2**-10, 3 * 2**-10], device=device)
    values, _ = hopkern.quantize_fp8(x, torch.ones((), device=device))
    expected = torch.tensor([448, -448, math.nan, 16, 20, 0, 2**-8], device=device)
    assert_same_values(values, expected.double())


@pytest.mark.parametrize("granularity", GRANULARITIES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("shape", [(5,), (3, 128), (2, 3, 389), (2, 9000), (300, 24)])
def test_dynamic_and_given_scales(device, granularity, dtype, shape):
    x = (torch.randn(shape, device=device) * torch.randn(shape, device=device).exp()).to(dtype)
    values, scale = hopkern.quantize_fp8(x, granularity=granularity)
    assert torch.equal(scale, dynamic_scale(x, granularity))
    assert_same_values(values, quantized(x, scale))
    values, _ = hopkern.quantize_fp8(x, scale / 2, granularity=granularity)
    assert_same_values(values, quantized(x, scale / 2))


@pytest.mark.parametrize("granularity", GRANULARITIES)
def test_strided_input(device, granularity):
    x = torch.randn(260, 4, 3, device=device).bfloat16().permute(2, 1, 0)
    values, scale = hopkern.quantize_fp8(x, granularity=granularity)
    assert_same_values(values, quantized(x, dynamic_scale(x, granularity)))
    assert torch.equal(scale, dynamic_scale(x, granularity))


@pytest.mark.parametrize("granularity", GRANULARITIES)
@pytest.mark.parametrize("shape", [(2, 130), (0, 130), (2, 0)])
def test_zeros_and_empty_input_have_zero_scales(device, granularity, shape):
    values, scale = hopkern.quantize_fp8(torch.zeros(shape, device=device), granularity=granularity)
    assert values.shape == shape
    assert not values.view(torch.uint8).any()
    assert not scale.any()


@pytest.mark.parametrize("granularity", GRANULARITIES)
def test_nan_reaches_only_its_own_scale(device, granularity):
    x = torch.randn(3, 256, device=device)
    x[1, 130] = math.nan
    values, scale = hopkern.quantize_fp8(x, granularity=granularity)
    assert torch.equal(scale.isnan(), dynamic_scale(x, granularity).isnan())
    assert values.float()[1, 130].isnan()
