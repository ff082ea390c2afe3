"""Tiny transformers models on hopkern, beside the same on "eager"."""

import copy

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import hopkern  # noqa: F401 (it registers the name)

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


def packing(*lengths, device="cpu"):
    """What transformers' flattening collator adds to a batch."""
    offsets = torch.tensor([0, *lengths], device=device).cumsum(0).int()
    positions = torch.cat([torch.arange(n, device=device) for n in lengths])[None]
    return {"position_ids": positions, "cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets}


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)
