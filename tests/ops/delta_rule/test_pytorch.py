"""Autograd, autocast, checkpoints and the compiler."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import hopkern
from ops.delta_rule.cases import assert_same_bits, differentiate, make_call, ours, random_weights
from ops.delta_rule.oracle import INPUTS


def small_call(device, tokens=70, **options):
    return make_call(device, tokens, group=2, key_dim=32, value_dim=16, fused_gates=True, **options)


def assert_same_as_plain(call, function):
    weights = random_weights(call)
    assert_same_bits(differentiate(function, call, weights), differentiate(ours, call, weights))


def test_backward_runs_twice_and_keeps_its_inputs(device):
    call = small_call(device)
    leaves = [call[name].requires_grad_() for name in INPUTS]
    weights = random_weights(call)
    before = [x.detach().clone() for x in (*leaves, *weights)]
    results = ours(**call)
    first, second = (torch.autograd.grad(results, leaves, weights, retain_graph=True) for _ in "12")
    assert all(map(torch.equal, (*first, *leaves, *weights), (*second, *before)))


def test_the_output_alone_and_one_input_for_both_q_and_k(device):
    call = small_call(device)
    weights = (random_weights(call)[0], None)
    apart = differentiate(ours, {**call, "k": call["q"]}, weights)
    q = call["q"].requires_grad_()
    hopkern.gated_delta_rule(**{**call, "k": q}).backward(weights[0])
    assert torch.equal(q.grad, apart["q"] + apart["k"])


def test_a_second_derivative_is_refused(device):
    call = small_call(device)
    v = call["v"].requires_grad_()
    (grad,) = torch.autograd.grad(ours(**call)[0].square().sum(), v, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        grad.sum().backward()


def test_checkpointing(device):
    assert_same_as_plain(small_call(device), lambda **c: checkpoint(ours, use_reentrant=False, **c))


def test_autocast_narrows_only_q_k_and_v(device):
    def mixed(q, **call):
        with torch.autocast(device.type, torch.bfloat16):
            return ours(q=q.float(), **call)

    assert_same_as_plain(small_call(device), mixed)


def test_inference_mode_and_other_defaults(device):
    call = small_call(device, 2)
    expected = ours(**call)
    torch.set_default_dtype(torch.float16)
    try:
        with torch.inference_mode(), torch.device("meta"):
            found = ours(**call)
            pool = {"initial_state": call["initial_state"].clone()}
            pooled = ours(**{**call, **pool}, state_indices=torch.tensor([0], device=device))
    finally:
        torch.set_default_dtype(torch.float32)
    assert all(map(torch.equal, (*found, *pooled), 2 * expected))


def test_a_16_bit_state_is_widened(device):
    call = small_call(device)
    narrow = call.pop("initial_state").bfloat16()
    found, expected = (ours(**call, initial_state=x) for x in (narrow, narrow.float()))
    assert all(map(torch.equal, found, expected))


def test_compiles_once_for_all_lengths(device):
    torch.compiler.reset()
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True, dynamic=True)
    assert_same_as_plain(small_call(device, 70, offsets=[0, 9, 30, 70]), compiled)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_as_plain(small_call(device, 90, offsets=[0, 1, 2, 3, 4, 80]), compiled)


def test_a_compiled_call_updates_the_pool(device):
    torch.compiler.reset()
    call = {**small_call(device, 1, batch=2), "state_indices": torch.tensor([1, 0], device=device)}
    pool = call["initial_state"].clone()
    out, _ = torch.compile(ours, backend="aot_eager", fullgraph=True)(
        **{**call, "initial_state": pool}
    )
    assert all(map(torch.equal, (out, pool), ours(**call)))


@pytest.mark.parametrize("return_state", [False, True])
def test_the_operators_pass_opcheck(return_state):
    call = small_call("cpu", 5, state_v_first=True)
    options = (None, None, True, True, False, True)
    inputs = [call[name] for name in INPUTS]
    leaves = [x.clone().requires_grad_() for x in inputs]
    with hopkern.backend("reference"):
        torch.library.opcheck(torch.ops.hopkern.gated_delta_rule, (*leaves, *options, return_state))
        torch.library.opcheck(
            torch.ops.hopkern.gated_delta_rule_decode, (torch.tensor([0]), *inputs, *options, False)
        )
