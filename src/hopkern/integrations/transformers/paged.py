"""transformers' continuous batching, whose paged cache `extend_attention` reads in place.

A sliding layer's cache is a ring that the step's new keys overwrite, so transformers gathers its
window first, and that runs on `varlen_attention`.
"""

import inspect
from dataclasses import dataclass
from functools import wraps
from typing import Any

import torch
from torch import Tensor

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
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    options: dict[str, Any],
    kwargs: dict[str, Any],
) -> Tensor:
    """From `[1, H, T, D]` to `[1, T, H, D]`."""
    if (
        cache := kwargs.get("cache")
    ) is not None:  # Up to transformers 5.23, layers leave this to us.
        if _takes_keywords(type(cache)):
            key, value = cache.update(key, value, module.layer_idx, kwargs)
        else:
            key, value = _update(_update_by_indices, cache, key, value, module.layer_idx, kwargs)
    keys, values = source_of(key), source_of(value)
    q_offsets, k_offsets = kwargs["cu_seq_lens_q"], kwargs["cu_seq_lens_k"]
    window = kwargs.get(_WINDOW, kwargs.get("sliding_window"))
    if isinstance(k_offsets, dict):
        k_offsets = k_offsets["sliding_attention" if window else "full_attention"]

    q = query[0].transpose(0, 1)
    options = options | {"causal": True, "window": (window - 1 if window else None, None)}
    if keys is not None and values is not None:
        cached = keys.cache, values.cache, q_offsets, k_offsets, keys.indices
        out = extend_attention(q, None, None, *cached, **options)
    else:
        k, v = key[0].transpose(0, 1), value[0].transpose(0, 1)
        out = varlen_attention(q, k, v, q_offsets, k_offsets, **options)
    result: Tensor = out[None]
    return result


def register() -> None:
    from transformers.generation.continuous_batching.cache import PagedAttentionCache
    from transformers.generation.continuous_batching.continuous_api import ContinuousBatchingManager

    _keep_our_name(ContinuousBatchingManager)
    if _takes_keywords(PagedAttentionCache):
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


def _defer_gathering(cache_class: Any) -> None:
    """Newer layers call `update` themselves, which would copy every cached key at every step."""
    stock = cache_class.update

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    @wraps(stock)
    def update(
        self: Any, key_states: Tensor, value_states: Tensor, layer_idx: int, kwargs: Any
    ) -> Any:
        arguments = self, key_states, value_states, layer_idx, kwargs
        return _update(stock, *arguments) if _is_ours(self.config) else stock(*arguments)

    cache_class.update = update


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _takes_keywords(cache_class: Any) -> bool:
    """From transformers 5.21 on."""
    return "kwargs" in inspect.signature(cache_class.update).parameters


def _update_by_indices(cache: Any, key: Tensor, value: Tensor, layer: int, kwargs: Any) -> Any:
    rows = cache.update(key, value, layer, kwargs["read_index"], kwargs["write_index"])
    return [x.transpose(0, 1)[None] for x in rows]


def _update(stock: Any, cache: Any, key: Tensor, value: Tensor, layer: int, kwargs: Any) -> Any:
    """Stores the new keys and values, and returns all of them, deferred where that can be."""
    group, kwargs[_WINDOW], stores = _layout(cache, layer)
    indices = kwargs["read_index"]
    is_gathered = kwargs[_WINDOW] or torch.compiler.is_compiling()
    if is_gathered or stores is None or indices[group].numel() == 0:
        return stock(cache, key, value, layer, kwargs)
    kwargs["read_index"] = [each[:0] for each in indices]  # With nothing to read, it only writes.
    stock(cache, key, value, layer, kwargs)
    kwargs["read_index"] = indices
    slots = min(len(store) for store in stores)
    return [_Slots(store[:slots], indices[group]).deferred() for store in stores]


def _layout(cache: Any, layer: int) -> tuple[int, int | None, tuple[Tensor, Tensor] | None]:
    """A layer's group of indices, its window, and its keys and values, unless it holds latents."""
    if not hasattr(cache, "layer_to_allocator"):  # transformers 5.17
        (group, place), window = (
            cache.layer_index_to_group_indices[layer],
            cache.sliding_windows[layer],
        )
        return (
            group,
            window if window > 1 else None,
            (cache.key_cache[place], cache.value_cache[place]),
        )
    allocator = cache.layer_to_allocator[layer]
    window = getattr(allocator, "sliding_window", None)
    return allocator.index, window, getattr(allocator, "_kv_token_views", {}).get(layer)
