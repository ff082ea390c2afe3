"""What the patches of transformers' models share."""

import copy
from collections.abc import Sequence
from dataclasses import fields
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutputWithPast

from hopkern.models._replacement import Obstacle, Replacement, forward_owner
from hopkern.nn._attention import is_intercepted
from hopkern.ops.attention.like_pytorch import attend

# The keyword of a model's cache, which was renamed in 5.24. Callers may still use the older ones.
CACHE = fields(BaseModelOutputWithPast)[1].name
CACHE_NAMES = ("cache", "past_key_values", "cache_params")

_PLAIN_ATTENTION = ("sdpa", "hopkern", "eager", "flex_attention", None)
# Keywords that a model hands down to its layers, and that attention does not read.
_NOT_FOR_ATTENTION = (
    *("output_attentions", "output_hidden_states", "return_dict"),
    *("interpolate_pos_encoding", "num_items_in_batch"),
)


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


class EncoderAttention(Replacement):
    """The attention of a vision encoder."""

    change = "attention"

    def obstacle(self: Any) -> Obstacle | None:
        name = self.config._attn_implementation
        if name not in _PLAIN_ATTENTION and "flash_attention" not in name:
            return Obstacle(f"attn_implementation is {name!r}")
        return Obstacle("it is causal") if getattr(self, "is_causal", False) else None

    def takes(self: Any, mask: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Whether plain attention is all that this call asks for."""
        obstacle, name = self.obstacle(), self.config._attn_implementation
        # `output_attentions` collects through hooks, and does not reach every model's layers.
        if name == "eager" and (kwargs.get("output_attentions") or is_intercepted(self)):
            obstacle = Obstacle("a hook or the caller may read the attention weights")
        if mask is not None and (type(mask) is not Tensor or mask.ndim != 4):
            obstacle = Obstacle(f"its mask is made for {name!r}")
        for key, value in (*enumerate(args), *kwargs.items()):
            if value is not None and value is not False and key not in _NOT_FOR_ATTENTION:
                obstacle = Obstacle(f"hopkern does not know its argument {key!r}")
        if obstacle and name != "hopkern":  # There the stock code calls our attention.
            self.fall_back(obstacle)
        return obstacle is None

    def attend(
        self: Any, projected: tuple[Tensor, ...], size: int, mask: Tensor | None, dropout: float
    ) -> Tensor:
        """From `[B, T, H * size]` queries, keys and values, to that shape."""
        q, k, v = (x.view(*x.shape[:2], x.shape[2] // size, size) for x in projected)
        dropout = dropout if self.training else 0.0
        return attend(q, k, v, mask, dropout, scale=self.scaling).flatten(2)


def build_encoder_attention(modules: Sequence[Any]) -> nn.Module:
    config = tiny_config(modules[0].config, hidden_size=32, num_attention_heads=2)
    return forward_owner(modules[0])(config)


def run_encoder_attention(module: Any) -> list[Tensor]:
    x = torch.randn(2, 5, 32, dtype=torch.float32)
    outputs = [module(x)]
    if hasattr(module, "o_proj"):  # The older layout takes no mask.
        outputs.append(module(x, torch.randn(2, 1, 5, 5, dtype=torch.float32)))
    return [out for out, _ in outputs]
