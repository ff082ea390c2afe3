"""Packed documents in a transformers decoder: finding them, and telling each kind of attention."""

from typing import Any

import torch
from torch import Tensor
from transformers.masking_utils import (
    create_bidirectional_mask,
    create_bidirectional_sliding_window_mask,
    create_causal_mask,
    create_sliding_window_causal_mask,
    packed_sequence_mask_function,
)

from hopkern.blocks.boundaries import Boundaries, can_read, find_boundaries
from hopkern.blocks.document_mask import DocumentMask
from hopkern.models._transformers import cache_in

# The keywords under which a model hands its recurrent layers the documents' offsets, and each
# token's place in its document.
OFFSETS, PLACES = "hopkern_document_offsets", "hopkern_document_places"
# And its attention's mask, where the stock model would not let that through.
RELAYED_MASK = "hopkern_attention_mask"
_VARLEN_KEYWORDS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")

_NO_CACHE = "packed documents cannot share a cache: pass use_cache=False and no past_key_values"


def without_offsets(kwargs: dict[str, Any]) -> dict[str, Any]:
    """Without the keywords by which transformers' flattening collator marks documents."""
    return {name: x for name, x in kwargs.items() if name not in (*_VARLEN_KEYWORDS, "seq_idx")}


def tokens_in(inputs: dict[str, Any]) -> Tensor | None:
    """Their ids or their embeddings."""
    ids: Tensor | None = inputs.get("input_ids")
    return inputs.get("inputs_embeds") if ids is None else ids


def padding_in(mask: Any) -> Tensor | None:
    """The `[batch, tokens]` mask in a model's `attention_mask`, if it is or holds one."""
    mask = mask.get("linear_attention") if isinstance(mask, dict) else mask
    return mask if isinstance(mask, Tensor) and mask.ndim == 2 else None


def find_documents(inputs: dict[str, Any], training: bool) -> Boundaries | None:
    """From a decoder's arguments. None if each row is one document."""
    x, mask = tokens_in(inputs), inputs.get("attention_mask")
    offsets, positions = inputs.get("cu_seq_lens_q"), inputs.get("position_ids")
    if offsets is None and (numbers := inputs.get("seq_idx")) is not None:
        offsets = numbers.flatten().diff().nonzero().squeeze(1) + 1
    if x is None or (offsets is None and (positions is None or x.shape[1] <= 1)):
        return None
    has_cache, padding = cache_in(inputs) is not None, padding_in(mask)
    if offsets is not None:
        if has_cache:
            raise ValueError("past_key_values must be None with cu_seq_lens_q, got a cache")
        keys = inputs.get("cu_seq_lens_k")
        if keys is not None and can_read(keys) and keys.tolist() != offsets.tolist():
            raise ValueError(f"cu_seq_lens_k must equal cu_seq_lens_q, {offsets}, got {keys}")
    elif torch.compiler.is_compiling():
        # Only the running graph will know, so a call that is after a cache must not be packed.
        use_cache = inputs.get("use_cache")
        has_cache |= bool(use_cache or (use_cache is None and mask is not None and not training))
    elif has_cache and not can_read(positions):  # type: ignore[arg-type]
        return None
    if has_cache and mask is not None and padding is not mask:
        return None  # `generate` has made the masks, and padding's positions would look packed.

    batch, tokens = x.shape[:2]
    padding = None if padding is None else padding[:, -tokens:].expand(batch, tokens)
    found = find_boundaries(
        batch, tokens, x.device, mask=padding, offsets=offsets, positions=positions
    )
    if found.offsets is None or not has_cache:
        return None if found.offsets is None else found
    if not torch.compiler.is_compiling():
        raise ValueError(_NO_CACHE)
    torch._check(found.offsets.shape[0] == batch + 1, lambda: _NO_CACHE)
    return None


def find_rows(inputs: dict[str, Any]) -> Boundaries | None:
    """For a call that is not packed. None if it has a cache, or a mask of more than padding."""
    x, mask = tokens_in(inputs), inputs.get("attention_mask")
    if x is None or cache_in(inputs) is not None:
        return None
    if mask is not None and (
        not isinstance(mask, Tensor) or mask.shape != x.shape[:2] or mask.is_floating_point()
    ):
        return None
    return find_boundaries(x.shape[0], x.shape[1], x.device, mask=mask)


def recurrent_keywords(documents: Boundaries) -> dict[str, Tensor]:
    return {OFFSETS: documents.all_offsets(), PLACES: documents.places()}


def layer_documents(x: Tensor, kwargs: dict[str, Any]) -> tuple[Tensor | None, Tensor | None]:
    """A recurrent layer's offsets and places, also where no patched model has called it."""
    if OFFSETS not in kwargs and (offsets := kwargs.get("cu_seq_lens_q")) is not None:
        batch, tokens = x.shape[:2]
        kwargs = recurrent_keywords(find_boundaries(batch, tokens, x.device, offsets=offsets))
    return kwargs.get(OFFSETS), kwargs.get(PLACES)


def attention_inputs(
    config: Any,
    documents: Boundaries,
    causal: bool,
    dtype: torch.dtype,
    *,
    slides: bool,
    as_tensor: bool,
) -> tuple[Any, dict[str, Any]]:
    """The mask and the keywords that keep the model's attention within the documents."""
    name = config._attn_implementation or "eager"
    if name in ("sdpa", "hopkern") and not as_tensor:
        if not slides:
            return DocumentMask(documents, causal), {}
        size = config.sliding_window
        return DocumentMask(documents, causal, (size - 1, None) if causal else (size, size)), {}
    if "flash" in name:
        offsets, tokens = _around_padding(documents).int(), documents.tokens
        return None, dict(zip(_VARLEN_KEYWORDS, (offsets, offsets, tokens, tokens), strict=True))
    shape = documents.batch, documents.tokens
    like = torch.empty(*shape, 0, dtype=dtype, device=documents.device)
    within = packed_sequence_mask_function(documents.documents().view(shape))
    if causal:
        create = create_sliding_window_causal_mask if slides else create_causal_mask
        return create(config, like, documents.keep, None, and_mask_function=within), {}
    both_ways = create_bidirectional_sliding_window_mask if slides else create_bidirectional_mask
    return both_ways(config, like, documents.keep, and_mask_function=within), {}


def _around_padding(documents: Boundaries) -> Tensor:
    """Given a padding mask, flash-attn's path ignores the offsets. So padding becomes documents."""
    if documents.keep is None:
        return documents.all_offsets()
    if documents.runs is None:
        raise ValueError(
            'flash-attn cannot mask tokens inside a packed document: use attn_implementation="sdpa"'
        )
    starts, lengths = documents.runs
    offsets: Tensor = torch.cat([documents.all_offsets(), starts, starts + lengths]).unique()
    return offsets
