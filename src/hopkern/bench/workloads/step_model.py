"""The Qwen3.5 LoRA step, inside one provider's process."""

from __future__ import annotations

import copy
import math
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor

import hopkern
from hopkern.bench import machine, peers
from hopkern.bench.case import DTYPES, RefusedError
from hopkern.bench.measure import attempt, release
from hopkern.bench.results import OURS, Cell
from hopkern.bench.timer import peak_bytes, wall_seconds

HIDDEN = "hidden states"
Snapshot = dict[str, Tensor]  # the hidden states, and each adapter's gradient by its name

_REAL_SIZE = {  # Qwen3.5-0.8B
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
# Whose delta rule each provider must turn out to run.
_RULES = {
    OURS: "hopkern",
    "stock": "transformers",
    "fla": "fla",
    "fla+liger": "fla",
    "fla+flashqla+liger": "fla and flash_qla",
}
# A turn times up to three steps, and fewer once it has taken this long.
_STEPS, _TURN_SECONDS = 3, 5.0


class Setup(NamedTuple):
    device: torch.device
    model: str | None
    dtype: str
    checked_tokens: int


class Turn(NamedTuple):
    seconds: list[float]
    peak_bytes: int
    loss: float


_setup: Setup
_model: Any


def description(setup: Setup) -> str:
    weights = "at Qwen3.5-0.8B's size" if setup.device.type == "cuda" else "in a tiny Qwen3.5"
    source = setup.model or f"random weights {weights}"
    return f"{source}; checked against fp32 at {setup.checked_tokens:,} tokens"


def load(cell: Cell, setup: Setup) -> tuple[Cell, None]:
    global _setup, _model
    _setup = setup
    parts = cell.provider.split("+")
    if "flashqla" in parts:
        os.environ["FLA_FLASH_QLA"] = "1"
        peers.configure_inductor()
    # transformers binds these at import, if it finds them.
    hide = nullcontext() if "fla" in parts else peers.hidden("fla", "causal_conv1d")
    with attempt(cell, setup.device):
        with hide:
            peers.load("transformers.models.qwen3_5.modeling_qwen3_5")
        model = _base_model(setup)
        if "liger" in parts:
            peers.load("liger_kernel.transformers").apply_liger_kernel_to_qwen3_5(model=model)
        model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
        peft = peers.load("peft")
        lora = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
        torch.manual_seed(0)
        _model = peft.get_peft_model(model, lora).train()
        if cell.provider == OURS:
            hopkern.patch(_model)
    return cell, None


def _base_model(setup: Setup) -> Any:
    transformers = peers.load("transformers")
    options = {"dtype": DTYPES[setup.dtype], "attn_implementation": "sdpa"}
    if setup.model is not None:
        kind = transformers.AutoConfig.from_pretrained(setup.model).model_type
        if kind not in ("qwen3_5", "qwen3_5_text"):
            raise RefusedError(f"--model must be a dense Qwen3.5, but its type is {kind}")
        model = transformers.AutoModelForCausalLM.from_pretrained(setup.model, **options)
        return model.to(setup.device)
    size = _REAL_SIZE if setup.device.type == "cuda" else _CPU_SIZE
    config = transformers.Qwen3_5TextConfig(**size, tie_word_embeddings=True)
    torch.manual_seed(0)  # every process draws the same weights
    with setup.device:
        return transformers.AutoModelForCausalLM.from_config(config, **options)


def snapshots(cell: Cell) -> tuple[Cell, dict[str, Snapshot]]:
    """What the check compares. Stock adds an fp32 run on the same weights."""
    found = {}
    with attempt(cell, _setup.device), _revealing_weights():
        with machine.watch_backend(cell, _setup.device):
            found[cell.provider] = {HIDDEN: _hidden_states(_model), **_gradients(_model)}
        _check_rule(cell)
        if cell.provider == "stock":
            wide = copy.deepcopy(_model).float()
            with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
                found["fp32"] = {HIDDEN: _hidden_states(wide), **_gradients(wide)}
            del wide
    release(_setup.device)
    return cell, found


def _hidden_states(model: Any) -> Tensor:
    tokens = _tokens(1, _setup.checked_tokens)
    output = model.get_base_model().model(input_ids=tokens, use_cache=False)
    hidden: Tensor = output.last_hidden_state.detach().float().cpu()
    return hidden


def _gradients(model: Any) -> Snapshot:
    _loss(model, _tokens(1, _setup.checked_tokens)).backward()
    snapshot = {}
    for name, parameter in model.named_parameters():
        if parameter.grad is not None:
            snapshot[name] = parameter.grad.float().cpu()
    model.zero_grad()
    return snapshot


@contextmanager
def _revealing_weights() -> Iterator[None]:
    """Non-zero adapters and weak gates, for a while.

    Zero adapters make half the gradients zero, and strong decay hides a state lost between chunks.
    """
    inputs = machine.inputs(_setup.device)
    saved = []
    for name, parameter in sorted(_model.named_parameters()):
        if ".lora_" in name:
            values = inputs.normal(*parameter.shape) * 0.01
        elif name.endswith(".A_log"):
            values = torch.linspace(math.log(1e-4), math.log(1e-1), parameter.numel())
        else:
            continue
        saved.append((parameter, parameter.detach().clone()))
        parameter.detach().copy_(values)
    try:
        yield
    finally:
        for parameter, values in saved:
            parameter.detach().copy_(values)


def _check_rule(cell: Cell) -> None:
    """Notes whose delta rule a forward pass really reaches."""
    packages = set()

    def observe(frame: FrameType, event: str, _: object) -> None:
        if event == "call":
            module = str(frame.f_globals.get("__name__"))
            if "delta_rule" in frame.f_code.co_name or "delta_rule" in module:
                packages.add(module.partition(".")[0])

    with torch.compiler.set_stance("force_eager"):  # a compiled function would trace `observe`
        sys.setprofile(observe)
        try:
            _hidden_states(_model)
        finally:
            sys.setprofile(None)
    ran = " and ".join(sorted(packages & {*_RULES.values(), "flash_qla"})) or "nobody"
    if ran != _RULES[cell.provider]:
        raise RuntimeError(f"the delta rule that ran was from {ran}")
    cell.note = f"delta rule from {ran}"


def turn(cell: Cell, batch: int, length: int, several: bool) -> tuple[Cell, Turn | None]:
    """One step off the clock, which refills the allocator's cache, and then the timed ones."""
    result = None
    with attempt(cell, _setup.device):
        result = _steps(_tokens(batch, length), _STEPS if several else 1)
    _model.zero_grad()
    release(_setup.device)  # the next provider may need the whole card
    return cell, result if cell.status == "ok" else None


def _steps(tokens: Tensor, most: int) -> Turn:
    device = _setup.device
    losses: list[Tensor] = []

    def step() -> None:
        loss = _loss(_model, tokens)
        loss.backward()
        _model.zero_grad()
        losses.append(loss.detach())

    if device.type == "cuda":
        step()
        torch.cuda.reset_peak_memory_stats(device)  # forgets a tuner's scratch
    else:
        peak = sum(p.nbytes for p in _model.parameters()) + peak_bytes(step, device)
    seconds: list[float] = []
    while len(seconds) < most and sum(seconds) < _TURN_SECONDS:
        seconds.append(wall_seconds(step, device))
    if device.type == "cuda":
        peak = torch.cuda.max_memory_allocated(device)
    if not losses[-1].isfinite():
        raise RuntimeError(f"the loss is {losses[-1].item()}")
    return Turn(seconds, peak, losses[-1].item())


def _tokens(batch: int, length: int) -> Tensor:
    vocabulary = _model.get_input_embeddings().num_embeddings
    generator = torch.Generator().manual_seed(0)
    return torch.randint(vocabulary, (batch, length), generator=generator).to(_setup.device)


def _loss(model: Any, tokens: Tensor) -> Tensor:
    loss: Tensor = model(input_ids=tokens, labels=tokens, use_cache=False).loss
    return loss
