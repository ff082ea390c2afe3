"""`extend`: prefill and extend attention over a scattered cache, as in DeepSeek's MLA."""

from __future__ import annotations

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import pad, scaled_dot_product_attention

from hopkern.bench import peers
from hopkern.bench.case import Case, Inputs, RefusedError, Runner, precision
from hopkern.bench.results import OURS
from hopkern.bench.shapes import Sections, Shape, Span, Workload, require
from hopkern.bench.workloads.attention import flash_attention_3, flash_attention_4, sdpa_backend
from hopkern.bench.workloads.extend_batch import Batch
from hopkern.compat import sglang

# Where SGLang has kept its Triton kernels, newest first.
_SGLANG = ("sglang.kernels.ops.attention", "sglang.srt.layers.attention.triton_ops")
_GATHERED = "keys gathered beforehand"


@dataclass(frozen=True, kw_only=True)
class Extend(Shape):
    providers = (OURS, "sglang", "flash-attn-3", "flash-attn-4", "sdpa-cudnn", "gather+sdpa")
    always_shown = ("batch", "cached", "qk", "v")

    batch: int = 1
    cached: Span = Span(0, 0)  # noqa: RUF009
    new: Span
    heads: int = 16
    kv_heads: int = 1
    qk: int = 192
    v: int = 128
    causal: bool = False
    window: int = 0
    sinks: bool = False
    cap: int = 0
    temperature: int = 0
    tree: bool = False  # a custom mask, as in speculative decoding
    fp8_cache: bool = False
    own_v: bool = False  # at 576/512, V is otherwise a view of K

    def __post_init__(self) -> None:
        require(self.heads % self.kv_heads == 0, "heads must be a multiple of kv_heads")
        require(self.temperature != 1, "temperature is a length, and must be at least 2")

    @property
    def absorbed(self) -> bool:
        return (self.qk, self.v) == (576, 512) and not self.own_v

    def build(self, inputs: Inputs) -> Case:
        batch = Batch(self, inputs)
        return Case(
            {
                OURS: lambda: _like_sglang(batch, sglang, sglang),
                "sglang": lambda: _sglang(batch),
                "flash-attn-3": lambda: _flash_attention_3(batch),
                "flash-attn-4": lambda: _flash_attention_4(batch),
                "sdpa-cudnn": lambda: _cudnn(batch),
                "gather+sdpa": lambda: _gather_and_sdpa(batch),
            },
            *batch.work(),
            precision=precision(batch.q.dtype),
        )


def _refuse(shape: Extend, *options: str) -> None:
    for option in options:
        if getattr(shape, option):
            raise RefusedError(f"has no {option} option")


def _like_sglang(batch: Batch, extend: Any, prefill: Any) -> Runner:
    shape, longest = batch.shape, max(batch.new)
    out = batch.inputs.poison(*batch.q.shape[:2], shape.v, dtype=batch.q.dtype)
    tensors = (batch.q, batch.k, batch.v, out)
    options = shape.window or shape.sinks or shape.cap or shape.temperature or shape.tree
    if prefill is not None and not shape.cached.high and not options:
        lengths = (batch.qo_indptr[:-1], batch.inputs.indices(batch.new), longest)
        call = functools.partial(prefill.context_attention_fwd, *tensors, *lengths, shape.causal)
    else:
        call = functools.partial(
            extend.extend_attention_fwd,
            *tensors,
            *(batch.k_cache, batch.v_cache, batch.qo_indptr, batch.kv_indptr, batch.kv_indices),
            *(batch.custom_mask, shape.causal, batch.mask_indptr, longest),
            k_scale=batch.cache_scale,
            v_scale=batch.cache_scale,
            logit_cap=float(shape.cap),
            sliding_window_size=shape.window or -1,
            sinks=batch.sinks,
            xai_temperature_len=shape.temperature or -1,
        )

    def run() -> Tensor:
        call()
        return out

    return Runner([run], batch.checker())


def _sglang(batch: Batch) -> Runner:
    batch.inputs.need_gpu()
    extend = peers.load(*(f"{package}.extend_attention" for package in _SGLANG))
    prefill = peers.load(*(f"{package}.prefill_attention" for package in _SGLANG))
    # Its prefill kernel takes V's head size from K, and would write past the output.
    return _like_sglang(batch, extend, prefill if batch.shape.qk == batch.shape.v else None)


def _flash_attention_3(batch: Batch) -> Runner:
    interface, shape, inputs = flash_attention_3(batch.inputs), batch.shape, batch.inputs
    _refuse(shape, "temperature", "tree", "fp8_cache", "own_v")
    q, k, v = batch.q, batch.k, batch.v
    if shape.cached.high:  # it reads the new tokens from the cache too, in pages of one row
        k = torch.cat([batch.k_cache, k])[:, None]
        v = k[..., : shape.v] if shape.absorbed else torch.cat([batch.v_cache, v])[:, None]
    options: dict[str, Any] = {
        "softmax_scale": shape.qk**-0.5,
        "causal": shape.causal,
        "window_size": (shape.window or -1, -1),
        "softcap": float(shape.cap),
        "num_splits": 0,  # lets it choose
        "cu_seqlens_q": batch.qo_indptr,
        "max_seqlen_q": max(batch.new),
    }
    if shape.absorbed:  # the channels that K shares with V meet `qv`
        options["qv"], q, k = q[..., : shape.v], q[..., shape.v :], k[..., shape.v :]
    if shape.cached.high:
        new_slots = torch.arange(len(q), device=q.device).add(len(batch.k_cache)).split(batch.new)
        slots = [torch.cat(parts) for parts in zip(batch.slots, new_slots, strict=True)]
        options["page_table"] = torch.nn.utils.rnn.pad_sequence(slots, batch_first=True).int()
        options["cache_seqlens"] = inputs.indices([len(row) for row in slots])
        function = interface.flash_attn_with_kvcache
    else:
        options.update(cu_seqlens_k=batch.qo_indptr, max_seqlen_k=max(batch.new))
        function = interface.flash_attn_varlen_func
    call = functools.partial(function, q, k, v, **options)
    return Runner([call], batch.checker(sinks=False), note="without sinks" if shape.sinks else "")


def _flash_attention_4(batch: Batch) -> Runner:
    """At its best: it reads contiguous keys by TMA, which it cannot do from pages of one row."""
    interface, shape = flash_attention_4(batch.inputs), batch.shape
    _refuse(shape, "temperature", "tree", "fp8_cache")
    keys, values = zip(*map(batch.gather, range(shape.batch)), strict=True)
    tensors = [batch.q, torch.cat(keys), torch.cat(values)]
    options: dict[str, Any] = {
        "causal": shape.causal,
        "window_size": (shape.window or None, None),
        "softcap": float(shape.cap),
        "learnable_sink": batch.sinks,
    }
    if batch.ragged:
        function = interface.flash_attn_varlen_func
        options.update(cu_seqlens_q=batch.qo_indptr, cu_seqlens_k=batch.qo_indptr + batch.kv_indptr)
        options.update(max_seqlen_q=max(batch.new), max_seqlen_k=max(map(len, keys)))
    else:
        function = interface.flash_attn_func
        tensors = [x.unflatten(0, (shape.batch, -1)) for x in tensors]
    check = batch.checker()
    return Runner(
        [lambda: function(*tensors, **options)[0]],
        lambda out: check(out.flatten(0, -3)),
        note=_GATHERED if shape.cached.high else "",
    )


def _cudnn(batch: Batch) -> Runner:
    context, shape = sdpa_backend(batch.inputs, "sdpa-cudnn"), batch.shape
    _refuse(shape, "window", "sinks", "cap", "temperature", "tree")
    if batch.ragged:
        raise RefusedError("needs equal lengths")
    if shape.causal and shape.cached.high and max(batch.new) > 1:
        raise RefusedError("has no causal mask after a cache")
    k, v = map(torch.stack, zip(*map(batch.gather, range(shape.batch)), strict=True))
    q = batch.q.unflatten(0, (shape.batch, -1))
    call = functools.partial(
        scaled_dot_product_attention,
        *(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)),
        is_causal=shape.causal and not shape.cached.high,
        enable_gqa=shape.kv_heads != shape.heads,
    )
    check = batch.checker()
    return Runner(
        [call],
        lambda out: check(out.transpose(1, 2).flatten(0, 1)),
        context,
        note=_GATHERED if shape.cached.high else "",
    )


def _gather_and_sdpa(batch: Batch) -> Runner:
    """What plain PyTorch offers: for each sequence, copy its keys together and call SDPA."""
    shape = batch.shape
    _refuse(shape, "cap", "temperature")
    hides_keys = shape.causal and shape.new.high > 1
    needs_mask = shape.window or shape.tree or shape.sinks or (hides_keys and shape.cached.high)
    masks = [_sdpa_mask(batch, index) if needs_mask else None for index in range(shape.batch)]
    sdpa = functools.partial(scaled_dot_product_attention, is_causal=hides_keys and not needs_mask)

    def heads_first(x: Tensor) -> Tensor:
        if batch.sinks is not None:  # a sink is one more key, all zeros, whose score is its mask
            x = pad(x, (0, 0, 0, 0, 0, 1))
        x = x.transpose(0, 1)[:, None].expand(-1, shape.heads // shape.kv_heads, -1, -1)
        return x.flatten(0, 1)[None]

    def run() -> Tensor:
        outs = []
        for index, (q, mask) in enumerate(zip(batch.q.split(batch.new), masks, strict=True)):
            k, v = map(heads_first, batch.gather(index))
            out = sdpa(q.transpose(0, 1)[None], k, v, mask)
            outs.append(out[0].transpose(0, 1))
        return torch.cat(outs)

    # cuDNN has its own cell, and would build a plan for every length.
    backends = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    return Runner([run], batch.checker(), functools.partial(sdpa_kernel, backends))


def _sdpa_mask(batch: Batch, index: int) -> Tensor:
    shape = batch.shape
    visible = batch.visible(index, torch.arange(batch.new[index], device=batch.q.device))
    mask = torch.where(visible, 0.0, -torch.inf).to(batch.q.dtype)[None, None]
    if batch.sinks is None:
        return mask
    column = batch.sinks.to(mask.dtype).view(1, -1, 1, 1).expand(-1, -1, len(visible), -1)
    return torch.cat([mask.expand(-1, shape.heads, -1, -1), column], -1)


def _row(batch: int, cached: int, new: int, **options: Any) -> Extend:
    return Extend(batch=batch, cached=Span(cached, cached), new=Span(new, new), **options)


_WINDOWED = {"kv_heads": 2, "causal": True, "window": 128, "sinks": True}
_ABSORBED = {"qk": 576, "v": 512}
_GPU_ROWS = {
    "extend": [
        _row(2, 4096, 555, causal=True),
        _row(16, 556, 1, causal=True),
        _row(2, 4096, 1024, **_WINDOWED),
        _row(16, 556, 1, **_WINDOWED),
    ],
    "prefill": [_row(2, 0, 1024, qk=128), _row(2, 0, 4096), _row(1, 16_324, 8192)],
    "absorbed": [
        _row(*size, **_ABSORBED) for size in ((2, 0, 4096), (2, 0, 8192), (1, 16_324, 8192))
    ],
}


def _for_cpu(shape: Extend) -> Extend:
    def shorten(span: Span) -> Span:
        length = -(-span.high // (4 if span.high < 1024 else 16 if shape.qk < 576 else 32))
        return Span(length, length)

    return dataclasses.replace(
        shape, cached=shorten(shape.cached), new=shorten(shape.new), dtype="fp32"
    )


def _with_random_lengths(shape: Extend) -> Extend:
    cached = Span(min(1, shape.cached.high), shape.cached.high)
    return dataclasses.replace(shape, cached=cached, new=Span(1, shape.new.high))


def _rows(full: bool, on_gpu: bool) -> Sections:
    sections = {
        name: [shape if on_gpu else _for_cpu(shape) for shape in rows]
        for name, rows in _GPU_ROWS.items()
    }
    if not full:
        return {name: rows[::3] for name, rows in sections.items()}
    shapes = [shape for rows in sections.values() for shape in rows]
    return {**sections, "random lengths": [_with_random_lengths(shape) for shape in shapes]}


WORKLOAD = Workload("extend", (Extend,), _rows)
