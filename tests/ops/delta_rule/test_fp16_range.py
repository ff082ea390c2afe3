"""fp16 inputs whose intermediate values lie outside fp16's range."""

import pytest
import torch

from ops.delta_rule.cases import (
    BOUNDS,
    differentiate,
    errors_against,
    exact_results,
    make_call,
    ours,
    random_weights,
)

pytestmark = pytest.mark.native

shapes = pytest.mark.parametrize(
    "shape",
    [
        {"tokens": 3},
        {"tokens": 330},
        {"tokens": 150, "offsets": [2, 70, 70, 140], "group": 2, "key_dim": 72, "value_dim": 136},
    ],
    ids=["decoded", "split", "packed"],
)


def half_call(device, shape, **options):
    call = make_call(device, dtype=torch.float16, **shape, **options)
    call["beta"] = call["beta"].float()
    return call, list(random_weights(call))


def assert_right(call, weights, beyond_fp16=()):
    """Results `beyond_fp16` cannot be held in their dtype, and must not harm the others."""
    found = differentiate(ours, call, weights)
    for name in beyond_fp16:
        del found[name]
    errors = errors_against(found, *exact_results(call, weights))
    assert all(errors[name] <= BOUNDS[name] for name in errors), errors


@shapes
@pytest.mark.parametrize("size", [0, 1e-5, 1e-3])
def test_zero_and_tiny_queries_and_keys(device, shape, size):
    call, weights = half_call(device, shape)
    call["k"][:, 2::7] *= size
    call["q"][:, 2::5] *= size
    call["v"][:, 2::7] = 100
    assert_right(call, [w * 0.01 for w in weights])


@shapes
def test_zero_queries_and_keys_beside_large_gradients(device, shape):
    call, weights = half_call(device, shape, scale=1.0)
    call["k"][:, 2::7] = call["q"][:, 2::5] = 0
    assert_right(call, [w * 500 for w in weights], beyond_fp16="qk")


@shapes
def test_large_queries_and_keys(device, shape):
    call, weights = half_call(device, shape)
    assert_right(call | {name: call[name] * 300 for name in "qk"}, weights)


@shapes
@pytest.mark.parametrize("size", [1e5, 1e12])
@pytest.mark.parametrize("normalize_qk", [False, True])
def test_a_large_initial_state(device, shape, size, normalize_qk):
    call, weights = half_call(device, shape, scale=1e3 / size, normalize_qk=normalize_qk)
    call["initial_state"] *= size
    weights = [weights[0] * 0.01, weights[1] * (10 / size)]
    assert_right(call, weights, beyond_fp16="v" if size > 1e5 else "")


@shapes
def test_value_columns_of_different_sizes(device, shape):
    call, weights = half_call(device, shape, scale=0.01)
    call["initial_state"][..., 64:128] *= 1e5
    for w in weights:
        w[..., 64:128] *= 1e-4
    assert_right(call, weights)


def test_a_state_that_grows(device):
    """Each key adds a tenth of its value to one row of the state, and erases only a hundredth."""
    call, weights = half_call(device, {"tokens": 330}, normalize_qk=False, scale=0.01, decay=0.0)
    call["k"] = call["k"] * 0.03 + 0.1 * torch.eye(128, device=device)[0].half()
    call["v"] = call["v"] * 3000 + 40000
    assert ours(**call)[1].max() > 2e5
    assert_right(call, [weights[0] * 0.1, weights[1] * 1e-3])


def test_errors_of_twice_the_largest_value(device):
    call, weights = half_call(device, {"tokens": 130}, decay=0.0)
    call["k"][:, 1::2] = call["k"][:, ::2]
    call["v"][:, ::2], call["v"][:, 1::2] = 60000, -60000
    call["beta"].fill_(1)
    assert_right(call, [w * 1e-2 for w in weights])


@shapes
@pytest.mark.parametrize(("size", "beyond_fp16"), [(1e5, ""), (1e9, "kv")])
def test_a_large_gradient_of_the_final_state(device, shape, size, beyond_fp16):
    call, weights = half_call(device, shape)
    call["beta"] /= 16
    call["v"] /= 16
    call["initial_state"] /= 16
    assert_right(call, [weights[0], torch.randn_like(weights[1]) * size], beyond_fp16)


@shapes
def test_tiny_gradients(device, shape):
    call, weights = half_call(device, shape)
    assert_right(call, [w * 1e-6 for w in weights], beyond_fp16="qkv")
