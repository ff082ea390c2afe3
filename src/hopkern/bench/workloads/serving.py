"""`serving`: decoding over long caches, FP8 caches, and what batch invariance costs."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import hopkern
from hopkern.bench.case import DTYPES, Case, Inputs, RefusedError, Runner, precision
from hopkern.bench.results import OURS
from hopkern.bench.shapes import Sections, Shape, Span, Workload, require
from hopkern.bench.workloads import delta, extend, fp8, linear
from hopkern.bench.workloads.attention import attend, checker, flash_attention_3, sdpa_backend
from hopkern.compat import flash_attn

_SAMPLED_SEQUENCES = 4
_DEFAULT = "hopkern-default"
_WIDE = "hopkern-16-bit"


@dataclass(frozen=True, kw_only=True)
class Paged(Shape):
    """One query for each sequence, over a cache in pages."""

    providers = (OURS, "sdpa-cudnn", "sdpa-flash", "flash-attn-3")
    always_shown = ("batch", "heads", "kv_heads", "dim")

    batch: int = 1
    cached: int
    heads: int = 32
    kv_heads: int = 8
    dim: int = 128
    page: int = 16

    def __post_init__(self) -> None:
        require(self.heads % self.kv_heads == 0, "heads must be a multiple of kv_heads")

    def build(self, inputs: Inputs) -> Case:
        dtype, pages = DTYPES[self.dtype], -(-self.cached // self.page)
        q = inputs.normal(self.batch, 1, self.heads, self.dim, dtype=dtype)
        k, v = inputs.normal(2, self.batch * pages, self.page, self.kv_heads, self.dim, dtype=dtype)
        table = inputs.permutation(len(k)).view(self.batch, pages).int()
        lengths = inputs.indices([self.cached] * self.batch)
        some = inputs.sample(self.batch, _SAMPLED_SEQUENCES)

        def gathered(rows: Tensor) -> list[Tensor]:
            return [x[rows].flatten(1, 2)[:, : self.cached] for x in (k, v)]

        def formula(dtype: torch.dtype) -> Tensor:
            return attend(*(x.to(dtype) for x in (q[some], *gathered(table[some]))))

        check = checker(formula, lambda out: out[some])

        def like_flash_attn(module: Any) -> Runner:
            where = {"block_table" if module is flash_attn else "page_table": table}
            function = module.flash_attn_with_kvcache
            return Runner([lambda: function(q, k, v, cache_seqlens=lengths, **where)], check)

        def sdpa(provider: str) -> Runner:
            context = sdpa_backend(inputs, provider)
            own_q, own_k, own_v = (x.transpose(1, 2) for x in (q, *gathered(table)))
            call = functools.partial(
                scaled_dot_product_attention, own_q, own_k, own_v, enable_gqa=True
            )
            note = "keys gathered beforehand"
            return Runner([call], lambda out: check(out.transpose(1, 2)), context, note=note)

        keys = self.batch * self.cached * self.dim
        return Case(
            {
                OURS: lambda: like_flash_attn(flash_attn),
                "flash-attn-3": lambda: like_flash_attn(flash_attention_3(inputs)),
                **{name: functools.partial(sdpa, name) for name in ("sdpa-cudnn", "sdpa-flash")},
            },
            flops=4 * keys * self.heads,
            bytes_moved=2 * (keys * self.kv_heads * k.itemsize + q.nbytes),
            precision=precision(dtype),
        )


@dataclass(frozen=True, kw_only=True)
class Scattered(extend.Extend):
    """A row of `extend`. With an FP8 cache, the peer is our own kernel over a 16-bit one."""

    kind = "scattered"
    providers = (OURS, _WIDE, "floor")  # type: ignore[assignment]

    def build(self, inputs: Inputs) -> Case:
        case = super().build(inputs)
        wide = dataclasses.replace(self, fp8_cache=False)

        def over_16_bits() -> Runner:
            if not self.fp8_cache:
                raise RefusedError("has no other cache to read")
            return wide.build(inputs).providers[OURS]()

        def copy() -> Runner:
            source = inputs.normal(case.bytes_moved // 8)
            call = functools.partial(torch.neg, source, out=torch.empty_like(source))
            return Runner([call], None, note="reads and writes half of the bytes each")

        providers = {OURS: case.providers[OURS], _WIDE: over_16_bits, "floor": copy}
        return dataclasses.replace(case, providers=providers)


@contextmanager
def _switched(enabled: bool) -> Iterator[None]:
    before = hopkern.is_batch_invariant()
    hopkern.set_batch_invariant(enabled)
    try:
        yield
    finally:
        hopkern.set_batch_invariant(before)


class _Invariant(Shape):
    """Another shape's call under the switch, beside the same call without it."""

    providers: ClassVar[Any] = (OURS, _DEFAULT)

    def rehearsals(self) -> tuple[()]:
        return ()

    def build(self, inputs: Inputs) -> Case:
        case = super().build(inputs)

        def runner(enabled: bool) -> Runner:
            context = functools.partial(_switched, enabled)
            return dataclasses.replace(case.providers[OURS](), context=context)

        providers = {OURS: lambda: runner(True), _DEFAULT: lambda: runner(False)}
        return dataclasses.replace(case, providers=providers)


class InvariantPaged(_Invariant, Paged):
    kind = "invariant-paged"


class InvariantExtend(_Invariant, extend.Extend):
    kind = "invariant-extend"


class InvariantRule(_Invariant, delta.Rule):
    kind = "invariant-delta"


class InvariantLinear(_Invariant, linear.Linear):
    kind = "invariant-linear"


class InvariantFp8(_Invariant, fp8.Linear):
    kind = "invariant-fp8"


_PAGED = [
    Paged(cached=32_768),
    Paged(batch=16, cached=4096),
    Paged(batch=128, cached=2048),
    Paged(cached=32_768, heads=8, kv_heads=2, dim=256),
    Paged(batch=32, cached=4096, heads=8, kv_heads=2, dim=256),
]


def _scattered(batch: int, cached: int, new: int, **options: Any) -> Scattered:
    lengths = {"cached": Span(cached, cached), "new": Span(new, new)}
    return Scattered(batch=batch, causal=True, **lengths, **options)  # type: ignore[arg-type]


def _invariant(kind: type[Shape], sections: Sections, *titles: str) -> list[Shape]:
    shapes = (shape for title in titles for shape in sections[title])
    return [kind(**vars(shape)) for shape in shapes]


def _rows(full: bool, on_gpu: bool) -> Sections:
    if not on_gpu:
        return {"paged decoding": [Paged(batch=4, cached=1024, dtype="fp32")]}
    if not full:
        return {"paged decoding": _PAGED[1:2]}
    others = {m: m.WORKLOAD.rows(True, True) for m in (extend, delta, linear, fp8)}
    return {
        "paged decoding": _PAGED,
        "FP8 caches": [
            _scattered(32, 4096, 1, heads=32, kv_heads=8, qk=128, fp8_cache=True),
            _scattered(2, 4096, 555, fp8_cache=True),
        ],
        "MLA decoding": [_scattered(64, 3000, 1, qk=576, v=512)],
        "invariant attention": [
            *_invariant(InvariantPaged, {"": _PAGED}, ""),
            *_invariant(InvariantExtend, others[extend], "extend", "prefill"),
        ],
        "invariant delta rule": _invariant(InvariantRule, others[delta], "rule, forward"),
        "invariant linear layers": [
            *_invariant(InvariantLinear, others[linear], "few rows", "many rows"),
            *_invariant(InvariantFp8, others[fp8], "FP8 input, cold weights"),
        ],
    }


WORKLOAD = Workload(
    "serving",
    (
        Paged,
        Scattered,
        InvariantPaged,
        InvariantExtend,
        InvariantRule,
        InvariantLinear,
        InvariantFp8,
    ),
    _rows,
)
