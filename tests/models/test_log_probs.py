"""`token_log_probs`, against the stock model's logits."""

import pytest
import torch
from peft import PromptTuningConfig, get_peft_model

import hopkern
from hopkern.blocks import linear_cross_entropy
from models.compare import LargestTensor
from models.tiny_decoders import decoder
from models.tiny_qwen import assert_same, padded_batch, patched_copy, tokens, with_lora

pytestmark = pytest.mark.usefixtures("plain_pytorch_rule")


def with_a_hook(model):
    model.lm_head.register_forward_hook(lambda module, inputs, logits: logits.tanh())
    return model


MODELS = {
    "all weights": lambda: decoder("llama", tie_word_embeddings=True),
    "LoRA": lambda: with_lora(decoder("qwen3_5_text"), task_type="CAUSAL_LM"),
    "an adapter on the head": lambda: with_lora(decoder("qwen3"), target_modules=["lm_head"]),
    "an auxiliary loss": lambda: decoder("qwen3_next"),
    "a head that stays unfused": lambda: with_a_hook(decoder("llama")),
    "a soft prompt": lambda: get_peft_model(
        decoder("llama"), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    ),
}


@pytest.mark.usefixtures("_fuse_fp32")
@pytest.mark.parametrize("name", MODELS)
def test_values_and_gradients(monkeypatch, name):
    monkeypatch.setattr(linear_cross_entropy, "_CHUNK_ROWS", 8)
    model, (ids, mask, labels) = MODELS[name](), padded_batch(16).values()
    ours, weights = patched_copy(model), torch.randn(2, 15)
    found = hopkern.token_log_probs(ours, ids, attention_mask=mask, temperature=0.7)
    logits = model(input_ids=ids, attention_mask=mask).logits[:, -16:-1] / 0.7
    expected = -torch.nn.functional.cross_entropy(logits.mT, labels[:, 1:], reduction="none")
    leaves = ([p for p in each.parameters() if p.requires_grad] for each in (ours, model))
    pairs = zip((found, expected), leaves, strict=True)
    assert_same(*([y, *torch.autograd.grad(y, x, weights)] for y, x in pairs))


@pytest.mark.parametrize("trains", [True, False])
def test_no_full_logits(monkeypatch, trains):
    monkeypatch.setattr(linear_cross_entropy, "_CHUNK_ROWS", 16)
    model, ids = patched_copy(decoder("llama", vocab_size=4096).bfloat16()), tokens(2, 64)
    labels = ids.where(torch.arange(64) > 9, -100)
    with LargestTensor() as largest, torch.set_grad_enabled(trains):
        found = hopkern.token_log_probs(model.train(trains), ids, labels)
        if trains:
            found.sum().backward()
    assert largest.elements < ids.numel() * 4096
    assert found.dtype == torch.float32
    assert torch.equal(found < 0, labels[:, 1:] != -100)


def test_bad_arguments():
    stock, ids = decoder("llama"), tokens(2, 4)
    model = patched_copy(stock)
    with pytest.raises(ValueError, match=r"hopkern\.patch has given its fused loss"):
        hopkern.token_log_probs(stock, ids)
    with pytest.raises(
        ValueError, match=r"input_ids must be a tensor \[batch, tokens\], got \[4\]"
    ):
        hopkern.token_log_probs(model, ids[0])
    with pytest.raises(ValueError, match=r"labels must be integers of shape \[2, 4\]"):
        hopkern.token_log_probs(model, ids, ids[:, 1:])
    with pytest.raises(ValueError, match="temperature must be positive"):
        hopkern.token_log_probs(model, ids, temperature=0)
    with pytest.raises(TypeError, match="takes no logits_to_keep"):
        hopkern.token_log_probs(model, ids, logits_to_keep=2)
