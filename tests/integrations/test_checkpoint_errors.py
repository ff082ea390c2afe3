"""Formats that the kernels do not take are named, and the model stays as it was."""

import copy
from types import SimpleNamespace

import pytest
import safetensors.torch
import torch

import hopkern
from integrations.checkpoints import (
    FP8,
    IDS,
    as_on_a_gpu,
    compressed_scheme,
    edit_config,
    example,
    fp8_layers,
    load,
    saved_tensors,
    tiny,
    write,
)
from models.tiny_qwen import qwen


def outline(model):
    return [(type(x), sorted(vars(x)), list(x._parameters)) for x in model.modules()]


def assert_refused(model, match):
    before = outline(model)
    for move in (hopkern.patch, hopkern.quantize):
        with pytest.raises(ValueError, match=match):
            move(model)
        assert outline(model) == before


CHANNEL, TOKEN = {"strategy": "channel"}, {"strategy": "token", "dynamic": True}


@pytest.mark.parametrize(
    ("scheme", "match"),
    [
        ("W4A16", "int4 weights per group of 128"),
        ("W8A8", "int8 weights"),
        ("NVFP4", "NVFP4"),
        ("MXFP8", "MXFP8"),
        ({"weights": {"strategy": "block", "block_structure": [64, 64]}}, "64x64"),
        ({"weights": CHANNEL, "inputs": TOKEN | {"type": "int"}}, "int8 activations"),
        ({"weights": CHANNEL, "output_activations": TOKEN}, "quantized outputs"),
        ("FP8_DYNAMIC", "KV cache"),
    ],
)
def test_compressed_tensors(scheme, match):
    ct = pytest.importorskip("compressed_tensors.quantization")
    cache = {"num_bits": 8, "type": "float"} if match == "KV cache" else None
    group = ["Linear"] if isinstance(scheme, str) else compressed_scheme(**scheme)
    config = ct.QuantizationConfig(
        config_groups={scheme if isinstance(scheme, str) else "all": group}, kv_cache_scheme=cache
    )
    ct.apply_quantization_config(model := tiny(intermediate_size=256), config)
    assert_refused(model, match)


def test_torchao():
    ao = pytest.importorskip("torchao.quantization")
    for config, match in (
        (ao.Int8WeightOnlyConfig(set_inductor_config=False), "torchao's .*(Int8|Affine)"),
        (ao.Float8WeightOnlyConfig(torch.float8_e5m2, set_inductor_config=False), "e5m2"),
    ):
        ao.quantize_(model := tiny(), config)
        assert_refused(model, match)


@pytest.mark.parametrize("on_gpu", [False, True])
@pytest.mark.parametrize(("blocks", "match"), [((64, 64), "64x64"), ((1, 32), "MXFP8")])
def test_other_blocks(tmp_path, monkeypatch, blocks, match, on_gpu):
    if on_gpu:
        as_on_a_gpu(monkeypatch)
    example.write_transformers(tiny(intermediate_size=128), tmp_path, [], weight_block_size=blocks)
    assert_refused(load(tmp_path), match)


@pytest.mark.parametrize("method", ["gptq", "awq", "fbgemm_fp8", "bitsandbytes"])
def test_other_quantizers(method):
    other, family = tiny(), qwen()
    for model in (other, family):
        model.hf_quantizer = SimpleNamespace(
            quantization_config=SimpleNamespace(quant_method=method)
        )
    assert_refused(other, method)
    if method != "bitsandbytes":
        assert_refused(family, method)
        with pytest.raises(ValueError, match="keep_linears=True"):
            hopkern.patch(family)
    assert hopkern.patch(family, keep_linears=method != "bitsandbytes").changes


def test_keeping_a_checkpoints_linear_layers(tmp_path, monkeypatch):
    as_on_a_gpu(monkeypatch)
    example.write_transformers(qwen(), tmp_path, [], weight_block_size=(128, 128))
    model = load(tmp_path)
    assert hopkern.patch(model, keep_linears=True).changes
    assert not fp8_layers(model)
    hopkern.patch(model)
    assert fp8_layers(model)


def test_scales_that_transformers_has_dropped(tmp_path):
    qwen().save_pretrained(tmp_path)
    edit_config(tmp_path, {"quant_method": "w4afp8"})
    assert_refused(model := load(tmp_path), "w4afp8")
    with pytest.raises(ValueError, match="dropped its scales"):
        hopkern.patch(model, keep_linears=True)
    assert hopkern.quantize(type(model)(copy.deepcopy(model.config)))  # with new weights


@pytest.mark.parametrize("algorithm", ["NVFP4", "W4A8_AWQ", None])
def test_modelopts_other_forms(tmp_path, algorithm):
    edit_config(write("modelopt", tmp_path), {"quant_algo": algorithm})
    with pytest.raises(ValueError, match=f"ModelOpt's quant_algo '?{algorithm}"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("key", "change", "match"),
    [
        ("mlp.up_proj.weight", lambda x: x.view(torch.int8), "quantized to torch.int8"),
        ("mlp.up_proj.weight_scale", lambda x: None, "needs an nn.Linear and a scale"),
        ("mlp.up_proj.weight_scale", lambda x: torch.ones(3), "do not fit"),
        ("self_attn.q_proj.bias", lambda x: x.to(FP8), "not an nn.Linear's weight"),
    ],
)
def test_damaged_tensors(tmp_path, key, change, match):
    state, key = saved_tensors(write("modelopt", tmp_path)), f"model.layers.0.{key}"
    if (value := change(state.pop(key))) is not None:
        state[key] = value
    safetensors.torch.save_file(state, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(ValueError, match=match):
        load(tmp_path)


@pytest.mark.parametrize("name", ["transformers-block", "compressed-static"])
def test_a_scale_that_is_missing(tmp_path, monkeypatch, name):
    as_on_a_gpu(monkeypatch)
    state = safetensors.torch.load_file(write(name, tmp_path) / "model.safetensors")
    state = {key: x.clone() for key, x in state.items() if "up_proj.weight_scale" not in key}
    safetensors.torch.save_file(state, tmp_path / "model.safetensors", {"format": "pt"})
    assert_refused(load(tmp_path), "lacks model.layers.0.mlp.up_proj.weight_scale")


def test_scales_that_are_not_finite(tmp_path):
    model = load(write("compressed-static", tmp_path))
    model.model.layers[0].mlp.down_proj.input_scale.data.fill_(torch.nan)
    assert_refused(model, "not finite")


@pytest.mark.parametrize("name", ["transformers-block", "compressed-dynamic"])
def test_offloaded_layers(tmp_path, name):
    places = dict.fromkeys(
        ["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"], "cpu"
    )
    places["model.layers"] = "disk"
    model = load(write(name, tmp_path), device_map=places, offload_folder=tmp_path / "disk")
    assert_refused(model, "offloaded")


def test_arguments_that_could_change_nothing(tmp_path):
    model = load(write("transformers-block", tmp_path))
    with pytest.raises(ValueError, match="own, 'block', got 'channel'"):
        hopkern.quantize(model, scheme="channel")
    with pytest.raises(ValueError, match="calibration must be None"):
        hopkern.quantize(model, calibration=[IDS])
    assert not fp8_layers(model)
    assert len(hopkern.quantize(model, scheme="block")) == 7
