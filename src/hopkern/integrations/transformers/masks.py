"""The masks that transformers makes for "hopkern".

To a model, each is the additive mask of "eager". To our attention it is a `Pattern`, whose size is
linear in the length. Only a mask with more than causality, a window, documents and padding is
written out.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import masking_utils as masking

from hopkern.blocks.boundaries import Boundaries, can_read, is_traced
from hopkern.integrations.transformers import relay
from hopkern.integrations.transformers.deferred import Deferred, defer, source_of, with_source

MaskFunction = Callable[..., Any]  # (batch, head, query, key) -> whether the key is visible


@dataclass(eq=False)
class Pattern:
    """Which keys each query sees: those that every field allows."""

    shape: tuple[int, int, int]  # batch, queries, keys
    dtype: torch.dtype
    device: torch.device
    is_decoder: bool  # Whether it began as a causal mask, whatever was laid over that.
    causal: bool = False
    window: tuple[int | None, int | None] = (None, None)
    keep: Tensor | None = None  # [batch, keys]
    starts: Tensor | None = None  # [batch, queries], true where a document or a chunk starts
    filled: int | Tensor | None = None  # The keys in use, of which the queries are the last.
    dense: Tensor | None = None  # A 4-D mask, bool or additive, in the place of all the above.
    offsets: Tensor | None = None  # `cu_seq_lens_q`, where the layers do not pass it on.
    is_open: bool = False  # Whether "eager" has no mask here, so that its shape may be any.
    values: Tensor | None = None  # The additive mask, once a model has read it.
    boundaries: dict[object, Boundaries] = field(default_factory=dict)

    def visible(self) -> Tensor:
        """Written out, as a 4-D mask."""
        if self.dense is not None:
            return self.dense
        batch, queries, keys = self.shape
        first = (keys if self.filled is None else self.filled) - queries
        rows, columns = (torch.arange(n, device=self.device) for n in (queries, keys))
        positions, (left, right) = rows[:, None] + first, self.window
        visible = columns <= positions if self.causal else columns >= 0
        visible = visible if left is None else visible & (columns >= positions - left)
        visible = visible if right is None else visible & (columns <= positions + right)
        visible = visible if self.keep is None else visible & self.keep[:, None]
        if self.starts is not None:
            documents = self.starts.cumsum(1)
            visible = visible & (documents[:, :, None] == documents[:, None])
        return visible.expand(batch, queries, keys)[:, None]

    def additive(self) -> Tensor:
        zero = torch.zeros((), dtype=self.dtype, device=self.device)
        return zero.where(self.visible(), torch.finfo(self.dtype).min)

    def read(self) -> Tensor:
        if torch.compiler.is_compiling() and self.values is None:
            return self.additive()
        if self.values is None:
            with torch.inference_mode(False):  # So that it counts writes.
                self.values = self.additive()
        return self.values

    def derived(self, result: Tensor) -> Tensor:
        """A mask that a model makes from ours stays known as ours, unlike a caller's."""
        if result.ndim < 4 or result.shape[-2:] != self.shape[1:]:
            return result
        pattern = replace(self, dense=result, values=result, is_open=False, boundaries={})
        return with_source(result.as_subclass(Deferred), pattern)


def pattern_of(mask: Tensor | None) -> Pattern | None:
    pattern: Pattern | None = source_of(mask)
    if pattern is None or pattern.values is None or pattern.values is pattern.dense:
        return pattern
    is_edited = torch.compiler.is_compiling() or pattern.values._version > 0
    return replace(pattern, dense=pattern.values) if is_edited else pattern


def is_text(config: Any) -> bool:
    return hasattr(config, "vocab_size")


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: MaskFunction = masking.causal_mask_function,
    attention_mask: Tensor | None = None,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    **options: Any,
) -> Tensor | None:
    """For `AttentionMaskInterface`."""
    is_open = mask_function is masking.bidirectional_mask_function
    is_open = is_open and bool(options.get("allow_is_bidirectional_skip"))
    if is_open and attention_mask is not None:
        is_whole = attention_mask.shape[1] >= kv_offset + kv_length
        is_open = is_whole and can_read(attention_mask) and bool(attention_mask.all())
    if is_open and not (is_text(options.get("config")) and q_length == kv_length):
        return None  # Text keeps its mask, by which packed documents know their self-attention.
    like = torch.full((), torch.nan, dtype=dtype, device=device)
    is_decoder = "allow_is_bidirectional_skip" not in options
    blank = Pattern((batch_size, q_length, kv_length), dtype, like.device, is_decoder)
    blank.is_open, blank.offsets = is_open, relay.offsets_on(attention_mask)

    # One query's mask is small. A static cache's must not change its form from step to step.
    is_step = q_length == 1 and not options.get("allow_is_causal_skip")
    pattern = None if is_step else _parse(blank, mask_function, options)
    pattern = pattern and _place(pattern, q_offset, kv_offset, attention_mask)
    if pattern is None:
        options |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
        sizes = {"batch_size": batch_size, "q_length": q_length, "kv_length": kv_length}
        options |= {**sizes, "q_offset": q_offset, "kv_offset": kv_offset, "device": device}
        dense = masking.sdpa_mask(
            mask_function=mask_function, attention_mask=attention_mask, **options
        )
        assert dense is not None  # Neither skip is allowed.
        # A key that no query sees is padding, whose position starts no document.
        pattern = replace(blank, keep=dense[:, 0].any(1), dense=None if q_length == 1 else dense)
    if not is_traced(like):
        return defer(pattern, (batch_size, 1, q_length, kv_length), like)
    return with_source(
        pattern.additive(), pattern
    )  # A compiler drops the values if none reads them.


def _parse(
    pattern: Pattern,
    function: MaskFunction,
    options: dict[str, Any],
    positions: Tensor | None = None,
) -> Pattern | None:
    """`pattern` within `function`, or None unless that is made of parts that we know."""
    if function is masking.bidirectional_mask_function:
        return pattern
    if function is masking.causal_mask_function:
        return replace(pattern, causal=True)
    if torch.compiler.is_dynamo_compiling():
        return _parse_traced(pattern, options)
    maker, held = _closure(function)
    if maker == "and_masks":
        found: Pattern | None = pattern
        for part in held["mask_functions"]:
            found = found and _parse(found, part, options, positions)
        return found
    if maker == "sliding_window_overlay" and pattern.window == (None, None):
        return replace(pattern, window=(held["sliding_window"] - 1, None))
    if maker == "sliding_window_bidirectional_overlay" and pattern.window == (None, None):
        return replace(pattern, window=(held["sliding_window"],) * 2)
    batch, queries, keys = pattern.shape
    if options.get("use_vmap") or queries != keys:
        return None  # In a model's own overlay, a document's tokens need not be consecutive.
    if maker == "remap_positions_for_packed_sequence":  # In a document, they rise as tokens do.
        return _parse(pattern, held["mask_function"], options, held["position_ids"])
    if maker in ("packed_sequence_mask_function", "chunked_overlay"):
        rows, tokens = (torch.arange(n, device=pattern.device) for n in (batch, keys))
        tokens = tokens if positions is None else positions
        starts = pad(~function(rows[:, None], 0, tokens[..., 1:], tokens[..., :-1]), (1, 0))
        return replace(
            pattern, starts=starts if pattern.starts is None else starts | pattern.starts
        )
    return None


def _closure(function: MaskFunction) -> tuple[str, dict[str, Any]]:
    """Which of transformers' functions made this one, and from what."""
    if not inspect.isfunction(function) or function.__module__ != masking.__name__:
        return "", {}
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return function.__qualname__.partition(".")[0], {name: x.cell_contents for name, x in cells}


def _parse_traced(pattern: Pattern, options: dict[str, Any]) -> Pattern | None:
    """The compiler cannot open closures. But a mask that SDPA may skip has nothing laid over it."""
    size, config = options.get("local_size"), options.get("config")
    if size is None or size != getattr(config, "sliding_window", None):
        return None
    if options.get("allow_is_causal_skip") and size != getattr(
        config, "attention_chunk_size", None
    ):
        return replace(pattern, causal=True, window=(size - 1, None))
    return (
        replace(pattern, window=(size, size))
        if options.get("allow_is_bidirectional_skip")
        else None
    )


def _place(
    pattern: Pattern, q_offset: int | Tensor, kv_offset: int, padding: Tensor | None
) -> Pattern | None:
    """Adds the padding, and where the queries stand among the keys."""
    _, queries, keys = pattern.shape
    if padding is not None:
        padding = pad(padding, (0, max(0, kv_offset + keys - padding.shape[1])))  # A static cache.
        pattern = replace(pattern, keep=padding[:, kv_offset : kv_offset + keys].bool())
    if not pattern.causal and pattern.window == (None, None) and pattern.starts is None:
        return pattern
    filled = q_offset - kv_offset + queries
    filled = int(filled) if isinstance(filled, Tensor) and can_read(filled) else filled
    if not isinstance(filled, Tensor) and filled == keys:
        return pattern if pattern.starts is None or kv_offset == 0 else None
    if not pattern.causal or pattern.starts is not None:
        return None
    is_inside = isinstance(filled, Tensor) or queries <= filled < keys
    return replace(pattern, filled=filled) if is_inside else None
