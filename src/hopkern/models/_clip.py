"""transformers' CLIP, both towers. Its layers are SigLIP's, but those for text are causal."""

from typing import Any

from torch import Tensor
from transformers.models.clip import modeling_clip as stock

from hopkern.blocks import vision
from hopkern.models import _siglip
from hopkern.models._encoder import EncoderAttention, encoder_family, masked_calls
from hopkern.models._vision import MLPS, MlpForm

MLPS[stock.CLIPMLP] = MlpForm("fc1", "fc2", "activation_fn")


def _split_causal(attention: Any, mask: Any, kwargs: dict[str, Any]) -> tuple[bool, dict[str, Any]]:
    """Whether a call is causal, and its other keywords. A 4-D mask says it all by itself."""
    if not kwargs.get("is_causal"):
        return False, kwargs
    obeys = attention.config._attn_implementation not in ("eager", "flex_attention", None)
    return obeys and mask is None, kwargs | {"is_causal": None}


class Attention(_siglip.Attention):
    replaces = "CLIPAttention"

    def forward(
        self, hidden_states: Tensor, attention_mask: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        x, mask = hidden_states, attention_mask
        causal, rest = _split_causal(self, mask, kwargs)
        if not self.takes(mask, args, rest):
            return super(EncoderAttention, self).forward(x, mask, *args, **kwargs)
        return self.attend(self.project(x), mask, causal)


class Layer(_siglip.Layer):
    replaces = "CLIPEncoderLayer"
    attention_kind = stock.CLIPAttention

    def read_tokens(
        self, mask: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> vision.Tokens:
        causal, rest = _split_causal(self.attention_module(), mask, kwargs)
        tokens = super().read_tokens(mask, args, rest)
        return vision.Tokens(causal=True) if causal else tokens


def _calls() -> list[dict[str, Any]]:
    return [call | causal for call in masked_calls() for causal in ({}, {"is_causal": True})]


FAMILY = encoder_family((Attention, Layer), stock.CLIPEncoderLayer, _calls)
