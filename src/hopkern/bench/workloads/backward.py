"""`backward`: attention's forward and backward passes together, on dense and packed rows."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import hopkern
from hopkern.bench import peers
from hopkern.bench.case import (
    DTYPES,
    Case,
    Inputs,
    RefusedError,
    Runner,
    against_plain,
    precision,
    rounding,
)
from hopkern.bench.results import DETERMINISTIC, OURS, Error
from hopkern.bench.shapes import Rehearsal, Sections, Shape, Span, Workload, require
from hopkern.bench.workloads.attention import attend, flash_attention_4, sdpa_backend

_FLASH_4 = ("flash-attn-4", "flash-attn-4" + DETERMINISTIC)
_SDPA_FLASH = ("sdpa-flash", "sdpa-flash" + DETERMINISTIC)
_RESULTS = ("output", "q's gradient", "k's gradient", "v's gradient")
_CHECKED_ROWS = 1024  # at a time, which bounds the float64 scores

Kernel = Callable[[Tensor, Tensor, Tensor], Tensor]  # on [..., tokens, heads, size]
Context = Callable[[], AbstractContextManager[Any]]


@dataclass(frozen=True, kw_only=True)
class _Heads(Shape):
    always_shown = ("batch", "heads", "dim")

    batch: int = 1
    heads: int = 16
    kv_heads: int = 0  # as many as there are heads
    dim: int = 64
    value_dim: int = 0  # the same as dim
    causal: bool = False

    def __post_init__(self) -> None:
        require(self.heads % (self.kv_heads or 1) == 0, "heads must be a multiple of kv_heads")

    def tensors(self, inputs: Inputs, queries: Sequence[int], keys: Sequence[int]) -> list[Tensor]:
        """q, k, v and the output's gradient, with these leading dimensions."""
        kv_heads, value_dim = self.kv_heads or self.heads, self.value_dim or self.dim
        sizes = [
            (*queries, self.heads, self.dim),
            (*keys, kv_heads, self.dim),
            (*keys, kv_heads, value_dim),
            (*queries, self.heads, value_dim),
        ]
        return [inputs.normal(*size, dtype=DTYPES[self.dtype]) for size in sizes]

    def pairs(self, queries: int, keys: int) -> int:
        return queries * (queries + 1) // 2 if self.causal else queries * keys

    def case(
        self,
        tensors: list[Tensor],
        pairs: int,
        checked: int | slice,
        kernel: Callable[[str, bool], tuple[Kernel, Context]],
    ) -> Case:
        """`checked` picks one sequence. `kernel` takes a provider, and whether to be repeatable."""
        check = _checker(tensors, checked, self.causal)

        def runner(provider: str) -> Runner:
            name = provider.removesuffix(DETERMINISTIC)
            function, context = kernel(name, name != provider)
            if name == "flash-attn-4" and self.dim % 16:  # as 4.0.0b36 does at 72
                raise RefusedError("gives a wrong gradient of q at such a head size")
            if name != provider and name.startswith("sdpa"):
                context = functools.partial(_deterministic_algorithms, context)
            return Runner([functools.partial(_both_passes, function, *tensors)], check, context)

        return Case(
            {provider: functools.partial(runner, provider) for provider in self.providers},
            # S twice, dQ and dK are products over dim. O, dP and dV are over value_dim.
            flops=2 * pairs * self.heads * (4 * self.dim + 3 * (self.value_dim or self.dim)),
            bytes_moved=3 * sum(tensor.nbytes for tensor in tensors),
            precision=precision(tensors[0].dtype),
        )


@dataclass(frozen=True, kw_only=True)
class Dense(_Heads):
    providers = (OURS, *_FLASH_4, "sdpa-cudnn", *_SDPA_FLASH)

    tokens: int
    keys: int = 0  # as many as there are tokens

    def __post_init__(self) -> None:
        super().__post_init__()
        require(not (self.keys and self.causal), "peers align a causal mask differently with keys")

    def rehearsals(self) -> Sequence[Rehearsal]:
        # FlashAttention-4 compiles for the size of a group, and for rows that fit one tile.
        tokens, keys = (n if n <= 128 else 1024 for n in (self.tokens, self.keys or self.tokens))
        group = self.heads // (self.kv_heads or self.heads)
        small = dataclasses.replace(
            self, batch=2, heads=2 * group, kv_heads=2, tokens=tokens, keys=keys * (keys != tokens)
        )
        return [Rehearsal(small, provider) for provider in _FLASH_4]

    def build(self, inputs: Inputs) -> Case:
        keys = self.keys or self.tokens

        def sdpa(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            q, k, v = (x.transpose(1, 2) for x in (q, k, v))
            grouped = k.shape[1] != self.heads
            out = scaled_dot_product_attention(q, k, v, is_causal=self.causal, enable_gqa=grouped)
            return out.transpose(1, 2)

        def kernel(provider: str, deterministic: bool) -> tuple[Kernel, Context]:
            if provider == OURS:
                return functools.partial(hopkern.attention, causal=self.causal), nullcontext
            if provider == "flash-attn-4":
                function = flash_attention_4(inputs).flash_attn_func
                options = {"causal": self.causal, "deterministic": deterministic}
                return lambda q, k, v: function(q, k, v, **options)[0], nullcontext
            return sdpa, sdpa_backend(inputs, provider)

        tensors = self.tensors(inputs, (self.batch, self.tokens), (self.batch, keys))
        return self.case(tensors, self.batch * self.pairs(self.tokens, keys), -1, kernel)


@dataclass(frozen=True, kw_only=True)
class Packed(_Heads):
    """`batch` documents, end to end."""

    kind = "packed"
    providers = (OURS, *_FLASH_4, *_SDPA_FLASH)

    tokens: Span

    def rehearsals(self) -> Sequence[Rehearsal]:
        return [Rehearsal(self, provider) for provider in _FLASH_4]

    def build(self, inputs: Inputs) -> Case:
        lengths = [inputs.random.randint(*self.tokens) for _ in range(self.batch)]
        starts, longest = [0, *itertools.accumulate(lengths)], max(lengths)
        offsets = inputs.indices(starts)

        def ours(q: Tensor, k: Tensor, v: Tensor) -> Any:
            return hopkern.varlen_attention(q, k, v, offsets, offsets, causal=self.causal)

        def sdpa(q: Tensor, k: Tensor, v: Tensor) -> Any:
            """What `torch.nn.attention.varlen` calls, without that wrapper's time on the host."""
            return torch.ops.aten._flash_attention_forward(
                q, k, v, offsets, offsets, longest, longest, 0.0, self.causal, False
            )[0]

        def kernel(provider: str, deterministic: bool) -> tuple[Kernel, Context]:
            if provider == "flash-attn-4":
                function = functools.partial(
                    flash_attention_4(inputs).flash_attn_varlen_func,
                    cu_seqlens_q=offsets,
                    cu_seqlens_k=offsets,
                    max_seqlen_q=longest,
                    max_seqlen_k=longest,
                    causal=self.causal,
                    deterministic=deterministic,
                )
                return lambda q, k, v: function(q, k, v)[0], nullcontext
            if provider != OURS:
                inputs.need_gpu()
            return ours if provider == OURS else sdpa, nullcontext

        tensors = self.tensors(inputs, starts[-1:], starts[-1:])
        first = starts[lengths.index(longest)]
        pairs = sum(self.pairs(length, length) for length in lengths)
        return self.case(tensors, pairs, slice(first, first + longest), kernel)


@contextlib.contextmanager
def _deterministic_algorithms(backend: Context) -> Iterator[None]:
    """PyTorch's deterministic mode, without the time that it takes to fill new memory."""
    settings = peers.load("torch.utils.deterministic")
    was, filled = torch.are_deterministic_algorithms_enabled(), settings.fill_uninitialized_memory
    torch.use_deterministic_algorithms(True)
    settings.fill_uninitialized_memory = False
    try:
        with backend():
            yield
    finally:
        torch.use_deterministic_algorithms(was)
        settings.fill_uninitialized_memory = filled


def _both_passes(kernel: Kernel, q: Tensor, k: Tensor, v: Tensor, grad: Tensor) -> list[Tensor]:
    leaves = [tensor.detach().requires_grad_() for tensor in (q, k, v)]
    out = kernel(*leaves)
    return [out.detach(), *torch.autograd.grad(out, leaves, grad)]


def _checker(
    tensors: list[Tensor], sequence: int | slice, causal: bool
) -> Callable[[Sequence[Tensor]], list[Error]]:
    """Checks one whole sequence in the last key head's group, and everything for NaN."""
    kv_heads, dtype = tensors[1].shape[-2], tensors[0].dtype

    def sample(tensor: Tensor) -> Tensor:
        return tensor[sequence][:, -(tensor.shape[-2] // kv_heads) :]

    @functools.cache
    def formula(to: torch.dtype) -> list[Tensor]:
        q, k, v, grad = (sample(tensor).to(to) for tensor in tensors)
        keys = torch.arange(len(k), device=k.device)
        parts = []
        for rows in torch.arange(len(q), device=q.device).split(_CHECKED_ROWS):
            kernel = functools.partial(attend, visible=keys <= rows[:, None] if causal else None)
            parts.append(_both_passes(kernel, q[rows], k, v, grad[rows]))
        out, dq, dk, dv = zip(*parts, strict=True)
        return [torch.cat(out), torch.cat(dq), *(torch.stack(x).double().sum(0) for x in (dk, dv))]

    def check(results: Sequence[Tensor]) -> list[Error]:
        errors = []
        for name, result, exact, plain in zip(
            _RESULTS, results, formula(torch.float64), formula(dtype), strict=True
        ):
            errors.append(against_plain(name, sample(result), exact, plain, rounding(dtype)))
            if not result.isfinite().all():
                errors[-1].value = None
        return errors

    return check


_DENSE = (
    Dense(batch=8, tokens=1370),
    Dense(batch=4, tokens=4096, heads=32, causal=True),
    Dense(batch=4, tokens=4096, dim=128),
    Dense(batch=4, tokens=4096, dim=128, causal=True),
    Dense(tokens=8192, heads=32, kv_heads=8, dim=128, causal=True),
    Dense(tokens=8192, heads=8, kv_heads=2, dim=256, causal=True),
)
_PACKED = (
    Packed(batch=32, tokens=Span(32, 1023), heads=32, kv_heads=8, dim=128, causal=True),
    Packed(batch=32, tokens=Span(32, 1023), heads=8, kv_heads=2, dim=256, causal=True),
)
_OTHERS = (
    Dense(batch=256, tokens=50, heads=12),  # ViT-B/32
    Dense(batch=128, tokens=197, heads=12),  # ViT-B/16
    Dense(batch=64, tokens=257),  # ViT-L/14
    Dense(batch=32, tokens=577),
    Dense(batch=16, tokens=729, dim=72),  # SigLIP
    Dense(tokens=4429, heads=24, dim=128),  # a diffusion transformer's image and text
    Dense(batch=2, tokens=4096, keys=333, dim=128),  # and its cross attention
    Dense(batch=16, tokens=1023, heads=12, causal=True),
    Dense(batch=3, tokens=2999, dim=128, causal=True),
    Dense(batch=16, tokens=515, heads=32, kv_heads=8, dim=128, causal=True),
    Dense(batch=2, tokens=4096, dim=192, value_dim=128, causal=True),  # MLA
    Dense(batch=4, tokens=1531, heads=16, kv_heads=4, dim=256, causal=True),
)


def _rows(full: bool, on_gpu: bool) -> Sections:
    if not on_gpu:
        dense = [Dense(tokens=512, heads=4, causal=c, dtype="fp32") for c in (False, True)]
        packed = Packed(batch=8, tokens=Span(32, 255), heads=4, causal=True, dtype="fp32")
        return {"dense rows": dense if full else dense[1:], "packed documents": [packed]}
    return {
        "dense rows": _DENSE if full else _DENSE[3:4],
        "packed documents": _PACKED if full else _PACKED[:1],
        "other shapes": _OTHERS if full else [],
    }


WORKLOAD = Workload("backward", (Dense, Packed), _rows)
