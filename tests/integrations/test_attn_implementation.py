"""`attn_implementation="hopkern"`, beside transformers' own "eager"."""

import copy

import pytest
import torch
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

import hopkern
from models.compare import assert_as_close_as_stock

SIZES = {
    "vocab_size": 97,
    "hidden_size": 128,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "initializer_range": 0.15,
    "pad_token_id": 0,
}
DECODERS = {
    "llama": {},
    "mistral": {"sliding_window": 6},
    "gemma2": {"sliding_window": 6, "attn_logit_softcapping": 2.0},
    "gpt_oss": {"sliding_window": 6, "num_local_experts": 1, "num_experts_per_tok": 1},
}


def pair(config, auto=AutoModelForCausalLM):
    """One model on hopkern, and the same on eager."""
    ours, eager = (
        auto.from_config(copy.deepcopy(config), attn_implementation=name).eval()
        for name in ("hopkern", "eager")
    )
    ours.load_state_dict(eager.state_dict())
    return ours, eager


def decoders(name):
    shared = {"num_key_value_heads": 1, "head_dim": 64}
    return pair(AutoConfig.for_model(name, **SIZES, **shared, **DECODERS[name]))


def prompts(padding, device="cpu"):
    ids = torch.randint(3, 97, (2, 20), device=device)
    ids[0, :padding] = 0
    return {"input_ids": ids, "attention_mask": ids != 0}


@pytest.mark.parametrize("padding", [0, 7])
@pytest.mark.parametrize("name", ["llama", "gemma2"])
@torch.no_grad()
def test_logits(device, name, padding):
    ours, eager = (model.to(device, torch.bfloat16) for model in decoders(name))
    batch = prompts(padding, device)
    models = ours, copy.deepcopy(eager).float(), eager
    assert_as_close_as_stock(models, lambda model: [model(**batch).logits[:, padding:]])


@pytest.mark.parametrize("cache", [None, "static"])
@pytest.mark.parametrize("padding", [0, 7])
@pytest.mark.parametrize("name", DECODERS)
def test_generate(name, padding, cache):
    options = {"max_new_tokens": 5, "output_logits": True, "return_dict_in_generate": True}
    options |= {"cache_implementation": cache, **prompts(padding)}
    ours, eager = (model.generate(**options) for model in decoders(name))
    torch.testing.assert_close(ours.logits, eager.logits, rtol=1e-3, atol=1e-3)


def test_gradients_reach_the_sinks():
    batch, gradients = prompts(0), []
    for model in decoders("gpt_oss"):
        model(**batch, labels=batch["input_ids"]).loss.backward()
        gradients.append([p.grad for p in model.model.layers[0].self_attn.parameters()])
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("name", ["bert", "t5"])
def test_encoders_with_padding_and_a_position_bias(name):
    models = pair(AutoConfig.for_model(name, **SIZES), AutoModel)
    batch = prompts(7)
    if name == "t5":
        batch["decoder_input_ids"] = batch["input_ids"][:, -5:]
    torch.testing.assert_close(*(model(**batch)[0] for model in models), rtol=1e-3, atol=1e-4)


def test_packed_sequences_given_by_offsets():
    (ours, eager), ids = decoders("llama"), prompts(0)["input_ids"][:1]
    offsets = torch.tensor([0, 8, 20])
    packed = ours(ids, cu_seq_lens_q=offsets, cu_seq_lens_k=offsets).logits
    torch.testing.assert_close(packed[:, 8:], eager(ids[:, 8:]).logits, rtol=1e-3, atol=1e-3)


@torch.no_grad()
def test_it_is_hopkern_that_runs():
    with hopkern.backend("hopper"), pytest.raises(RuntimeError, match="cannot run on the hopper"):
        decoders("llama")[0](**prompts(0))
