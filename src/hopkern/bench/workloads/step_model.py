"""The Qwen3.5 training step, inside one provider's process."""

from __future__ import annotations

import copy
import itertools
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
from hopkern.bench.case import DTYPES
from hopkern.bench.measure import attempt, release
from hopkern.bench.results import OURS, Cell
from hopkern.bench.timer import peak_bytes, wall_seconds
from hopkern.bench.workloads.delta import Step
from hopkern.bench.workloads.step_recipes import Setup, adapted, base_model, flops
from hopkern.blocks import delta_net

HIDDEN = "hidden states"
Snapshot = dict[str, Tensor]  # the hidden states, and each adapter's gradient by its name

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
_CHECKED_VALUES = 1 << 18  # of each gradient. That is all of an adapter's.


class Turn(NamedTuple):
    seconds: list[float]
    peak_bytes: int
    loss: float
    flops: int


_setup: Setup
_model: Any
_counter = itertools.count()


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
        model = base_model(setup)
        if "liger" in parts:
            peers.load("liger_kernel.transformers").apply_liger_kernel_to_qwen3_5(model=model)
        _model = adapted(model, setup)
        if cell.provider == OURS:
            hopkern.patch(_model)
    return cell, None


def snapshots(cell: Cell) -> tuple[Cell, dict[str, Snapshot]]:
    """What the check compares. Stock adds an fp32 run on the same weights."""
    found = {}
    with attempt(cell, _setup.device), _revealing_weights():
        with machine.watch_backend(cell, _setup.device):
            found[cell.provider] = {HIDDEN: _hidden_states(_model), **_gradients(_model)}
        _check_rule(cell)
        if cell.provider == "stock":
            wide = copy.deepcopy(_model).float()
            for module in wide.modules():
                if hasattr(module, "compute_dtype"):  # bitsandbytes'
                    module.compute_dtype = torch.float32
            with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
                found["fp32"] = {HIDDEN: _hidden_states(wide), **_gradients(wide)}
            del wide
    release(_setup.device)
    return cell, found


def _hidden_states(model: Any) -> Tensor:
    tokens = _tokens(1, _setup.checked_tokens)
    with _precision(model):
        output = model.get_decoder()(input_ids=tokens, use_cache=False)
    hidden: Tensor = output.last_hidden_state.detach().float().cpu()
    return hidden


def _gradients(model: Any) -> Snapshot:
    _loss(model, {"input_ids": _tokens(1, _setup.checked_tokens)}).backward()
    snapshot = {}
    for name, parameter in model.named_parameters():
        if parameter.grad is not None:
            snapshot[name] = parameter.grad.flatten()[:_CHECKED_VALUES].float().cpu()
    model.zero_grad()
    return snapshot


@contextmanager
def _revealing_weights() -> Iterator[None]:
    """Non-zero adapters, weak gates and no dropout, for a while.

    Zero adapters make half the gradients zero, and strong decay hides a state lost between chunks.
    """
    inputs = machine.inputs(_setup.device)
    saved = []
    for name, parameter in sorted(_model.named_parameters()):
        if ".lora_A." in name or ".lora_B." in name:
            values = inputs.normal(*parameter.shape) * 0.01
        elif name.endswith(".A_log"):
            values = torch.linspace(math.log(1e-4), math.log(1e-1), parameter.numel())
        else:
            continue
        saved.append((parameter, parameter.detach().clone()))
        parameter.detach().copy_(values)
    dropouts = torch.nn.ModuleList(
        x for x in _model.modules() if type(x) is torch.nn.Dropout
    ).eval()
    try:
        yield
    finally:
        dropouts.train()
        for parameter, values in saved:
            parameter.detach().copy_(values)


def _check_rule(cell: Cell) -> None:
    """Notes whose delta rule a forward pass really reaches."""
    packages = set()

    def observe(frame: FrameType, event: str, _: object) -> None:
        if event == "call":
            module = str(frame.f_globals.get("__name__"))
            is_block = module == delta_net.__name__  # It calls the rule from C++.
            if is_block or "delta_rule" in frame.f_code.co_name or "delta_rule" in module:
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


def turn(cell: Cell, shape: Step, several: bool) -> tuple[Cell, Turn | None]:
    """One step off the clock, which refills the allocator's cache, and then the timed ones."""
    result = None
    with attempt(cell, _setup.device):
        result = _steps(shape, _STEPS if several else 1)
    _model.zero_grad()
    release(_setup.device)  # the next provider may need the whole card
    return cell, result if cell.status == "ok" else None


def _steps(shape: Step, most: int) -> Turn:
    device = _setup.device
    losses: list[Tensor] = []
    batches = iter([_inputs(shape, next(_counter)) for _ in range(most + 1)])

    def step() -> None:
        loss = _loss(_model, next(batches))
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
    return Turn(seconds, peak, losses[-1].item(), flops(_model, shape))


def _tokens(batch: int, length: int) -> Tensor:
    vocabulary = _model.get_input_embeddings().num_embeddings
    generator = torch.Generator().manual_seed(0)
    return torch.randint(vocabulary, (batch, length), generator=generator).to(_setup.device)


def _inputs(step: Step, count: int) -> dict[str, Tensor]:
    """Those of the `count`th step."""
    length = step.tokens + (count * 7 % (step.tokens // 8 + 1) if step.varying else 0)
    inputs = {"input_ids": _tokens(step.batch, length)}
    if step.documents > 1:
        positions = torch.arange(length, device=_setup.device) % -(-length // step.documents)
        inputs["position_ids"] = positions.expand(step.batch, -1)
        starts = (inputs["position_ids"].flatten() == 0).nonzero()[:, 0]
        offsets = torch.nn.functional.pad(starts, (0, 1), value=step.batch * length).int()
        inputs |= {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets}
    return inputs


def _precision(model: Any) -> torch.autocast:
    """The fp32 run is a copy of `_model`, and has no autocast."""
    is_on = _setup.step.recipe == "autocast" and model is _model
    return torch.autocast(_setup.device.type, DTYPES[_setup.step.dtype] if is_on else None, is_on)


def _loss(model: Any, inputs: dict[str, Tensor]) -> Tensor:
    with _precision(model):
        loss: Tensor = model(**inputs, labels=inputs["input_ids"], use_cache=False).loss
    return loss
