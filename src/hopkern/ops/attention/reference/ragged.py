"""Cuts packed and cached tensors into sequences. Lengths are read on the host."""

from collections.abc import Iterator

import torch
from torch import Tensor

from hopkern.ops.attention.args import AttentionArgs, Cache, PackedMask, Rows
from hopkern.ops.attention.reference.dense import Block


def query_ranges(args: AttentionArgs) -> list[range]:
    """Each sequence's rows of q."""
    rows = args.rows or Rows()
    return _ranges(rows.q_starts, rows.q_lengths, args.q.shape[0], args.q.shape[-3])


def row_indices(ranges: list[range], device: torch.device) -> Tensor:
    parts = [torch.arange(rows.start, rows.stop, device="cpu") for rows in [range(0), *ranges]]
    return torch.cat(parts).to(device)


def sequences(args: AttentionArgs, query_rows: list[range]) -> Iterator[Block]:
    """Each sequence as a batch of one, with no row that is not its own."""
    batch, rows, cache = len(query_rows), args.rows or Rows(), args.cache
    new: list[list[Tensor]] = [[]] * batch
    if args.k is not None and args.v is not None:
        ranges = _ranges(rows.k_starts, rows.k_lengths, batch, args.k.shape[-3])
        new = [[k, v] for k, v in zip(_split(args.k, ranges), _split(args.v, ranges), strict=True)]
    cached_rows = [range(0)] * batch
    if cache is not None:
        cached_rows = _ranges(cache.starts, cache.lengths, batch, _capacity(cache))

    for b, q in enumerate(_split(args.q, query_rows)):
        cached = len(cached_rows[b])
        total = cached + (new[b][0].shape[0] if new[b] else 0)
        keys = slice(cached if rows.skip_cached else 0, cached if rows.skip_new else total)
        parts = [[x[:0] if rows.skip_new else x for x in new[b]]] if new[b] else []
        if cache is not None:
            wanted = range(0) if rows.skip_cached else cached_rows[b]
            parts.insert(0, _read_cache(cache, b, wanted, q.dtype))
        k, v = (torch.cat(x) if len(x) > 1 else x[0] for x in zip(*parts, strict=True))

        mask = None
        if args.packed_mask is not None:
            mask = _read_mask(args.packed_mask, b, q.shape[0], cached, total)[:, keys]
        elif args.mask is not None and args.k is not None:
            full = (batch, args.q.shape[2], args.q.shape[1], args.k.shape[1])
            mask = args.mask.expand(full)[b, ..., keys]
        dtype = torch.promote_types(k.dtype, v.dtype)
        q, k, v = q[None].to(dtype), k[None].to(dtype), v[None].to(dtype)
        yield Block(q, k, v, mask, total - q.shape[1], keys.start)


def misplaced(args: AttentionArgs, query_rows: list[range]) -> list[bool]:
    """For each sequence, whether its lengths or indices name keys that do not exist."""
    batch, rows, cache = len(query_rows), args.rows or Rows(), args.cache
    found = [False] * batch
    if args.k is not None:
        limit = args.k.shape[-3]
        wanted = _extents(rows.k_starts, rows.k_lengths, batch, limit)
        found = [not 0 <= first <= end <= limit for first, end in wanted]
    if cache is not None:
        limit = _capacity(cache)
        for b, (first, end) in enumerate(_extents(cache.starts, cache.lengths, batch, limit)):
            if not 0 <= first <= end <= limit:
                found[b] = True
            elif not rows.skip_cached:
                pages, _ = _locate(cache, b, range(first, end))
                found[b] |= bool(((pages < 0) | (pages >= cache.k.shape[0])).any())
    return found


def _extents(
    starts: Tensor | None, lengths: Tensor | None, batch: int, limit: int
) -> list[tuple[int, int]]:
    firsts = [0] * batch if starts is None else starts.tolist()
    if lengths is not None:
        ends = [first + length for first, length in zip(firsts, lengths.tolist(), strict=False)]
    else:
        ends = [limit] * batch if starts is None else firsts[1:]
    return list(zip(firsts, ends, strict=False))


def _ranges(starts: Tensor | None, lengths: Tensor | None, batch: int, limit: int) -> list[range]:
    """Clamped to `limit` rows, as in the kernels, since a GPU's index data is not checked."""
    extents = [(min(max(a, 0), limit), b) for a, b in _extents(starts, lengths, batch, limit)]
    return [range(a, min(max(a, b), limit)) for a, b in extents]


def _split(tensor: Tensor, ranges: list[range]) -> list[Tensor]:
    if tensor.ndim == 4:
        return [x[: rows.stop] for x, rows in zip(tensor.unbind(), ranges, strict=True)]
    if not (ranges and tensor.requires_grad and torch.is_grad_enabled()):
        return [tensor[rows.start : rows.stop] for rows in ranges]
    # The gradient of each slice would be as large as the whole tensor.
    gathered = tensor.index_select(0, row_indices(ranges, tensor.device))
    return list(torch.split(gathered, [len(rows) for rows in ranges]))


def _page_size(cache: Cache) -> int:
    return cache.k.shape[1] if cache.k.ndim == 4 else 1


def _capacity(cache: Cache) -> int:
    """The most cached keys that the indices can name."""
    if cache.k.shape[0] * _page_size(cache) == 0:
        return 0
    return cache.indices.shape[-1] * (_page_size(cache) if cache.starts is None else 1)


def _locate(cache: Cache, b: int, rows: range) -> tuple[Tensor, Tensor]:
    """The page of each of sequence b's cached keys, and its row there."""
    page_size = max(_page_size(cache), 1)
    if cache.starts is not None:
        slots = cache.indices[rows.start : rows.stop]
        return slots // page_size, slots % page_size
    keys = torch.arange(len(rows), device=cache.k.device)
    return cache.indices[b, keys // page_size], keys % page_size


def _read_cache(cache: Cache, b: int, rows: range, dtype: torch.dtype) -> list[Tensor]:
    """Sequence b's cached keys and values. Those that are scaled come back in fp32."""
    pages, within = _locate(cache, b, rows)
    pages = pages.clamp(0, cache.k.shape[0] - 1)

    def read(stored: Tensor, scale: float, scale_tensor: Tensor | None) -> Tensor:
        values = (stored[pages, within] if stored.ndim == 4 else stored[pages]).to(dtype)
        if scale == 1 and scale_tensor is None:
            return values
        values = values.to(torch.promote_types(dtype, torch.float32)) * scale
        return values if scale_tensor is None else values * scale_tensor.reshape(())

    return [
        read(cache.k, cache.k_scale, cache.k_scale_tensor),
        read(cache.v, cache.v_scale, cache.v_scale_tensor),
    ]


def _read_mask(mask: PackedMask, b: int, queries: int, cached: int, keys: int) -> Tensor:
    """Sequence b's part of a flat mask. A part that does not fit hides every key."""
    start, offset = int(mask.starts[b]), 0 if mask.offsets is None else int(mask.offsets[b])
    size = queries * (offset + keys)
    if min(start, offset) < 0 or start + size > mask.values.shape[0] or queries == 0:
        return mask.values.new_zeros((queries, keys), dtype=torch.bool)
    visible = mask.values[start : start + size].reshape(queries, offset + keys)[:, offset:] != 0
    if mask.ignore_cached:
        visible[:, :cached] = True
    return visible
