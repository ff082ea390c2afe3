"""Gradients that cancellation has left far smaller than their terms, which set their bounds."""

import pytest
import torch

from ops.delta_rule import oracle
from ops.delta_rule.cases import (
    assert_matches_oracle,
    differentiate,
    exact_results,
    make_call,
    ours,
    random_weights,
)


def test_terms_of_random_signs_are_as_large_as_their_sums():
    """So the measure is no looser on ordinary inputs than the sum's own norm."""
    sizes = {"heads": 64, "key_dim": 64, "value_dim": 8, "offsets": [1, 5, 11]}
    call = make_call("cpu", 12, fused_gates=True, dtype=torch.float32, **sizes)
    exact, terms = exact_results(call, random_weights(call))
    assert terms.keys() == {"g", "beta", "a_log", "dt_bias", "initial_state"}
    for name, size in terms.items():
        assert 0.3 < size / exact[name].norm() < 1.3, name


def cancelling_weights(call, name):
    """Weights under which each element of the gradient by `name` is a hundredth of the usual."""
    draws = [random_weights(call) for _ in range(call[name].numel() + 1)]
    exact = [differentiate(oracle.gated_delta_rule, call, w, torch.float64)[name] for w in draws]
    first, *others = (x.flatten() for x in exact)
    factors = [1, *torch.linalg.solve(torch.stack(others, 1), -0.99 * first).tolist()]
    mixed = [sum(f * w[i].float() for f, w in zip(factors, draws, strict=True)) for i in (0, 1)]
    return mixed[0].to(call["v"].dtype), mixed[1]


@pytest.mark.parametrize("name", ["a_log", "dt_bias"])
@pytest.mark.parametrize(
    "shape",
    [
        {"tokens": 6},
        {"tokens": 150, "batch": 2, "group": 2, "dtype": torch.float16},
        {"tokens": 200, "offsets": [3, 140, 140, 190], "group": 3},
    ],
    ids=["short", "batch", "packed"],
)
def test_the_gate_parameters_of_few_heads(device, shape, name):
    call = make_call(device, key_dim=64, value_dim=40, fused_gates=True, **shape)
    assert_matches_oracle(call, cancelling_weights(call, name))


@pytest.mark.parametrize("name", ["g", "beta"])
def test_the_gates_of_few_tokens(device, name):
    call = make_call(device, 2, heads=2, decay=0.05)
    assert_matches_oracle(call, cancelling_weights(call, name))


@pytest.mark.parametrize("decay", [0, 20])
def test_few_tokens_under_any_decay(device, decay):
    assert_matches_oracle(make_call(device, 60, decay=decay))


@pytest.mark.parametrize("scored", [0, 20], ids=["state", "last outputs"])
@pytest.mark.parametrize("offsets", [None, [5, 400, 400, 1000]], ids=["dense", "packed"])
def test_an_initial_state_that_the_keys_wear_down(device, offsets, scored):
    call = make_call(device, 1000, key_dim=16, value_dim=40, decay=0.0, offsets=offsets)
    grad_out, grad_state = random_weights(call)
    grad_out[:, : 1000 - scored] = 0
    if offsets is not None:
        grad_state[1] = 0  # The empty sequence's would hide the others.
    assert_matches_oracle(call, (grad_out, grad_state))


@pytest.mark.parametrize("heads", [1, 4])
@pytest.mark.parametrize(("tokens", "scored"), [(40, 29), (150, 64), (150, 65), (150, 120)])
def test_tokens_after_the_last_scored_one_get_exact_zeros(device, tokens, scored, heads):
    call = make_call(device, tokens, heads=heads, value_dim=40, fused_gates=True)
    grad_out, grad_state = random_weights(call)
    grad_out[:, scored:] = 0
    weights = grad_out, torch.zeros_like(grad_state)
    assert_matches_oracle(call, weights)
    found = differentiate(ours, call, weights)
    assert [name for name in oracle.INPUTS[:5] if found[name][:, scored:].any()] == []
