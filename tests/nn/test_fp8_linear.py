import copy

import pytest
import torch
from torch import nn

from checks import relative_error
from hopkern.nn import FP8Linear
from ops.linear.oracle import (
    FP8,
    SCHEMES,
    Problem,
    assert_rounded_once,
    fp32_quotient,
    round_to_fp8,
    same_bits,
)

K, N = 300, 136


def checkpoint(problem):
    name = "weight_scale_inv" if problem.scheme == "block" else "weight_scale"
    state = {"weight": problem.weight, name: problem.weight_scale, "bias": problem.bias}
    return state if problem.input_scale is None else {**state, "input_scale": problem.input_scale}


def in_model(state):
    return {f"0.{key}": value for key, value in state.items()}


@pytest.mark.parametrize("scheme", SCHEMES)
def test_from_linear_divides_by_amax_over_448(scheme):
    linear = nn.Linear(K, N)
    linear.weight.data *= torch.rand(N, 1) * torch.linspace(0.1, 1, K)
    linear.weight.data[128:] = 0
    layer = FP8Linear.from_linear(linear, scheme=scheme)
    scales = layer.weight_scale_inv if scheme == "block" else layer.weight_scale.view(-1, 1)
    height, width = {"tensor": (N, K), "channel": (1, K), "block": (128, 128)}[scheme]
    for i, row in enumerate(range(0, N, height)):
        for j, column in enumerate(range(0, K, width)):
            part = slice(row, row + height), slice(column, column + width)
            weights = linear.weight.detach()[part]
            scale = fp32_quotient(weights.abs().max(), torch.tensor(448.0))
            assert scales[i, j] == scale
            expected = round_to_fp8(fp32_quotient(weights, scale).nan_to_num())
            assert torch.equal(layer.weight_codes[part].double(), expected)


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("input_scale", [None, 0.01])
def test_stays_close_to_the_linear_layer(device, scheme, input_scale):
    linear = nn.Linear(K, N, bias=scheme != "tensor", device=device, dtype=torch.bfloat16)
    x = torch.randn(2, 5, K, device=device).bfloat16()
    layer = FP8Linear.from_linear(linear, scheme=scheme, input_scale=input_scale)
    # Rounding to e4m3 costs each operand 2.7%.
    assert relative_error(layer(x), linear(x)) < 0.045


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_loads_each_layout(device, scheme, assign):
    problem = Problem.random(device, 4, K, N, scheme, static=scheme == "tensor")
    layer = FP8Linear(K, N, device="meta" if assign else device, dtype=torch.bfloat16)
    state = checkpoint(problem)
    layer.load_state_dict(state, assign=assign)
    assert state.keys() == checkpoint(problem).keys() == layer.state_dict().keys()
    assert_rounded_once(layer(problem.x), problem.exact())
    assert f"scheme={scheme}" in repr(layer)


def test_loads_other_spellings_and_16_bit_scales():
    problem = Problem.random("cpu", 4, K, N)
    scale = problem.weight_scale.bfloat16()
    state = {"weight": problem.weight, "weight_scale_inv": scale, "activation_scale": scale * 2}
    layer = FP8Linear(K, N, bias=False)
    layer.load_state_dict(state, assign=True)
    assert same_bits(layer.weight_scale, scale.float())
    assert same_bits(layer.input_scale, scale.float() * 2)


def test_reloading_keeps_the_buffers_addresses():
    first, second = (Problem.random("cpu", 4, K, N) for _ in range(2))
    layer = FP8Linear(K, N)
    layer.load_state_dict(checkpoint(first))
    addresses = [buffer.data_ptr() for buffer in layer.buffers()]
    layer.load_state_dict(checkpoint(second))
    assert [buffer.data_ptr() for buffer in layer.buffers()] == addresses
    assert layer.weight_scale == second.weight_scale


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("weight_scale", None, '"0.weight_scale" .* is missing'),
        ("weight_scale", torch.ones(5), r'"0.weight_scale" must .*\[136, 1\].*\[2, 3\].*\[5\]'),
        ("weight_scale", torch.ones((), dtype=torch.uint8), '"0.weight_scale" must be floating'),
        ("weight_scale_inv", torch.ones(2, 3), '"0.weight_scale_inv" name the same scale'),
        ("input_scale", None, '"0.input_scale" is missing'),
        ("input_scale", torch.ones(2), '"0.input_scale" must have one element'),
        ("weight", None, '"0.weight" must be .*, got none'),
        ("weight", torch.ones(N, K), '"0.weight" must be .*float8_e4m3fn.*, got torch.float32'),
        ("weight", torch.ones(K, N).to(FP8), r'"0.weight" must be .*\[136, 300\]'),
    ],
)
def test_bad_checkpoint_names_the_key_and_changes_nothing(key, value, message, strict):
    model = nn.Sequential(FP8Linear.from_linear(nn.Linear(K, N), input_scale=0.5))
    before = copy.deepcopy(model.state_dict())
    state = {**checkpoint(Problem.random("cpu", 4, K, N)), key: value}
    state = {name: tensor for name, tensor in state.items() if tensor is not None}
    with pytest.raises(RuntimeError, match=message):
        model.load_state_dict(in_model(state), strict=strict)
    assert all(same_bits(tensor, before[name]) for name, tensor in model.state_dict().items())


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize(
    "convert",
    [lambda m: m.to(torch.bfloat16), lambda m: m.half(), lambda m: m.type(torch.float16)],
)
def test_dtype_conversions_keep_the_codes_and_scales(scheme, convert):
    model = nn.Sequential(FP8Linear.from_linear(nn.Linear(K, N), scheme=scheme, input_scale=0.1))
    before = copy.deepcopy(dict(model.named_buffers()))
    convert(model)
    assert model[0].bias.element_size() == 2
    assert model[0].weight.dtype == model[0].bias.dtype
    assert all(same_bits(model.get_buffer(name), buffer) for name, buffer in before.items())
    model.to("meta", torch.float32)
    assert model[0].weight.is_meta
    assert model[0].weight.dtype == torch.float32
    assert model.state_dict()["0.weight"].dtype == FP8


def test_layer_that_was_never_loaded_gives_nan(device):
    x = torch.ones(1, 16, dtype=torch.bfloat16, device=device)
    assert FP8Linear(16, 8, device=device)(x).isnan().all()


def test_passes_gradients_only_in_training_and_while_frozen(device):
    layer = FP8Linear.from_linear(nn.Linear(32, 15, device=device))
    x = torch.ones(2, 32, dtype=torch.bfloat16, device=device, requires_grad=True)
    layer(x).sum().backward()
    torch.testing.assert_close(x.grad[0].float(), layer.dequantize().sum(0), rtol=0.01, atol=0.01)
    for result in (layer.eval()(x), layer.train().requires_grad_()(x)):
        with pytest.raises(RuntimeError, match="for inference"):
            result.sum().backward()


def test_bad_arguments():
    linear = nn.Linear(32, 15)
    with pytest.raises(ValueError, match=r"scheme must be .*, got 'row'"):
        FP8Linear.from_linear(linear, scheme="row")
    for scale in (0.0, float("nan"), torch.ones(2)):
        with pytest.raises(ValueError, match="input_scale must be one positive number"):
            FP8Linear.from_linear(linear, input_scale=scale)
    with pytest.raises(TypeError, match=r"linear must be an nn\.Linear, got Conv1d"):
        FP8Linear.from_linear(nn.Conv1d(2, 2, 1))
    with pytest.raises(TypeError, match="leave this layer unquantized"):
        FP8Linear.from_linear(linear, input_scale=1.0)(torch.ones(32).to(FP8))
    with pytest.raises(TypeError, match="weight must not be quantized"):
        FP8Linear.from_linear(linear.to(FP8))
