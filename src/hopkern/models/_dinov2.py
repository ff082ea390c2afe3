"""transformers' DINOv2. The model with registers has the same layers, under other names."""

from types import ModuleType
from typing import Any, ClassVar, NamedTuple

from torch import Tensor
from transformers.models.dinov2 import modeling_dinov2

from hopkern.blocks import vision
from hopkern.models._encoder import (
    AttentionForm,
    EncoderAttention,
    EncoderLayer,
    encoder_family,
    read_attention,
)
from hopkern.models._family import Family
from hopkern.models._replacement import Replacement
from hopkern.models._vision import (
    DROP_RATES,
    LAYER_SCALES,
    MLPS,
    MlpForm,
    attributes_of,
    read_layer_scale,
    read_mlp,
    require_idle,
)

# In 5.17, `Dinov2Attention` holds a `Dinov2SelfAttention` and the output's projection, and a layer
# takes no mask.
IS_NESTED = hasattr(modeling_dinov2, "Dinov2SelfAttention")


class Kinds(NamedTuple):
    """A model's classes."""

    layer: Any
    attention: Any
    self_attention: Any  # These two only if it is nested.
    self_output: Any


def declare(stock: ModuleType, prefix: str) -> Kinds:
    kinds = {name.removeprefix(prefix): kind for name, kind in vars(stock).items()}
    LAYER_SCALES[kinds["LayerScale"]] = "lambda1"
    DROP_RATES[kinds["DropPath"]] = "drop_prob"
    if IS_NESTED:
        MLPS[kinds["MLP"]] = MlpForm("fc1", "fc2", "activation")
        MLPS[kinds["SwiGLUFFN"]] = MlpForm("weights_in", "weights_out", None, is_gated=True)
    else:
        MLPS[kinds["MLP"]] = MlpForm("fc1", "fc2", "activation_fn")
        MLPS[kinds["SwiGLUFFN"]] = MlpForm("gate_proj", "down_proj", "act_fn", True, "up_proj")
    return Kinds(*map(kinds.get, ("Layer", "Attention", "SelfAttention", "SelfOutput")))


class Attention(EncoderAttention):
    replaces = "Dinov2Attention"


class SelfAttention(EncoderAttention):
    replaces = "Dinov2SelfAttention"
    form = AttentionForm(
        "query", "key", "value", None, "attention_head_size", dropout="dropout_prob"
    )
    needs = form.needs

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not self.takes(None, args, kwargs):
            return super(EncoderAttention, self).forward(hidden_states, *args, **kwargs)
        return self.attend(self.project(hidden_states), None)


class Layer(EncoderLayer):
    replaces = "Dinov2Layer"
    kinds: ClassVar[Kinds] = declare(modeling_dinov2, "Dinov2")

    def attention_module(self) -> Any:
        outer: Any = self._modules["attention"]
        return outer._modules["attention"] if IS_NESTED else outer

    def read(self) -> tuple[vision.Attention, vision.Mlp]:
        parts, kinds = self._modules, self.kinds
        require_idle(parts["drop_path"])
        module, norm = parts["attention"], parts["norm1"]
        scale = read_layer_scale(parts["layer_scale1"])
        if IS_NESTED:
            inner = attributes_of(module, kinds.attention)["_modules"]
            output = attributes_of(inner["output"], kinds.self_output)["_modules"]
            require_idle(output["dropout"])
            module, kind, form = inner["attention"], kinds.self_attention, SelfAttention.form
            attention = read_attention(module, kind, form, norm, scale, output["dense"])
        else:
            attention = read_attention(module, kinds.attention, Attention.form, norm, scale)
        scale = read_layer_scale(parts["layer_scale2"])
        return attention, read_mlp(parts["mlp"], parts["norm2"], scale)

    if IS_NESTED:

        def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
            out = (
                None
                if args or kwargs
                else self.fused(hidden_states, self.read_tokens, None, (), {})
            )
            if out is None:
                return super(EncoderLayer, self).forward(hidden_states, *args, **kwargs)
            return out


def family(attention: type[Replacement], nested: type[Replacement], layer: type[Layer]) -> Family:
    if IS_NESTED:
        return encoder_family((nested, layer), layer.kinds.layer, lambda: [{}])
    return encoder_family((attention, layer), layer.kinds.layer)


FAMILY = family(Attention, SelfAttention, Layer)
