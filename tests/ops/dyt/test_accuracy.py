import pytest
import torch

from checks import relative_error
from ops.dyt.oracle import check, differentiate, formula, make_gradient, make_inputs, product

each_dtype = pytest.mark.parametrize(
    "dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str
)
each_function = pytest.mark.parametrize("erf", [False, True], ids=["tanh", "erf"])


@each_dtype
@each_function
@pytest.mark.parametrize("own_dtype", [False, True], ids=["fp32-parameters", "x-parameters"])
@pytest.mark.parametrize(
    ("shape", "channels_last"),
    [((2, 75, 200), True), ((70, 67), True), ((3, 8, 7, 7), False), ((2, 3, 17, 19), False)],
    ids=str,
)
def test_every_dtype_and_function(device, dtype, erf, own_dtype, shape, channels_last):
    x = 2 * torch.randn(shape, device=device, dtype=dtype)
    check(x, erf=erf, channels_last=channels_last, dtype=dtype if own_dtype else torch.float32)


@each_function
def test_without_bias(device, erf):
    check(torch.randn(40, 64, device=device, dtype=torch.bfloat16), erf=erf, bias=False)


@each_dtype
@each_function
@pytest.mark.parametrize("scale", [1e-3, 0.05, 30])
def test_inputs_near_zero_and_in_saturation(device, dtype, erf, scale):
    x = (scale * torch.randn(48, 64, device=device)).to(dtype)
    check(x, make_gradient(x / scale), erf=erf, bias=False)


@each_function
def test_slope_keeps_its_digits_in_saturation(device, erf):
    x = torch.linspace(3, 6, 64, device=device).repeat(4, 1)
    inputs = make_inputs(x, erf=erf) | {"alpha": torch.ones(1, device=device)}
    exact = differentiate(formula, {k: v.double() for k, v in inputs.items()}, x.double())
    result = differentiate(product, inputs, x)
    assert (result["x"] / exact["x"] - 1).abs().max() < 1e-5


@each_function
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_every_16_bit_value(device, dtype, erf):
    """With one row and a gradient of ones, the weight's gradient is the function itself in fp32."""
    x = torch.arange(-(2**15), 2**15, device=device).short().view(dtype)
    x = x[x.isfinite() & (x.abs() > 1e-30)][None]
    inputs = make_inputs(x, erf=erf) | {"alpha": torch.full((1,), 0.75, device=device)}
    if erf:
        inputs["shift"].zero_()
    results = differentiate(product, inputs, torch.ones_like(x))
    exact = (torch.erf if erf else torch.tanh)(0.75 * x[0].double())
    assert (results["weight"] / exact - 1).abs().max() < 2e-5
    assert all(result.isfinite().all() for result in results.values())


@each_dtype
@each_function
def test_nan_stays_in_its_place_and_infinity_saturates(device, dtype, erf):
    x = torch.randn(4, 16, device=device, dtype=dtype)
    x[0, 1], x[1, 2], x[2, 3] = torch.nan, torch.inf, -torch.inf
    inputs = make_inputs(x, erf=erf, bias=False)
    results = differentiate(product, inputs, torch.ones_like(x))
    assert torch.equal(results["out"].isnan(), x.isnan())
    assert torch.equal(results["x"].isnan(), x.isnan())
    assert torch.equal(results["weight"].isnan(), x[0].isnan())
    assert results["out"][1, 2] == inputs["weight"][2].to(dtype)
    assert results["out"][2, 3] == -inputs["weight"][3].to(dtype)


@pytest.mark.parametrize("alpha", [0.0, -0.7])
def test_alpha_of_any_sign_as_a_scalar(device, alpha):
    x = torch.randn(20, 32, device=device)
    inputs = make_inputs(x) | {"alpha": torch.tensor(alpha, device=device)}
    grad_out = make_gradient(x)
    exact = differentiate(formula, {k: v.double() for k, v in inputs.items()}, grad_out.double())
    for name, result in differentiate(product, inputs, grad_out).items():
        assert relative_error(result, exact[name]) <= 1e-6, name


def test_parameter_gradients_never_pass_through_16_bits(device):
    x = torch.ones(300, 8, device=device, dtype=torch.float16)
    results = check(x, torch.full_like(x, 1001))
    assert (results["bias"] == 300 * 1001).all()  # past fp16's range, and bf16's precision


def test_each_parameter_has_its_own_dtype(device):
    x = torch.randn(9, 24, device=device, dtype=torch.bfloat16)
    inputs = make_inputs(x, erf=True, dtype=x.dtype)
    grad_out = make_gradient(x)
    expected = differentiate(
        product, {k: v.float() for k, v in inputs.items()} | {"x": x}, grad_out
    )
    for wide in ("alpha", "weight", "bias", "shift"):
        results = differentiate(product, inputs | {wide: inputs[wide].float()}, grad_out)
        for name, result in results.items():
            assert result.dtype == (torch.float32 if name == wide else x.dtype)
            assert torch.equal(result, expected[name].to(result.dtype)), (wide, name)


@pytest.mark.gpu
@each_dtype
@pytest.mark.parametrize("shape", [(4096, 1024), (4096, 5120), (50000, 384), (3000000, 8)], ids=str)
def test_full_sizes(device, dtype, shape):
    check(torch.randn(shape, device=device, dtype=dtype))


@pytest.mark.hopper
@pytest.mark.parametrize("shape", [(5,), (6, 40)])
@pytest.mark.parametrize(("name", "erf"), [("alpha", False), ("alpha", True), ("shift", True)])
def test_a_scalar_gradient_that_cancels_in_fp32(device, shape, name, erf):
    inputs = make_inputs(torch.randn(shape, device=device), erf=erf)
    wide = {key: value.double() for key, value in inputs.items()}

    def exact(grad_out):
        return differentiate(formula, wide, grad_out.double())[name]

    first, second = torch.randn(2, *shape, device=device)
    grad_out = first - (0.99 * exact(first) / exact(second)).item() * second
    found = differentiate(product, inputs, grad_out)[name]
    assert relative_error(found, exact(grad_out)) <= 1e-6
