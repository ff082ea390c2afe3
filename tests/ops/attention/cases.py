"""Random attention problems. All memory that belongs to no sequence holds NaN."""

import math
from itertools import accumulate

import torch

import hopkern
from checks import Guarded
from ops.attention.oracle import Sequence, assert_dense, assert_sequence

# QK and V head sizes with a kernel of their own, and some that run padded.
HEAD_SIZES = [(64, 64), (128, 128), (256, 256), (192, 128), (576, 512)]
PADDED_HEAD_SIZES = [(8, 8), (32, 32), (72, 72), (80, 80), (96, 96), (160, 160), (64, 128)]
PADDING = 3  # rows past the last sequence


def size_id(sizes):
    return "x".join(map(str, sizes))


def randn(*shape, device, dtype=torch.bfloat16):
    return torch.randn(shape, device=device).to(dtype)


def padded(rows):
    return torch.cat([rows, rows.new_full((PADDING, *rows.shape[1:]), math.nan)])


def offsets(lengths, device, dtype=torch.int32):
    return torch.tensor([0, *accumulate(lengths)], device=device, dtype=dtype)


def dense(device, queries, keys, *, batch=1, heads=(2, 1), sizes=(64, 64), dtype=torch.bfloat16):
    like = {"device": device, "dtype": dtype}
    q = randn(batch, queries, heads[0], sizes[0], **like)
    return q, *(randn(batch, keys, heads[1], size, **like) for size in sizes)


def check_dense(q, k, v, **options):
    out = Guarded((*q.shape[:3], v.shape[3]), q.dtype, q.device)
    result, lse = hopkern.attention(q, k, v, out=out.tensor, return_lse=True, **options)
    assert result is out.tensor
    out.assert_bands_intact()
    assert_dense(q, k, v, result, lse, **options)


class Ragged:
    """Packed sequences of (queries, keys) tokens."""

    def __init__(
        self,
        device,
        lengths,
        *,
        heads=(2, 1),
        sizes=(64, 64),
        dtype=torch.bfloat16,
        index_dtype=torch.int32,
    ):
        like = {"device": device, "dtype": dtype}
        self.device, self.index_dtype = device, index_dtype
        self.query_lengths, self.key_lengths = [n for n, _ in lengths], [n for _, n in lengths]
        self.q = padded(randn(sum(self.query_lengths), heads[0], sizes[0], **like))
        self.k, self.v = (padded(randn(sum(self.key_lengths), heads[1], n, **like)) for n in sizes)
        self.q_offsets = offsets(self.query_lengths, device, index_dtype)
        self.k_offsets = offsets(self.key_lengths, device, index_dtype)
        self.masks = [None] * len(lengths)

    def arguments(self):
        return self.q, self.k, self.v, self.q_offsets, self.k_offsets

    def call(self, **options):
        return hopkern.varlen_attention(*self.arguments(), **options)

    def sequences(self):
        q = self.q[:-PADDING].split(self.query_lengths)
        k, v = (x[:-PADDING].split(self.key_lengths) for x in (self.k, self.v))
        return [Sequence(*parts) for parts in zip(q, k, v, self.masks, strict=True)]

    def random_masks(self, dtype=torch.bool):
        """Hides half the keys at random. Returns the arguments that say so."""
        shapes = [(len(sequence.q), len(sequence.k)) for sequence in self.sequences()]
        self.masks = [torch.rand(shape, device=self.device) < 0.5 for shape in shapes]
        return self.mask_arguments(dtype)

    def mask_arguments(self, dtype=torch.bool):
        starts = offsets([mask.numel() for mask in self.masks], self.device, self.index_dtype)
        flat = torch.cat([mask.flatten() for mask in self.masks]).to(dtype)
        return {"mask": flat, "mask_indptr": starts}

    def new_output(self):
        return Guarded((*self.q.shape[:2], self.v.shape[2]), self.q.dtype, self.device)

    def assert_result(self, out, lse=None, **options):
        """Every sequence is right. Masks and cache scales are known, and need not be given."""
        for known in ("mask", "mask_indptr", "k_scale", "v_scale"):
            options.pop(known, None)
        start = 0
        for b, sequence in enumerate(self.sequences()):
            rows = slice(start, start := start + len(sequence.q))
            try:
                assert_sequence(sequence, out[rows], None if lse is None else lse[rows], **options)
            except AssertionError as error:
                error.add_note(f"in sequence {b}, of {len(sequence.q)} queries")
                raise

    def assert_written(self, out, lse=None, **options):
        """`assert_result`, and nothing else in or around the guarded output has changed."""
        out.assert_bands_intact()
        padding = out.tensor[sum(self.query_lengths) :]
        assert (padding.view(torch.uint8) == 255).all(), "rows past the last sequence were written"
        self.assert_result(out.tensor, lse, **options)

    def check(self, **options):
        out = self.new_output()
        result, lse = self.call(out=out.tensor, return_lse=True, **options)
        assert result is out.tensor
        self.assert_written(out, lse, **options)


class Extend(Ragged):
    """Sequences of (cached, new) tokens, with the cached ones scattered over a larger cache."""

    def __init__(self, device, lengths, *, cache_dtype=None, v_is_view=False, page_size=1, **shape):
        super().__init__(device, [(new, new) for _, new in lengths], **shape)
        self.cached_lengths = [cached for cached, _ in lengths]
        used = sum(self.cached_lengths)
        slots = (used // page_size + 5) * page_size
        # Slot 0 stays NaN: it is where a clamped or zeroed index lands.
        self.kv_indices = (torch.randperm(slots - 1, device=device)[:used] + 1).to(self.index_dtype)
        self.kv_indptr = offsets(self.cached_lengths, device, self.index_dtype)
        self.scales = (1.0, 1.0)

        def cache(new):
            rows = torch.full((slots, *new.shape[1:]), math.nan, device=device)
            rows[self.kv_indices] = torch.randn(used, *new.shape[1:], device=device)
            rows = rows.to(cache_dtype or new.dtype)
            return rows if page_size == 1 else rows.unflatten(0, (-1, page_size))

        self.k_cache, self.v_cache = cache(self.k), cache(self.v)
        if v_is_view:
            size = self.v.shape[-1]
            self.v, self.v_cache = self.k[..., :size], self.k_cache[..., :size]

    def with_spare_indices(self, count):
        """As in an engine's buffer. The host, which sees only shapes, expects a long cache."""
        self.kv_indices = torch.cat([self.kv_indices, self.kv_indices.new_zeros(count)])
        return self

    def arguments(self):
        caches = (self.k_cache, self.v_cache)
        return self.q, self.k, self.v, *caches, self.q_offsets, self.kv_indptr, self.kv_indices

    def call(self, **options):
        return hopkern.extend_attention(*self.arguments(), **options)

    def sequences(self):
        used = self.kv_indices[: sum(self.cached_lengths)]
        k, v = (
            (cache.double().flatten(0, -3)[used] * scale).split(self.cached_lengths)
            for cache, scale in zip((self.k_cache, self.v_cache), self.scales, strict=True)
        )
        return [
            new._replace(k=torch.cat([k[b], new.k.double()]), v=torch.cat([v[b], new.v.double()]))
            for b, new in enumerate(super().sequences())
        ]


def sinks_for(q, dtype=torch.float32):
    """Large enough to weigh as much as hundreds of keys, and different for each head."""
    return torch.linspace(6, 2, q.shape[-2], device=q.device).to(dtype)


def captured(call):
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = call()
    return graph, result


def refill(buffers, contents):
    for buffer, content in zip(buffers, contents, strict=True):
        buffer[: len(content)] = content
