"""`torch.save` of a patched model names hopkern's private classes, so those names must last."""

import io
import pickle

import pytest
import timm
import torch
from transformers import Dinov2Config, Dinov2Model, ViTConfig, ViTModel

import hopkern
from hopkern.models._replacement import Replacement
from models.tiny_qwen import packing, tokens, trainable

SIZES = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1, "image_size": 32}
# What version 0.1.0 wrote for each stock class.
NAMES = {
    "Qwen3_5GatedDeltaNet": "_qwen3_5.GatedDeltaNet",
    "Qwen3_5TextModel": "_qwen3_5.TextModel",
    "Qwen3_5DecoderLayer": "_qwen3_5_training.DecoderLayer",
    "Qwen3_5ForCausalLM": "_qwen3_5_training.CausalLM",
    "Dinov2SelfAttention": "_dinov2.SelfAttention",
    "ViTAttention": "_vit.Attention",
    "Attention": "_timm.Attention",
}


def named(name):
    module, attribute = name.split(".")
    return pickle.loads(f"chopkern.models.{module}\n{attribute}\n.".encode())


class FirstFormat(pickle.Pickler):
    """Writes a stock model as version 0.1.0 wrote it once patched."""

    def reducer_override(self, thing):
        if (name := NAMES.get(type(thing).__name__)) is None:
            return NotImplemented
        return named("_replacement._allocate"), (named(name), type(thing)), thing.__getstate__()


def packed():
    ids = tokens(1, 12)
    return {"input_ids": ids, "labels": ids, **packing("positions", [5, 7], 1)}


def image():
    return {"pixel_values": torch.randn(1, 3, 32, 32)}


@pytest.mark.parametrize(
    ("build", "inputs"),
    [
        (lambda: trainable(torch.bfloat16), packed),
        (lambda: trainable(torch.bfloat16, use_dora=True), packed),
        (lambda: Dinov2Model(Dinov2Config(**SIZES)), image),
        (lambda: ViTModel(ViTConfig(**SIZES, intermediate_size=16)), image),
        (lambda: timm.layers.Attention(16, 2), lambda: {"x": torch.randn(1, 3, 16)}),
    ],
    ids=["Qwen3.5", "Qwen3.5 unfused", "DINOv2", "ViT", "timm"],
)
def test_a_model_that_the_first_version_saved(build, inputs):
    model, inputs, file = build(), inputs(), io.BytesIO()
    FirstFormat(file).dump(model)
    loaded = pickle.loads(file.getvalue())
    if not any(isinstance(module, Replacement) for module in loaded.modules()):
        pytest.skip("that version could not patch this transformers' model")
    report = hopkern.patch(model)
    assert torch.equal(loaded(**inputs)[0], model(**inputs)[0])
    hopkern.patch(loaded)  # That version knew fewer modules.
    assert hopkern.unpatch(loaded) == report


def test_depth_anything_3s_name():
    assert issubclass(named("_depth_anything.Attention"), Replacement)
