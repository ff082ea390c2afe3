"""A Qwen3.5 that is small enough for the emulator, and its inputs."""

import copy
import threading
from contextlib import contextmanager
from unittest import mock

import torch
from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForImageTextToText,
    Qwen3_5Config,
    Qwen3_5ForCausalLM,
    Qwen3_5TextConfig,
)

import hopkern
from checks import assert_accurate
from hopkern.blocks import node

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


def multimodal_qwen(implementation="sdpa"):
    sizes = {"depth": 1, "hidden_size": 64, "intermediate_size": 16, "out_hidden_size": 64}
    vision = {"num_heads": 1, "patch_size": 4, "num_position_embeddings": 16, **sizes}
    marks = {"vision_start_token_id": 93, "vision_end_token_id": 94}
    marks |= {"image_token_id": 95, "video_token_id": 96}
    vision["initializer_range"] = CONFIG["initializer_range"]
    config = Qwen3_5Config(text_config=CONFIG, vision_config=vision, **marks)
    model = AutoModelForImageTextToText.from_config(config, attn_implementation=implementation)
    return weaken_gates(model)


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
        "numbers": {"seq_idx": (positions == 0).flatten().cumsum(0).view(batch, -1).int()},
        "both": {"position_ids": positions, "cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets},
        "offsets and a mask": {"cu_seq_lens_q": offsets, "attention_mask": positions >= 0},
    }[kind]


@contextmanager
def recording_blocks():
    """Gives the names of the fused blocks that run, but for those of the trial in `patch`."""
    names, run = [], node.run

    def record(block, *inputs, **options):
        if not threading.current_thread().name.startswith("hopkern-trial"):
            names.append(type(block).__name__)
        return run(block, *inputs, **options)

    with mock.patch.object(node, "run", record):
        yield names


def trainable(dtype=torch.float32, config=None, **lora):
    model = qwen(**config or {})
    for name, parameter in model.named_parameters():
        if "norm" in name:
            parameter.data += torch.randn_like(parameter) / 4
    return with_lora(model.to(dtype), **lora).train()


def patched_copy(model):
    model = copy.deepcopy(model)
    hopkern.patch(model)
    return model


def step(model, **inputs):
    torch.manual_seed(1)  # for dropout
    loss = model(**inputs).loss
    leaves = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return [loss, *torch.autograd.grad(loss, leaves)]


def assert_same(ours, expected):
    for pair in zip(ours, expected, strict=True):
        assert_accurate(*pair, floor=2e-4)


def padded_batch(length):
    ids = tokens(2, length)
    ids[0, :5] = ids[1, -7:] = 0
    labels = ids.where(ids != 0, -100)
    labels[0, 5] = -100  # Padding would predict it.
    return {"input_ids": ids, "attention_mask": ids != 0, "labels": labels}
