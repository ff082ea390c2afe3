"""The models that the training step is timed on, and the work that a step takes."""

from __future__ import annotations

import tempfile
from typing import Any, NamedTuple

import torch

from hopkern.bench import peers
from hopkern.bench.case import DTYPES, RefusedError
from hopkern.bench.workloads.delta import Step

_SMALL = {
    "num_hidden_layers": 24,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "vocab_size": 248_320,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
}
_CPU_SIZE = {
    "num_hidden_layers": 4,
    "hidden_size": 256,
    "intermediate_size": 896,
    "vocab_size": 4096,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 4,
}
_SIZES = {
    "0.8B": _SMALL,
    "4B": _SMALL
    | {
        "num_hidden_layers": 32,
        "hidden_size": 2560,
        "intermediate_size": 9216,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "linear_num_value_heads": 32,
    },
}
_TOWER = {"depth": 12, "hidden_size": 768, "intermediate_size": 3072, "num_heads": 12}
_LORA: dict[str, dict[str, Any]] = {"dropout": {"lora_dropout": 0.05}, "dora": {"use_dora": True}}


class Setup(NamedTuple):
    device: torch.device
    model: str | None
    step: Step  # the first, whose recipe, size and dtype all share
    checked_tokens: int


def description(setup: Setup) -> str:
    is_real = setup.device.type == "cuda"
    weights = f"at Qwen3.5-{setup.step.size}'s size" if is_real else "in a tiny Qwen3.5"
    source = setup.model or f"random weights {weights}"
    return f"{source}; checked against fp32 at {setup.checked_tokens:,} tokens"


def base_model(setup: Setup) -> Any:
    transformers, recipe = peers.load("transformers"), setup.step.recipe
    dtype = torch.float32 if recipe == "autocast" else DTYPES[setup.step.dtype]
    options: dict[str, Any] = {"dtype": dtype, "attn_implementation": "sdpa"}
    auto = transformers.AutoModelForCausalLM
    if recipe == "multimodal":
        auto = transformers.AutoModelForImageTextToText
    if setup.model is None:
        torch.manual_seed(0)  # every process draws the same weights
        with setup.device:
            model = auto.from_config(_config(setup), **options)
        if recipe != "qlora":
            return model
    else:
        kind = transformers.AutoConfig.from_pretrained(setup.model).model_type
        if kind not in ("qwen3_5", "qwen3_5_text"):
            raise RefusedError(f"--model must be a dense Qwen3.5, but its type is {kind}")
    if recipe == "qlora":
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=dtype,
        )
    with tempfile.TemporaryDirectory() as folder:
        if setup.model is None:  # transformers quantizes only as it loads.
            model.save_pretrained(folder)
        return auto.from_pretrained(setup.model or folder, device_map=setup.device, **options)


def _config(setup: Setup) -> Any:
    transformers, is_real = peers.load("transformers"), setup.device.type == "cuda"
    text = {**(_SIZES[setup.step.size] if is_real else _CPU_SIZE), "tie_word_embeddings": True}
    if setup.step.recipe != "multimodal":
        return transformers.Qwen3_5TextConfig(**text)
    tower = _TOWER | {"out_hidden_size": text["hidden_size"]} | ({} if is_real else {"depth": 1})
    return transformers.Qwen3_5Config(
        text_config=text, vision_config=tower, tie_word_embeddings=True
    )


def adapted(model: Any, setup: Setup) -> Any:
    model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
    if setup.step.recipe == "full":
        return model.train()
    peft, options = peers.load("peft"), _LORA.get(setup.step.recipe, {})
    lora = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", **options)
    torch.manual_seed(0)
    return peft.get_peft_model(model, lora).train()


def flops(model: Any, step: Step) -> int:
    """Of the linear layers and attention, with nothing computed twice."""
    decoder, config = model.get_decoder(), model.config.get_text_config()
    linears = [x for x in (*decoder.modules(), model.lm_head) if isinstance(x, torch.nn.Linear)]
    # The output and the input's gradient, and then the weight's.
    per_token = sum(
        2 * x.in_features * x.out_features * (2 + x.weight.requires_grad) for x in linears
    )
    heads = config.layer_types.count("full_attention") * config.num_attention_heads
    # Two products forward and four backward, over half of a document's keys.
    per_token += 6 * heads * config.head_dim * (step.tokens // step.documents)
    return int(per_token * step.batch * step.tokens)
