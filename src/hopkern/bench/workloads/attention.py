"""What the attention workloads share: the formula, its check, and PyTorch's back ends."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from hopkern.bench import peers
from hopkern.bench.case import Inputs, against_plain, rounding
from hopkern.bench.results import Error

SAMPLED_ROWS = 64

SDPA_BACKENDS = {
    "sdpa-cudnn": SDPBackend.CUDNN_ATTENTION,
    "sdpa-flash": SDPBackend.FLASH_ATTENTION,
    "sdpa-efficient": SDPBackend.EFFICIENT_ATTENTION,
    "sdpa-math": SDPBackend.MATH,
}


def sdpa_backend(inputs: Inputs, provider: str) -> Callable[[], AbstractContextManager[Any]]:
    if provider in ("sdpa-cudnn", "sdpa-efficient"):
        inputs.need_gpu()
    return functools.partial(sdpa_kernel, SDPA_BACKENDS[provider])


def flash_attention_3(inputs: Inputs) -> Any:
    inputs.need_gpu()
    return peers.load("flash_attn_3.flash_attn_interface", "flash_attn_interface")


def flash_attention_4(inputs: Inputs) -> Any:
    """Its functions return the output and an LSE. On Hopper they cannot split the keys."""
    inputs.need_gpu()
    return peers.load("flash_attn.cute")


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    visible: Tensor | None = None,
    *,
    adjust: Callable[[Tensor], Tensor] | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """The formula in q's dtype, on [..., tokens, heads, size]. Each row must see a key."""
    grouped = q.unflatten(-2, (k.shape[-2], -1)) * q.shape[-1] ** -0.5
    scores = torch.einsum("...qhgd,...khd->...hgqk", grouped, k)
    if adjust is not None:
        scores = adjust(scores)
    if visible is not None:
        scores = scores.masked_fill(~visible, -torch.inf)
    if sinks is None:
        weights = scores.softmax(-1)
    else:
        column = sinks.to(q.dtype).view(k.shape[-2], -1, 1, 1).expand(*scores.shape[:-1], 1)
        weights = torch.cat([scores, column], -1).softmax(-1)[..., :-1]
    return torch.einsum("...hgqk,...khd->...qhgd", weights, v).flatten(-3, -2)


def checker(
    formula: Callable[[torch.dtype], Tensor], sample: Callable[[Tensor], Tensor]
) -> Callable[[Tensor], list[Error]]:
    """Checks an output's sampled rows against `formula`, and all its rows for NaN."""
    formula = functools.cache(formula)

    def check(out: Tensor) -> list[Error]:
        exact, plain = formula(torch.float64), formula(out.dtype)
        error = against_plain("output", sample(out), exact, plain, rounding(out.dtype))
        if not out.isfinite().all():
            error.value = None
        return [error]

    return check
