"""Joins attention over two sets of keys."""

import torch
from torch import Tensor

from hopkern.ops.attention.launch import call_binding
from hopkern.reference import attention as reference

_NAMES = {"a.out": "out_a", "a.lse": "lse_a", "b.out": "out_b", "b.lse": "lse_b"}


def merge_attention(
    out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor
) -> tuple[Tensor, Tensor]:
    """Attention over two disjoint sets of keys, from the results for each.

    Args:
        out_a, out_b: `[..., Dv]`.
        lse_a, lse_b: `[...]`, fp32. A part whose LSE is -inf is ignored. Give a sink to one only.

    Returns:
        The output and its LSE.
    """
    parts = (out_a, lse_a, out_b, lse_b)
    for name, part in zip(_NAMES.values(), parts, strict=True):
        if not isinstance(part, Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(part).__name__}")
    compiling = torch.compiler.is_compiling()
    if not (torch.is_grad_enabled() and any(part.requires_grad for part in parts)):
        return _operator(*parts) if compiling else _merge(*parts)
    if not compiling:
        call_binding("merge_attention", (*parts, *_allocate(*parts)), _NAMES, backend="reference")
    return reference.merge_attention(*parts)


def _allocate(out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor) -> tuple[Tensor, Tensor]:
    return out_a.new_empty(out_a.shape), lse_a.new_empty(lse_a.shape)


def _merge(out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor) -> tuple[Tensor, Tensor]:
    parts = (out_a, lse_a, out_b, lse_b)
    merged = _allocate(*parts)
    if call_binding("merge_attention", (*parts, *merged), _NAMES):
        return merged
    out, lse = reference.merge_attention(*parts)
    return out.contiguous(), lse.contiguous()


_operator = torch.library.custom_op("hopkern::merge_attention", _merge, mutates_args=())
_operator.register_fake(_allocate)
