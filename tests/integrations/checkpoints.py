"""Tiny FP8 checkpoints, which their libraries write."""

import json
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import safetensors.torch
import torch
import transformers as tf
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

from hopkern.nn import FP8Linear

FP8 = torch.float8_e4m3fn
IDS = torch.arange(24).view(2, 12) * 5 % 47
example = SimpleNamespace(
    **runpy.run_path(str(Path(__file__).parents[2] / "examples/fp8_checkpoints.py"))
)


def tiny(kind="granite", **options):
    """Granite is of none of `patch`'s families. 192 is a block and a half."""
    sizes = {"vocab_size": 48, "hidden_size": 128, "intermediate_size": 192, "head_dim": 64}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
    if kind in ("granite", "llama"):
        sizes |= {"attention_bias": True}
    config = tf.AutoConfig.for_model(kind, **sizes | options)
    model = tf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("proj.bias"):
            parameter.data.normal_(0, 0.1)
    return model


def mixture():
    experts = {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 256}
    return tiny("qwen3_moe", hidden_size=256, head_dim=128, **experts)


def compressed_scheme(weights, inputs=None, **others):
    ct = pytest.importorskip("compressed_tensors.quantization")

    def args(options):
        return options and ct.QuantizationArgs(**{"num_bits": 8, "type": "float", **options})

    given = {"weights": weights, "input_activations": inputs, **others}
    return ct.QuantizationScheme(targets=["Linear"], **{k: args(x) for k, x in given.items()})


def write_modelopt(model, folder, batches, method="modelopt", **config):
    """Its layout, without the library, whose import changes transformers."""
    model.save_pretrained(folder)
    state = saved_tensors(folder)
    for key in [key for key in state if key.endswith("proj.weight")]:
        scale = state[key].abs().max().float() / 448
        state[key], state[f"{key}_scale"] = (state[key].float() / scale).to(FP8), scale
        state[key.replace("weight", "input_scale")] = torch.tensor(0.02)
    safetensors.torch.save_file(state, folder / "model.safetensors", {"format": "pt"})
    if method:
        edit_config(folder, {"quant_method": method, "quant_algo": "FP8", **config})


def write(name, folder, model=None):
    library, _, variant = name.partition("-")
    model, batches = model or tiny(), [IDS]
    if library in ("compressed", "torchao"):
        pytest.importorskip({"compressed": "compressed_tensors"}.get(library, library))
    dynamic = {"strategy": "tensor", "dynamic": True}
    with torch.no_grad():
        if name == "modelopt":
            write_modelopt(model, folder, batches, kv_cache_scheme={"num_bits": 8, "type": "float"})
        elif name == "modelopt-undescribed":
            write_modelopt(model, folder, batches, None)
        elif name == "vllm":
            write_modelopt(model, folder, batches, "fp8", activation_scheme="static")
        elif name in example.FORMATS:
            example.FORMATS[name](model, folder, batches)
        else:
            scheme = {
                "block": "FP8_BLOCK",
                "tensor": compressed_scheme({"strategy": "tensor"}, dynamic),
                "token": compressed_scheme({"strategy": "tensor"}, dynamic | {"strategy": "token"}),
                "weights": compressed_scheme({"strategy": "channel"}),
            }[variant]
            example.write_compressed_tensors(model, folder, batches, scheme)
    return folder


def edit_config(folder, description):
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = config.get("quantization_config", {}) | description
    (folder / "config.json").write_text(json.dumps(config))


def load(folder, **options):
    return tf.AutoModelForCausalLM.from_pretrained(folder, **options)


def as_on_a_gpu(monkeypatch):
    """transformers then keeps its FP8 modules, which it can load but not run."""
    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *a, **k: None)


def saved_tensors(folder):
    state = safetensors.torch.load_file(folder / "model.safetensors")
    names = {"._weight_qdata": ".weight", "._weight_scale": ".weight_scale"}
    for theirs, ours in (names | {".weight_scale_inv": ".weight_scale"}).items():
        state = {key.replace(theirs, ours): tensor.clone() for key, tensor in state.items()}
    return state


def fp8_layers(model):
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, FP8Linear)}


def assert_holds(model, folder):
    """The FP8 layers are the file's, with each bit of their values and scales."""
    state, layers = saved_tensors(folder), fp8_layers(model)
    in_fp8 = [key for key, x in state.items() if x.dtype == FP8 and "experts" not in key]
    assert sorted(f"{name}.weight" for name in layers) == sorted(in_fp8) != []
    for name, layer in layers.items():
        assert torch.equal(layer.weight_codes.float().cpu(), state[f"{name}.weight"].float())
        assert (layer._scale().cpu() == state[f"{name}.weight_scale"].float()).all()
        static = state.get(f"{name}.input_scale", state.get(f"{name}.activation_scale"))
        assert layer.input_scale is static is None or layer.input_scale.item() == static.item()
        assert layer.weight.dtype == model.get_input_embeddings().weight.dtype


def dequantized(folder):
    """The checkpoint's model in fp32, worked out from its file alone."""
    config, state = tf.AutoConfig.from_pretrained(folder), saved_tensors(folder)
    vars(config).pop("quantization_config", None)
    for key in [key for key, tensor in state.items() if tensor.dtype == FP8]:
        codes, scale = state[key].float(), state.pop(f"{key}_scale").float()
        if scale.numel() not in (1, len(codes)):
            scale = scale.kron(torch.ones(128, 128))[: len(codes), : codes.shape[1]]
        state[key] = codes * scale
    state = {key: tensor for key, tensor in state.items() if "_scale" not in key}
    kind = tf.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    return kind.from_pretrained(None, config=config, state_dict=state, dtype=torch.float32)
