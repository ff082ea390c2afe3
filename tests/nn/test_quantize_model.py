import copy
import math
from unittest import mock

import pytest
import safetensors.torch
import timm
import torch
import transformers as tf
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.nn.utils import prune
from torch.utils._pytree import tree_leaves

import hopkern
from checks import relative_error
from hopkern.nn import FP8Linear, _quantize
from hopkern.ops.linear.operators import fp8_linear
from models.tiny_qwen import qwen
from ops.linear.oracle import SCHEMES, fp32_quotient, same_bits


def mlp(device="cpu"):
    layers = nn.Linear(32, 160), nn.Dropout(), nn.LayerNorm(160), nn.Linear(160, 15, bias=False)
    return nn.Sequential(*layers).to(device, torch.bfloat16)


def batch(device="cpu"):
    return torch.randn(6, 32, device=device).bfloat16()


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("static", [False, True])
def test_saves_and_reloads_with_the_same_bits(device, tmp_path, scheme, static):
    model, x = mlp(device).eval(), batch(device)
    original = model(x)
    assert hopkern.quantize(model, scheme=scheme, calibration=[x] if static else None) == ["0", "3"]
    assert relative_error(model(x), original) < 0.08
    safetensors.torch.save_model(model, tmp_path / "model.safetensors")

    fresh = mlp(device).eval()
    hopkern.quantize(fresh)
    safetensors.torch.load_model(fresh, tmp_path / "model.safetensors")
    saved, loaded = model.state_dict(), fresh.state_dict()
    assert saved.keys() == loaded.keys()
    assert all(same_bits(saved[key], loaded[key]) for key in saved)
    assert same_bits(fresh(x), model(x))


def test_calibration_takes_the_largest_input_of_all_batches_in_eval_mode():
    model, batches = mlp(), [batch(), batch() * 3, batch()]
    hidden = copy.deepcopy(model).eval()[:3](torch.cat(batches))
    hopkern.quantize(model, calibration=iter([batches[0], (batches[1],), {"input": batches[2]}]))
    for layer, x in ((model[0], torch.cat(batches)), (model[3], hidden)):
        assert layer.input_scale == fp32_quotient(x.abs().max(), torch.tensor(448.0))
    assert all(module.training for module in model.modules())


def test_layer_that_saw_only_zeros_stays_dynamic():
    model = mlp()
    hopkern.quantize(model, calibration=[batch() * 0])
    assert model[0].input_scale is None
    assert model[3].input_scale > 0


def test_skipped_tied_and_shared_layers():
    shared = nn.Linear(8, 8)
    model = nn.ModuleDict(
        {
            "embedding": nn.Embedding(10, 8),
            "head": nn.Linear(8, 10),
            "twice": nn.Sequential(shared, shared),
            "router": nn.Sequential(nn.Linear(8, 2)),
            "attention": nn.MultiheadAttention(8, 2),
        }
    )
    model["head"].weight = model["embedding"].weight
    assert hopkern.quantize(model, skip="rout*") == ["twice.0", "twice.1"]
    assert isinstance(model["twice"][0], FP8Linear)
    assert model["twice"][0] is model["twice"][1]
    assert model["head"].weight is model["embedding"].weight


def test_pytorch_encoder_calls_the_new_layers(device):
    layer = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)
    model = nn.TransformerEncoder(layer, 1).to(device, torch.bfloat16).eval()
    x = batch(device)[None]
    padding = torch.arange(6, device=device)[None] > 3
    expected = model(x, src_key_padding_mask=padding)
    hopkern.quantize(model)
    with torch.no_grad():
        assert 0 < relative_error(model(x, src_key_padding_mask=padding), expected) < 0.05


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"scheme": "token"}, ValueError, "scheme must be"),
        ({"skip": ["0", "lm_head"]}, ValueError, "must match a module's name, got 'lm_head'"),
        ({"skip": "*"}, ValueError, "neither skipped nor tied"),
        ({"calibration": []}, ValueError, "calibration must have a batch"),
        ({"calibration": torch.ones(2, 32)}, TypeError, "got one batch"),
        ({"calibration": [torch.full((1, 32), math.inf).bfloat16()]}, ValueError, "finite input"),
        ({"calibration": [torch.ones(1, 5).bfloat16()]}, RuntimeError, "shapes"),
    ],
)
def test_an_error_leaves_the_model_as_it_was(options, error, message):
    model = mlp()
    modules = list(model.modules())
    with pytest.raises(error, match=message):
        hopkern.quantize(model, **options)
    assert list(model.modules()) == modules
    assert all(module.training and not module._forward_pre_hooks for module in modules)


def test_needs_a_model_that_holds_layers():
    with pytest.raises(ValueError, match="from_linear"):
        hopkern.quantize(nn.Linear(2, 2))
    with pytest.raises(TypeError, match=r"model must be an nn\.Module"):
        hopkern.quantize("model")


def test_the_report_says_what_was_left_and_why():
    parametrized = nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))
    model = nn.ModuleDict(
        {
            "plain": nn.Linear(4, 16),
            "router": nn.Linear(4, 4),
            "parametrized": parametrized,
            "wide": nn.Linear(4, 4, dtype=torch.float64),
            "attention": nn.MultiheadAttention(4, 2),
            "embedding": nn.Embedding(3, 4),
            "head": nn.Linear(4, 3),
        }
    )
    model["head"].weight = model["embedding"].weight
    report = hopkern.quantize(model, skip="router")
    assert report == ["plain"]
    assert report.left == {
        "router": "is in skip",
        "parametrized": "is parametrized",
        "parametrized.parametrizations.weight": "is not an nn.Linear",
        "wide": "has a weight that is not a bf16, fp16 or fp32 matrix",
        "attention": "is not an nn.Linear",
        "attention.out_proj": "is a subclass of nn.Linear",
        "embedding": "is not an nn.Linear",
        "head": "is tied to another module",
    }
    assert report.share == 64 / 192
    assert "FP8: plain, 33.3% of the weights\nleft, since it is in skip: router" in str(report)


def test_hooks_stay_and_can_be_removed():
    model, x = mlp().eval(), batch()
    layer = model[3]
    handles = [
        layer.register_forward_pre_hook(lambda _, args: args[0] * 0),
        layer.register_forward_hook(lambda module, _, y: y + 1 if module is layer else y),
    ]
    hopkern.quantize(model)
    assert (model(x) == 1).all()
    for handle in handles:
        handle.remove()
    assert model(x).std() > 0.1


@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
@pytest.mark.parametrize("whole_model", [False, True])
@pytest.mark.parametrize(
    "wrap",
    [
        nn.utils.weight_norm,
        nn.utils.spectral_norm,
        lambda layer: prune.l1_unstructured(prune.l1_unstructured(layer, "weight", 0.5), "bias", 8),
        lambda layer: prune.l1_unstructured(nn.utils.weight_norm(layer), "weight_v", 0.1),
    ],
    ids=["weight_norm", "spectral_norm", "pruned", "both"],
)
@torch.no_grad()
def test_a_weight_that_a_hook_computes_is_not_stale(wrap, whole_model):
    trained, model = (nn.Sequential(wrap(nn.Linear(32, 16))).eval() for _ in range(2))
    model.load_state_dict(trained.state_dict())
    x = torch.randn(8, 32)
    if whole_model:
        hopkern.quantize(model)
    else:
        model = FP8Linear.from_linear(model[0])
    trained(x)  # With two hooks, stock's first call is one step behind.
    assert relative_error(model(x), trained(x)) < 0.06


def test_a_failure_at_the_last_layer_changes_none(monkeypatch):
    def fail_on_the_last(weight, scheme):
        if len(weight) == 15:
            raise torch.OutOfMemoryError
        return quantize_weight(weight, scheme)

    model, quantize_weight = mlp(), _quantize.quantize_weight
    monkeypatch.setattr(_quantize, "quantize_weight", fail_on_the_last)
    with pytest.raises(torch.OutOfMemoryError):
        hopkern.quantize(model)
    assert type(model[0]) is nn.Linear
    assert model[0].bias.requires_grad


def test_a_model_on_the_meta_device_takes_a_checkpoint():
    model, empty, x = mlp().eval(), mlp("meta").eval(), batch()
    hopkern.quantize(model, scheme="block")
    hopkern.quantize(empty)
    assert empty.load_state_dict({}, strict=False).missing_keys[:2] == ["0.bias", "0.weight"]
    empty.load_state_dict(model.state_dict(), assign=True)
    assert not any(parameter.is_meta for parameter in empty.parameters())
    assert same_bits(empty(x), model(x))


@pytest.mark.parametrize("first", [False, True])
def test_accelerates_device_hooks_call_the_fp8_layer(first):
    hooks = pytest.importorskip("accelerate.hooks")
    model, x = mlp().eval(), batch()
    plain = copy.deepcopy(model)
    steps = [
        lambda: hooks.attach_align_device_hook(model, execution_device="cpu"),
        lambda: hopkern.quantize(model, calibration=[x * 2]),
    ]
    for step in steps[:: 1 if first else -1]:
        step()
    hopkern.quantize(plain, calibration=[x * 2])
    assert same_bits(model(x), plain(x))


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.usefixtures("plain_pytorch_rule")
@torch.no_grad()
def test_patch_and_quantize_in_either_order(device, order, lora):
    model, ids = qwen().to(device, torch.bfloat16), torch.randint(90, (1, 16)).to(device)
    if lora:
        config = LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
        model = get_peft_model(model, config).eval()
    stock = model(ids, labels=ids)
    calls = []

    def quantize(model):
        for name in hopkern.quantize(model, calibration=[ids]):
            assert model.get_submodule(name).input_scale is not None
            calls.append(model.get_submodule(name).weight_codes)

    for step in (hopkern.patch, quantize)[::order]:
        step(model)
    with mock.patch.object(fp8_linear, "_entry", wraps=fp8_linear._entry) as entry:
        uncached = model(ids, labels=ids, use_cache=False)
    given = tree_leaves([call.args[1] for call in entry.call_args_list])
    assert set(map(id, calls)) <= set(map(id, given))
    for found in (uncached, model(ids, labels=ids)):  # With a cache, decoding's products run.
        assert relative_error(found.logits, stock.logits) < 0.3
        assert relative_error(found.loss, stock.loss) < 0.05


@pytest.mark.parametrize("family", ["t5", "wavlm", "eva"])
@torch.no_grad()
def test_models_that_read_their_layers_weights_compile(family):
    if family == "t5":
        config = tf.T5Config(vocab_size=40, d_model=32, d_ff=64, d_kv=16, num_layers=1, num_heads=2)
        model, x = tf.T5EncoderModel(config).encoder.block[0].layer[1], torch.randn(2, 8, 32)
    elif family == "wavlm":
        model = tf.models.wavlm.modeling_wavlm.WavLMAttention(32, 2)
        x = torch.randn(2, 8, 32)
    else:
        model, x = timm.models.eva.EvaAttention(32, 2, scale_norm=False), torch.randn(2, 8, 32)
    stock = model.eval()(x)[0]
    hopkern.quantize(model)
    found = torch.compile(model, backend="aot_eager", fullgraph=True)(x)[0]
    assert relative_error(found, model(x)[0]) < 1e-3
    assert relative_error(found, stock) < 0.1
