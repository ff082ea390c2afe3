"""FP8 rounding and the linear layer in float64, and problems to try them on."""

import math
from dataclasses import dataclass

import torch

import hopkern
from checks import Guarded, relative_error

FP8 = torch.float8_e4m3fn
SCHEMES = ["tensor", "channel", "block"]
GRANULARITY = {"tensor": "tensor", "channel": "token", "block": "block"}
ACTIVATIONS = {
    None: lambda y: y,
    "gelu": lambda y: y * (1 + torch.erf(y / math.sqrt(2))) / 2,
    "gelu_tanh": lambda y: y * (1 + torch.tanh(math.sqrt(2 / math.pi) * (y + 0.044715 * y**3))) / 2,
    "silu": lambda y: y / (1 + torch.exp(-y)),
}


def round_to_fp8(values):
    """The nearest e4m3 number, with ties to even and saturation, as float64."""
    values = values.double().clamp(-448, 448)
    exponent = (torch.frexp(values).exponent - 1).clamp(min=-6)
    step = torch.exp2(exponent.double() - 3)
    return torch.round(values / step) * step


def fp32_quotient(a, b):
    return (a.double() / b.double()).float()


def spread(scale, depth):
    """One scale for each value in a row."""
    if scale.numel() == 1:
        return scale.reshape(())
    return scale if scale.shape[-1] == 1 else scale[..., torch.arange(depth) // 128]


def dynamic_scale(x, granularity):
    x = x.double().abs()
    if granularity == "tensor":
        amax = x.max()
    else:
        parts = x.split(128 if granularity == "block" else x.shape[-1], dim=-1)
        amax = torch.stack([part.max(dim=-1).values for part in parts], dim=-1)
    return fp32_quotient(amax, torch.full_like(amax, 448))


def quantized(x, scale):
    """The values that activations must become, as float64."""
    multiplier = fp32_quotient(torch.ones_like(scale), scale).masked_fill(scale == 0, 0)
    return round_to_fp8((x.double() * spread(multiplier, x.shape[-1]).double()).float())


def same_bits(a, b):
    assert (a.dtype, a.shape) == (b.dtype, b.shape)
    return torch.equal(a.reshape(-1).view(torch.uint8), b.reshape(-1).view(torch.uint8))


def error_of_rounding_once(exact, dtype):
    """What is allowed: 1.25 times the error of rounding the exact result."""
    # A handful of values can round luckily well.
    floor = torch.finfo(dtype).eps / 2 if exact.numel() < 64 else 0
    return max(1.25 * relative_error(exact.to(dtype), exact), floor)


def assert_rounded_once(result, exact):
    error, allowed = relative_error(result, exact), error_of_rounding_once(exact, result.dtype)
    assert error <= allowed, f"error {error:.3g}, allowed {allowed:.3g}"


@dataclass
class Problem:
    x: torch.Tensor
    weight: torch.Tensor
    weight_scale: torch.Tensor
    input_scale: torch.Tensor | None
    bias: torch.Tensor | None
    scheme: str

    @classmethod
    def random(cls, device, m, k, n, scheme="tensor", dtype=torch.bfloat16, static=True):
        """Rows and blocks of x differ in size, and so do the weight's scales."""
        x = torch.randn(m, k, device=device) * (0.2 + torch.rand(m, 1, device=device))
        x = (x * (1 + torch.arange(k, device=device) // 128 % 3)).to(dtype)
        weight = (torch.randn(n, k, device=device) * 100).clamp(-448, 448).to(FP8)
        shape = {"tensor": [], "channel": [n, 1], "block": [-(-n // 128), -(-k // 128)]}[scheme]
        weight_scale = (0.2 + torch.rand(shape, device=device)) / (100 * math.sqrt(max(k, 1)))
        input_scale = dynamic_scale(x, GRANULARITY[scheme]) * 0.9 if static else None
        bias = torch.randn(n, device=device).to(dtype)
        return cls(x, weight, weight_scale, input_scale, bias, scheme)

    def scale_of_x(self):
        if self.input_scale is None:
            return dynamic_scale(self.x, GRANULARITY[self.scheme])
        return self.input_scale

    def with_fp8_input(self):
        scale = self.scale_of_x()
        x = quantized(self.x, scale).to(FP8)
        return Problem(x, self.weight, self.weight_scale, scale, self.bias, self.scheme)

    def exact(self, activation=None):
        n, k = self.weight.shape
        scale = self.scale_of_x()
        x = self.x.double() if self.x.dtype == FP8 else quantized(self.x, scale)
        weight_scale = self.weight_scale.double()
        if self.scheme == "block":
            weight_scale = weight_scale[torch.arange(n) // 128][:, torch.arange(k) // 128]
        else:
            weight_scale = weight_scale.reshape(-1, 1)
        y = (x * spread(scale, k).double()) @ (self.weight.double() * weight_scale).T
        return ACTIVATIONS[activation](y if self.bias is None else y + self.bias.double())

    def call(self, **options):
        options = {"input_scale": self.input_scale, "bias": self.bias, **options}
        return hopkern.fp8_linear(self.x, self.weight, self.weight_scale, **options)

    def check(self, activation=None, out_dtype=torch.bfloat16):
        """Runs into a poisoned and guarded output, which it checks and returns."""
        out = Guarded((*self.x.shape[:-1], self.weight.shape[0]), out_dtype, self.x.device)
        assert self.call(activation=activation, out=out.tensor) is out.tensor
        assert_rounded_once(out.tensor, self.exact(activation))
        out.assert_bands_intact()
        return out.tensor
