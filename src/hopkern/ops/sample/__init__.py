"""Each sequence's next token. csrc/ops/sample/entries.h has the shapes and the settings."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from hopkern._runtime import Outputs, operator
from hopkern.ops.philox import philox

RUNNING, ENDED, FAILED = range(3)  # a row's status
_LEVELS_PER_UNIT, _LAST_LEVEL = 2**19, 26 * 2**19  # as in csrc/ops/sample/rule.h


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


def _masses(scores: Tensor, settings: Settings) -> Tensor:
    """Integers in proportion to the probabilities, and 0 for the tokens that a filter drops."""
    limits = torch.finfo(torch.float32)
    scale = min(max(_LEVELS_PER_UNIT / settings.temperature, limits.tiny), limits.max)
    depths = (scores.amax(1, keepdim=True) - scores) * scale
    levels = depths.floor().where(depths <= _LAST_LEVEL, math.inf)
    masses = ((-levels / _LEVELS_PER_UNIT).exp() * 2.0**38).long()
    if 0 < settings.top_k < scores.shape[1]:
        masses = masses * (levels <= levels.kthvalue(settings.top_k, keepdim=True).values)
    if settings.top_p < 1:
        order = levels.argsort(descending=True, stable=True)
        rising, total = masses.gather(1, order).cumsum(1), masses.sum(1, keepdim=True)
        is_kept = rising > total - (settings.top_p * total.double()).ceil().long().clamp_min(1)
        masses = masses * is_kept.scatter(1, order, is_kept)
    if settings.min_p > 0:
        masses = masses * (levels <= int(-math.log(settings.min_p) * _LEVELS_PER_UNIT))
    return masses


def _draw(masses: Tensor, seed: Tensor, steps: Tensor) -> Tensor:
    rows, sums = torch.arange(steps.shape[0], device=steps.device), masses.cumsum(1)
    high, low, *_ = philox(seed.long(), 0, rows, steps.long() % 2**32, 0)
    places = ((high << 21 | low >> 11).double() * 2.0**-53 * sums[:, -1]).long()
    return (sums <= places.minimum(sums[:, -1] - 1)[:, None]).sum(1)


def _forward(args: SampleArgs) -> Outputs:
    scores, steps, status, settings, seed, seen, end_tokens = args
    classes = torch.arange(scores.shape[1], device=scores.device)
    is_end = (classes[:, None] == (classes[:0] if end_tokens is None else end_tokens)).any(1)
    if seen is not None:
        penalized = torch.where(scores < 0, scores * settings.penalty, scores / settings.penalty)
        scores = torch.where(seen, penalized, scores)
    scores = scores.masked_fill(is_end & (steps[:, None] < settings.min_steps), -math.inf)
    if seed is None:
        tokens = scores.argmax(1)
    else:
        status.masked_fill_((status == RUNNING) & ~scores.amax(1).isfinite(), FAILED)
        tokens = _draw(_masses(scores, settings), seed, steps)
    is_running = status == RUNNING
    status.masked_fill_(is_running & is_end[tokens], ENDED)
    return {"tokens": tokens.where(is_running, settings.pad_token)}


@operator(reference=_forward, outputs=("tokens",), mutates="status")
def sample(args: SampleArgs) -> Outputs:
    return {"tokens": args.logits.new_empty(args.logits.shape[0], dtype=torch.int64)}
