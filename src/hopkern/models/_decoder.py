"""A transformers decoder's stack of layers: its documents, its masks and whether it has a cache."""

from dataclasses import replace
from typing import Any, ClassVar

import torch

from hopkern.blocks.boundaries import Boundaries
from hopkern.blocks.document_mask import DocumentMask
from hopkern.models import _documents
from hopkern.models._decoder_layer import DecoderLayer
from hopkern.models._replacement import Replacement
from hopkern.models._transformers import CACHE, cache_in

_ARGUMENTS = ("input_ids", "attention_mask", "position_ids", CACHE, "inputs_embeds", "use_cache")
_FULL, _SLIDING = "full_attention", "sliding_attention"


class CacheNotKept:
    """Stands in a result for the cache, since a loop would take None for an empty one."""

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            "in training mode, a patched model keeps a cache only if it is called with "
            f"use_cache=True, so this one has no {name!r}"
        )


class TextModel(Replacement):
    """Finds packed documents once a step, and keeps every kind of layer within them.

    Its masks also bring SDPA's calls to hopkern's attention.
    """

    change = "attention and packed documents"
    needs = ("config", "layers")
    #: Whether the stock model takes a dict of masks. If not, it lets only a 4-D tensor through.
    takes_masks: ClassVar[bool] = True

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        inputs = dict(**dict(zip(_ARGUMENTS[: len(args)], args, strict=True)), **kwargs)
        documents = _documents.find_documents(inputs, self.training)
        mask, positions = inputs.get("attention_mask"), inputs.get("position_ids")
        if inputs.get("cu_seq_lens_q") is not None or inputs.get("seq_idx") is not None:
            inputs = _documents.without_offsets(inputs)
        if documents is not None:
            inputs["use_cache"] = False  # One row of a cache cannot hold several documents' states.
            if self._has_layers("linear_attention"):
                inputs |= _documents.recurrent_keywords(documents)
        elif self._is_plain_sdpa():
            documents = _documents.find_rows(inputs)
        if documents is not None:
            inputs |= self._masks(documents, mask, inputs.get("is_causal"))
        elif mask is None and positions is not None and cache_in(inputs) is None:
            # With no mask, the stock code would start a document where a position jumps ahead.
            x = _documents.tokens_in(inputs)
            if x is not None:
                inputs["attention_mask"] = x.new_ones(x.shape[:2], dtype=torch.bool)
        if not self._has_unasked_cache(inputs):
            return super().forward(**inputs)
        return replace(super().forward(**inputs | {"use_cache": False}), **{CACHE: CacheNotKept()})

    def _has_unasked_cache(self: Any, inputs: dict[str, Any]) -> bool:
        """Whether the stock model would make one in training, which keeps the layers unfused."""
        if not (self.training and torch.is_grad_enabled()) or torch.compiler.is_compiling():
            return False
        if inputs.get("use_cache") is not None or cache_in(inputs) is not None:
            return False
        as_dict = (
            self.config.return_dict if inputs.get("return_dict") is None else inputs["return_dict"]
        )
        return bool(as_dict and self.config.use_cache and not self.gradient_checkpointing)

    def _has_layers(self: Any, kind: str) -> bool:
        return kind in (getattr(self.config, "layer_types", None) or ())

    def _is_plain_sdpa(self: Any) -> bool:
        """Whether hopkern's attention can stand in, and no other code would read the mask."""
        config = self.config
        if config._attn_implementation != "sdpa" or (self.training and config.attention_dropout):
            return False
        return self._has_only_our_layers() and all(x.has_plain_attention() for x in self.layers)

    def _has_only_our_layers(self: Any) -> bool:
        """PyTorch's checkpoint wrapper passes on every argument and attribute, so it counts too."""
        layers = (x._modules.get("_checkpoint_wrapped_module", x) for x in self.layers)
        return all(isinstance(x, DecoderLayer) for x in layers)

    def _masks(self: Any, documents: Boundaries, mask: Any, causal: bool | None) -> dict[str, Any]:
        causal = getattr(self.config, "is_causal", True) if causal is None else causal
        can_relay = self.takes_masks or self._has_only_our_layers()
        masks: dict[str, Any] = {"linear_attention": documents.keep}
        keywords: dict[str, Any] = {}
        for kind in (_FULL, _SLIDING) if self._has_layers(_SLIDING) else (_FULL,):
            masks[kind] = mask.get(kind) if isinstance(mask, dict) else mask
            # Any other is the caller's own.
            if masks[kind] is None or _documents.padding_in(masks[kind]) is not None:
                masks[kind], keywords = _documents.attention_inputs(
                    self.config,
                    documents,
                    causal,
                    self.dtype,
                    slides=kind == _SLIDING,
                    as_tensor=not can_relay,
                )
        if self.takes_masks:
            return {"attention_mask": masks, **keywords}
        if not isinstance(masks[_FULL], DocumentMask):
            return {"attention_mask": masks[_FULL], **keywords}
        stand_in = torch.empty(0, 0, 0, 0, dtype=torch.bool, device=documents.device)
        return {"attention_mask": stand_in, _documents.RELAYED_MASK: masks[_FULL]}


class VisionModel(Replacement):
    """Older versions hand the text's offsets to the vision tower too."""

    change = "packed documents"

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return super().forward(*args, **_documents.without_offsets(kwargs))
