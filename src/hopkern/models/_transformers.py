"""What the patches of transformers' models share."""

import copy
from dataclasses import fields
from typing import Any

from transformers.modeling_outputs import BaseModelOutputWithPast

# The keyword of a model's cache, which was renamed in 5.24. Callers may still use the older ones.
CACHE = fields(BaseModelOutputWithPast)[1].name
CACHE_NAMES = ("cache", "past_key_values", "cache_params")

_PLAIN_ATTENTION = ("sdpa", "hopkern", "eager", "flex_attention", None)


def cache_in(kwargs: dict[str, Any]) -> Any:
    for name in CACHE_NAMES:
        if (cache := kwargs.get(name)) is not None:
            return cache
    return None


def is_plain_attention(name: str | None) -> bool:
    """Whether this `attn_implementation` is known to compute attention, and nothing else."""
    return name in _PLAIN_ATTENTION or "flash_attention" in str(name)


def tiny_config(config: Any, **sizes: Any) -> Any:
    """The user's settings, at other sizes."""
    config = copy.deepcopy(config)
    config.update({"output_attentions": False, "return_dict": True, **sizes})
    config._attn_implementation = "sdpa"
    return config
