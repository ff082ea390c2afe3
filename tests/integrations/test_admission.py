"""Which models may use hopkern, by rules that hold for code that transformers does not ship."""

import importlib
import sys

import pytest
import torch
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

from integrations.tiny import SIZES, assert_same, decoders, prompts

REFUSAL = 'cannot use attn_implementation="hopkern"'
REMOTE_CODE = """
import torch
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.masking_utils import create_causal_mask
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

TABLE = {{"eager": torch.nn.Identity, "sdpa": torch.nn.Identity}}

def eager_attention(module, q, k, v, attention_mask, scaling=1.0, **kwargs):
    scores = q @ k.mT * scaling
    return ({scores} + attention_mask).softmax(-1).matmul(v).transpose(1, 2), None

class Layer(torch.nn.Module):
    def forward(self, x, mask, config):
        {prelude}
        function = {lookup}
        return function(self, x, x, x, mask, scaling=0.5, {keyword})[0]

class Model(PreTrainedModel):
    def __init__(self, config):
        super().__init__(config)
        self.layer = Layer()
        self.post_init()

    def forward(self, x):
        mask = create_causal_mask(self.config, x, None, None)
        return self.layer(x[:, None], mask, self.config)

def build(attention):
    return Model(PreTrainedConfig(attn_implementation=attention))
"""
PLAIN = {
    "scores": "scores",
    "prelude": "pass",
    "lookup": "ALL_ATTENTION_FUNCTIONS.get_interface(config._attn_implementation, eager_attention)",
    "keyword": "",
}


@pytest.fixture
def remote(tmp_path, monkeypatch):
    def load(**changes):
        (tmp_path / "remote_model.py").write_text(REMOTE_CODE.format(**PLAIN | changes))
        monkeypatch.syspath_prepend(tmp_path)
        return importlib.import_module("remote_model").build

    yield load
    del sys.modules["remote_model"]


def test_unknown_code_with_plain_attention_is_served(remote):
    build, x = remote(), torch.randn(2, 9, 8)
    assert_same(build("hopkern")(x), build("eager")(x))


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"lookup": "eager_attention"}, "none of its layers calls"),
        ({"scores": "scores.tanh()"}, "not plain softmax attention"),
        ({"scores": "scores * module.gain"}, "not plain softmax attention"),
        ({"keyword": "decay=0.9"}, "takes `decay`"),
        ({"prelude": "TABLE[config._attn_implementation]"}, "Layer.forward works only with"),
        ({"prelude": "x += config._attn_implementation in ('eager', 'sdpa')"}, "works only with"),
    ],
)
def test_unknown_code_is_refused(remote, changes, reason):
    build = remote(**changes)
    with pytest.raises(ValueError, match=f"{REFUSAL}.*{reason}"):
        build("hopkern")
    model = build("eager")
    with pytest.raises(ValueError, match=f"{REFUSAL}.*{reason}"):
        model.set_attn_implementation("hopkern")
    assert model.config._attn_implementation == "eager"


def test_from_pretrained_refuses(tmp_path):
    AutoModelForCausalLM.from_config(AutoConfig.for_model("bloom", **SIZES)).save_pretrained(
        tmp_path
    )
    with pytest.raises(ValueError, match=f'{REFUSAL}.*Use "eager"'):
        AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="hopkern")


@torch.no_grad()
def test_a_built_model_can_switch():
    model, batch = decoders("mistral")[1], prompts(7)
    expected = model(**batch).logits[:, 7:]
    model.set_attn_implementation("hopkern")
    assert model.config._attn_implementation == "hopkern"
    assert_same(model(**batch).logits[:, 7:], expected)


def with_sam_tower():
    """Its text can use hopkern, and one of its vision towers cannot."""
    vision = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32}
    parts = {"text_config": SIZES, "vision_config": vision, "high_res_vision_config": vision}
    parts = {name: dict(part) for name, part in parts.items()}  # The configuration writes to them.
    return AutoConfig.for_model("deepseek_vl_hybrid", **parts)


def test_one_part_is_refused_and_the_others_can_be_named():
    with pytest.raises(ValueError, match=f"SamVision.* {REFUSAL}"):
        AutoModel.from_config(with_sam_tower(), attn_implementation="hopkern")
    model = AutoModel.from_config(with_sam_tower(), attn_implementation={"text_config": "hopkern"})
    assert model.language_model.config._attn_implementation == "hopkern"


@pytest.mark.parametrize("request_", ["hopkern", {"high_res_vision_config": "hopkern"}])
def test_a_refused_switch_changes_no_part(request_):
    model = AutoModel.from_config(with_sam_tower(), attn_implementation="eager")
    with pytest.raises(ValueError, match=REFUSAL):
        model.set_attn_implementation(request_)
    configs = [part.config for part in model.modules() if hasattr(part, "config")]
    assert {config._attn_implementation for config in configs} == {"eager"}


def test_a_configuration_with_no_attention_layer_is_refused():
    def build(attends):
        config = AutoConfig.for_model("patchtsmixer", self_attn=attends)
        return AutoModel.from_config(config, attn_implementation="hopkern")

    assert build(attends=True)
    with pytest.raises(ValueError, match="none of its layers calls"):
        build(attends=False)


def test_a_part_with_no_attention_is_refused_only_by_itself():
    backbone = {"model_type": "resnet", "depths": [1], "hidden_sizes": [8], "embedding_size": 8}
    sizes = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1}
    config = AutoConfig.for_model("detr", backbone_config=backbone, **sizes)
    assert AutoModel.from_config(config, attn_implementation="hopkern")
    with pytest.raises(ValueError, match=REFUSAL):
        AutoModel.from_config(config.backbone_config, attn_implementation="hopkern")
