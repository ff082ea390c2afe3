"""The formula, differentiated by autograd, and inputs to try it on."""

import torch

import hopkern
from checks import assert_accurate, rounding


def formula(x, alpha, weight, bias=None, shift=None, channels_last=True):
    y = torch.tanh(alpha * x) if shift is None else torch.erf(alpha * x + shift)
    y = y if channels_last else y.movedim(1, -1)
    y = y * weight if bias is None else y * weight + bias
    return y if channels_last else y.movedim(-1, 1)


def product(x, alpha, weight, bias=None, shift=None, channels_last=True):
    if shift is None:
        return hopkern.dyt(x, alpha, weight, bias, channels_last=channels_last)
    return hopkern.derf(x, alpha, shift, weight, bias, channels_last=channels_last)


def make_inputs(x, *, bias=True, erf=False, channels_last=True, dtype=torch.float32):
    """x, and random parameters of `dtype` for it."""
    channels = x.shape[-1 if channels_last else 1]
    values = {"alpha": 0.3 + torch.rand(1), "weight": 0.5 + torch.rand(channels)}
    if bias:
        values["bias"] = torch.randn(channels)
    if erf:
        values["shift"] = 0.1 + 0.3 * torch.rand(1)
    return {"x": x} | {name: value.to(x.device, dtype) for name, value in values.items()}


def make_gradient(x):
    """It leans on x and has a mean, or else the scalars' gradients could cancel to any size."""
    noise = torch.randn(x.shape, device=x.device)
    return (noise + 1 + 2 * x.detach().float().clamp(-2, 2)).to(x.dtype)


def differentiate(function, inputs, grad_out, channels_last=True):
    """The output, as "out", and each input's gradient."""
    leaves = {name: value.detach().requires_grad_() for name, value in inputs.items()}
    out = function(**leaves, channels_last=channels_last).to(grad_out.dtype)
    gradients = torch.autograd.grad(out, list(leaves.values()), grad_out)
    return {"out": out.detach()} | dict(zip(leaves, gradients, strict=True))


def assert_matches(results, inputs, grad_out, channels_last=True):
    wide = {name: value.double() for name, value in inputs.items()}
    exact = differentiate(formula, wide, grad_out.double(), channels_last)
    plain = differentiate(formula, inputs, grad_out, channels_last)
    for name, result in results.items():
        assert result.dtype == plain[name].dtype, name
        floor = max(rounding(result.dtype), 5e-5 if grad_out.dtype.itemsize == 2 else 0)
        try:
            assert_accurate(result, exact[name], plain[name], floor)
        except AssertionError as error:
            raise AssertionError(f"{name}: {error}") from None


def check(x, grad_out=None, *, channels_last=True, **options):
    """Both passes against float64. Returns what `differentiate` does."""
    inputs = make_inputs(x, channels_last=channels_last, **options)
    grad_out = make_gradient(x) if grad_out is None else grad_out
    results = differentiate(product, inputs, grad_out, channels_last)
    assert_matches(results, inputs, grad_out, channels_last)
    return results


def assert_same_bits(results, expected):
    assert results.keys() == expected.keys()
    for name, result in results.items():
        assert torch.equal(result, expected[name]), name
