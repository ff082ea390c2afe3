"""Dense, packed, cached and paged attention, and the merge."""

import math

import torch

import hopkern
from checks import assert_accurate, batch_invariance
from hopkern.compat import flash_attn, sglang
from hopkern.ops.attention import kv_cache
from ops.attention import cases
from ops.attention.cases import HEAD_SIZES, Extend, Ragged
from ops.attention.oracle import Sequence, assert_dense, assert_sequence, exact_merge
from stress.problem import HALVES, Operator, Problem, bits, floating, integer, length, maybe, poison

FP8, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def named(results):
    results = results if isinstance(results, tuple) else (results,)
    return dict(zip(("out", "lse"), results, strict=False))


def new_sinks(heads, dtype):
    return dtype and (2 + 2 * torch.randn(heads)).to(dtype)


def new_out(q, v, is_wanted):
    return poison((*q.shape[:-1], v.shape[-1]), q.dtype) if is_wanted else None


def assert_unwritten(rows):
    assert (bits(rows) == 255).all(), "rows outside every sequence were written"


def dense(shape, sinks=None, mask=None, with_out=False, with_lse=True, **options):
    """`mask` says which of its four dimensions are not broadcast."""
    q, k, v = cases.dense("cpu", **shape)
    sinks = new_sinks(q.shape[2], sinks)
    if mask is not None:
        full = (len(q), q.shape[2], q.shape[1], k.shape[1])
        mask = torch.rand([n if kept else 1 for n, kept in zip(full, mask, strict=True)]) < 0.7

    def forward(**tensors):
        return named(hopkern.attention(**tensors, return_lse=with_lse, **options))

    def check(results):
        assert_dense(q, k, v, **results, sinks=sinks, mask=mask, **options)

    inputs = {"q": q, "k": k, "v": v, "sinks": sinks, "mask": mask, "out": new_out(q, v, with_out)}
    return Problem(inputs, forward, check, written=["out"])


def ragged_problem(
    case, inputs, call, sinks=None, mask=None, with_out=False, with_lse=True, **rest
):
    tokens, sinks = sum(case.query_lengths), new_sinks(case.q.shape[1], sinks)
    inputs |= {"sinks": sinks, "out": new_out(case.q, case.v, with_out)}
    inputs |= {} if mask is None else case.random_masks(mask)

    def forward(**tensors):
        return named(call(**tensors, return_lse=with_lse, **rest))

    def check(results):
        case.assert_result(results["out"], results.get("lse"), sinks=sinks, **rest)
        if with_out:
            assert_unwritten(results["out"][tokens:])
        else:
            assert (results["out"][tokens:] == 0).all(), "rows of no sequence are not zeros"
        if with_lse:
            assert (results["lse"][tokens:] == -math.inf).all()

    return Problem(inputs, forward, check, written=["out"])


def varlen(lengths, shape, **options):
    case = Ragged("cpu", lengths, **shape)
    names = ("q", "k", "v", "cu_seqlens_q", "cu_seqlens_k")
    inputs = dict(zip(names, case.arguments(), strict=True))
    return ragged_problem(case, inputs, hopkern.varlen_attention, **options)


def extend(lengths, shape, scales=None, spare=0, invariant=False, **options):
    """`scales` is None, "numbers" or "tensors"."""
    case = Extend("cpu", lengths, **shape).with_spare_indices(spare)
    names = ("q", "k", "v", "k_cache", "v_cache", "qo_indptr", "kv_indptr", "kv_indices")
    inputs = dict(zip(names, case.arguments(), strict=True))
    if scales == "numbers":
        case.scales = options["k_scale"], options["v_scale"] = 0.75, 1.7
    elif scales == "tensors":
        inputs["k_scale"], inputs["v_scale"] = 0.5 + torch.rand(2)
        case.scales = inputs["k_scale"].item(), inputs["v_scale"].item()

    def attend(**arguments):
        with batch_invariance(invariant):
            return hopkern.extend_attention(**arguments)

    if not shape.get("v_is_view"):
        return ragged_problem(case, inputs, attend, **options)

    def call(k, k_cache, **rest):
        v, v_cache = k[..., :size], k_cache[..., :size]
        return attend(k=k, v=v, k_cache=k_cache, v_cache=v_cache, **rest)

    size = case.v.shape[-1]
    return ragged_problem(case, inputs | {"v": None, "v_cache": None}, call, **options)


def prefill(lengths, shape, causal=True, scale=None):
    """Sequences of (gap, tokens), given by first row and length, in any order."""
    case = Ragged("cpu", [(n, n) for pair in lengths for n in pair], **shape)
    is_gap = (torch.arange(2 * len(lengths)) % 2 == 0).repeat_interleave(case.q_offsets.diff())
    is_gap = torch.cat([is_gap, torch.ones(cases.PADDING, dtype=torch.bool)])
    for x in (case.q, case.k, case.v):
        x[is_gap] = math.nan
    order = torch.randperm(len(lengths))
    inputs = {"q": case.q, "k": case.k, "v": case.v, "o": new_out(case.q, case.v, True)}
    inputs["b_start_loc"] = case.q_offsets[1::2][order]
    inputs["b_seq_len"] = case.q_offsets.diff()[1::2][order]

    def forward(**tensors):
        sglang.context_attention_fwd(**tensors, max_input_len=999, is_causal=causal, sm_scale=scale)
        return {"out": tensors["o"]}

    def check(results):
        assert_unwritten(results["out"][is_gap])
        outs = results["out"][: -cases.PADDING].split(case.query_lengths)
        for sequence, out in list(zip(case.sequences(), outs, strict=True))[1::2]:
            assert_sequence(sequence, out, causal=causal, scale=scale)

    return Problem(inputs, forward, check, written=["o"])


def paged(lengths, queries, shape, page_size=None, causal=False, window=None, softcap=None):
    """Keys by block table, or without a page size in a row of the cache for each sequence."""
    shape = dict(shape)
    index_dtype, size = shape.pop("index_dtype", torch.int32), page_size or 1
    pages = max(lengths) // size + 1
    q, k, v = cases.dense("cpu", queries, pages * size, batch=len(lengths), **shape)
    for b, count in enumerate(lengths):
        k[b, count:] = v[b, count:] = math.nan
    inputs = {"q": q, "k_cache": k, "v_cache": v}
    inputs["cache_seqlens"] = torch.tensor(lengths, dtype=index_dtype)
    if page_size:
        order = torch.randperm(len(lengths) * pages)
        inputs["k_cache"], inputs["v_cache"] = (
            x.view(-1, size, *x.shape[2:])[order] for x in (k, v)
        )
        inputs["block_table"] = order.argsort().view(-1, pages).to(index_dtype)
    bounds = tuple(-1 if bound is None else bound for bound in window or (None, None))

    def forward(**tensors):
        options = {"causal": causal, "window_size": bounds, "softcap": softcap or 0.0}
        return {"out": flash_attn.flash_attn_with_kvcache(**tensors, **options)}

    def check(results):
        for b, count in enumerate(lengths):
            sequence = Sequence(q[b], k[b, :count], v[b, :count])
            options = {"causal": causal, "window": window, "softcap": softcap}
            assert_sequence(sequence, results["out"][b], **options)

    return Problem(inputs, forward, check)


def appended(lengths, queries, shape, page_size, pairs, interleaved):
    """A step of flash-attn's, which turns and appends its keys before it attends."""
    pages = (max(lengths) + queries) // page_size + 1
    q, k, v = cases.dense("cpu", queries, pages * page_size, batch=len(lengths), **shape)
    angles = 6 * torch.rand(pages * page_size, pairs)
    places = torch.tensor(lengths)[:, None] + torch.arange(queries)
    new = (torch.arange(len(lengths))[:, None], places)
    inputs = {"q": q, "k": k[new], "v": v[new], "cache_seqlens": torch.tensor(lengths)}
    inputs |= {"rotary_cos": angles.cos(), "rotary_sin": angles.sin()}
    order = torch.randperm(len(lengths) * pages)
    inputs["block_table"] = order.argsort().view(-1, pages)
    k[new] = v[new] = math.nan

    def as_pages(x):
        return x.view(-1, page_size, *x.shape[2:])[order]

    inputs |= {"k_cache": as_pages(k), "v_cache": as_pages(v)}
    turns = (angles.cos(), angles.sin(), places, interleaved)
    k[new], v[new] = kv_cache.rotate(inputs["k"], *turns), inputs["v"]

    def forward(**tensors):
        out = flash_attn.flash_attn_with_kvcache(
            **tensors, causal=True, rotary_interleaved=interleaved
        )
        return {"out": out, "k": tensors["k_cache"], "v": tensors["v_cache"]}

    def check(results):
        assert torch.equal(results["k"], as_pages(k))
        assert torch.equal(results["v"], as_pages(v))
        for b, rows in enumerate(kv_cache.rotate(q, *turns)):
            end = lengths[b] + queries
            assert_sequence(Sequence(rows, k[b, :end], v[b, :end]), results["out"][b], causal=True)

    return Problem(inputs, forward, check, written=["k_cache", "v_cache"])


def merge(shape, dtype=torch.bfloat16, spread=3):
    inputs = {}
    for part in "ab":
        inputs[f"out_{part}"] = torch.randn(shape).to(dtype)
        inputs[f"lse_{part}"] = 30 + spread * torch.randn(shape[:-1])
    is_absent = torch.rand(shape[:-1]) < 0.1
    inputs["lse_b"] = inputs["lse_b"].masked_fill(is_absent, -math.inf)
    parts = list(inputs.values())
    inputs["out_b"] = inputs["out_b"].masked_fill(is_absent[..., None], math.nan)

    def check(results):
        for result, exact in zip(results.values(), exact_merge(*parts), strict=True):
            assert_accurate(result, exact)

    return Problem(inputs, lambda **tensors: named(hopkern.merge_attention(**tensors)), check)


def draw_shape(rng, on_cpu, indexed=True):
    sizes = rng.choice([*HEAD_SIZES, (64, 64), (64, 64), (128, 128)])
    if rng.random() < 0.3:
        step = rng.choice([1, 8]) if on_cpu else 8
        sizes = tuple(step * rng.randint(1, size // step) for size in sizes)
    kv_heads, group = rng.choice([1, 1, 2, 3]), rng.choice([1, 1, 2, 3, 4, 5, 8, 16, 17])
    shape = {"heads": (kv_heads * group, kv_heads), "sizes": sizes, "dtype": floating(rng, on_cpu)}
    return shape | ({"index_dtype": integer(rng)} if indexed else {})


def draw_lengths(rng, shape, count):
    """Pairs of (queries, keys), within a budget of work for the oracle."""
    budget = 1e8 / (count * shape["heads"][0] * (sum(shape["sizes"]) + 200))
    most = min(rng.choice([1, 4, 70, 300, 600]), int(budget**0.5) + 1)
    most_keys = min(int(budget / (most + 20)), 2500)
    return [(length(rng, most), length(rng, most_keys)) for _ in range(count)]


def draw_count(rng):
    return rng.choice([1, 1, 2, 2, 3, 5, 9, 40])


def draw_masking(rng):
    bounds = tuple(maybe(rng, 0.7, rng.choice([length(rng, 300), 2**31 - 1, 2**40])) for _ in "lr")
    options = {"causal": rng.random() < 0.5, "window": maybe(rng, 0.4, bounds)}
    return options | {"softcap": maybe(rng, 0.2, rng.choice([0.5, 5.0, 50.0]))}


def draw_options(rng, shape):
    return draw_masking(rng) | {
        "scale": maybe(rng, 0.3, rng.choice([0.0, -0.1, 0.02, 0.3])),
        "sinks": maybe(rng, 0.3, rng.choice([torch.float32, shape["dtype"]])),
        "with_out": rng.random() < 0.5,
        "with_lse": rng.random() < 0.6,
    }


def draw_dense(rng, on_cpu):
    shape, batch = draw_shape(rng, on_cpu, indexed=False), draw_count(rng)
    queries, keys = draw_lengths(rng, shape, batch)[0]
    shape |= {"batch": batch, "queries": queries, "keys": keys}
    mask = maybe(rng, 0.25, [rng.random() < 0.7 for _ in range(4)])
    return {"shape": shape, "mask": mask, **draw_options(rng, shape)}


def draw_varlen(rng, on_cpu):
    shape = draw_shape(rng, on_cpu)
    lengths = draw_lengths(rng, shape, draw_count(rng))
    mask = maybe(rng, 0.25, rng.choice([torch.bool, torch.uint8]))
    return {"lengths": lengths, "shape": shape, "mask": mask, **draw_options(rng, shape)}


def draw_extend(rng, on_cpu):
    spec = draw_varlen(rng, on_cpu)
    key_size, value_size = spec["shape"]["sizes"]
    spec["shape"] |= {
        "cache_dtype": maybe(rng, 0.3, rng.choice([FP8, FP8, E5M2])),
        "v_is_view": value_size <= key_size and rng.random() < 0.4,
        "page_size": rng.choice([1, 1, 3, 16, 64]),
    }
    return spec | {
        "lengths": [(cached, new) for new, cached in spec["lengths"]],
        "scales": rng.choice([None, None, "numbers", "tensors"]),
        "spare": rng.choice([0, 0, 99_000]),
        "invariant": rng.random() < 0.2,
        "temperature_length": maybe(rng, 0.15, length(rng, 300, 2)),
    }


def draw_prefill(rng, on_cpu):
    shape = draw_shape(rng, on_cpu)
    lengths = [(rng.choice([0, 1, 9]), n) for n, _ in draw_lengths(rng, shape, draw_count(rng))]
    options = {"causal": rng.random() < 0.5, "scale": maybe(rng, 0.3, 0.05)}
    return {"lengths": lengths, "shape": shape, **options}


def draw_paged(rng, on_cpu):
    shape = draw_shape(rng, on_cpu)
    pairs = draw_lengths(rng, shape, draw_count(rng))
    sizes = {"queries": pairs[0][0], "page_size": rng.choice([None, 1, 3, 16, 64, 256])}
    return {"lengths": [n for _, n in pairs], "shape": shape, **sizes, **draw_masking(rng)}


def draw_appended(rng, on_cpu):
    shape = draw_shape(rng, on_cpu, indexed=False)
    return {
        "lengths": [length(rng, 200) for _ in range(rng.choice([1, 2, 5]))],
        "queries": rng.choice([1, 1, 2, 9]),
        "shape": shape,
        "page_size": rng.choice([1, 3, 16, 256]),
        "pairs": rng.randint(0, shape["sizes"][0] // 2),
        "interleaved": rng.random() < 0.5,
    }


def draw_merge(rng, on_cpu):
    leading = [length(rng, most) for most in rng.sample([3, 9, 200], rng.randint(0, 3))]
    size = rng.choice([64, 128, 512, length(rng, 200, 1)])
    return {
        "shape": [*leading, size],
        "dtype": floating(rng, True),
        "spread": rng.choice([0, 3, 99]),
    }


_KERNELS = [{"sizes": sizes, "dtype": dtype} for sizes in HEAD_SIZES for dtype in HALVES]
_GENERAL = {"softcap": 5.0, "sinks": torch.float32, "window": (70, 3), "with_out": True}
_TALL = {"queries": 131, "keys": 9, "heads": (70, 70)}  # one wave only in the tallest tiles
_DECODING = [(900, 1), (0, 1), (9, 5)] + [(2, 0)] * 5  # two steps, and two tiles of rows
_FEW_ROWS = [(130, 1), (9, 2)] + [(2, 0)] * 5
_SPLIT_KV = [(64, 64), (128, 128), (256, 256), (576, 512)]
_SERVING = {"heads": (16, 1), "sizes": (192, 128)}

OPERATORS = {
    "attention": Operator(
        dense,
        draw_dense,
        edges=[
            {"shape": {"queries": queries, "keys": keys, **kernel}, **options}
            for kernel in _KERNELS
            for queries, keys, options in [
                (65, 130, {"mask": [False, True, True, True], **_GENERAL}),
                (67, 129, {"causal": True}),
            ]
        ]
        + [{"shape": _TALL | {"dtype": dtype}} for dtype in HALVES],
        full=[
            {"shape": {"queries": 1369, "keys": 1369, "heads": (16, 16), "dtype": torch.float16}},
            {"shape": {"queries": 999, "keys": 999, "heads": (8, 2), "sizes": (256, 256)}},
        ],
    ),
    "varlen_attention": Operator(
        varlen,
        draw_varlen,
        edges=[
            {"lengths": [(1, 700), (0, 5), (70, 3), (3, 0)], "shape": shape, **options}
            for shape in ({"heads": (6, 2)}, {"sizes": (72, 40), "index_dtype": torch.int64})
            for options in ({"mask": torch.uint8, **_GENERAL}, {"causal": True})
        ],
        full=[
            {
                "lengths": [(700, 900), (1, 3000), (300, 300)],
                "shape": {"heads": (16, 4), "sizes": (128, 128)},
                "causal": True,
            }
        ],
    ),
    "extend_attention": Operator(
        extend,
        draw_extend,
        edges=[
            {"lengths": [(600, 1), (0, 0), (5, 66)], "shape": kernel | cache, **options}
            for kernel in _KERNELS
            for cache, options in [
                ({"cache_dtype": FP8}, {"scales": "tensors", "mask": torch.bool, **_GENERAL}),
                ({"v_is_view": True, "page_size": 3}, {"causal": True}),
            ]
        ]
        + [
            {"lengths": _DECODING, "shape": kernel | {"heads": (17, 1)}, **_GENERAL}
            for kernel in _KERNELS
        ]
        + [{"lengths": _DECODING, "shape": _SERVING, "causal": True}]
        + [
            {
                "lengths": _FEW_ROWS,
                "scales": "tensors",
                "spare": 99_000,
                "invariant": sizes[0] == 576,
                "shape": {
                    "heads": (11, 1),
                    "sizes": sizes,
                    "v_is_view": True,
                    "dtype": dtype,
                    "cache_dtype": stored,
                },
                **_GENERAL,
            }
            for sizes in _SPLIT_KV
            for dtype, stored in zip(2 * HALVES, [None, None, FP8, E5M2], strict=True)
        ]
        + [
            {"lengths": lengths, "spare": 99_000, "shape": shape | {"dtype": dtype}}
            for dtype in HALVES
            for lengths, shape in [
                ([(9, 1)] * 70, {"heads": (4, 4)}),  # whose rows are combined four columns a lane
                ([(99, 100)], {"heads": (16, 1), "cache_dtype": E5M2}),  # widened once
            ]
        ],
        full=[
            {"lengths": [(556 + 9 * b, 1) for b in range(16)], "shape": _SERVING, "causal": True},
            {"lengths": [(4096, 555), (556, 1), (0, 77)], "shape": _SERVING, "causal": True},
            {
                "lengths": [(556 + 99 * b, 1 + b % 3) for b in range(16)],
                "shape": {"heads": (16, 1), "sizes": (576, 512), "v_is_view": True},
            },
        ],
    ),
    "prefill_attention": Operator(
        prefill, draw_prefill, edges=[{"lengths": [(1, 65), (0, 0), (9, 1)], "shape": {}}], full=[]
    ),
    "paged_attention": Operator(
        paged,
        draw_paged,
        edges=[
            {"lengths": [300, 0, 17], "queries": 2, "shape": {}, "page_size": size}
            for size in (16, None)
        ],
        full=[],
    ),
    "appended_attention": Operator(
        appended,
        draw_appended,
        edges=[
            {
                "lengths": [31, 0],
                "queries": 2,
                "shape": {},
                "page_size": 16,
                "pairs": 20,
                "interleaved": False,
            }
        ],
        full=[],
    ),
    "merge_attention": Operator(
        merge,
        draw_merge,
        edges=[
            {"shape": [7, 3, size], "dtype": dtype}
            for size in (72, 5)
            for dtype in (*HALVES, torch.float32)
        ],
        full=[{"shape": [1000, 16, 128]}],
    ),
}
