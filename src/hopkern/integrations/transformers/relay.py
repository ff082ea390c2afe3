"""Gets `cu_seq_lens_q` to attention in a decoder whose layers do not pass keywords on.

They all pass the mask on, so a hook on the decoder lets the offsets ride on that.
"""

import inspect
from typing import Any

import torch
from torch import Tensor


def install(model: Any) -> None:
    if _relay not in model._forward_pre_hooks.values():
        model.register_forward_pre_hook(_relay, with_kwargs=True)


def offsets_on(padding: Tensor | None) -> Tensor | None:
    return getattr(padding, "hopkern_offsets", None)


def _relay(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if kwargs.get("cu_seq_lens_q") is None or model.config._attn_implementation != "hopkern":
        return None
    if args:
        kwargs = dict(zip(inspect.signature(model.forward).parameters, args, strict=False)) | kwargs
    mask, ids = kwargs.get("attention_mask"), kwargs.get("input_ids")
    tokens = kwargs.get("inputs_embeds") if ids is None else ids
    if tokens is None or not (mask is None or (isinstance(mask, Tensor) and mask.ndim == 2)):
        return None
    if mask is None:
        cache = kwargs.get("past_key_values", kwargs.get("cache"))
        if "read_index" in kwargs:  # Continuous batching has no mask.
            return None
        length = tokens.shape[1] + (0 if cache is None else int(cache.get_seq_length()))
        mask = torch.ones(tokens.shape[0], length, device=tokens.device)
    mask = mask.to(tokens.device) != 0  # So that transformers' own conversion returns this object.
    mask.hopkern_offsets = kwargs["cu_seq_lens_q"]  # type: ignore[attr-defined]
    return (), kwargs | {"attention_mask": mask}
