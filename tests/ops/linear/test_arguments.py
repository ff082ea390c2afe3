import pytest
import torch

import hopkern
from checks import Guarded
from hopkern.ops.linear import operators
from hopkern.ops.linear.args import Extras, InputNorm, LinearArgs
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
    ("residual", lambda _: [1.0], TypeError, "residual must be a tensor"),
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


def bad_16_bit_calls(x, w, b, r):
    """Keywords that spoil `linear(x, w, b)`, where w is [8, 32]."""
    gated = {"activation": "swiglu", "bias": None}
    return [
        ({"x": x.float()}, TypeError, "x must be bfloat16, got float32"),
        ({"x": x.half()}, TypeError, "x must be bfloat16, got float16"),
        ({"x": x.float(), "weight": w.float()}, TypeError, "weight must be bfloat16 or float16"),
        ({"x": x[0, 0]}, ValueError, "x must have at least 1 dimension"),
        ({"weight": w.to(FP8)}, TypeError, "weight must be bfloat16 or float16"),
        ({"weight": w.T}, ValueError, r"weight must have shape \[\*, 32\]"),
        ({"weight": (w, w)}, TypeError, "weight must be a tensor, got tuple"),
        ({"bias": b[:4]}, ValueError, r"bias must have shape \[8\]"),
        ({"activation": "relu"}, ValueError, "activation must be .*'swiglu', got 'relu'"),
        ({"residual": r[0]}, ValueError, r"residual must have shape \[3, 8\]"),
        ({"residual": r.half()}, TypeError, "residual must be bfloat16 or float32"),
        ({"residual": 1.0}, TypeError, "residual must be a tensor"),
        (gated | {"weight": w[:7]}, ValueError, "weight must have an even number of rows"),
        (gated | {"weight": (w, w, w)}, ValueError, "weight must be a pair"),
        (gated | {"weight": (w, None)}, TypeError, "weight must hold tensors"),
        (gated | {"weight": (w, w[:4])}, ValueError, r"weight\[1\] must have shape \[8, 32\]"),
        (gated | {"weight": (w, w.half())}, TypeError, r"weight\[1\] must be bfloat16"),
        (gated | {"weight": (w, w), "bias": b}, ValueError, r"bias must have shape \[16\]"),
        (gated | {"weight": (w, w), "bias": (b, b[:4])}, ValueError, r"bias\[1\] must have shape"),
    ]


def test_bad_16_bit_arguments(device):
    x, w, b, r = (torch.ones(s, device=device).bfloat16() for s in [(3, 32), (8, 32), 8, (3, 8)])
    out = Guarded((3, 8), torch.bfloat16, device)
    for changes, error, message in bad_16_bit_calls(x, w, b, r):
        for target in (out.tensor, None):
            with pytest.raises(error, match=message):
                hopkern.linear(**{"x": x, "weight": w, "bias": b} | changes, out=target)
    with pytest.raises(TypeError, match="out must be bfloat16, got float32"):
        hopkern.linear(x, w, out=r.float())
    with pytest.raises(TypeError, match="residual must be bfloat16, got float32"):
        hopkern.linear(x, w, residual=r.float(), out=out.tensor)
    out.assert_untouched()


def test_bad_extras(device):
    x, one = torch.ones(8, 8, device=device).bfloat16(), torch.ones((), device=device)
    for extras, changes, message in [
        (Extras(InputNorm(False, -1.0)), {}, "epsilon must be finite"),
        (Extras(InputNorm(False, 0.1, x[0, :4])), {}, "norm_weight must have shape"),
        (Extras(InputNorm(False, 0.1, weight_offset=1.0)), {}, "weight_offset must be 0"),
        (Extras(channel_scale=x), {}, "channel_scale must have shape"),
        (Extras(output_scale=one.expand(8)), {"out_dtype": FP8}, "output_scale must have one"),
        (Extras(output_scale=one), {"out_dtype": FP8, "residual": x}, "residual must not be"),
        (Extras(output_scale=one), {}, "out must be float8_e4m3fn"),
        (None, {"out_dtype": FP8}, "out must be bfloat16 or float32"),
        (None, {"input_scale": one}, "need an FP8 weight"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            operators.linear(LinearArgs(x, x, extras=extras, **changes))


def test_a_pairs_scales_are_a_pair_of_one_kind(device):
    p = Problem.random(device, 3, 32, 8, "channel")
    pair, scale = (p.weight, p.weight), p.weight_scale
    with pytest.raises(TypeError, match="weight_scale must be a pair"):
        hopkern.fp8_linear(p.x, pair, scale, activation="swiglu")
    with pytest.raises(ValueError, match=r"weight_scale\[1\] must be per tensor, channel or"):
        hopkern.fp8_linear(p.x, pair, (scale, scale[0]), activation="swiglu")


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
