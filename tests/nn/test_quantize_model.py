import copy
import math

import pytest
import safetensors.torch
import torch
from torch import nn

import hopkern
from checks import relative_error
from hopkern.nn import FP8Linear
from ops.fp8_linear.oracle import SCHEMES, fp32_quotient, same_bits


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
