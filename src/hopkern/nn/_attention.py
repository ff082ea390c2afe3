"""The self-attention block of DINOv2 and Depth Anything 3."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import _has_any_global_hook

from hopkern.ops.attention.like_pytorch import QkvArgs, attend, qkv_attention
from hopkern.ops.rope import HeadNorm, RopeArgs, qk_norm_rope, rope_2d

_BACKENDS = (None, "flash_attn", "sdpa", "manual")
_NO_NORM = HeadNorm()


class RotaryPositionEmbedding2D(nn.Module):
    """Turns the first half of each head by a token's y and the second by its x, by rotate-half."""

    def __init__(self, frequency: float = 100.0) -> None:
        super().__init__()
        self.base_frequency = frequency

    def forward(self, tokens: Tensor, positions: Tensor) -> Tensor:
        """`tokens` is `[B, H, N, D]`, and `positions` is `[B, N, 2]`."""
        return rope_2d(tokens.transpose(1, 2), positions, self.base_frequency).transpose(1, 2)


class Attention(nn.Module):
    """Multi-head self-attention with one QKV projection, and optionally QK norm and 2D RoPE.

    Args:
        norm_layer: builds the per-head norms of `qk_norm` from the head size.
        fused_attn: False makes "manual" the default `attn_backend`.
        attn_backend: None or "flash_attn" for hopkern's kernel, "sdpa" for PyTorch's, "manual" for
            plain matrix products.
        rope: called as `rope([B, H, N, D], pos)`. A `RotaryPositionEmbedding2D`, ours or Depth
            Anything 3's, is fused with the norm instead.
    """

    def __init__(
        self,
        dim: int,
        num_heads: int = 8,
        qkv_bias: bool = False,
        proj_bias: bool = True,
        attn_drop: float = 0.0,
        proj_drop: float = 0.0,
        norm_layer: Callable[[int], nn.Module] = nn.LayerNorm,
        qk_norm: bool = False,
        fused_attn: bool = True,
        attn_backend: str | None = None,
        rope: Callable[[Tensor, Tensor], Tensor] | None = None,
    ) -> None:
        super().__init__()
        if num_heads <= 0 or dim % num_heads != 0:
            raise ValueError(f"num_heads must divide dim, {dim}, got {num_heads}")
        if attn_backend not in _BACKENDS:
            raise ValueError(f"attn_backend must be one of {_BACKENDS}, got {attn_backend!r}")
        self.num_heads = num_heads
        self.head_dim = dim // num_heads
        self.scale = self.head_dim**-0.5
        self.fused_attn = fused_attn
        self.attn_backend = attn_backend
        self.qkv = nn.Linear(dim, 3 * dim, bias=qkv_bias)
        self.q_norm = norm_layer(self.head_dim) if qk_norm else nn.Identity()
        self.k_norm = norm_layer(self.head_dim) if qk_norm else nn.Identity()
        self.attn_drop = nn.Dropout(attn_drop)
        self.proj = nn.Linear(dim, dim, bias=proj_bias)
        self.proj_drop = nn.Dropout(proj_drop)
        self.rope = rope

    def forward(
        self, x: Tensor, pos: Tensor | None = None, attn_mask: Tensor | None = None
    ) -> Tensor:
        """`x` is `[B, N, dim]`, `pos` holds each token's (y, x), and `attn_mask` is `[B, N, N]`."""
        backend = self.attn_backend or ("flash_attn" if self.fused_attn else "manual")
        if backend == "flash_attn":
            return attention_block(self, x, pos, attn_mask)
        mask = _mask_of_every_head(x, attn_mask)
        q, k, v = self.qkv(x).unflatten(-1, (3, self.num_heads, -1)).permute(2, 0, 3, 1, 4)
        q, k = _norm_and_turn(self, q, k, self.rope, pos)
        if backend == "sdpa":
            dropout = self.attn_drop.p if self.training else 0.0
            out = nn.functional.scaled_dot_product_attention(q, k, v, mask, dropout)
        else:
            scores = (q * self.scale) @ k.transpose(-2, -1)
            if mask is not None:
                is_bool = mask.dtype == torch.bool
                scores = scores.masked_fill(~mask, -math.inf) if is_bool else scores + mask
            blind = (scores == -math.inf).all(dim=-1, keepdim=True) if mask is not None else None
            weights = scores.softmax(dim=-1)
            out = self.attn_drop(weights if blind is None else weights.masked_fill(blind, 0)) @ v
        result: Tensor = self.proj_drop(self.proj(out.transpose(1, 2).flatten(2)))
        return result


def attention_block(module: Any, x: Tensor, pos: Tensor | None, attn_mask: Tensor | None) -> Tensor:
    """`Attention.forward` on our kernels, for any module with the same attributes."""
    mask = _mask_of_every_head(x, attn_mask)
    children = module._modules  # As an attribute, each child would cost a microsecond.
    rope = module.rope if pos is not None else None
    dropout = module.attn_drop.p if module.training else 0.0
    qkv = _apply_linear(children["qkv"], x)
    norms = _as_head_norm(children["q_norm"]), _as_head_norm(children["k_norm"])
    if mask is None and rope is None and dropout == 0 and norms[0] is norms[1] is _NO_NORM:
        out = qkv_attention(QkvArgs(qkv, module.num_heads))["out"]
    else:
        out = attend(*_split_heads(module, qkv, norms, rope, pos), mask, dropout).flatten(2)
    del qkv  # The output projection then reuses its memory.
    result = _apply_linear(children["proj"], out)
    drop = children["proj_drop"]
    is_idle = type(drop) is nn.Dropout and not drop.training and not is_intercepted(drop)
    return result if is_idle else drop(result)


def project(
    module: Any, x: Tensor, rope: Any = None, pos: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """`[B, N, H, D]` queries, keys and values, from the module's `qkv`, `q_norm` and `k_norm`."""
    children = module._modules
    norms = _as_head_norm(children["q_norm"]), _as_head_norm(children["k_norm"])
    return _split_heads(module, _apply_linear(children["qkv"], x), norms, rope, pos)


def _split_heads(
    module: Any,
    qkv: Tensor,
    norms: tuple[HeadNorm | None, HeadNorm | None],
    rope: Any,
    pos: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    (batch, tokens, width), heads, (q_norm, k_norm) = qkv.shape, module.num_heads, norms
    q, k, v = qkv.view(batch, tokens, 3, heads, width // (3 * heads)).unbind(2)
    if rope is None and q_norm is _NO_NORM and k_norm is _NO_NORM:
        return q, k, v
    # Depth Anything 3's class, which has this name too, reads the positions on the host.
    is_known = rope is None or type(rope).__name__ == RotaryPositionEmbedding2D.__name__
    is_known = is_known and (rope is None or not is_intercepted(rope))
    if is_known and q_norm is not None and k_norm is not None:
        base = 1.0 if rope is None else rope.base_frequency
        turned = qk_norm_rope(RopeArgs(q, k, q_norm, k_norm, None if rope is None else pos, base))
        return turned["q"], turned["k"], v
    q, k = _norm_and_turn(module, q.transpose(1, 2), k.transpose(1, 2), rope, pos)
    return q.transpose(1, 2), k.transpose(1, 2), v


def _apply_linear(layer: Any, x: Tensor) -> Tensor:
    """`layer(x)`. Calling a module costs the host as long as a short attention takes the GPU."""
    if type(layer) is nn.Linear and not is_intercepted(layer):
        own: dict[str, Any] = layer._parameters
        if "weight" in own and "bias" in own:
            return nn.functional.linear(x, own["weight"], own["bias"])
    result: Tensor = layer(x)
    return result


def is_intercepted(module: nn.Module) -> bool:
    """Whether calling `module` does more than run its class's forward pass."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
        or _has_any_global_hook()
    )


def _as_head_norm(norm: nn.Module) -> HeadNorm | None:
    """None for a module that has to be called: one of another kind, or with hooks."""
    if is_intercepted(norm):
        return None
    if type(norm) is nn.Identity:
        return _NO_NORM
    return HeadNorm(norm.eps, norm.weight, norm.bias) if type(norm) is nn.LayerNorm else None


def _norm_and_turn(
    module: Any, q: Tensor, k: Tensor, rope: Any, pos: Tensor | None
) -> tuple[Tensor, Tensor]:
    q, k = module.q_norm(q), module.k_norm(k)
    return (q, k) if rope is None or pos is None else (rope(q, pos), rope(k, pos))


def _mask_of_every_head(x: Tensor, mask: Tensor | None) -> Tensor | None:
    """Also checks the two arguments' shapes, which errors further on would not name."""
    if x.ndim != 3:
        raise ValueError(f"x must have shape [batch, tokens, dim], got {list(x.shape)}")
    if mask is not None and mask.ndim != 3:
        raise ValueError(
            f"attn_mask must have shape [batch, tokens, tokens], got {list(mask.shape)}"
        )
    return None if mask is None else mask[:, None]
