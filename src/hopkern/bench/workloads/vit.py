"""`vit`: dense attention as in Depth Anything 3, alone and inside its module."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

import hopkern
from hopkern.bench import peers
from hopkern.bench.case import DTYPES, Case, Inputs, Runner, precision
from hopkern.bench.results import OURS
from hopkern.bench.shapes import DType, Sections, Shape, Workload, require
from hopkern.bench.workloads.attention import (
    SAMPLED_ROWS,
    SDPA_BACKENDS,
    attend,
    checker,
    flash_attention_3,
    flash_attention_4,
    sdpa_backend,
)

_PROVIDERS = (OURS, *SDPA_BACKENDS, "flash-attn", "flash-attn-3", "flash-attn-4", "pytorch")
_HEADS = (12, 16, 24)  # ViT-B, L and g
_IMAGES = (256, 529, 1024, 1369)  # tokens

Kernel = Callable[[Tensor, Tensor, Tensor], Tensor]  # on [batch, tokens, heads, size]


@dataclass(frozen=True, kw_only=True)
class Attention(Shape):
    providers = _PROVIDERS
    always_shown = ("heads",)

    batch: int = 1
    tokens: int
    heads: int = 16
    kv_heads: int = 0  # as many as there are heads
    dim: int = 64
    causal: bool = False

    def __post_init__(self) -> None:
        require(self.heads % (self.kv_heads or 1) == 0, "heads must be a multiple of kv_heads")

    def build(self, inputs: Inputs) -> Case:
        dtype, kv_heads = DTYPES[self.dtype], self.kv_heads or self.heads
        q, k, v = (
            inputs.normal(self.batch, self.tokens, heads, self.dim, dtype=dtype)
            for heads in (self.heads, kv_heads, kv_heads)
        )
        images, rows = inputs.sample(self.batch, 2), inputs.sample(self.tokens, SAMPLED_ROWS)
        keys = torch.arange(self.tokens, device=inputs.device)
        visible = keys <= rows[:, None] if self.causal else None

        def sample(x: Tensor) -> Tensor:
            return x[images][:, rows]

        check = checker(
            lambda to: attend(sample(q).to(to), k[images].to(to), v[images].to(to), visible), sample
        )

        def sdpa(provider: str) -> Runner:
            query, key, value = (x.transpose(1, 2) for x in (q, k, v))  # outside the clock
            call = functools.partial(
                scaled_dot_product_attention,
                *(query, key, value),
                is_causal=self.causal,
                enable_gqa=kv_heads != self.heads,
            )
            context = sdpa_backend(inputs, provider)
            return Runner([call], lambda out: check(out.transpose(1, 2)), context)

        def other(provider: str) -> Runner:
            kernel = _kernel(inputs, provider, self.tokens, self.causal)
            return Runner([functools.partial(kernel, q, k, v)], check)

        pairs = self.tokens * (self.tokens + 1) // 2 if self.causal else self.tokens**2
        return Case(
            {p: functools.partial(sdpa if p in SDPA_BACKENDS else other, p) for p in _PROVIDERS},
            flops=4 * self.batch * self.heads * pairs * self.dim,
            bytes_moved=2 * (q.nbytes + k.nbytes),
            precision=precision(dtype),
        )


@dataclass(frozen=True, kw_only=True)
class Module(Shape):
    kind = "module"
    providers = _PROVIDERS
    always_shown = ("heads",)

    batch: int = 1
    tokens: int
    heads: int = 16
    dim: int = 64
    qk_norm: bool = False

    def build(self, inputs: Inputs) -> Case:
        dtype, width = DTYPES[self.dtype], self.heads * self.dim
        x = inputs.normal(self.batch, self.tokens, width, dtype=dtype)
        with inputs.device:
            plain = _PlainModule(self).to(dtype).requires_grad_(False)
        for layer in (plain.qkv, plain.proj):
            layer.weight.copy_(inputs.normal(*layer.weight.shape) * width**-0.5)
            layer.bias.copy_(inputs.normal(*layer.bias.shape) * 0.02)
        images, rows = inputs.sample(self.batch, 2), inputs.sample(self.tokens, SAMPLED_ROWS)

        def with_kernel(kernel: Kernel) -> _PlainModule:
            module = copy.deepcopy(plain)
            module.kernel = kernel
            return module

        def formula(to: torch.dtype) -> Tensor:
            module = with_kernel(lambda q, k, v: attend(q[:, rows], k, v)).to(to)
            return module.forward(x[images].to(to))

        check = checker(formula, lambda out: out[images][:, rows])

        def ours() -> Runner:
            with inputs.device:
                module = hopkern.nn.Attention(
                    width, self.heads, qkv_bias=True, qk_norm=self.qk_norm
                )
            module.to(dtype).eval().requires_grad_(False).load_state_dict(plain.state_dict())
            return Runner([functools.partial(module, x)], check)

        def peer(provider: str) -> Runner:
            is_sdpa = provider in SDPA_BACKENDS
            context = sdpa_backend(inputs, provider) if is_sdpa else nullcontext
            module = with_kernel(
                _sdpa if is_sdpa else _kernel(inputs, provider, self.tokens, False)
            )
            return Runner([functools.partial(module, x)], check, context)

        return Case(
            {p: ours if p == OURS else functools.partial(peer, p) for p in _PROVIDERS},
            flops=x.numel() * (8 * width + 4 * self.tokens),
            bytes_moved=2 * x.nbytes + sum(p.nbytes for p in plain.parameters()),
            precision=precision(dtype),
            latency=True,
        )


class _PlainModule(nn.Module):
    """DINOv2's attention module, around any kernel."""

    def __init__(self, shape: Module) -> None:
        super().__init__()
        width = shape.heads * shape.dim
        self.split = (3, shape.heads, shape.dim)
        self.kernel: Kernel = attend
        self.qkv = nn.Linear(width, 3 * width)
        self.proj = nn.Linear(width, width)
        self.q_norm = nn.LayerNorm(shape.dim) if shape.qk_norm else None
        self.k_norm = nn.LayerNorm(shape.dim) if shape.qk_norm else None

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).view(*x.shape[:2], *self.split).unbind(2)
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q), self.k_norm(k)
        out: Tensor = self.proj(self.kernel(q, k, v).flatten(2))
        return out


def _sdpa(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    out = scaled_dot_product_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2))
    return out.transpose(1, 2)


def _kernel(inputs: Inputs, provider: str, tokens: int, causal: bool) -> Kernel:
    if provider == OURS:
        return functools.partial(hopkern.attention, causal=causal)
    if provider == "flash-attn":
        inputs.need_gpu()
        interface = peers.load("flash_attn.flash_attn_interface")
        return functools.partial(interface.flash_attn_func, causal=causal)
    if provider == "flash-attn-3":
        function = flash_attention_3(inputs).flash_attn_func
        return functools.partial(function, causal=causal, num_splits=0)  # 0 lets it choose
    if provider == "flash-attn-4":
        function = flash_attention_4(inputs).flash_attn_func
        return lambda q, k, v: function(q, k, v, causal=causal)[0]
    keys = torch.arange(tokens, device=inputs.device)
    return functools.partial(attend, visible=keys <= keys[:, None] if causal else None)


_LONG = (
    Attention(tokens=10_960, dtype="fp16"),
    Attention(batch=4, tokens=4096, dim=128),
    Attention(batch=4, tokens=4096, dim=128, causal=True),
    Attention(tokens=8192, heads=8, kv_heads=2, dim=256, causal=True),
)


def _rows(full: bool, on_gpu: bool) -> Sections:
    dtype: DType = "fp16" if on_gpu else "fp32"
    if full:
        sizes = [(tokens, heads) for tokens in _IMAGES for heads in _HEADS]
    else:
        sizes = [(256, 12), (529, 16), (1369, 24)]
    sizes = [(tokens, heads) for tokens, heads in sizes if on_gpu or tokens < 1024]
    long = [Attention(tokens=2048, heads=4, causal=causal, dtype=dtype) for causal in (False, True)]
    return {
        "attention alone": [Attention(tokens=t, heads=h, dtype=dtype) for t, h in sizes],
        "long rows": (_LONG if on_gpu else long) if full else [],
        "whole module": [
            Module(tokens=t, heads=h, dtype=dtype) for t, h in (sizes if full else sizes[-1:])
        ],
    }


WORKLOAD = Workload("vit", (Attention, Module), _rows)
