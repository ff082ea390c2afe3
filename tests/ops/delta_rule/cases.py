"""Inputs for the delta rule, and the comparison of every result with the oracle's."""

from functools import partial

import torch

import hopkern
from checks import relative_error
from ops.delta_rule import oracle
from ops.delta_rule.oracle import INPUTS

BOUNDS = {
    **dict.fromkeys(("out", "state"), 6e-3),
    **dict.fromkeys(("q", "k", "v", "initial_state"), 1e-2),
    **dict.fromkeys(("g", "beta", "a_log", "dt_bias"), 2e-2),
}


def make_call(
    device,
    tokens,
    *,
    batch=1,
    heads=1,
    group=1,
    key_dim=128,
    value_dim=128,
    dtype=torch.bfloat16,
    decay=1e-3,
    state=True,
    offsets=None,
    fused_gates=False,
    **options,
):
    """Keywords for `gated_delta_rule`. The decay is weak, so that a lost state shows."""
    value_heads = heads * group
    gates = (batch, tokens, value_heads)
    options = {"normalize_qk": True, **options}
    size = 1 if options["normalize_qk"] else key_dim**-0.5
    call = {
        "q": (size * torch.randn(batch, tokens, heads, key_dim)).to(dtype),
        "k": (size * torch.randn(batch, tokens, heads, key_dim)).to(dtype),
        "v": torch.randn(*gates, value_dim).to(dtype),
        "g": -torch.as_tensor(decay) * (0.5 + torch.rand(gates)),
        "beta": torch.rand(gates).to(dtype),
    }
    if fused_gates:
        call["g"], call["beta"] = torch.randn(2, *gates).to(dtype)
        call["a_log"] = torch.randn(value_heads) - 3
        call["dt_bias"] = torch.randn(value_heads) - 1
        options["sigmoid_beta"] = True
    if offsets is not None:
        call["cu_seqlens"] = torch.tensor(offsets, dtype=torch.int32)
    if state:
        sequences = batch if offsets is None else len(offsets) - 1
        sizes = (value_dim, key_dim) if options.get("state_v_first") else (key_dim, value_dim)
        call["initial_state"] = torch.randn(sequences, value_heads, *sizes)
    return {**{name: x.to(device) for name, x in call.items()}, **options}


def ours(**call):
    return hopkern.gated_delta_rule(**call, return_state=True)


def random_weights(call):
    """Gradients for the output and the final state, of about equal effect."""
    with torch.no_grad():
        out, state = ours(**call)
    # Drawn on the CPU, so that every back end gets the same numbers.
    grad_out, grad_state = (torch.randn_like(x, device="cpu").to(x.device) for x in (out, state))
    return grad_out, grad_state * call["q"].shape[3] ** -0.5


def differentiate(function, call, weights, dtype=None, probes=None):
    """The results, and under each input's name its gradient. `probes` get theirs as `grad`."""
    names = [name for name in INPUTS if call.get(name) is not None]
    leaves = {name: call[name].detach().to(dtype).requires_grad_() for name in names}
    results = function(**{**call, **leaves})
    used = [(x, w.to(x.dtype)) for x, w in zip(results, weights, strict=True) if w is not None]
    outputs, grad_outputs = zip(*used, strict=True)
    others = list(probes.values()) if probes else []
    grads = torch.autograd.grad(
        outputs, [*leaves.values(), *others], grad_outputs, materialize_grads=True
    )
    for x, grad in zip(others, grads[len(names) :], strict=True):
        x.grad = grad
    grads = grads[: len(names)]
    found = dict(zip(("out", "state", *names), (*results, *grads), strict=True))
    return {name: x.detach() for name, x in found.items()}


def exact_results(call, weights):
    """The oracle's results, and for each sum that may cancel its terms' root sum of squares."""
    probes = {}

    def probe(name, like):
        return probes.setdefault(name, torch.zeros_like(like, requires_grad=True))

    rule = partial(oracle.gated_delta_rule, probe=probe)
    exact = differentiate(rule, call, weights, torch.float64, probes)

    # The gates' terms go through the activations, which work on each element alone.
    gates = {name: call[name].detach().double() for name in INPUTS[3:7] if name in exact}
    flags = {name: call.get(name, False) for name in ("sigmoid_beta", "allow_neg_eigval")}
    gates = {name: x.expand_as(call["g"]).clone().requires_grad_() for name, x in gates.items()}
    slopes = torch.autograd.grad(sum(oracle.activate(**gates, **flags)).sum(), list(gates.values()))
    squares = {"initial_state": probes["initial_state"].grad}
    for name, slope in zip(gates, slopes, strict=True):
        squares[name] = slope**2 * probes["beta" if name == "beta" else "g"].grad
    return exact, {name: x.sum().sqrt().item() for name, x in squares.items()}


def errors_against(found, exact, terms):
    """Relative L2 errors. A sum is judged against its `terms`, where they exceed it."""
    errors = {name: relative_error(x, exact[name]) for name, x in found.items()}
    for name in errors.keys() & terms.keys():
        if terms[name] > exact[name].norm():
            difference = found[name].to(exact[name]) - exact[name]
            errors[name] = difference.norm().item() / terms[name]
    return errors


def errors_against_oracle(call, weights=None, function=ours):
    weights = weights or random_weights(call)
    return errors_against(differentiate(function, call, weights), *exact_results(call, weights))


def assert_matches_oracle(call, weights=None, bounds=BOUNDS, function=ours):
    errors = errors_against_oracle(call, weights, function)
    assert all(errors[name] <= bounds[name] for name in errors), errors


def assert_same_bits(found, expected):
    assert found.keys() == expected.keys()
    for name in expected:
        assert torch.equal(found[name], expected[name]), name
