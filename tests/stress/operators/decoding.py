"""The private operators of a step of generation."""

import math

import torch
from torch.nn import functional

from checks import assert_accurate
from hopkern.ops.norm import Norm
from hopkern.ops.project import Part, ProjectArgs, project
from hopkern.ops.rope_append import RopeAppendArgs, rope_append
from hopkern.ops.sample import SampleArgs, Settings, sample
from stress.problem import HALVES, Operator, Problem, floating, integer, length, maybe, poison

FP8 = torch.float8_e4m3fn


def randn(dtype, *shape):
    return torch.randn(shape).to(dtype)


def normed(x, weight):
    """With an offset of 1."""
    x = x.double()
    return (
        x
        if weight is None
        else x * (x.square().mean(-1, True) + 1e-6).rsqrt() * (1 + weight.double())
    )


def norm_of(weight):
    return None if weight is None else Norm(weight, 1.0, 1e-6)


def draw_weight(kind, dtype, channels, depth):
    """The weight, its scale, and the matrix that they stand for."""
    weight = torch.randn(channels, depth) / depth**0.5
    if kind in ("half", "fp32"):
        weight = weight.to(dtype if kind == "half" else torch.float32)
        return weight, None, weight.double()
    rows, columns = {"tensor": (channels, depth), "channel": (1, depth), "block": (128, 128)}[kind]
    scale = 0.5 + torch.rand(-(-channels // rows), -(-depth // columns))
    spread = scale[torch.arange(channels) // rows][:, torch.arange(depth) // columns]
    return weight.to(FP8), scale, weight.to(FP8).double() * spread


def projection(shape, parts, dtype=torch.bfloat16, kept=torch.float32, flags=()):
    """A part is its channels, its weight's kind or None, and its adapter's rank."""
    rows, depth, is_swiglu = shape[0], math.prod(shape[1:]), "swiglu" in flags
    inputs = {"x": randn(dtype, *shape)}
    inputs["norm"] = randn(kept, shape[-1]) if "norm" in flags else None
    inputs["gate"] = randn(dtype, *shape) if "gate" in flags else None
    inputs["low"] = torch.randn(rows, sum(rank for *_, rank in parts))
    h = normed(inputs["x"], inputs["norm"])
    if "gate" in flags:
        h = h * (functional.silu if "silu" in flags else torch.sigmoid)(inputs["gate"].double())
    lows, results = inputs["low"].double().split([rank for *_, rank in parts], 1), []
    for i, (channels, kind, rank) in enumerate(parts):
        if kind is None:
            y = h.split([each[0] for each in parts], 1)[i]
        else:
            inputs[f"weight{i}"], inputs[f"scale{i}"], exact = draw_weight(
                kind, dtype, channels, depth
            )
            y = h.flatten(1) @ exact.T
        if rank:
            inputs[f"b{i}"] = randn(kept, channels, rank)
            y = y + 0.25 * lows[i] @ inputs[f"b{i}"].double().T
        if "bias" in flags:
            inputs[f"bias{i}"] = randn(kept, channels)
            y = y + inputs[f"bias{i}"]
        results.append(y)
    expected = functional.silu(results[0]) * results[1] if is_swiglu else torch.cat(results, 1)
    if "residual" in flags:
        inputs["residual"] = randn(dtype, *expected.shape)
        expected = expected + inputs["residual"]
    inputs["out"] = poison(expected.shape, torch.float32 if "fp32" in flags else dtype)

    def forward(x, low, out, norm=None, gate=None, residual=None, **held):
        names = ("weight", "scale", "bias", "b")
        records = [
            Part(part[0], *(held.get(f"{name}{i}") for name in names), 0.25)
            for i, part in enumerate(parts)
        ]
        options = {"is_silu": "silu" in flags, "is_swiglu": is_swiglu, "is_fp32": "fp32" in flags}
        tensors = {"norm": norm_of(norm), "gate": gate, "low": low, "residual": residual}
        return project(ProjectArgs(x, *records, **tensors, **options), {"out": out})

    # In fp32 the rounding of the sums shows, which is about 1e-7 of their terms.
    floor = 1e-5 if "fp32" in flags else None
    return Problem(
        inputs, forward, lambda x: assert_accurate(x["out"], expected, floor=floor), ["out"]
    )


def draw_projection(rng, on_cpu):
    flags = [x for x in ("norm", "gate", "silu", "bias", "residual", "fp32") if rng.random() < 0.4]
    kinds = ["half", "fp32", "tensor", "channel", "block"]
    count, rows = rng.randint(1, 4), length(rng, 9)
    parts = [(length(rng, 140, 1), rng.choice(kinds), rng.choice([0, 3, 40])) for _ in range(count)]
    if rng.random() < 0.3:
        parts, flags = [parts[0], (*parts[0][:2], parts[-1][2])], [*flags, "swiglu"]
    shape = rng.choice([[8 * length(rng, 300, 1)], [rng.randint(1, 9), 8 * rng.randint(1, 17)]])
    if rng.random() < 0.25:
        parts, shape = [(n, None, rank) for n, _, rank in parts], [sum(x[0] for x in parts)]
        flags = [x for x in flags if x not in ("norm", "gate")]
    dtype = rng.choice(HALVES)
    kept = rng.choice([dtype, torch.float32])
    return {"shape": [rows, *shape], "parts": parts, "dtype": dtype, "kept": kept, "flags": flags}


def appending(shape, kv_heads, pairs, dtype=torch.bfloat16, kept=None, slots=torch.int64):
    """`kept` is the norms' dtype, and `slots` theirs. Either may be None."""
    rows, _, size = shape
    inputs = {"q": randn(dtype, *shape)} | {x: randn(dtype, rows, kv_heads, size) for x in "kv"}
    inputs |= {name: randn(dtype, rows, pairs) for name in ("cos", "sin")}
    inputs |= {name: kept and randn(kept, size) for name in ("q_norm", "k_norm")}
    inputs["cache"] = randn(dtype, 2, rows, 3, kv_heads, size)
    inputs["slots"] = slots and torch.randint(3, (rows,), dtype=slots)
    place = slice(None), torch.arange(rows), inputs["slots"] if slots else 0

    def forward(q, k, v, cos, sin, cache, slots=None, q_norm=None, k_norm=None):
        args = RopeAppendArgs(q, k, v, cos, sin, cache, slots, norm_of(q_norm), norm_of(k_norm))
        return rope_append(args) | {"cache": cache}

    def turned(name):
        x = normed(inputs[name], inputs[f"{name}_norm"])
        angles = torch.complex(inputs["cos"].double(), inputs["sin"].double())[:, None]
        z = torch.complex(x[..., :pairs], x[..., pairs : 2 * pairs]) * angles
        return torch.cat([z.real, z.imag, x[..., 2 * pairs :]], -1)

    def check(results):
        cache, expected = results["cache"], inputs["cache"].clone()
        assert_accurate(results["out"], turned("q"))
        assert_accurate(cache[place][0], turned("k"))
        expected[place] = torch.stack([cache[place][0], inputs["v"]])
        assert torch.equal(cache, expected)

    return Problem(inputs, forward, check, ["cache"])


def draw_appending(rng, on_cpu):
    size = rng.randint(1, 70) if on_cpu else 8 * rng.randint(1, 32)
    dtype = floating(rng, on_cpu)
    return {
        "shape": [length(rng, 9), rng.randint(1, 5), size],
        "kv_heads": rng.randint(1, 3),
        "pairs": rng.randint(0, size // 2) if on_cpu else 8 * rng.randint(0, size // 16),
        "dtype": dtype,
        "kept": rng.choice([None, dtype, torch.float32]),
        "slots": maybe(rng, 0.8, integer(rng)),
    }


def sampling(rows, classes, is_random=True, indices=torch.int64, **settings):
    """The logits have many ties. The kernels must draw the reference's very tokens."""
    settings = Settings(pad_token=-7, **settings)
    inputs = {
        "logits": (3 * torch.randn(rows, classes)).bfloat16().float(),
        "steps": torch.randint(4, (rows,), dtype=indices),
        "status": (torch.arange(rows) % 4 == 3).long(),
        "seed": torch.randint(-(2**31), 2**31, (1,), dtype=indices) if is_random else None,
        "seen": torch.rand(rows, classes) < 0.5 if settings.penalty != 1 else None,
    }
    inputs["end_tokens"] = inputs["logits"].argmax(1)[:2].to(indices)

    def forward(call=sample, **tensors):
        return call(SampleArgs(settings=settings, **tensors)) | {"status": tensors["status"]}

    def check(results):
        expected = forward(sample.reference, **inputs | {"status": inputs["status"].clone()})
        assert {k: x.tolist() for k, x in results.items()} == {
            k: x.tolist() for k, x in expected.items()
        }

    return Problem(inputs, forward, check, ["status"])


def draw_sampling(rng, on_cpu):
    choices = {
        "penalty": [0.7, 1.3],
        "min_steps": [2],
        "temperature": [0.3, 4.0],
        "top_k": [1, 5, 50, 3000],
        "top_p": [0.0, 0.5, 0.95],
        "min_p": [0.02, 1.0],
    }
    settings = {name: rng.choice(x) for name, x in choices.items() if rng.random() < 0.5}
    sizes = {"rows": length(rng, 5), "classes": length(rng, rng.choice([300, 5000]), 1)}
    return sizes | settings | {"is_random": rng.random() < 0.8, "indices": integer(rng)}


MIXED = [(9, "half", 3), (130, "block", 0), (4, "fp32", 40)]
FILTERS = {"penalty": 1.3, "min_steps": 2, "top_k": 40, "top_p": 0.8, "min_p": 0.01}
OPERATORS = {
    "project": Operator(
        projection,
        draw_projection,
        edges=[
            spec | {"dtype": dtype}
            for dtype in HALVES
            for spec in (
                {
                    "shape": [1, 3, 88],
                    "parts": MIXED,
                    "flags": ["norm", "gate", "silu", "residual"],
                },
                {"shape": [5, 1032], "parts": [(7, "channel", 2)] * 2, "flags": ["swiglu", "bias"]},
                {"shape": [5, 12], "parts": [(7, None, 2), (5, None, 0)], "flags": ["residual"]},
                {"shape": [5, 12], "parts": [(6, None, 16), (6, None, 8)], "flags": ["swiglu"]},
            )
        ],
        full=[{"shape": [1, 1024], "parts": [(6144, "half", 16), (2048, "half", 0)]}],
        backends=["hopper"],
    ),
    "rope_append": Operator(
        appending,
        draw_appending,
        edges=[
            {"shape": [3, 3, 72], "kv_heads": 2, "pairs": 16, "dtype": dtype, "kept": dtype}
            for dtype in HALVES
        ],
        full=[{"shape": [256, 32, 128], "kv_heads": 8, "pairs": 64}],
    ),
    "sample": Operator(
        sampling,
        draw_sampling,
        edges=[
            {"rows": 1, "classes": 2100} | FILTERS,
            {"rows": 4, "classes": 9, "is_random": False},
        ],
        full=[{"rows": 4, "classes": 248320} | FILTERS],
    ),
}
