"""`attn_implementation="hopkern"`: the function that transformers' attention layers call."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn

from hopkern.blocks.boundaries import Boundaries, can_read, find_boundaries
from hopkern.blocks.bounded_attention import attend_within
from hopkern.blocks.document_mask import DocumentMask
from hopkern.integrations.transformers import paged, survey
from hopkern.integrations.transformers.masks import Pattern, is_text, make_mask, pattern_of
from hopkern.ops.attention.like_pytorch import attend

# Keywords that change the result of other implementations. Models that name any keyword that we
# do not know are refused as they are built, so these can only come through `**kwargs`.
_UNSUPPORTED = ("indices", "block_indices", "sinks", "head_mask", "alibi", "alibi_slopes")
_HAS_CONTEXT = ("is_decoder", "add_cross_attention", "cross_attention_frequency")
_RECURRENT = ("linear_attention", "recurrent", "mamba", "conv", "hybrid", "hybrid_sliding")


def register() -> None:
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionMaskInterface.register("hopkern", make_mask)
    AttentionInterface.register("hopkern", attention_forward)


def attention_forward(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """From `[B, H, T, D]` to `[B, T, H, D]`. As in "eager", a mask overrides `is_causal`."""
    if kwargs.get("output_attentions"):
        message = 'hopkern has no attention weights to return: use attn_implementation="eager"'
        warnings.warn(message, stacklevel=2)
    for name in _UNSUPPORTED:
        if kwargs.get(name) is not None:
            raise ValueError(
                f'hopkern\'s attention has no `{name}`: use attn_implementation="eager"'
            )
    options: dict[str, Any] = {"scale": scaling, "softcap": softcap or None}
    options["sinks"] = None if s_aux is None else s_aux.float()
    if "read_index" in kwargs:
        if position_bias is not None:
            raise ValueError('continuous batching with a position bias needs "paged|eager"')
        return paged.attend_paged(module, query, key, value, options, kwargs), None

    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    if not q.shape[0] == k.shape[0] == v.shape[0]:  # As a Q-Former's queries, shared by a batch.
        batch = max(x.shape[0] for x in (q, k, v))
        q, k, v = (x.expand(batch, -1, -1, -1) for x in (q, k, v))
    if isinstance(attention_mask, DocumentMask):  # A patched model has found its documents.
        return attention_mask.attend(q, k, v, dropout=dropout, **options), None
    pattern = pattern_of(attention_mask)
    if attention_mask is None and q.shape[1] > 1 and _is_causal(module, is_causal):
        pattern = _unmasked_causal(q, k, kwargs.get("sliding_window"))
    if pattern is None and attention_mask is not None and kwargs.get("cu_seq_lens_q") is not None:
        pattern = _models_own(module, q, k, attention_mask, _is_causal(module, is_causal))
    fits = pattern is not None and pattern.shape == (*q.shape[:2], k.shape[1])
    if pattern is not None and pattern.is_open and not fits:
        pattern = attention_mask = None
    if pattern is None:
        return attend(q, k, v, _with_bias(attention_mask, position_bias), dropout, **options), None

    boundaries = _boundaries(module, pattern, q.device, kwargs)
    is_unread = pattern.starts is not None and not can_read(pattern.starts)
    if pattern.dense is not None or position_bias is not None or is_unread or not fits:
        mask = _within_documents(pattern.visible().to(q.device), boundaries)
        return attend(q, k, v, _with_bias(mask, position_bias), dropout, **options), None
    if isinstance(pattern.filled, Tensor):
        options["filled"] = pattern.filled.to(q.device).expand(q.shape[0]).contiguous()
    elif pattern.filled is not None:
        k, v = k[:, : pattern.filled], v[:, : pattern.filled]
    options |= {"causal": pattern.causal, "window": pattern.window, "dropout": dropout}
    return attend_within(q, k, v, boundaries, **options), None


def _is_causal(module: nn.Module, is_causal: bool | None) -> bool:
    if is_causal is not None:
        return bool(is_causal)
    return bool(getattr(module, "is_causal", False)) and survey.heeds_is_causal(type(module))


def _unmasked_causal(q: Tensor, k: Tensor, window: int | None) -> Pattern:
    """As in SDPA, keys beyond the queries are the unused rest of a static cache."""
    (batch, queries), keys = q.shape[:2], k.shape[1]
    bounds, filled = (window - 1 if window else None, None), queries if queries < keys else None
    return Pattern((batch, queries, keys), q.dtype, q.device, True, True, bounds, filled=filled)


def _models_own(
    module: nn.Module, q: Tensor, k: Tensor, mask: Tensor, is_causal: bool
) -> Pattern | None:
    """A mask that we did not make is the caller's, unless this model makes all of its own."""
    if survey.uses_our_masks(type(module)):
        return None
    return Pattern((q.shape[0], q.shape[1], k.shape[1]), q.dtype, q.device, is_causal, dense=mask)


def _boundaries(
    module: nn.Module, pattern: Pattern, device: torch.device, kwargs: dict[str, Any]
) -> Boundaries:
    """Found by the first layer, and kept on the mask that the layers share."""
    if torch.compiler.is_compiling():
        return _find_boundaries(module, pattern, device, kwargs)
    key = (device, id(kwargs.get("cu_seq_lens_q")))
    if key not in pattern.boundaries:
        pattern.boundaries[key] = _find_boundaries(module, pattern, device, kwargs)
    return pattern.boundaries[key]


def _find_boundaries(
    module: nn.Module, pattern: Pattern, device: torch.device, kwargs: dict[str, Any]
) -> Boundaries:
    (batch, queries, keys), filled = pattern.shape, pattern.filled
    keys = keys if filled is None or isinstance(filled, Tensor) else filled
    keep = None if pattern.keep is None else pattern.keep[:, :keys].expand(batch, keys)
    offsets, positions = _packing(module, pattern, kwargs)
    if queries != keys:
        own = find_boundaries(batch, queries, device, offsets=offsets if queries > 1 else None)
        if own.offsets is not None:
            raise ValueError("packed documents cannot continue a cache: pass past_key_values=None")
        return find_boundaries(batch, keys, device, mask=keep)
    found = find_boundaries(batch, keys, device, mask=keep, offsets=offsets, positions=positions)
    is_packed = found.offsets is not None
    if pattern.starts is not None and can_read(pattern.starts):
        cuts = pattern.starts.flatten().nonzero().squeeze(1).to(device)
        found = find_boundaries(
            batch, keys, device, mask=keep, offsets=torch.cat([cuts, found.all_offsets()]).sort()[0]
        )
        # Where the positions reach us, they tell a gap from a new document.
        is_packed |= found.offsets is not None and kwargs.get("position_ids") is None
    if is_packed and _mixes_tokens_elsewhere(getattr(module, "config", None)):
        raise ValueError(
            "this model's recurrent or convolutional layers would join packed documents: give "
            "each its own row, with padding. In Qwen3.5 and Qwen3-Next, hopkern.patch(model) "
            "keeps them apart"
        )
    return found


def _mixes_tokens_elsewhere(config: Any) -> bool:
    kinds = getattr(config, "layer_types", None) or getattr(config, "layers_block_type", None)
    has_trigrams = getattr(config, "trigram_input", False)  # MobileBERT's embeddings
    return has_trigrams or any(kind in _RECURRENT for kind in kinds or ())


def _packing(
    module: nn.Module, pattern: Pattern, kwargs: dict[str, Any]
) -> tuple[Tensor | None, Tensor | None]:
    """The offsets and positions, if they are this layer's.

    A model hands the text's keywords to all its parts, a vision tower and cross-attention included.
    """
    config, (batch, queries, keys) = getattr(module, "config", None), pattern.shape
    offsets, positions = kwargs.get("cu_seq_lens_q", pattern.offsets), kwargs.get("position_ids")
    if config is not None and not is_text(config):
        return None, None
    if pattern.is_decoder:
        # transformers reads the positions only if there is neither a mask nor a cache. It may also
        # pass one row of multimodal ones, which repeat. So here they count where they return to 0.
        if offsets is not None or positions is None or not can_read(positions):
            return offsets, None
        fits = positions.shape in ((1, queries), (batch, queries))
        return None, positions.expand(3, -1, -1) if fits else None
    is_cross = getattr(module, "is_decoder", False) or "Cross" in type(module).__name__
    if offsets is None or queries != keys or is_cross:
        return None, None
    if getattr(config, "is_encoder_decoder", False) or hasattr(config, "num_decoder_layers"):
        if len(offsets) > batch + 1 and can_read(offsets) and offsets[-1] == batch * keys:
            raise ValueError(
                "an encoder-decoder cannot keep packed documents apart: pad them instead"
            )
        return None, None
    has_context = any(getattr(config, name, False) for name in _HAS_CONTEXT)
    return None if has_context else offsets, None


def _within_documents(mask: Tensor, boundaries: Boundaries) -> Tensor:
    if boundaries.offsets is None:
        return mask
    documents = boundaries.documents().view(boundaries.batch, 1, boundaries.tokens)
    same = documents[..., None] == documents[..., None, :]
    same = torch.nn.functional.pad(same, (0, mask.shape[-1] - boundaries.tokens))  # A static cache.
    return mask.where(same, -torch.inf) if mask.is_floating_point() else mask & same


def _with_bias(mask: Tensor | None, bias: Tensor | None) -> Tensor | None:
    if mask is None or bias is None:
        return bias if mask is None else mask
    return bias + mask if mask.is_floating_point() else bias.where(mask, -torch.inf)
