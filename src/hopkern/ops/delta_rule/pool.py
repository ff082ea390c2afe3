"""Rows of a pool of states, chosen by indices that the host has not seen.

These are PyTorch operations with fixed shapes, so they never sync and a CUDA graph follows the
indices. They keep the decoding kernel's rules: a negative index skips, and a wrong one is an error
where the host may look, and elsewhere reads NaN and writes nothing.
"""

import torch
from torch import Tensor

from hopkern._runtime.index_checks import is_checked

_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def check_pool(name: str, pool: object, rank: int, state: tuple[int, ...], like: Tensor) -> Tensor:
    """`rank` dimensions, of which the last are a `state`."""
    if not isinstance(pool, Tensor):
        raise ValueError(f"{name} must be a pool of states, got {type(pool).__name__}")
    if hasattr(pool, "placements"):
        raise TypeError(f"{name} must be this rank's own tensor, got a DTensor: use to_local()")
    if pool.dtype not in _DTYPES:
        raise TypeError(f"{name} must be float32, bfloat16 or float16, got {pool.dtype}")
    if pool.ndim != rank or pool.shape[-3:] != state or pool.device != like.device:
        wanted = ", ".join(["*"] * (rank - 3) + [str(size) for size in state])
        raise ValueError(
            f"{name} must have shape [{wanted}] and be on {like.device}, "
            f"got {list(pool.shape)} on {pool.device}"
        )
    if pool.shape[0] == 0:
        raise ValueError(f"{name} must have at least one row, got none")
    return pool


def check_indices(
    name: str, indices: object, shape: tuple[int | None, ...], like: Tensor
) -> Tensor:
    """A size of None is any."""
    if not isinstance(indices, Tensor) or indices.dtype not in (torch.int32, torch.int64):
        got = getattr(indices, "dtype", type(indices).__name__)
        raise TypeError(f"{name} must be an int32 or int64 tensor, got {got}")
    fits = indices.ndim == len(shape) and all(
        size is None or size == found for size, found in zip(shape, indices.shape, strict=True)
    )
    if not fits or indices.device != like.device:
        wanted = ", ".join("*" if size is None else str(size) for size in shape)
        raise ValueError(
            f"{name} must have shape [{wanted}] and be on {like.device}, "
            f"got {list(indices.shape)} on {indices.device}"
        )
    return indices


def fault(is_wrong: Tensor, message: str) -> Tensor:
    """Returns `is_wrong`, or raises if the host reads it and any is true."""
    if is_checked(is_wrong) and is_wrong.any():
        raise ValueError(f"{message}, but does not at index {is_wrong.nonzero()[0].tolist()}")
    return is_wrong


def past_the_end(name: str, indices: Tensor, rows: int) -> Tensor:
    return fault(indices >= rows, f"{name} must stay below the pool's {rows} rows")


def repeated(name: str, indices: Tensor, rows: int) -> Tensor:
    """Which indices name a row of the pool that another one names."""
    is_inside = (indices >= 0) & (indices < rows)
    inside = indices.clamp(0, rows - 1)
    counts = inside.new_zeros(rows, dtype=torch.int32)
    counts.index_add_(0, inside.flatten(), is_inside.flatten().int())
    return fault(is_inside & (counts[inside] > 1), f"{name} must name each row only once")


def read(pool: Tensor, indices: Tensor, is_wrong: Tensor, dtype: torch.dtype) -> Tensor:
    """A copy of the rows in `dtype`: NaN where wrong, and zeros for a negative index."""
    rows = pool[indices.clamp(0, pool.shape[0] - 1)].to(dtype)
    filler = rows.new_zeros(indices.shape).masked_fill_(is_wrong, torch.nan)
    return torch.where(each_state(is_wrong | (indices < 0)), each_state(filler), rows)


def write(pool: Tensor, indices: Tensor, is_kept: Tensor, states: Tensor) -> None:
    """pool[indices[n]] = states[n] where `is_kept`. Those indices are distinct and inside."""
    if indices.shape[0] == 0:
        return
    # Selecting rows would sync. So one that is not kept repeats the write of one that is, and if
    # none is, all write back what row 0 holds.
    any_kept, stand_in = is_kept.max(0)
    sources = torch.where(is_kept, torch.arange(indices.shape[0], device=pool.device), stand_in)
    values = torch.where(any_kept, states.to(pool.dtype)[sources], pool[:1])
    pool[indices[sources] * any_kept] = values


def each_state(x: Tensor) -> Tensor:
    """`[N]`, to broadcast against `[N, HV, K, V]`."""
    return x[:, None, None, None]
