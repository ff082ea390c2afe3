"""fla's two entry points."""

import inspect

import pytest
import torch

from checks import relative_error
from hopkern.compat.fla import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule
from ops.delta_rule import oracle
from ops.delta_rule.cases import assert_matches_oracle, make_call, ours

ENTRIES = pytest.mark.parametrize(
    "entry", [chunk_gated_delta_rule, fused_recurrent_gated_delta_rule]
)


def tokens_of(device, tokens=70):
    call = make_call(
        device, tokens, heads=2, key_dim=32, value_dim=16, decay=0.05, normalize_qk=False
    )
    return {name: call[name] for name in ("q", "k", "v", "g", "beta")}, call["initial_state"]


@ENTRIES
def test_every_option_under_its_fla_name(device, entry):
    def through_fla(a_log, normalize_qk, sigmoid_beta, **call):
        return entry(
            **call,
            A_log=a_log,
            use_gate_in_kernel=True,
            use_qk_l2norm_in_kernel=normalize_qk,
            use_beta_sigmoid_in_kernel=sigmoid_beta,
            output_final_state=True,
        )

    options = {"scale": 0.3, "allow_neg_eigval": True, "state_v_first": True, "fused_gates": True}
    call = make_call(device, 90, group=2, value_dim=64, offsets=[0, 20, 90], **options)
    assert_matches_oracle(call, function=through_fla)


def test_positional_order(device):
    tokens, state = tokens_of(device)
    q, k, v, g, beta = tokens.values()
    expected = ours(**tokens, scale=0.5, initial_state=state, normalize_qk=True)
    for found in (
        chunk_gated_delta_rule(q, k, v, g, beta, 0.5, state, True, True),
        fused_recurrent_gated_delta_rule(q, k, v, g, None, None, beta, 0.5, state, True, True),
    ):
        assert all(map(torch.equal, found, expected))


@ENTRIES
def test_keywords_without_effect_are_ignored(device, entry):
    tokens, _ = tokens_of(device)
    unused = {"A_log": torch.ones(2), "head_first": False, "use_graph": True, "chunk_size": 32}
    out, state = entry(**tokens, **unused)
    assert state is None
    assert torch.equal(out, ours(**tokens)[0])


@ENTRIES
@pytest.mark.parametrize("name", ["use_qk_l2norm", "offsets", "use_cache"])
def test_other_keywords_are_refused(entry, name):
    with pytest.raises(TypeError, match=f"{name} is not a keyword"):
        entry(**tokens_of("cpu")[0], **{name: True})


def test_the_recurrent_entry_needs_no_gates(device):
    tokens, _ = tokens_of(device, 3)
    g, beta = tokens.pop("g"), tokens.pop("beta")
    out, _ = fused_recurrent_gated_delta_rule(**tokens)
    assert torch.equal(out, ours(**tokens, g=g * 0, beta=beta * 0 + 1)[0])


@ENTRIES
@pytest.mark.parametrize(
    "dtypes", ["float float bfloat16", "half half float", "bfloat16 half half"]
)
def test_mixed_dtypes(device, entry, dtypes):
    call = make_call(device, 70, dtype=torch.float32)
    for name, dtype in zip("qkv", dtypes.split(), strict=True):
        call[name] = getattr(call[name], dtype)().requires_grad_()
    del call["normalize_qk"]
    exact = oracle.gated_delta_rule(**{n: x.double() for n, x in call.items()}, normalize_qk=True)
    found = entry(**call, output_final_state=True, use_qk_l2norm_in_kernel=True)
    assert found[0].dtype == call["q" if entry is chunk_gated_delta_rule else "v"].dtype
    assert all(relative_error(*pair) < 6e-3 for pair in zip(found, exact, strict=True))
    gradients = (torch.autograd.grad(out.sum(), call["k"])[0] for out, _ in (found, exact))
    assert relative_error(*gradients) < 1e-2


@pytest.mark.parametrize(
    ("entry", "length"), [(fused_recurrent_gated_delta_rule, 1), (chunk_gated_delta_rule, 70)]
)
def test_a_pool(device, entry, length):
    tokens, state = tokens_of(device, length)
    pool = torch.cat([torch.zeros_like(state), state])
    indices = torch.tensor([1], device=device)
    out, _ = entry(**tokens, initial_state=pool, state_indices=indices)
    assert all(map(torch.equal, (out, pool[1:]), ours(**tokens, initial_state=state)))


@ENTRIES
@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("gk", torch.zeros(1), "gk is not supported"),
        ("gv", torch.zeros(1), "gv is not supported"),
        ("cp_context", object(), "cp_context is not supported"),
        ("head_first", True, "head_first is not supported"),
        ("return_intermediate_states", True, "return_intermediate_states is not supported"),
        ("use_gate_in_kernel", True, "A_log must be a tensor"),
        ("allow_neg_eigval", True, "allow_neg_eigval must be false"),
    ],
)
def test_options_that_would_change_the_result_raise(device, entry, name, value, message):
    with pytest.raises(ValueError, match=message):
        entry(**tokens_of(device)[0], **{name: value})


@ENTRIES
@pytest.mark.filterwarnings("ignore")
def test_the_parameters_are_flas_in_its_order(entry):
    theirs = getattr(pytest.importorskip("fla.ops.gated_delta_rule"), entry.__name__)
    *named, _ = inspect.signature(entry).parameters.values()
    for parameter, expected in zip(
        named, inspect.signature(theirs).parameters.values(), strict=False
    ):
        assert (parameter.name, parameter.default) == (expected.name, expected.default)


@pytest.mark.filterwarnings("ignore")
def test_agrees_with_flas_own_recurrence(device):
    naive = pytest.importorskip("fla.ops.gated_delta_rule.naive").naive_recurrent_gated_delta_rule
    tokens, state = tokens_of(device)
    states = {"initial_state": state, "output_final_state": True}
    found, expected = (entry(**tokens, **states) for entry in (chunk_gated_delta_rule, naive))
    assert all(relative_error(*pair) < 6e-3 for pair in zip(found, expected, strict=True))
