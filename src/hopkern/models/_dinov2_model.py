"""transformers' DINOv2, with or without registers: what comes before and between its blocks.

For one image, the GPU would wait for the stock code's decorators and small operations for as long
as five blocks take.
"""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutputWithPooling

from hopkern.blocks.vision import TokensArgs
from hopkern.models._encoder import WIDTH
from hopkern.models._family import Family
from hopkern.models._fusable import UnfusableError
from hopkern.models._patch_embedding import is_inference, read_tokens, run_tokens
from hopkern.models._replacement import Replacement, forward_owner
from hopkern.models._transformers import is_plain_attention, tiny_config
from hopkern.models._vision import attributes_of, require_idle
from hopkern.models._vision_runs import OPENING, Calls, Opening, is_called_plainly, run_in_turn


def _parts_of(owner: Any, name: str, suffix: str) -> dict[str, Any]:
    """The children of a child, which must be of the library's class with that ending."""
    child = owner._modules[name]
    kind = type(child)
    if not (kind.__module__.startswith("transformers.") and kind.__name__.endswith(suffix)):
        raise UnfusableError(f"is a {kind.__name__}", child)
    parts: dict[str, Any] = attributes_of(child, kind)["_modules"]
    return parts


class Embeddings(Replacement):
    replaces = "Dinov2Embeddings"
    change = "tokens and positions"
    needs = ("patch_embeddings", "cls_token", "interpolate_pos_encoding", "dropout")
    is_optional = True

    def _registers(self) -> Tensor | None:
        return None

    def read_tokens(self: Any, images: Tensor) -> TokensArgs | None:
        require_idle(self._modules["dropout"])
        conv = _parts_of(self, "patch_embeddings", "PatchEmbeddings")["projection"]
        leading = self._parameters["cls_token"], self._registers()
        return read_tokens(images, conv, *leading, self.interpolate_pos_encoding)

    def forward(self: Any, pixel_values: Any, *args: Any, **kwargs: Any) -> Any:
        has_more = any(each is not None for each in (*args, *kwargs.values()))
        is_simple = not has_more and is_inference(pixel_values)
        out = run_tokens(self.read_tokens, pixel_values) if is_simple else None
        return super().forward(pixel_values, *args, **kwargs) if out is None else out


class Model(Replacement):
    replaces = "Dinov2Model"
    change = "several blocks a call"
    needs = ("embeddings", "encoder", "layernorm", "config")
    is_optional = True

    def _plain_layers(self: Any) -> list[Any] | None:
        """The encoder's, if a call with images alone would only run one after another."""
        try:
            layers = [*_parts_of(self, "encoder", "Encoder")["layer"]._modules.values()]
            config = self._modules["encoder"].config
            own = object.__getattribute__(config, "__dict__")  # Its own lookups are slow.
            is_plain = (
                config is self.config
                and own["return_dict"]
                and not (own["output_hidden_states"] or own["_output_attentions"])
                and own.get("is_causal") is None
                and is_plain_attention(own["_attn_implementation_internal"])
            )
        except (UnfusableError, KeyError):
            return None
        # The encoder keeps an outer model from collecting through transformers' own hooks.
        return layers if is_plain and not any(x._forward_hooks for x in layers) else None

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        pixels: Any = args[0] if args else kwargs.get("pixel_values")
        if len(args) + len(kwargs) != 1 or not is_inference(pixels):
            return super().forward(*args, **kwargs)
        parts = self._modules
        opening = Opening(self, parts["embeddings"], pixels, OPENING)
        if (layers := self._plain_layers()) is None:
            opening.discard()
            return super().forward(*args, **kwargs)
        calls: Calls = [(layer, {}) for layer in layers]
        if (x := opening.result) is None:
            tokens, encoder = parts["embeddings"], parts["encoder"]
            x = run_in_turn(calls[:OPENING], tokens(pixels))
            if is_called_plainly(tokens, Embeddings):
                others = chain((self, encoder, encoder.layer), tokens.modules())
                opening.remember(calls[:OPENING], others)
        x = parts["layernorm"](run_in_turn(calls[OPENING:], x, OPENING))
        return BaseModelOutputWithPooling(last_hidden_state=x, pooler_output=x[:, 0])


class EmbeddingsWithRegisters(Embeddings):
    replaces = "Dinov2WithRegistersEmbeddings"

    def _registers(self) -> Tensor | None:
        return self._parameters["register_tokens"]


class ModelWithRegisters(Model):
    replaces = "Dinov2WithRegistersModel"


def _build(modules: Sequence[Any]) -> nn.Module:
    sizes = {"hidden_size": WIDTH, "num_attention_heads": 2, "num_hidden_layers": 2}
    sizes |= {"image_size": 8, "patch_size": 4, "num_channels": 3, "output_hidden_states": False}
    configs = {forward_owner(each): each.config for each in modules}
    return nn.ModuleList(kind(tiny_config(each, **sizes)) for kind, each in configs.items())


@torch.no_grad()
def _run(twins: Any) -> list[Tensor]:
    images = [torch.randn(2, 3, 8, width, dtype=torch.float32) for width in (8, 13)]
    results = [twin(x) for twin in twins for x in images]
    return [x for each in results for x in ([each] if torch.is_tensor(each) else each.values())]


FAMILY = Family((Embeddings, Model, EmbeddingsWithRegisters, ModelWithRegisters), _build, _run)
