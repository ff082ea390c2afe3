"""`save_pretrained` and `from_pretrained` on models with FP8 layers, DyT or Derf."""

import copy
import json
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers as tf
from peft import LoraConfig, PeftModel, PromptEncoderConfig, get_peft_model
from torch import nn

import hopkern
from checks import relative_error
from hopkern.nn import Derf, DyT, FP8Linear, convert_norms
from ops.linear.oracle import SCHEMES, same_bits
from programs import environment, run

IDS = torch.arange(3, 27).view(2, 12)
PIXELS = torch.linspace(-40, 40, 768).sin().view(1, 3, 16, 16)
SIZES = {"hidden_size": 32, "intermediate_size": 256, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2}
VISION = SIZES | {"image_size": 16, "patch_size": 8}


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def language_model(family="llama", dtype=torch.float32, **options):
    sizes = SIZES | {"vocab_size": 40, "num_key_value_heads": 2, "head_dim": 16, "pad_token_id": 0}
    config = tf.AutoConfig.for_model(family, **sizes | options, initializer_range=0.1)
    return tf.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def with_lora(model, **options):
    options = {"target_modules": "all-linear"} | options
    return get_peft_model(model, LoraConfig(r=4, init_lora_weights=False, **options)).eval()


def trained(model):
    for parameter in model.parameters():
        parameter += torch.randn_like(parameter) / 16
    return model


def reloaded(model, folder, kind=None, **options):
    model.save_pretrained(folder, **options)
    loaded, info = (kind or type(model)).from_pretrained(folder, output_loading_info=True)
    assert not info["missing_keys"]
    assert kind or not info["unexpected_keys"]
    return loaded


def assert_same(found, model, *inputs):
    assert [type(m) for m in found.modules()] == [type(m) for m in model.modules()]
    ours, theirs = found.state_dict(), model.state_dict()
    assert ours.keys() == theirs.keys()
    assert all(same_bits(ours[key], theirs[key]) for key in ours)
    assert torch.equal(found(*inputs)[0], model(*inputs)[0])


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_fp8_comes_back_with_the_same_bits(tmp_path, scheme, static):
    model = language_model(dtype=torch.bfloat16, intermediate_size=192, tie_word_embeddings=static)
    model.model.rotary_emb.float()
    hopkern.quantize(model, scheme=scheme, calibration=[IDS] if static else None, skip="*.o_proj")
    loaded = reloaded(model, tmp_path / "first", max_shard_size="5KB")
    assert len(list(tmp_path.glob("first/*.safetensors"))) > 2
    assert_same(loaded, model, IDS)
    assert_same(reloaded(loaded, tmp_path / "second"), model, IDS)


def test_the_files_are_in_the_fp8_format(tmp_path):
    model = language_model()
    hopkern.quantize(model, scheme="block", calibration=[IDS], skip="lm_head")
    model.save_pretrained(tmp_path, state_dict=model.state_dict())
    config = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    assert config.items() >= {"quant_method": "fp8", "activation_scheme": "static"}.items()
    assert config["weight_block_size"] == [128, 128]
    assert config["modules_to_not_convert"] == ["lm_head"]
    state = safetensors.torch.load_file(tmp_path / "model.safetensors")
    parts = {key.rpartition(".")[2] for key in state if "up_proj" in key}
    assert parts == {"weight", "weight_scale_inv", "activation_scale"}
    assert not model.load_state_dict(state).missing_keys


def test_layers_that_were_converted_apart_from_the_model(tmp_path):
    model = language_model(tie_word_embeddings=True)
    hopkern.quantize(model.model.layers[0].mlp, scheme="tensor")
    model.lm_head = FP8Linear.from_linear(model.lm_head, input_scale=0.01)
    model.model.norm = trained(DyT(32))
    assert_same(reloaded(model, tmp_path), model, IDS)


def test_a_part_is_saved_or_loaded_by_itself(tmp_path):
    model = language_model()
    hopkern.quantize(model)
    assert_same(reloaded(model.model, tmp_path / "part"), model.model, IDS)
    assert_same(reloaded(model, tmp_path / "whole", tf.AutoModel), model.model, IDS)
    headed = tf.AutoModelForSequenceClassification.from_pretrained(tmp_path / "part")
    assert_same(headed.model, model.model, IDS)


def test_one_tower_of_two(tmp_path):
    model = tf.CLIPModel(tf.CLIPConfig(text_config=SIZES, vision_config=VISION)).eval()
    hopkern.quantize(trained(convert_norms(model)))
    assert_same(reloaded(model, tmp_path, tf.CLIPVisionModel), model.vision_model, PIXELS)


@pytest.mark.parametrize("options", [{"dtype": torch.float16}, {"device_map": "auto"}])
def test_loading_options(tmp_path, options):
    """T5 keeps `wo` in fp32 beside fp16, and casts its input to that layer's dtype."""
    config = tf.T5Config(vocab_size=40, d_model=32, d_ff=64, d_kv=16, num_layers=1, num_heads=2)
    model = tf.T5EncoderModel(config).eval()
    hopkern.quantize(model)
    model.save_pretrained(tmp_path)
    loaded = tf.T5EncoderModel.from_pretrained(tmp_path, **options).cpu()
    mlp = loaded.encoder.block[0].layer[1].DenseReluDense
    assert (mlp.wi.weight.dtype, mlp.wo.weight.dtype) == (loaded.dtype, torch.float32)
    assert same_bits(
        mlp.wo.weight_scale, model.encoder.block[0].layer[1].DenseReluDense.wo._scale()
    )
    assert relative_error(loaded(IDS)[0], model(IDS)[0]) < 0.05


def test_a_checkpoint_that_lost_a_scale_is_refused(tmp_path):
    hopkern.quantize(model := language_model())
    model.save_pretrained(tmp_path)
    state = safetensors.torch.load_file(tmp_path / "model.safetensors")
    del state["lm_head.weight_scale_inv"]
    safetensors.torch.save_file(state, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(ValueError, match="cannot load lm_head"):
        type(model).from_pretrained(tmp_path)


def test_a_model_that_is_plain_again_is_saved_plain(tmp_path):
    hopkern.quantize(model := language_model())
    model.save_pretrained(tmp_path)
    plain = type(model)(model.config).eval()
    assert_same(reloaded(plain, tmp_path), plain, IDS)
    assert "quantization_config" not in (tmp_path / "config.json").read_text()


def test_other_fp8_checkpoints_stay_transformers():
    config = tf.quantizers.AutoQuantizationConfig.from_dict({"quant_method": "fp8"})
    assert type(config) is tf.FineGrainedFP8Config


@pytest.mark.parametrize("into", [DyT, Derf])
@pytest.mark.parametrize("family", ["gemma", "vit", "convnext", "weightless"])
def test_dyt_comes_back_and_can_be_trained(tmp_path, family, into):
    if family in ("gemma", "weightless"):
        model, x = language_model("gemma" if family == "gemma" else "cohere"), IDS
    elif family == "vit":
        model, x = tf.ViTModel(tf.ViTConfig(**VISION)), PIXELS
    else:
        config = tf.ConvNextConfig(num_stages=2, hidden_sizes=[8, 16], depths=[1, 1])
        model, x = tf.ConvNextModel(config), PIXELS
    if family == "weightless":
        model.model.norm = convert_norms(nn.LayerNorm(32, elementwise_affine=False), into=into)
    trained(convert_norms(model, into=into).eval())
    loaded = reloaded(model, tmp_path)
    assert_same(loaded, model, x)
    assert all(parameter.requires_grad for parameter in loaded.parameters())
    tf.trainer_utils.validate_quantization_for_training(loaded)


def test_dyt_beside_a_new_head(tmp_path):
    model = trained(convert_norms(tf.ViTForImageClassification(tf.ViTConfig(**VISION))).eval())
    model.save_pretrained(tmp_path)
    with pytest.raises((ValueError, RuntimeError), match=r"classifier|ignore_mismatched_sizes"):
        type(model).from_pretrained(tmp_path, num_labels=5)
    model.vit.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path, num_labels=5)
    assert loaded(PIXELS).logits.shape == (1, 5)
    assert_same(loaded.vit, model.vit, PIXELS)


@pytest.mark.parametrize("dora", [False, True])
@pytest.mark.parametrize("first", [False, True])
def test_peft_before_or_after(tmp_path, first, dora):
    base = language_model()
    model = with_lora(copy.deepcopy(base), use_dora=dora)
    expected = model(IDS).logits
    assert relative_error(base(IDS).logits, expected) > 0.3
    model.save_pretrained(tmp_path / "plain")
    hopkern.quantize(base)
    if first:
        model = PeftModel.from_pretrained(copy.deepcopy(base), tmp_path / "plain")
    else:
        hopkern.quantize(model)
    found = model(IDS).logits
    assert relative_error(found, expected) < 0.12

    base = reloaded(base, tmp_path / "base")
    model.peft_config["default"].base_model_name_or_path = str(tmp_path / "base")
    model.save_pretrained(tmp_path / "adapter")
    again = PeftModel.from_pretrained(base, tmp_path / "adapter")
    again.save_pretrained(tmp_path / "again")
    assert torch.equal(again(IDS).logits, found)
    if not dora:  # transformers does not load DoRA's magnitudes, into any model.
        again = tf.AutoModelForCausalLM.from_pretrained(tmp_path / "adapter")
        assert torch.equal(again(IDS).logits, found)

    with pytest.warns(UserWarning, match="nn.Linear again"):
        merged = model.merge_and_unload()
    assert relative_error(merged(IDS).logits, expected) < 0.12
    assert_same(reloaded(merged, tmp_path / "merged"), merged, IDS)


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`", "ignore:an FP8 layer is")
@pytest.mark.parametrize("first", [False, True])
@pytest.mark.parametrize(
    "options", [{"modules_to_save": ["lm_head"]}, {"target_modules": ["lm_head", "q_proj"]}, {}]
)
def test_an_adapters_file_holds_no_codes(tmp_path, options, first):
    base = language_model()
    model = copy.deepcopy(base)
    if first:
        hopkern.quantize(model)
    model = with_lora(model, **options)
    if not first:
        hopkern.quantize(model)
    model.save_pretrained(tmp_path, save_embedding_layers="auto" if options else True)
    expected = model(IDS).logits
    for quantized in (False, True):
        other = copy.deepcopy(base)
        if quantized:
            hopkern.quantize(other)
        assert relative_error(PeftModel.from_pretrained(other, tmp_path)(IDS)[0], expected) < 0.12


def test_beside_another_librarys_format_our_layers_are_saved_dequantized(tmp_path):
    hopkern.quantize(model := language_model())
    option = tf.FineGrainedFP8Config()
    model.hf_quantizer = tf.quantizers.AutoHfQuantizer.from_config(option)
    model.save_pretrained(tmp_path)
    state = safetensors.torch.load_file(tmp_path / "model.safetensors")
    assert not any("scale" in key for key in state)
    assert torch.equal(state["lm_head.weight"], model.lm_head.weight)


def test_transformers_own_adapter_file_holds_no_codes(tmp_path):
    language_model().save_pretrained(tmp_path / "base")
    model = tf.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    model.resize_token_embeddings(48)  # so that the output layer is saved too
    hopkern.quantize(model)
    model.add_adapter(LoraConfig(r=4, target_modules=["q_proj"]))
    model.save_pretrained(tmp_path)
    state = safetensors.torch.load_file(tmp_path / "adapter_model.safetensors")
    assert torch.equal(state["base_model.model.lm_head.weight"], model.lm_head.weight)


@pytest.mark.parametrize(
    "config",
    [
        LoraConfig(target_modules=[], target_parameters=["q_proj.weight"], init_lora_weights=False),
        PromptEncoderConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
    ],
)
def test_other_kinds_of_adapter_are_left(config):
    model = get_peft_model(language_model(), config).eval()
    expected = model(IDS).logits
    assert "is saved with an adapter" in hopkern.quantize(model).left.values()
    assert relative_error(model(IDS).logits, expected) < 0.12


WITHOUT_HOPKERN = """
import pathlib, sys, torch, transformers
for folder in pathlib.Path(sys.argv[1]).iterdir():
    try:
        result = transformers.AutoModel.from_pretrained(folder).state_dict()
    except ValueError as error:
        result = str(error)
    torch.save(result, folder / "read.pt")
assert "hopkern" not in sys.modules
import hopkern
model = transformers.AutoModel.from_pretrained(folder.parent / "dyt")
assert isinstance(model.norm, hopkern.nn.DyT)
"""


def test_a_reader_without_hopkern_gets_the_model_dequantized_or_an_error(tmp_path):
    models = {scheme: language_model().model for scheme in SCHEMES}
    models["uneven"] = language_model(intermediate_size=192).model
    models["renamed"] = tf.ViTModel(tf.ViTConfig(**VISION))
    models["fused"] = tf.NomicBertModel(tf.NomicBertConfig(**SIZES, vocab_size=40))
    for name, model in models.items():
        scheme = name if name in SCHEMES else "block" if name == "uneven" else "tensor"
        hopkern.quantize(model, scheme=scheme, calibration=[IDS] if name == "tensor" else None)
        model.save_pretrained(tmp_path / name)
    convert_norms(language_model().model).save_pretrained(tmp_path / "dyt")
    run(sys.executable, "-c", WITHOUT_HOPKERN, tmp_path, env=environment())

    read = {folder.name: torch.load(folder / "read.pt") for folder in tmp_path.iterdir()}
    for name in ("dyt", "uneven"):
        assert "import hopkern" in read.pop(name)
    option = tf.FineGrainedFP8Config(dequantize=True)
    asked = tf.AutoModel.from_pretrained(tmp_path / "block", quantization_config=option)
    for name, state in [*read.items(), ("block", asked.state_dict())]:
        for key, tensor in state.items():
            module, _, part = key.rpartition(".")
            assert torch.equal(tensor, getattr(models[name].get_submodule(module), part)), key


@pytest.mark.parametrize("kind", [*SCHEMES, "DyT", "Derf"])
def test_a_folder_that_the_first_release_saved(tmp_path, kind):
    folder = Path(__file__).with_name("stored") / "0.1.0" / kind
    x, expected, state = torch.load(folder / "expected.pt")
    auto = tf.AutoModelForCausalLM if "lm_head.weight" in state else tf.AutoModel
    model = auto.from_pretrained(folder)
    with hopkern.backend("reference"):
        torch.testing.assert_close(model(x)[0], expected)
    assert len(model.state_dict()) == len(state)
    assert_same(reloaded(model, tmp_path), model, x)
    assert_same(tf.AutoModel.from_pretrained(folder), model.base_model, x)
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    config = tf.AutoConfig.from_pretrained(folder)
    with pytest.raises(ValueError, match="save it again"):
        type(model).from_pretrained(None, config=config, state_dict=tensors)


def test_a_stray_scale_beside_an_unquantized_weight_converts_nothing(tmp_path):
    model = language_model()
    stray = {"lm_head.weight_scale": torch.ones(1)}
    model.save_pretrained(tmp_path, state_dict=model.state_dict() | stray)
    loaded = type(model).from_pretrained(tmp_path)
    assert_same(loaded, model, IDS)
    assert not hasattr(loaded.config, "quantization_config")
