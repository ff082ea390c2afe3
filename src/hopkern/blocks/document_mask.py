"""A mask for `scaled_dot_product_attention` that is never built."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from hopkern.blocks.boundaries import Boundaries, Runs
from hopkern.blocks.bounded_attention import attend_within


class DocumentMask:
    """As `attn_mask`, turns the call into attention within each document."""

    def __init__(
        self,
        boundaries: Boundaries,
        causal: bool,
        window: tuple[int | None, int | None] = (None, None),
    ) -> None:
        self.boundaries, self.causal, self.window = boundaries, causal, window

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is not torch.nn.functional.scaled_dot_product_attention:
            return NotImplemented
        return _as_sdpa(*args, **kwargs or {})

    def attend(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        """From and to `[batch, tokens, heads, size]`, with the options of `attend_within`."""
        found = self.boundaries
        if found.device != q.device:  # The model's layers lie on several devices.
            offsets, keep = (
                x if x is None else x.to(q.device) for x in (found.offsets, found.keep)
            )
            runs = found.runs and Runs(*(x.to(q.device) for x in found.runs))
            found = replace(found, device=q.device, offsets=offsets, keep=keep, runs=runs, memo={})
        return attend_within(q, k, v, found, causal=self.causal, window=self.window, **options)


def _as_sdpa(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: DocumentMask,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if is_causal:
        raise ValueError("is_causal must be False beside a mask of packed documents")
    q, k, v = (x.transpose(1, 2) for x in (query, key, value))
    return attn_mask.attend(q, k, v, scale=scale, dropout=dropout_p).transpose(1, 2)
