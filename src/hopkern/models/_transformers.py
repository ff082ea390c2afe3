"""What the patches of transformers' models share."""

import copy
from dataclasses import fields
from typing import Any

from transformers.modeling_outputs import BaseModelOutputWithPast

# The keyword of a model's cache, which was renamed in 5.24. Callers may still use the older ones.
CACHE = fields(BaseModelOutputWithPast)[1].name
CACHE_NAMES = ("cache", "past_key_values", "cache_params")


def cache_in(kwargs: dict[str, Any]) -> Any:
    for name in CACHE_NAMES:
        if (cache := kwargs.get(name)) is not None:
            return cache
    return None


def tiny_config(config: Any, **sizes: Any) -> Any:
    """The user's settings, at other sizes."""
    config = copy.deepcopy(config)
    config.update({"output_attentions": False, "return_dict": True, **sizes})
    config._attn_implementation = "sdpa"
    return config
