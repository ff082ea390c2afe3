"""Moves keys, values and states between transformers' `DynamicCache` and our loop."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from transformers.cache_utils import DynamicLayer

from hopkern.blocks.decoding.loop import Decoder, Generation, KeyValues, Recurrence


def is_empty(cache: Any) -> bool:
    return not any(
        x.get_seq_length() if type(x) is DynamicLayer else x.has_previous_state[0]
        for x in cache.layers
    )


def fill(cache: Any, caches: Sequence[KeyValues | Recurrence], length: int) -> None:
    """An empty one, as a prompt of that length would."""
    for index, own in enumerate(caches):
        if isinstance(own, KeyValues):
            cache.update(own.keys.transpose(1, 2), own.values.transpose(1, 2), index)
            continue
        cache.update_conv_state(own.history, index, conv_kernel_size=own.history.shape[-1])
        cache.update_recurrent_state(own.state, index)
        _count(cache.layers[index], length - own.history.shape[-1])


def _count(layer: Any, tokens: int) -> None:
    if hasattr(layer, "cumulative_length_linear"):  # Newer caches count a recurrent layer's tokens.
        layer.cumulative_length_linear += tokens


def read(cache: Any, decoder: Decoder) -> list[KeyValues | Recurrence]:
    dtype = decoder.embedding.dtype  # Autocast may have run the prompt in another.
    caches: list[KeyValues | Recurrence] = []
    for scale, held in zip(decoder.scales, cache.layers, strict=True):
        if scale is not None:
            keys, values = (x.transpose(1, 2).to(dtype) for x in (held.keys, held.values))
            caches.append(KeyValues(keys, values, scale))
        else:
            held.conv_states[0] = held.conv_states[0].to(dtype)
            held.recurrent_states[0] = held.recurrent_states[0].float()
            caches.append(Recurrence(held.conv_states[0], held.recurrent_states[0]))
    return caches


@contextmanager
def lent(cache: Any, generation: Generation) -> Iterator[None]:
    """The cache lets go of its keys and values, which are to grow, and gets them back after."""
    prompt = generation.prompt
    pairs = list(zip(cache.layers, prompt.caches, strict=True))
    try:
        for layer, own in pairs:
            if isinstance(own, KeyValues):
                layer.keys = layer.values = None
        yield
    finally:
        for layer, own in pairs:
            if isinstance(own, KeyValues):
                both = own.keys, own.values
                layer.keys, layer.values = (x[:, : generation.length].transpose(1, 2) for x in both)
            else:
                _count(layer, generation.length - prompt.length)
