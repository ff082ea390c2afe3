"""The vision tower of transformers' Qwen3.5, which packs the images of a batch into one row."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor
from transformers.models.qwen3_5 import modeling_qwen3_5 as stock

from hopkern.blocks import vision
from hopkern.models._encoder import TOKENS, WIDTH, EncoderAttention, EncoderLayer, encoder_family
from hopkern.models._family import Family
from hopkern.models._fusable import UnfusableError
from hopkern.models._vision import (
    DROPS,
    MLPS,
    MlpForm,
    attributes_of,
    read_layer,
    read_mlp,
    read_norm,
)
from hopkern.ops.attention import varlen_attention

MLP = MLPS[stock.Qwen3_5VisionMLP] = MlpForm("linear_fc1", "linear_fc2", "act_fn")


def _without_hint(kwargs: dict[str, Any]) -> dict[str, Any]:
    return kwargs | {"max_seqlen": None}


class Attention(EncoderAttention):
    replaces = "Qwen3_5VisionAttention"
    needs = ("qkv", "proj", "num_heads", "scaling", "attention_dropout", "config")

    def forward(  # type: ignore[override]
        self: Any,
        hidden_states: Tensor,
        cu_seqlens: Tensor,
        position_embeddings: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        x, starts, rope = hidden_states, cu_seqlens, position_embeddings
        drops = self.training and self.attention_dropout
        if drops or not self.takes(None, args, _without_hint(kwargs)):
            return super(EncoderAttention, self).forward(x, starts, rope, *args, **kwargs)
        q, k, v = self.qkv(x).unflatten(-1, (3, self.num_heads, -1)).unbind(1)
        q, k = stock.apply_rotary_pos_emb_vision(q, k, *rope)
        starts = starts.to(x.device)
        return self.proj(varlen_attention(q, k, v, starts, starts, scale=self.scaling).flatten(1))


class Layer(EncoderLayer):
    replaces = "Qwen3_5VisionBlock"
    attention_name = "attn"
    attention_kind: ClassVar[type] = stock.Qwen3_5VisionAttention

    def read(self) -> tuple[vision.Attention, vision.Mlp]:
        parts = self._modules
        own = attributes_of(parts["attn"], self.attention_kind)
        if own["training"] and own["attention_dropout"]:
            raise UnfusableError(DROPS, parts["attn"])
        qkv, out = read_layer(own["_modules"]["qkv"]), read_layer(own["_modules"]["proj"])
        norm, heads, scale = read_norm(parts["norm1"]), own["num_heads"], own["scaling"]
        attention = vision.Attention(norm, qkv, None, None, out, heads=heads, scale=scale)
        return attention, read_mlp(parts["mlp"], parts["norm2"], None)

    def _packed_tokens(self, starts: Tensor, rope: Any, args: Any, kwargs: Any) -> vision.Tokens:
        self.read_tokens(None, args, _without_hint(kwargs))
        cos, sin = rope
        return vision.Tokens(starts=starts.to(cos.device), tables=vision.Tables(cos, sin))

    def forward(  # type: ignore[override]
        self,
        hidden_states: Tensor,
        cu_seqlens: Tensor,
        position_embeddings: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        x, starts, rope = hidden_states, cu_seqlens, position_embeddings
        out = self.fused(x, self._packed_tokens, starts, rope, args, kwargs)
        if out is None:
            return super(EncoderLayer, self).forward(x, starts, rope, *args, **kwargs)
        return out


def _calls() -> list[dict[str, Any]]:
    rope = tuple(torch.randn(2, TOKENS, WIDTH // 2, dtype=torch.float32))
    starts = torch.tensor([0, 2, TOKENS], dtype=torch.int32)
    return [{"cu_seqlens": starts, "position_embeddings": rope}]


def family(attention: type[Attention], layer: type[Layer], block: Callable[[Any], Any]) -> Family:
    return encoder_family((attention, layer), block, _calls, (TOKENS, WIDTH))


FAMILY = family(Attention, Layer, stock.Qwen3_5VisionBlock)
