"""transformers' continuous batching, whose paged cache `extend_attention` reads in place.

A sliding layer's cache is a ring that the step's new keys overwrite, so transformers gathers its
window first, and that runs on `varlen_attention`.
"""

import inspect
from dataclasses import dataclass
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn

from hopkern.integrations.transformers.deferred import defer, source_of
from hopkern.ops.attention import extend_attention, varlen_attention

_WINDOW = "hopkern_window"  # The keyword by which a layer's `update` tells its attention.


@dataclass(eq=False)
class _Slots:
    """The keys or the values of a step's sequences, end to end."""

    cache: Tensor  # [slots, heads, size]
    indices: Tensor

    def read(self) -> Tensor:
        return self.cache[self.indices].transpose(0, 1)[None]

    def derived(self, result: Tensor) -> Tensor:
        return result

    def deferred(self) -> Tensor:
        _, heads, size = self.cache.shape
        return defer(self, (1, heads, self.indices.shape[0], size), self.cache[0, 0, 0])


def attend_paged(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    options: dict[str, Any],
    kwargs: dict[str, Any],
) -> Tensor:
    """From `[1, H, T, D]` to `[1, T, H, D]`."""
    q_offsets, k_offsets = kwargs["cu_seq_lens_q"], kwargs["cu_seq_lens_k"]
    window, cache = kwargs.get(_WINDOW, kwargs.get("sliding_window")), kwargs.get("cache")
    keys, values = source_of(key), source_of(value)
    if cache is not None:  # Older layers leave the update to the attention function.
        layer, indices = module.layer_idx, kwargs["read_index"]
        window = cache.sliding_windows[layer] if cache.sliding_windows[layer] > 1 else None
        if window is None:
            group, place = cache.layer_index_to_group_indices[layer]
            if indices[group].numel() > 0:
                keys = _Slots(cache.key_cache[place], indices[group])
                values = _Slots(cache.value_cache[place], indices[group])
                indices = [each[:0] for each in indices]  # With nothing to read, it only writes.
        new = cache.update(key, value, layer, indices, kwargs["write_index"])
        key, value = (x.transpose(0, 1)[None] for x in new)
    if isinstance(k_offsets, dict):
        k_offsets = k_offsets["sliding_attention" if window else "full_attention"]

    q = query[0].transpose(0, 1)
    options = options | {"causal": True, "window": (window - 1 if window else None, None)}
    out: Tensor
    if keys is not None and values is not None:
        cached = keys.cache, values.cache, q_offsets, k_offsets, keys.indices
        out = extend_attention(q, None, None, *cached, **options)
    else:
        k, v = key[0].transpose(0, 1), value[0].transpose(0, 1)
        out = varlen_attention(q, k, v, q_offsets, k_offsets, **options)
    return out[None]


def register() -> None:
    from transformers.generation.continuous_batching.cache import PagedAttentionCache
    from transformers.generation.continuous_batching.continuous_api import ContinuousBatchingManager

    _keep_our_name(ContinuousBatchingManager)
    if "kwargs" in inspect.signature(PagedAttentionCache.update).parameters:
        _defer_gathering(PagedAttentionCache)


def _is_ours(config: Any) -> bool:
    return bool(config.get_text_config()._attn_implementation == "hopkern")


def _keep_our_name(manager: Any) -> None:
    """The manager has a closed list of implementations, and switches a model to one of those."""
    stock = manager.switch_to_cb_friendly_attn

    @wraps(stock)
    def switch(self: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        if not _is_ours(model.config):
            stock(self, model, *args, **kwargs)

    manager.switch_to_cb_friendly_attn = switch


def _defer_gathering(cache: Any) -> None:
    """Newer layers call `update` themselves, which would copy every cached key at every step."""
    stock = cache.update

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    @wraps(stock)
    def update(
        self: Any, key_states: Tensor, value_states: Tensor, layer_idx: int, kwargs: Any
    ) -> Any:
        if not _is_ours(self.config):
            return stock(self, key_states, value_states, layer_idx, kwargs)
        allocator, indices = self.layer_to_allocator[layer_idx], kwargs["read_index"]
        is_sliding = allocator.layer_type == "sliding_attention"
        kwargs[_WINDOW] = allocator.sliding_window if is_sliding else None
        views = getattr(allocator, "_kv_token_views", None)  # A cache of latents has none.
        if is_sliding or views is None or indices[allocator.index].numel() == 0:
            return stock(self, key_states, value_states, layer_idx, kwargs)
        kwargs["read_index"] = [
            each[:0] for each in indices
        ]  # With nothing to read, it only writes.
        stock(self, key_states, value_states, layer_idx, kwargs)
        kwargs["read_index"] = indices
        slots = min(len(view) for view in views[layer_idx])
        return tuple(
            _Slots(x[:slots], indices[allocator.index]).deferred() for x in views[layer_idx]
        )

    cache.update = update
