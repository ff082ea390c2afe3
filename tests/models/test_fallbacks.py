"""What a fused layer must not hide: the user's changes, the stock errors, and that it is unused."""

import copy
import warnings

import pytest
import torch
from peft import IA3Config, get_peft_model
from torch import nn
from torch.autograd import forward_ad
from torch.nn.modules.module import register_module_forward_hook
from torch.nn.utils import parametrize, prune

import hopkern
from checks import assert_accurate
from models.tiny_qwen import assert_same, patched_copy, qwen, step, tokens, trainable

pytestmark = pytest.mark.usefixtures("plain_pytorch_rule")


def layers(model):
    return model.get_base_model().model.layers


def double(module, inputs, out):
    return 2 * out


IA3 = {"target_modules": ["up_proj"], "feedforward_modules": []}
CHANGES = {
    "mlp.act_fn is a Tanh": lambda layer: setattr(layer.mlp, "act_fn", nn.Tanh()),
    "mlp.act_fn has hooks": lambda layer: layer.mlp.act_fn.register_forward_hook(double),
    "input_layernorm is a Identity": lambda layer: setattr(layer, "input_layernorm", nn.Identity()),
    "linear_attn.norm has hooks": lambda layer: prune.l1_unstructured(
        layer.linear_attn.norm, "weight", 0.5
    ),
    "linear_attn is a Parametrized": lambda layer: parametrize.register_parametrization(
        layer.linear_attn, "A_log", nn.Tanh()
    ),
    "linear_attn.conv1d is a Parametrized": lambda layer: parametrize.register_parametrization(
        layer.linear_attn.conv1d, "weight", nn.ReLU()
    ),
    "mlp.act_fn has a forward pass": lambda layer: setattr(layer.mlp.act_fn, "forward", torch.sin),
}


def fallbacks(run):
    with warnings.catch_warnings(record=True) as caught, hopkern.backend("reference"):
        warnings.simplefilter("always")
        result = run()
    return result, [str(x.message) for x in caught if x.category is hopkern.FallbackWarning]


@pytest.mark.usefixtures("_fuse_fp32")
@pytest.mark.parametrize("cause", CHANGES)
def test_a_change_keeps_its_effect_and_is_named_once(cause):
    model, ids = trainable(), tokens(1, 12)
    model.gradient_checkpointing_enable()
    ours = patched_copy(model)
    for each in (model, ours):
        for layer in layers(each)[::2]:
            CHANGES[cause](layer)
    found, messages = fallbacks(lambda: [step(ours, input_ids=ids, labels=ids) for _ in range(2)])
    assert_same(found[0], step(model, input_ids=ids, labels=ids))
    (message,) = messages
    assert f"fused layer of base_model.model.model.layers.0 is not in use, because {cause}" in (
        message
    )


@pytest.mark.usefixtures("_fuse_fp32")
def test_global_hooks_keep_their_effect():
    model, ids = trainable(), tokens(1, 12)
    ours = patched_copy(model)
    with register_module_forward_hook(lambda m, _, out: 2 * out if type(m) is nn.Linear else None):
        found, messages = fallbacks(lambda: step(ours, input_ids=ids, labels=ids))
        assert_same(found, step(model, input_ids=ids, labels=ids))
    assert len(messages) == 1
    assert "global module hook" in messages[0]


def test_a_model_that_fuses_and_generates_warns_of_nothing():
    model, ids = trainable(torch.bfloat16), tokens(1, 12)
    report, messages = fallbacks(lambda: hopkern.patch(model))
    messages += fallbacks(lambda: step(model, input_ids=ids, labels=ids))[1]
    messages += fallbacks(lambda: model.eval().generate(ids, max_new_tokens=2))[1]
    assert not messages
    assert str(report).splitlines() == [
        "fused loss: 1 module",
        "attention and packed documents: 1 module",
        "fused layer: 3 modules",
        "gated delta rule: 2 modules",
    ]


@pytest.mark.parametrize(
    ("build", "cause", "count"),
    [
        (lambda: trainable(), "the model is not bf16 or fp16", 4),
        (lambda: trainable(torch.bfloat16, use_dora=True).requires_grad_(), "has DoRA beside", 3),
        (lambda: get_peft_model(qwen().bfloat16(), IA3Config(**IA3)), "up_proj is a Linear", 3),
        (lambda: trainable(torch.bfloat16, {"attn_implementation": "eager"}), 'is "eager"', 1),
        (lambda: trainable(torch.bfloat16, {"head_dim": 32}), "has a rotary part", 1),
    ],
)
def test_the_report_and_the_warning_agree(fused, build, cause, count):
    model, ids = build(), tokens(1, 12)
    report = hopkern.patch(model)
    assert [cause in each for each in report.fallbacks.values()] == [True] * count
    (message,) = fallbacks(lambda: step(model.train(), input_ids=ids, labels=ids))[1]
    assert cause in message
    assert list(report.changes.values()).count("fused layer") == fused.count("Mlp")


def test_the_warning_as_an_error_is_raised_every_time():
    model, ids = patched_copy(trainable()), tokens(1, 4)
    with warnings.catch_warnings(action="error", category=hopkern.FallbackWarning):
        for _ in range(2):
            with pytest.raises(hopkern.FallbackWarning, match="is not bf16 or fp16"):
                model(ids, labels=ids)


@pytest.mark.parametrize(
    "checkpoint",
    [None, {"use_reentrant": False}, {"use_reentrant": False, "debug": False}],
    ids=str,
)
def test_a_parameter_that_changes_before_the_backward_pass(checkpoint):
    model, ids = patched_copy(trainable(torch.bfloat16)), tokens(1, 4)
    if checkpoint:
        model.gradient_checkpointing_enable(checkpoint)
    parts = ["0.linear_attn.in_proj_z.lora_B", "0.linear_attn.A_log", "0.linear_attn.conv1d"]
    parts += ["1.self_attn.k_norm", "1.self_attn.o_proj.base_layer", "2.mlp.up_proj.lora_A"]
    for part in (*parts, "lm_head"):
        loss = model(ids, labels=ids).loss
        with torch.no_grad():
            next(p for name, p in model.named_parameters() if part in name).mul_(1.5)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@pytest.mark.parametrize("through", ["the layers", "the loss"])
def test_second_derivatives_are_refused(through):
    model, ids = patched_copy(trainable(torch.bfloat16)), tokens(1, 4)
    head = model.get_base_model().lm_head.weight.requires_grad_()
    adapter = layers(model)[2].mlp.up_proj.lora_A["default"].weight
    result = model(ids, labels=ids)
    out, leaf = (result.loss, head) if through == "the loss" else (result.logits.sum(), adapter)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        torch.autograd.grad(out, leaf, create_graph=True)


@pytest.mark.usefixtures("_fuse_fp32")
@pytest.mark.parametrize("dual", ["inputs_embeds", "lm_head.weight", "model.rotary_emb.inv_freq"])
def test_tangents_are_right_or_refused(dual):
    model = qwen(num_hidden_layers=1, layer_types=["full_attention"]).requires_grad_(False).train()
    ours, ids = patched_copy(model), tokens(1, 4)
    tensors = dict(model.named_buffers()) | model.state_dict()
    tensors["inputs_embeds"] = torch.randn(1, 4, 64)
    direction = torch.randn_like(tensors[dual])

    def tangent(model):
        with forward_ad.dual_level(), nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
            given = {"inputs_embeds": tensors["inputs_embeds"]}
            given[dual] = forward_ad.make_dual(tensors[dual], direction)
            inputs = {"inputs_embeds": given.pop("inputs_embeds"), "labels": ids}
            loss = torch.func.functional_call(model, given, (), inputs).loss
            return forward_ad.unpack_dual(loss).tangent

    try:
        found = tangent(ours)
    except NotImplementedError as error:
        assert "forward mode AD" in str(error)  # noqa: PT017
    else:
        torch.testing.assert_close(found, tangent(model), rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("patches_first", [False, True])
def test_a_quantized_model_infers_in_fp8(fused, patches_first):
    model, ids = qwen().bfloat16(), tokens(1, 12)
    ours = patched_copy(model) if patches_first else copy.deepcopy(model)
    for each in (model, ours):
        hopkern.quantize(each)
    assert not hopkern.patch(ours).fallbacks
    with torch.no_grad():
        logits, messages = fallbacks(lambda: ours(ids, use_cache=False).logits)
        assert_accurate(logits, model(ids).logits, floor=0.1)  # A rounding may move an FP8 code.
    assert not messages
    assert not fused
    assert ours.generate(ids, max_new_tokens=2).shape == (1, 14)
