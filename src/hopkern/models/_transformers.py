"""What the patches of transformers' models share."""

from typing import Any

from torch import Tensor

from hopkern.ops.attention.like_pytorch import attend


def wants_weights(module: Any, kwargs: dict[str, Any]) -> bool:
    """Whether someone may read the attention weights, which only "eager" gives.

    `output_attentions` collects them through hooks, and does not reach every model's layers.
    """
    is_watched = bool(module._forward_hooks or kwargs.get("output_attentions"))
    return is_watched and module.config._attn_implementation == "eager"


def attend_projected(
    projected: tuple[Tensor, ...], head_size: int, scale: float, mask: Tensor | None, dropout: float
) -> Tensor:
    """Attention from `[B, T, H * D]` queries, keys and values, to that shape."""
    q, k, v = (x.view(*x.shape[:2], x.shape[2] // head_size, head_size) for x in projected)
    return attend(q, k, v, mask, dropout, scale=scale).flatten(2)
