import pytest
import torch

import hopkern
from checks import Guarded
from hopkern.ops.dyt import operators
from hopkern.ops.dyt.reference import BackwardArgs, DytArgs
from ops.dyt.oracle import formula, make_inputs, product


@pytest.mark.parametrize(
    ("name", "value", "error", "message"),
    [
        ("x", torch.ones(3, 8).int(), TypeError, "x must be bfloat16 or .*, got int32"),
        ("x", torch.ones(()), ValueError, r"x must have shape \[..., channels\], got \[\]"),
        ("x", torch.ones([1] * 8 + [8]), ValueError, "x must have at most 8 dimensions, got 9"),
        ("x", [1.0], TypeError, "x must be a tensor, got list"),
        ("alpha", 0.5, TypeError, "alpha must be a tensor, got float"),
        ("alpha", torch.ones(8), ValueError, r"alpha must have shape \[\] or \[1\], got \[8\]"),
        (
            "alpha",
            torch.ones(1).double(),
            TypeError,
            "alpha must be float32 or bfloat16, got float64",
        ),
        ("weight", None, TypeError, "weight must be a tensor, got None"),
        ("weight", torch.ones(7), ValueError, r"weight must have shape \[8\], got \[7\]"),
        (
            "weight",
            torch.ones(8).half(),
            TypeError,
            "weight must be float32 or bfloat16, got float16",
        ),
        ("bias", torch.ones(1, 8), ValueError, r"bias must have shape \[8\], got \[1, 8\]"),
        ("bias", True, TypeError, "bias must be a tensor, got bool"),
        ("shift", torch.ones(2), ValueError, r"shift must have shape \[\] or \[1\], got \[2\]"),
        ("shift", 0.0, TypeError, "shift must be a tensor, got float"),
        ("channels_last", "no", TypeError, "channels_last must be a bool, got str"),
    ],
)
def test_bad_argument_is_named(device, name, value, error, message):
    inputs = make_inputs(torch.ones(3, 8, device=device, dtype=torch.bfloat16))
    inputs[name] = value.to(device) if isinstance(value, torch.Tensor) else value
    with pytest.raises(error, match=message):
        product(**inputs)


def test_channels_first_needs_a_batch(device):
    with pytest.raises(ValueError, match=r"x must have shape \[batch, channels, ...\], got \[8\]"):
        product(**make_inputs(torch.ones(8, device=device)), channels_last=False)


def test_derf_without_a_shift_is_not_tanh():
    with pytest.raises(TypeError, match="shift must be a tensor, got None"):
        hopkern.derf(torch.ones(8), torch.ones(1), None, torch.ones(8))


def test_bad_gradient_leaves_the_others_untouched(device):
    x, alpha, weight, _ = make_inputs(torch.ones(3, 8, device=device)).values()
    grad_x = Guarded(x.shape, x.dtype, device)
    args = BackwardArgs(DytArgs(x, alpha, weight, None, None, True), x, *[True] * 4)
    with pytest.raises(ValueError, match=r"gradients.bias must have shape \[8\], got \[1\]"):
        operators.dyt_backward.run(args, {"x": grad_x.tensor, "bias": alpha})
    with pytest.raises(ValueError, match=r"gradients\.shift must be left out"):
        operators.dyt_backward.run(args, {"x": grad_x.tensor, "shift": alpha})
    grad_x.assert_untouched()


@pytest.mark.gpu
def test_parameter_on_another_device(device):
    inputs = make_inputs(torch.ones(3, 8, device=device))
    with pytest.raises(ValueError, match="alpha must be on cuda:0, got cpu"):
        product(**inputs | {"alpha": torch.ones(1)})


@pytest.mark.native
def test_float64_has_no_kernel(device):
    inputs = make_inputs(torch.randn(3, 8, device=device).double())
    with pytest.raises(RuntimeError, match="no kernel takes float64"):
        product(**inputs)
    with hopkern.backend("auto"):
        torch.testing.assert_close(product(**inputs), formula(**inputs))
