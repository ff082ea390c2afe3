"""FP8 linear among PyTorch's modes."""

import pytest
import torch

import hopkern
from checks import relative_error
from hopkern.ops.linear import operators
from hopkern.ops.linear.args import LinearArgs
from ops.linear.oracle import FP8, Problem, same_bits


def test_default_output_dtype(device):
    problem = Problem.random(device, 2, 32, 8, dtype=torch.float16)
    assert problem.call().dtype == torch.float16
    assert problem.with_fp8_input().call().dtype == torch.bfloat16
    problem.x = problem.x.float()
    for dtype in (torch.bfloat16, torch.float16):
        expected = problem.check(out_dtype=dtype)
        with torch.autocast(device.type, dtype):
            assert same_bits(problem.call(), expected)


def test_fp32_stays_fp32_on_the_reference():
    problem = Problem.random("cpu", 5, 300, 24, dtype=torch.float32)
    with hopkern.backend("reference"):
        result = problem.call()
    assert result.dtype == torch.float32
    assert relative_error(result, problem.exact()) < 1e-6


def test_inference_mode_and_other_defaults(device):
    problem = Problem.random(device, 4, 144, 16, "block", static=False)
    expected = problem.call()
    torch.set_default_dtype(torch.float64)
    try:
        with torch.inference_mode(), torch.device("meta"):
            assert torch.equal(problem.call(), expected)
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("name", ["x", "bias", "weight_scale"])
@pytest.mark.parametrize("given_out", [False, True])
def test_forward_works_and_backward_says_why_it_cannot(device, name, given_out):
    problem = Problem.random(device, 4, 32, 8)
    expected = problem.call()
    getattr(problem, name).requires_grad_()
    out = torch.empty_like(expected) if given_out else None
    result = problem.call(out=out)
    assert torch.equal(result, expected)
    assert out is None or (torch.equal(out, expected) and not out.requires_grad)
    with pytest.raises(RuntimeError, match="for inference"):
        result.relu_().sum().backward()


@pytest.mark.parametrize("wants_gradient", [False, True])
def test_compiles_whole_with_dynamic_shapes(device, wants_gradient):
    problem = Problem.random(device, 9, 272, 24, "channel", static=False)
    weight, weight_scale = problem.weight, problem.weight_scale

    def layers(x, out):
        values, scale = hopkern.quantize_fp8(x, granularity="token")
        again, _ = hopkern.quantize_fp8(x * 2, scale, granularity="token")
        hopkern.fp8_linear(again, weight, weight_scale, input_scale=scale, out=out)
        return values, hopkern.fp8_linear(x, weight, weight_scale, activation="silu")

    torch.compiler.reset()
    compiled = torch.compile(layers, fullgraph=True, dynamic=True, backend="aot_eager")
    for rows in (9, 5):
        x = problem.x[:rows].clone().requires_grad_(wants_gradient)
        outs = [x.new_zeros(rows, 24) for _ in range(2)]
        values, result = compiled(x, outs[0])
        expected_values, expected = layers(x, outs[1])
        assert values.dtype == FP8
        assert same_bits(values, expected_values)
        assert torch.equal(result, expected)
        assert torch.equal(*outs)
    if wants_gradient:
        with pytest.raises(RuntimeError, match="for inference"):
            result.sum().backward()


def test_opcheck(device):
    p = Problem.random(device, 3, 32, 8)
    args = LinearArgs(p.x, p.weight, p.weight_scale, p.bias, input_scale=p.input_scale)
    arguments = (*operators.fp8_linear.layout.flatten(args._replace(out_dtype=p.x.dtype)),)
    # The schema test compares inputs with allclose, which FP8 lacks.
    checks = ("test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic")
    results = torch.library.opcheck(torch.ops.hopkern.fp8_linear, arguments, test_utils=checks)
    assert set(results.values()) == {"SUCCESS"}
