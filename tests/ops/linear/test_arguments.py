import pytest
import torch

import hopkern
from checks import Guarded
from ops.linear.oracle import FP8, Problem

BAD_LINEAR = [
    ("x", lambda x: x.double(), TypeError, "x must be .*, got float64"),
    ("x", lambda x: x[0, 0], ValueError, "x must have at least 1 dimension"),
    ("x", lambda x: [1.0], TypeError, "x must be a tensor"),
    ("weight", lambda w: w.bfloat16(), TypeError, "weight must be float8_e4m3fn, got bfloat16"),
    ("weight", lambda w: w.view(torch.float8_e5m2), TypeError, "weight must .*float8_e5m2"),
    ("weight", lambda w: w.T, ValueError, r"weight must have shape \[\*, 200\], got \[200, 24\]"),
    ("weight", lambda w: w[0, 0], ValueError, "weight must have"),
    ("weight", lambda w: None, TypeError, "weight must be a tensor"),
    ("weight_scale", lambda s: 0.5, TypeError, "weight_scale must be a tensor"),
    ("weight_scale", lambda s: s.half(), TypeError, "weight_scale must be float32"),
    ("weight_scale", lambda s: s.expand(1, 24), ValueError, r"weight_scale .* got shape \[1, 24\]"),
    ("input_scale", lambda s: s.expand(3), ValueError, r"input_scale .*\[3, 1\].*\[3, 2\].*\[3\]"),
    ("input_scale", lambda s: s.double(), TypeError, "input_scale must be float32"),
    ("bias", lambda b: b[:5], ValueError, r"bias must have shape \[24\], got \[5\]"),
    ("bias", lambda b: b.int(), TypeError, "bias must be"),
    ("activation", lambda _: "relu", ValueError, "activation must be .*, got 'relu'"),
    ("activation", lambda _: torch.relu, TypeError, "activation must be a str"),
    ("out_dtype", lambda _: FP8, TypeError, "out_dtype"),
]


@pytest.mark.parametrize(("name", "spoil", "error", "message"), BAD_LINEAR)
def test_bad_argument_leaves_the_output_untouched(device, name, spoil, error, message):
    arguments = vars(Problem.random(device, 3, 200, 24))
    del arguments["scheme"]
    arguments[name] = spoil(arguments.get(name))
    out = Guarded((3, 24), torch.bfloat16, device)
    for target in (out.tensor, None):
        with pytest.raises(error, match=message):
            hopkern.fp8_linear(**arguments, out=target)
    out.assert_untouched()


def test_bad_output(device):
    problem = Problem.random(device, 3, 32, 8)
    out = torch.zeros(3, 8, dtype=torch.bfloat16, device=device)
    with pytest.raises(ValueError, match=r"out must have shape \[3, 8\], got \[2, 8\]"):
        problem.call(out=out[:2])
    with pytest.raises(ValueError, match="out must have memory for each element"):
        problem.call(out=out[:1].expand(3, 8))
    with pytest.raises(TypeError, match="out must be bfloat16"):
        problem.call(out=out.double())
    with pytest.raises(TypeError, match="out must have out_dtype"):
        problem.call(out=out, out_dtype=torch.float16)


def test_fp8_input_needs_its_scale(device):
    with pytest.raises(ValueError, match="input_scale must be given"):
        Problem.random(device, 3, 32, 8).with_fp8_input().call(input_scale=None)


def test_too_many_rows(device):
    problem = Problem.random(device, 1, 16, 8)
    problem.x = problem.x.expand(2**31, 16)
    with pytest.raises(ValueError, match="x must have at most 2147482624 rows"):
        problem.call(out=problem.bias.clone().expand(2**31, 8))


def test_bad_quantize_arguments(device):
    x = torch.randn(3, 200, device=device)
    scale = torch.ones(3, 1, device=device)
    with pytest.raises(ValueError, match=r"granularity must be .*, got 'row'"):
        hopkern.quantize_fp8(x, granularity="row")
    with pytest.raises(ValueError, match="scale must have one element"):
        hopkern.quantize_fp8(x, scale)
    with pytest.raises(ValueError, match=r"scale must have shape \[3, 2\], got \[3, 1\]"):
        hopkern.quantize_fp8(x, scale, granularity="block")
    with pytest.raises(TypeError, match="scale must be a tensor"):
        hopkern.quantize_fp8(x, 0.5)
    with pytest.raises(TypeError, match="x must be bfloat16"):
        hopkern.quantize_fp8(x.to(FP8))
    with pytest.raises(TypeError, match="x must be a tensor"):
        hopkern.quantize_fp8([1.0])


@pytest.mark.hopper
def test_fp32_output_has_no_kernel(device):
    with pytest.raises(RuntimeError, match="not float32"):
        Problem.random(device, 3, 32, 8).call(out_dtype=torch.float32)
