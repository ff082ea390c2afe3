"""A Qwen3.5 that is small enough for the emulator, and its inputs."""

from contextlib import contextmanager
from unittest import mock

import torch
from peft import LoraConfig, get_peft_model
from transformers import Qwen3_5ForCausalLM, Qwen3_5TextConfig

from hopkern.blocks import layers

CONFIG = {
    "vocab_size": 97,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "initializer_range": 0.1,
}
ALL_BLOCKS = ["DeltaNet", "Mlp", "BeforeAttention", "AfterAttention", "Mlp", "DeltaNet", "Mlp"]
CHECKPOINTS = ["Checkpoint"] * CONFIG["num_hidden_layers"]


def weaken_gates(model):
    """Strong decay would hide a state that is lost or leaked."""
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            parameter.data.fill_(-6)
    return model.eval()


def qwen(**options):
    return weaken_gates(Qwen3_5ForCausalLM(Qwen3_5TextConfig(**CONFIG | options)))


def with_lora(model, **options):
    options = {"r": 4, "target_modules": "all-linear", "init_lora_weights": False} | options
    config = LoraConfig(**options)
    return get_peft_model(model, config)


def tokens(*shape, device="cpu"):
    return torch.randint(1, CONFIG["vocab_size"], shape, device=device)


def packing(kind, lengths, batch):
    offsets = torch.tensor([0, *lengths]).cumsum(0).int()
    positions = torch.cat([torch.arange(n) for n in lengths]).view(batch, -1)
    return {
        "positions": {"position_ids": positions},
        "offsets": {"cu_seq_lens_q": offsets},
        "both": {"position_ids": positions, "cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets},
        "offsets and a mask": {"cu_seq_lens_q": offsets, "attention_mask": positions >= 0},
    }[kind]


@contextmanager
def recording_blocks():
    """Gives the names of the fused blocks that run."""
    names, run = [], layers.run

    def record(block, *inputs):
        names.append(type(block).__name__)
        return run(block, *inputs)

    with mock.patch.object(layers, "run", record):
        yield names
