"""Each sequence's next token. csrc/ops/sample/entries.h has the shapes and the settings."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from hopkern._runtime import Outputs, operator
from hopkern.ops.philox import philox

RUNNING, ENDED, FAILED = range(3)  # a row's status


class Settings(NamedTuple):
    penalty: float = 1.0
    min_steps: int = 0
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    pad_token: int = 0


class SampleArgs(NamedTuple):
    logits: Tensor
    steps: Tensor
    status: Tensor
    settings: Settings
    seed: Tensor | None = None  # None for greedy decoding
    seen: Tensor | None = None
    end_tokens: Tensor | None = None


def _filter(scores: Tensor, settings: Settings) -> Tensor:
    """The scores that are kept, less the highest, and -inf for the others."""
    if 0 < settings.top_k < scores.shape[1]:
        kth = scores.topk(settings.top_k).values[:, -1:]
        scores = scores.masked_fill(scores < kth, -math.inf)
    scores = scores - scores.amax(1, keepdim=True)
    if settings.top_p < 1:
        rising, order = scores.sort(stable=True)
        is_dropped = rising.double().softmax(1).cumsum(1) <= 1 - settings.top_p
        is_dropped[:, -1] = False
        scores = scores.masked_fill(is_dropped.scatter(1, order, is_dropped), -math.inf)
    if settings.min_p > 0:
        scores = scores.masked_fill(scores < math.log(settings.min_p), -math.inf)
    return scores


def _noise(seed: Tensor, steps: Tensor, tokens: Tensor) -> Tensor:
    rows = torch.arange(steps.shape[0], device=steps.device)
    high, low, *_ = philox(seed.long(), tokens, rows[:, None], steps[:, None].long() % 2**32, 0)
    uniform = ((high << 16 | low >> 16 | 1).float() * 2.0**-48).clamp_max(1 - 2.0**-24)
    return -(-(-uniform).log1p()).log()


def _forward(args: SampleArgs) -> Outputs:
    scores, steps, status, settings, seed, seen, end_tokens = args
    classes = torch.arange(scores.shape[1], device=scores.device)
    is_end = (classes[:, None] == (classes[:0] if end_tokens is None else end_tokens)).any(1)
    if seen is not None:
        penalized = torch.where(scores < 0, scores * settings.penalty, scores / settings.penalty)
        scores = torch.where(seen, penalized, scores)
    scores = scores.masked_fill(is_end & (steps[:, None] < settings.min_steps), -math.inf)
    if seed is not None:
        scores = scores / settings.temperature
        status.masked_fill_((status == RUNNING) & ~scores.amax(1).isfinite(), FAILED)
        scores = _filter(scores, settings) + _noise(seed, steps, classes)
    tokens, is_running = scores.argmax(1), status == RUNNING
    status.masked_fill_(is_running & is_end[tokens], ENDED)
    return {"tokens": tokens.where(is_running, settings.pad_token)}


@operator(reference=_forward, outputs=("tokens",), mutates="status")
def sample(args: SampleArgs) -> Outputs:
    return {"tokens": args.logits.new_empty(args.logits.shape[0], dtype=torch.int64)}
