import pytest
import torch

from checks import Guarded
from hopkern.compat import flashrt
from ops.linear.oracle import FP8, Problem, assert_rounded_once, same_bits


def operands(p):
    return p.x, p.weight, p.bias, p.input_scale.view(1), p.weight_scale.view(1)


@pytest.mark.parametrize(
    ("m", "k", "n"), [(1, 512, 64), (11, 272, 24), (51, 384, 200), (130, 136, 8)]
)
@pytest.mark.parametrize("padding", [None, 0, 13, 200])
def test_both_entries_and_the_padded_buffers(device, m, k, n, padding):
    problem = Problem.random(device, m, k, n)
    fp8_problem = problem.with_fp8_input()
    expected = flashrt.fp8_linear_bias_bf16(*operands(fp8_problem))
    assert_rounded_once(expected, problem.exact())

    rows = m + (padding or 0)
    pad_to = None if padding is None else rows
    input_fp8, out = Guarded((rows, k), FP8, device), Guarded((rows, n), torch.bfloat16, device)
    result = flashrt.bf16_fp8_linear_bias_bf16(
        *operands(problem), input_fp8.tensor, out.tensor, pad_to=pad_to
    )
    assert result.data_ptr() == out.tensor.data_ptr()
    assert same_bits(result, expected)
    assert same_bits(input_fp8.tensor[:m], fp8_problem.x)
    assert not input_fp8.tensor[m:].view(torch.uint8).any()
    assert out.tensor[m:].isnan().all()
    input_fp8.assert_bands_intact()
    out.assert_bands_intact()
    assert same_bits(flashrt.bf16_fp8_linear_bias_bf16(*operands(problem), pad_to=pad_to), expected)


@pytest.mark.parametrize("m", [0, 3])
def test_buffers_with_spare_rows_need_no_pad_to(device, m):
    problem = Problem.random(device, 3, 64, 16)
    expected = problem.call()[:m]
    problem.x = problem.x[:m]
    input_fp8, out = Guarded((8, 64), FP8, device), Guarded((8, 16), torch.bfloat16, device)
    result = flashrt.bf16_fp8_linear_bias_bf16(
        *operands(problem), input_fp8=input_fp8.tensor, out=out.tensor
    )
    assert torch.equal(result, expected)
    assert not input_fp8.tensor[m:].view(torch.uint8).any()


@pytest.mark.usefixtures("few_multiprocessors")
@pytest.mark.parametrize(
    ("m", "k", "n"), [(3, 2576, 24), (61, 1424, 400), (100, 784, 380), (250, 656, 250)]
)
def test_tiles_share_out_the_quantized_copy(device, m, k, n):
    problem = Problem.random(device, m, k, n)
    input_fp8 = Guarded((m, k), FP8, device)
    result = flashrt.bf16_fp8_linear_bias_bf16(*operands(problem), input_fp8.tensor)
    assert_rounded_once(result, problem.exact())
    assert same_bits(input_fp8.tensor, problem.with_fp8_input().x)
    input_fp8.assert_bands_intact()


def test_fp8_entry_fills_out(device):
    problem = Problem.random(device, 5, 64, 16).with_fp8_input()
    out = torch.empty(5, 16, dtype=torch.bfloat16, device=device)
    assert flashrt.fp8_linear_bias_bf16(*operands(problem), out) is out
    assert_rounded_once(out, problem.exact())


@pytest.mark.parametrize(
    ("fp8_rows", "out_rows", "pad_to", "error", "message"),
    [
        (4, 4, 4, ValueError, "pad_to must be at least input's 5 rows, got 4"),
        (5, 8, 8, ValueError, "input_fp8 must have 8 rows"),
        (8, 5, 8, ValueError, "out must have 8 rows"),
        (4, 5, None, ValueError, "input_fp8 must have from 5"),
        (5, 4, None, ValueError, r"out must have shape \[5, 16\]"),
        (8, 8, 8.0, TypeError, "pad_to must be an int"),
    ],
)
def test_bad_buffers_stay_untouched(device, fp8_rows, out_rows, pad_to, error, message):
    problem = Problem.random(device, 5, 64, 16)
    input_fp8 = Guarded((fp8_rows, 64), FP8, device)
    out = Guarded((out_rows, 16), torch.bfloat16, device)
    with pytest.raises(error, match=message):
        flashrt.bf16_fp8_linear_bias_bf16(
            *operands(problem), input_fp8.tensor, out.tensor, pad_to=pad_to
        )
    input_fp8.assert_untouched()
    out.assert_untouched()


def test_compiles_whole(device):
    problem = Problem.random(device, 5, 64, 16)
    input_fp8, out = Guarded((8, 64), FP8, device), Guarded((8, 16), torch.bfloat16, device)
    compiled = torch.compile(flashrt.bf16_fp8_linear_bias_bf16, fullgraph=True, backend="aot_eager")
    result = compiled(*operands(problem), input_fp8.tensor, out.tensor, pad_to=8)
    assert torch.equal(result, problem.call())
    assert torch.equal(out.tensor[:5], result)
    assert same_bits(input_fp8.tensor[:5], problem.with_fp8_input().x)
