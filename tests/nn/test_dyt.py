import pickle

import pytest
import torch

from checks import assert_accurate
from hopkern.nn import Derf, DyT
from ops.dyt.oracle import formula, make_inputs


@pytest.mark.parametrize("kind", [DyT, Derf])
@pytest.mark.parametrize("channels_last", [True, False])
@pytest.mark.parametrize("bias", [True, False])
def test_loads_a_checkpoint_and_computes_the_formula(device, kind, channels_last, bias):
    x = torch.randn(2, 8, 3, 16, device=device, dtype=torch.bfloat16)
    checkpoint = make_inputs(x, bias=bias, erf=kind is Derf, channels_last=channels_last)
    del checkpoint["x"]
    module = kind(len(checkpoint["weight"]), channels_last, bias=bias, device=device)
    module.load_state_dict(checkpoint)
    out = pickle.loads(pickle.dumps(module))(x)
    assert out.dtype == x.dtype
    assert_accurate(out, formula(x.double(), **checkpoint, channels_last=channels_last))


def test_shape_of_several_dimensions(device):
    module = DyT((3, 5), device=device)
    torch.nn.init.normal_(module.weight)
    x = torch.randn(4, 3, 5, device=device)
    assert_accurate(module(x), module.weight * (0.5 * x.double()).tanh())
    module(x).sum().backward()
    assert_accurate(module.weight.grad, (0.5 * x.double()).tanh().sum(0))
    with pytest.raises(ValueError, match=r"x must have shape \[..., 3, 5\], got \[4, 5, 3\]"):
        module(x.mT)


def test_initial_values_also_after_meta():
    expected = {"alpha": [0.25], "weight": [1, 1], "bias": [0, 0], "shift": [-1]}
    late = Derf(2, True, 0.25, -1, device="meta").to_empty(device="cpu")
    late.reset_parameters()
    for module in (Derf(2, True, 0.25, -1), late):
        assert {name: value.tolist() for name, value in module.state_dict().items()} == expected


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((8.0,), TypeError, "normalized_shape must be an int or ints, got 8.0"),
        ((-1,), ValueError, "normalized_shape must hold sizes of 0 or more, got -1"),
        (((),), ValueError, "normalized_shape must hold sizes"),
        (((2, 3), False), ValueError, "normalized_shape must be one size if channels come first"),
        ((8, 1e-5), TypeError, "channels_last must be a bool, got 1e-05"),  # LayerNorm's eps
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        DyT(*arguments)
