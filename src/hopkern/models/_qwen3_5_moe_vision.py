"""The vision tower of Qwen3.5's mixtures of experts: the dense models', under other names."""

from transformers.models.qwen3_5_moe import modeling_qwen3_5_moe as stock

from hopkern.models import _qwen3_5_vision as dense
from hopkern.models._vision import MLPS

MLPS[stock.Qwen3_5MoeVisionMLP] = dense.MLP


class Attention(dense.Attention):
    replaces = "Qwen3_5MoeVisionAttention"


class Layer(dense.Layer):
    replaces = "Qwen3_5MoeVisionBlock"
    attention_kind = stock.Qwen3_5MoeVisionAttention


FAMILY = dense.family(Attention, Layer, stock.Qwen3_5MoeVisionBlock)
