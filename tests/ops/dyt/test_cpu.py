"""How the CPU kernels cut up their work, and their conversions."""

import pytest
import torch

import hopkern
from checks import assert_same_with_any_threads
from ops.dyt.oracle import check, differentiate, make_gradient, make_inputs, product

pytestmark = pytest.mark.cpu


@pytest.mark.parametrize(
    ("shape", "channels_last"), [((300, 2100), True), ((70, 5, 23, 31), False)], ids=str
)
def test_many_jobs_with_any_number_of_threads(device, shape, channels_last):
    x = torch.randn(shape)
    check(x, erf=True, channels_last=channels_last)
    inputs, grad_out = make_inputs(x, erf=True, channels_last=channels_last), make_gradient(x)
    assert_same_with_any_threads(
        lambda: differentiate(product, inputs, grad_out, channels_last).values()
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_conversions_are_pytorchs(device, dtype):
    """With x at zero, the output is the bias: any 16-bit number, or fp32 at and around a tie."""
    every = torch.arange(-(2**15), 2**15).short().view(dtype)
    ties = ((every[:-1].double() + every[1:].double()) / 2).float()
    near = [torch.nextafter(ties, torch.tensor(side)) for side in (-torch.inf, torch.inf)]
    for bias in (every, torch.cat([ties, *near, torch.tensor([65519.0, 65520.0, 3.4e38])])):
        zeros = torch.zeros_like(bias, dtype=dtype)
        out = hopkern.dyt(zeros, torch.ones(1), zeros, bias)
        torch.testing.assert_close(out, bias.to(dtype), rtol=0, atol=0, equal_nan=True)
