"""The keywords of FlashAttention 2, 3 and 4, in one record."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

Window = tuple[int | None, int | None] | Tensor

# They steer the other library's kernels, and change no result.
_HINTS = frozenset(
    {
        *("max_seqlen_q", "max_seqlen_k", "min_seqlen_k", "num_splits", "pack_gqa", "sm_margin"),
        *("scheduler_metadata", "disable_scheduler_metadata", "seqlen_k_per_split"),
        *("gather_bwd_recompute_p", "gather_bwd_token_chunk"),
    }
)
_UNSERVED = frozenset(
    {
        *("score_mod", "score_mod_bwd", "mask_mod", "aux_tensors", "aux_scalars"),
        *("block_sparse_tensors", "block_sparse_tensors_bwd", "gather_kv_indices"),
    }
)


class Options(NamedTuple):
    """The first eight are in FlashAttention-2's order."""

    dropout_p: float = 0.0
    softmax_scale: float | None = None
    causal: bool = False
    window_size: Window = (-1, -1)
    softcap: float | None = 0.0
    alibi_slopes: Tensor | None = None
    deterministic: bool = False
    return_attn_probs: bool = False
    qv: Tensor | None = None
    attention_chunk: int = 0
    learnable_sink: Tensor | None = None
    return_lse: bool = False
    q_descale: Tensor | None = None
    k_descale: Tensor | None = None
    v_descale: Tensor | None = None


def served(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a caller's further keywords that `Options` has. Hints are dropped."""
    for name, value in keywords.items():
        if name in _UNSERVED:
            if value is not None:
                raise ValueError(f"{name} must be None: hopkern's kernels do not have it")
        elif name not in _HINTS and name not in Options._fields:
            raise TypeError(f"got an unexpected keyword argument {name!r}")
    return {name: value for name, value in keywords.items() if name in Options._fields}


def bounds(window: Window) -> tuple[int | None, int | None]:
    """A negative number is no bound. Only beside None is it an offset, as in FlashAttention-4."""
    left, right = pair(window)
    if left is None or right is None:
        return left, right
    return None if left < 0 else left, None if right < 0 else right


def pair(window: Window) -> tuple[int | None, int | None]:
    values = window.tolist() if isinstance(window, Tensor) else window
    if not isinstance(values, tuple | list) or len(values) != 2:
        raise TypeError(f"window_size must be a pair (left, right), got {window!r}")
    left, right = values
    return int(left) if isinstance(left, Tensor) else left, int(right) if isinstance(
        right, Tensor
    ) else right
