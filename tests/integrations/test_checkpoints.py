"""`patch` and `quantize` on other libraries' FP8 checkpoints."""

import copy
import io
import warnings

import pytest
import torch
import transformers as tf
from accelerate.hooks import attach_align_device_hook
from peft import LoraConfig, get_peft_model
from torch import nn

import hopkern
from checks import relative_error
from integrations.checkpoints import (
    IDS,
    as_on_a_gpu,
    assert_holds,
    dequantized,
    edit_config,
    example,
    fp8_layers,
    load,
    mixture,
    tiny,
    write,
)
from models.tiny_qwen import qwen, recording_blocks

COMPRESSED = [
    f"compressed-{x}" for x in ("static", "dynamic", "block", "tensor", "token", "weights")
]
FORMATS = [
    *("transformers-block", "transformers-ue8m0", "modelopt", "modelopt-undescribed", "vllm"),
    *(f"torchao-{each}" for each in ("tensor", "row", "weights")),
    *COMPRESSED,
]
LIBRARIES = ["transformers-block", "compressed-static", "torchao-row", "modelopt"]
either = pytest.mark.parametrize("move", [hopkern.patch, hopkern.quantize])


def assert_close(model, folder):
    """Only the rounding of the inputs lies between the two."""
    logits = model(IDS.to(model.device)).logits.cpu()
    assert relative_error(logits, dequantized(folder)(IDS).logits) < 0.08


def assert_comes_back(model, folder):
    model.save_pretrained(folder)
    assert torch.equal(load(folder)(IDS).logits, model(IDS).logits)


@either
@pytest.mark.parametrize("name", FORMATS)
def test_layers_keep_their_values_and_scales(tmp_path, name, move):
    model = load(write(name, tmp_path, tiny(tie_word_embeddings=move is hopkern.patch)))
    move(model)
    assert_holds(model, tmp_path)
    assert type(model.lm_head) is nn.Linear
    assert_close(model, tmp_path)

    assert not hopkern.patch(model).changes
    report = hopkern.quantize(model)
    assert report == list(fp8_layers(model))
    assert report.left["lm_head"] == "is not in FP8 in the checkpoint"
    assert_holds(model, tmp_path)
    assert_comes_back(model, tmp_path / "again")
    torch.save(model, file := io.BytesIO())
    file.seek(0)
    assert torch.equal(torch.load(file, weights_only=False)(IDS).logits, model(IDS).logits)


@pytest.mark.parametrize("name", ["transformers-block", "transformers-ue8m0", "vllm"])
def test_transformers_own_modules(tmp_path, monkeypatch, name, device):
    if device.type == "cpu":
        as_on_a_gpu(monkeypatch)
    model = load(write(name, tmp_path), device_map=device)
    assert type(model.model.layers[0].mlp.up_proj).__name__ == "FP8Linear"
    hopkern.patch(model)
    assert_holds(model, tmp_path)
    assert_close(model, tmp_path)


def test_quantized_by_transformers_as_it_loads(tmp_path, monkeypatch):
    as_on_a_gpu(monkeypatch)
    (plain := tiny(intermediate_size=256)).save_pretrained(tmp_path)
    model = load(tmp_path, quantization_config=tf.FineGrainedFP8Config())
    codes = model.model.layers[0].self_attn.q_proj.weight
    # So it leaves a matrix that its blocks do not divide.
    (left := model.model.layers[0].mlp.up_proj).weight = plain.model.layers[0].mlp.up_proj.weight
    assert len(hopkern.quantize(model)) == 6
    assert type(left) is nn.Linear
    assert model.model.layers[0].self_attn.q_proj.weight_codes.data_ptr() == codes.data_ptr()
    assert relative_error(model(IDS).logits, plain(IDS).logits) < 0.08
    assert_comes_back(model, tmp_path / "again")


def test_partial_blocks_are_dequantized_right(tmp_path):
    write("transformers-block", tmp_path, tiny(intermediate_size=576, head_dim=96))
    option = tf.FineGrainedFP8Config(dequantize=True)
    model = load(tmp_path, quantization_config=option, dtype=torch.float32)
    torch.testing.assert_close(model.state_dict(), dequantized(tmp_path).state_dict())


@pytest.mark.parametrize("when", ["after a call", "as it loads", "never"])
@pytest.mark.parametrize("name", COMPRESSED[:3])
def test_compressed_tensors_decompressed_or_frozen(tmp_path, name, when):
    plain = tiny(intermediate_size=256)  # The library cannot run a partial block.
    write(name, tmp_path, copy.deepcopy(plain))
    if when == "never":
        scheme = {"static": "FP8", "dynamic": "FP8_DYNAMIC", "block": "FP8_BLOCK"}
        example.calibrate_compressed_tensors(model := plain, [IDS], scheme[name.split("-")[1]])
    elif when == "as it loads":
        model = load(tmp_path, quantization_config=tf.CompressedTensorsConfig(dequantize=True))
    else:
        model = load(tmp_path)
    stock = model(IDS).logits
    assert len(hopkern.patch(model).changes) == 7
    assert_holds(model, tmp_path)
    assert relative_error(model(IDS).logits, stock) < 0.08
    assert_comes_back(model, tmp_path / "again")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["transformers-block", "compressed-static", "modelopt"])
def test_scales_are_not_rounded_to_the_models_dtype(tmp_path, name, dtype):
    write(name, tmp_path, tiny().float())
    with torch.inference_mode():
        model = load(tmp_path, dtype=dtype)
    hopkern.patch(model)
    assert_holds(model, tmp_path)


@pytest.mark.parametrize("name", LIBRARIES)
def test_an_adapter_that_transformers_loads(tmp_path, name):
    config = LoraConfig(r=4, target_modules=["q_proj"])
    get_peft_model(tiny(), config).save_pretrained(tmp_path / "adapter")
    model = load(write(name, tmp_path))
    model.load_adapter(str(tmp_path / "adapter"))
    if name == "compressed-static":
        with pytest.raises(ValueError, match="adapter rounded to FP8"):
            hopkern.patch(model)
        hopkern.patch(model := load(tmp_path))
        model.load_adapter(str(tmp_path / "adapter"))
    hopkern.patch(model)
    assert len(fp8_layers(model)) == 7
    assert_close(model, tmp_path)


@pytest.mark.parametrize("name", LIBRARIES)
def test_beside_accelerates_hooks(tmp_path, name):
    model = load(write(name, tmp_path))
    attach_align_device_hook(model, execution_device="cpu")
    hopkern.patch(model)
    assert_close(model, tmp_path)


@pytest.mark.parametrize(
    "edit", [{"quantization_status": "frozen"}, {"ignore": ["lm_head", "re:.*mlp"]}]
)
def test_a_config_that_does_not_say_that_the_weights_are_compressed(tmp_path, edit):
    edit_config(write("compressed-static", tmp_path), edit)
    hopkern.patch(model := load(tmp_path))
    assert_holds(model, tmp_path)
    assert_comes_back(model, tmp_path / "again")


def test_compressed_tensors_on_transformers_kernels(tmp_path, monkeypatch):
    write("compressed-dynamic", tmp_path)
    quantizer = tf.quantizers.auto.CompressedTensorsHfQuantizer
    monkeypatch.setattr(quantizer, "validate_environment", lambda *a, **k: None)
    monkeypatch.setattr(quantizer, "use_fp8_kernel", True, raising=False)
    model = load(tmp_path)
    assert type(model.model.layers[0].mlp.up_proj).__name__ == "CompressedTensorsFP8Linear"
    hopkern.patch(model)
    assert_holds(model, tmp_path)
    assert_comes_back(model, tmp_path / "again")


@pytest.mark.parametrize("name", ["compressed-token", "torchao-weights"])
def test_tokens_do_not_share_a_scale_unless_the_checkpoint_says_so(tmp_path, name):
    hopkern.patch(model := load(write(name, tmp_path)))
    layer, x = model.model.layers[0].mlp.up_proj, torch.randn(2, 128).bfloat16()
    x[1] *= 1e6
    assert relative_error(layer(x)[0], x[0] @ layer.dequantize().T) < 0.05


def test_torchaos_blocks(tmp_path, monkeypatch):
    """Its files cannot hold them."""
    ao = pytest.importorskip("torchao.quantization")
    monkeypatch.setattr(ao.quant_api, "_check_hardware_support", lambda granularity: None)
    blocks = [ao.PerBlock([1, 128]), ao.PerBlock([128, 128])]
    model = nn.Sequential(nn.Linear(256, 384, dtype=torch.bfloat16))
    kind = ao.Float8DynamicActivationFloat8WeightConfig
    ao.quantize_(model, kind(granularity=blocks, set_inductor_config=False))
    weight = model[0].weight
    hopkern.patch(model)
    assert torch.equal(model[0].weight_scale_inv, weight.scale)
    assert torch.equal(model[0].dequantize(), weight.dequantize())


def test_a_diffusers_model(tmp_path):
    diffusers, ao = map(pytest.importorskip, ("diffusers", "torchao.quantization"))
    kind = diffusers.PriorTransformer
    kind(2, 16, num_layers=1, embedding_dim=32, num_embeddings=4).save_pretrained(tmp_path)
    option = diffusers.TorchAoConfig(ao.Float8WeightOnlyConfig(set_inductor_config=False))
    model = kind.from_pretrained(tmp_path, quantization_config=option, torch_dtype=torch.float32)
    assert hopkern.patch(model).changes
    model.save_pretrained(tmp_path / "again")
    again = kind.from_pretrained(tmp_path / "again")
    inputs = torch.randn(1, 32), 3, torch.randn(1, 32), torch.randn(1, 4, 32)
    assert torch.equal(again(*inputs)[0], model(*inputs)[0])


def test_compiled_with_gradients(tmp_path):
    hopkern.patch(model := load(write("transformers-block", tmp_path)))
    mlp, x = model.model.layers[0].mlp, torch.randn(3, 128).bfloat16().requires_grad_()
    compiled = torch.compile(mlp, backend="aot_eager", fullgraph=True)
    assert torch.equal(*(torch.autograd.grad(f(x).sum(), x)[0] for f in (compiled, mlp)))
    mlp.requires_grad_()
    with pytest.raises(RuntimeError, match="for inference"):
        mlp(x).sum().backward()


def test_the_report_says_that_input_is_now_rounded(tmp_path):
    report = hopkern.patch(load(write("torchao-weights", tmp_path)))
    assert str(report) == "FP8 linear, now with FP8 input too: 7 modules"


@pytest.mark.parametrize("name", LIBRARIES[:3])
def test_skipped_layers_are_dequantized(tmp_path, name):
    model, exact = load(write(name, tmp_path)), dequantized(tmp_path)
    assert len(hopkern.quantize(model, skip="*.mlp")) == 4
    layer, expected = (each.model.layers[0].mlp.up_proj for each in (model, exact))
    assert type(layer) is nn.Linear
    assert torch.equal(layer.weight, expected.weight.bfloat16())
    assert_comes_back(model, tmp_path / "again")


@pytest.mark.parametrize("name", LIBRARIES[:3])
def test_a_part_of_the_model(tmp_path, monkeypatch, name):
    as_on_a_gpu(monkeypatch)
    model = load(write(name, tmp_path))
    for part, folder in ((model.model.layers[0].mlp, "part"), (model.model, "whole")):
        hopkern.patch(part)
        model.save_pretrained(tmp_path / folder)
        hopkern.patch(again := load(tmp_path / folder))
        assert_close(again, tmp_path)


@pytest.mark.filterwarnings("ignore:an FP8 layer is")
@pytest.mark.parametrize("peft_first", [False, True])
@pytest.mark.parametrize("name", LIBRARIES)
def test_adapters_are_trained_and_merged(tmp_path, name, peft_first):
    config = LoraConfig(
        r=4, lora_alpha=1, target_modules=["q_proj", "v_proj"], init_lora_weights=False, bias="all"
    )
    model = load(write(name, tmp_path))
    if not peft_first:
        hopkern.patch(model)
    model, exact = (get_peft_model(each, config) for each in (model, dequantized(tmp_path)))
    hopkern.patch(model)
    assert len(fp8_layers(model)) == 7
    trained = {key: x for key, x in exact.named_parameters() if x.requires_grad}
    model.load_state_dict(trained, strict=False)
    for each in (model, exact):
        each(IDS, labels=IDS).loss.backward()
    for key in (key for key in trained if "lora" in key or "o_proj" in key):
        assert relative_error(model.get_parameter(key).grad, trained[key].grad) < 0.15

    merged = model.merge_and_unload()
    assert len(fp8_layers(merged)) == 5
    assert len(hopkern.quantize(merged)) == 7
    assert relative_error(merged(IDS).logits, exact(IDS).logits) < 0.1


def test_a_weight_that_has_changed_is_not_taken_for_the_checkpoints(tmp_path):
    option = tf.FineGrainedFP8Config(dequantize=True)
    model = load(write("transformers-block", tmp_path), quantization_config=option)
    layer = model.model.layers[0].mlp.up_proj
    layer.weight.data[3, 5] = 10
    assert list(hopkern.patch(model).fallbacks) == ["model.layers.0.mlp.up_proj"]
    assert type(layer) is nn.Linear
    hopkern.quantize(model)
    assert layer.dequantize()[3, 5] == 10
    assert type(model.lm_head) is nn.Linear


@pytest.mark.parametrize("name", LIBRARIES)
def test_a_family_trains_fused_on_the_checkpoints_layers(tmp_path, name):
    config = LoraConfig(r=4, lora_alpha=1, target_modules="all-linear", init_lora_weights=False)
    hopkern.patch(model := load(write(name, tmp_path, tiny("llama"))))
    assert_close(model, tmp_path)
    model, exact = (get_peft_model(x, config).train() for x in (model, dequantized(tmp_path)))
    trained = {key: x for key, x in exact.named_parameters() if x.requires_grad}
    model.load_state_dict(trained, strict=False)
    with recording_blocks() as blocks:
        for each in (model, exact):
            each(IDS, labels=IDS).loss.backward()
    assert blocks == ["BeforeAttention", "AfterAttention", "Mlp"]
    for key, parameter in trained.items():
        assert relative_error(model.get_parameter(key).grad, parameter.grad) < 0.03


def test_a_family_is_patched_too_and_stays_trainable_if_dequantized(tmp_path):
    write("transformers-block", tmp_path, qwen())
    report = hopkern.patch(model := load(tmp_path))
    assert_holds(model, tmp_path)
    assert len(report.changes) > len(fp8_layers(model))
    model = load(tmp_path, quantization_config=tf.FineGrainedFP8Config(dequantize=True))
    hopkern.patch(model)
    assert all(x.requires_grad for x in model.parameters())
    assert not fp8_layers(model)


@pytest.mark.parametrize("name", ["modelopt", "modelopt-undescribed"])
def test_modelopts_experts_are_dequantized(tmp_path, name):
    model = load(write(name, tmp_path, mixture()))
    assert_holds(model, tmp_path)
    found, exact = (each.model.layers[0].mlp.experts for each in (model, dequantized(tmp_path)))
    for part in ("gate_up_proj", "down_proj"):
        assert relative_error(getattr(found, part), getattr(exact, part)) < 0.005
    assert_comes_back(model, tmp_path / "again")


@either
@pytest.mark.parametrize("scale_fmt", ["float", "ue8m0"])
def test_stacked_fp8_experts_stay_and_are_saved(tmp_path, monkeypatch, move, scale_fmt):
    as_on_a_gpu(monkeypatch)
    mixture().save_pretrained(tmp_path)
    option = tf.FineGrainedFP8Config(scale_fmt=scale_fmt)
    load(tmp_path, quantization_config=option).save_pretrained(tmp_path / "fp8")
    model = load(tmp_path / "fp8")
    expected = {key: x.float() for key, x in model.state_dict().items()}
    with pytest.warns(hopkern.FallbackWarning, match=r"24\.4% of the weights.*FP8Experts"):
        move(model)
    layer = model.model.layers[0].self_attn.o_proj
    with pytest.warns(UserWarning, match="nn.Linear again"):
        layer.weight.mul_(2)
    expected["model.layers.0.self_attn.o_proj.weight"] = layer.weight.float()
    del expected["model.layers.0.self_attn.o_proj.weight_scale_inv"]
    model.save_pretrained(tmp_path / "again")
    found = {key: x.float() for key, x in load(tmp_path / "again").state_dict().items()}
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_a_mixture_of_experts_does_not_pass_in_silence():
    model = mixture()
    with warnings.catch_warnings(action="error"):
        hopkern.quantize(tiny())
        with pytest.raises(hopkern.FallbackWarning, match=r"25\.5% of the weights.*mlp\.experts"):
            hopkern.quantize(model)
    assert not fp8_layers(model)
    assert "25.5% of the weights" in str(hopkern.quantize(model))
