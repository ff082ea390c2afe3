"""From SGLang's conventions for attention to the operator's."""

from typing import Any

import torch
from torch import Tensor

from hopkern.ops.attention import indexed_cache
from hopkern.ops.attention.args import Cache, PackedMask

# AMD's FP8 formats, which no kernel reads. fp16 and bf16 both hold all their values.
_OTHER_FP8 = (torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)
# The most cached keys that a call takes. For CUDA graphs, SGLang sizes `kv_indices` for its largest
# batch at its longest context, which can be more.
_MOST_KEYS = 1 << 28

SHARED_NAMES = {"scale": "sm_scale", "causal": "is_causal"}
CACHE_NAMES = {
    **SHARED_NAMES,
    "cache.k": "k_buffer",
    "cache.v": "v_buffer",
    "cache.rows.starts": "kv_indptr",
    "cache.indices": "kv_indices",
    "cache.k_scale": "k_scale",
    "cache.v_scale": "v_scale",
    "softcap": "logit_cap",
    "temperature_length": "xai_temperature_len",
}


def refuse_score_mod(score_mod: object, aux_tensors: object) -> None:
    """It is Triton source, which only SGLang's kernels can run."""
    for name, value in (("score_mod", score_mod), ("aux_tensors", aux_tensors)):
        if value is not None:
            raise ValueError(f"{name} must be None, got a {type(value).__name__}")


def positive(value: Any) -> Any:
    """SGLang turns an option off with 0 or -1."""
    return value if (value or 0) > 0 else None


def first(entries: Any, count: int) -> Any:
    """Under CUDA graphs, SGLang passes buffers for its largest batch."""
    is_longer = isinstance(entries, Tensor) and entries.ndim == 1 and entries.shape[0] > count
    return entries[:count] if is_longer else entries


def read_mask(
    values: Any, starts: Tensor | None, offsets: Tensor | None, skip_prefix: bool, batch: int
) -> PackedMask | None:
    """`values` may have any shape and integer dtype."""
    if values is None:
        return None
    if starts is None:
        raise ValueError("mask_indptr must be given with custom_mask, got None")
    if isinstance(values, Tensor) and not values.is_floating_point():
        values = values.flatten()
        if values.dtype != torch.bool:
            values = values.view(torch.uint8) if values.element_size() == 1 else values != 0
    return PackedMask(values, first(starts, batch + 1), first(offsets, batch), skip_prefix)


def is_wider(out: Tensor, q: Tensor) -> bool:
    """SGLang keeps partial results in fp32, to merge them across ranks."""
    narrow = getattr(q, "dtype", None) in (torch.float16, torch.bfloat16)
    return narrow and getattr(out, "dtype", None) == torch.float32


def read_cache(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    starts: Tensor,
    indices: Tensor,
    k_scale: float | Tensor | None,
    v_scale: float | Tensor | None,
    page_size: int | None = None,
) -> Cache:
    if isinstance(k, Tensor) and k.ndim == 4 and page_size not in (None, k.shape[1]):
        raise ValueError(f"page_size must be k_buffer's, {k.shape[1]}, got {page_size}")
    cache = indexed_cache(k, v, starts, first(indices, _MOST_KEYS), k_scale, v_scale)
    return _widened(cache, q.dtype) if getattr(k, "dtype", None) in _OTHER_FP8 else cache


def _widened(cache: Cache, dtype: torch.dtype) -> Cache:
    """A copy in `dtype` of the listed slots, or of the whole cache if that is smaller."""
    k, v, indices = cache.k, cache.v, cache.indices
    slots = k.shape[:-2].numel()
    is_index = isinstance(indices, Tensor) and indices.dtype in (torch.int32, torch.int64)
    if is_index and indices.ndim == 1 and indices.numel() < slots and v.shape[:-1] == k.shape[:-1]:
        inside = indices.clamp(0, slots - 1)
        where = (inside,) if k.ndim == 3 else (inside // k.shape[1], inside % k.shape[1])
        k, v = (x.view(torch.uint8)[where].view(x.dtype) for x in (k, v))
        # An index outside the cache is outside the copy too, and stays for the kernel to find.
        places = torch.arange(indices.numel(), device=indices.device)
        indices = torch.where(inside == indices, places, indices)
    return cache._replace(k=k.to(dtype), v=v.to(dtype), indices=indices)
