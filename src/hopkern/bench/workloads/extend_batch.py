"""The inputs of one `extend` row, and what they must give."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from hopkern.bench.case import DTYPES, Inputs
from hopkern.bench.results import Error
from hopkern.bench.workloads.attention import SAMPLED_ROWS, attend, checker

if TYPE_CHECKING:
    from hopkern.bench.workloads.extend import Extend

_SAMPLED_SEQUENCES = 8


class Batch:
    """Sequences of `cached` keys, scattered over a cache, and `new` tokens, packed."""

    def __init__(self, shape: Extend, inputs: Inputs) -> None:
        self.shape, self.inputs = shape, inputs
        self.cached = [inputs.random.randint(*shape.cached) for _ in range(shape.batch)]
        self.new = [inputs.random.randint(*shape.new) for _ in range(shape.batch)]
        self.ragged = len(set(zip(self.cached, self.new, strict=True))) > 1
        self.qo_indptr = inputs.indices([0, *itertools.accumulate(self.new)])
        self.kv_indptr = inputs.indices([0, *itertools.accumulate(self.cached)])

        dtype = DTYPES[shape.dtype]
        self.q = inputs.normal(sum(self.new), shape.heads, shape.qk, dtype=dtype)
        self.k, self.v = self._keys_and_values(sum(self.new), dtype)
        self._packed = list(zip(self.k.split(self.new), self.v.split(self.new), strict=True))

        capacity = sum(self.cached) + 1  # never empty
        self.cache_scale = 0.5 if shape.fp8_cache else 1.0
        stored = torch.float8_e4m3fn if shape.fp8_cache else dtype
        self.k_cache, self.v_cache = self._keys_and_values(capacity, stored)
        order = inputs.permutation(capacity)[:-1]
        self.kv_indices, self.slots = order.int(), order.split(self.cached)

        # Exact in any dtype, since SDPA takes them as part of its mask.
        self.sinks = inputs.normal(shape.heads).mul(8).round().div(8) if shape.sinks else None
        self._trees = [self._tree(new) for new in self.new] if shape.tree else []
        self.custom_mask: Tensor | None = None
        self.mask_indptr: Tensor | None = None
        if shape.tree:
            masks = [
                torch.cat([tree.new_ones(len(tree), cached), tree], 1).flatten()
                for tree, cached in zip(self._trees, self.cached, strict=True)
            ]
            self.custom_mask = torch.cat(masks)
            offsets = [0, *itertools.accumulate(map(len, masks))]
            self.mask_indptr = inputs.indices(offsets, torch.int64)

        self._samples = {
            index: inputs.sample(self.new[index], SAMPLED_ROWS)
            for index in inputs.sample(shape.batch, _SAMPLED_SEQUENCES).tolist()
        }
        self._checkers = {sinks: self._checker(sinks) for sinks in (False, True)}

    def gather(self, index: int) -> tuple[Tensor, Tensor]:
        """One sequence's keys and values, cached and new."""

        def joined(cache: Tensor, new: Tensor) -> Tensor:
            if not self.cached[index]:
                return new
            old = cache[self.slots[index]]
            return torch.cat([old.to(new) * self.cache_scale if self.shape.fp8_cache else old, new])

        k, v = self._packed[index]
        k = joined(self.k_cache, k)
        return k, k[..., : self.shape.v] if self.shape.absorbed else joined(self.v_cache, v)

    def visible(self, index: int, rows: Tensor) -> Tensor:
        """Which keys these new tokens of a sequence see."""
        cached = self.cached[index]
        keys = torch.arange(cached + self.new[index], device=rows.device)
        positions = cached + rows[:, None]
        visible = torch.ones(len(rows), len(keys), dtype=torch.bool, device=rows.device)
        if self.shape.tree:
            visible[:, cached:] = self._trees[index][rows]
        elif self.shape.causal:
            visible &= keys <= positions
        if self.shape.window:
            visible &= keys >= positions - self.shape.window
        return visible

    def checker(self, *, sinks: bool = True) -> Callable[[Tensor], list[Error]]:
        return self._checkers[sinks]

    def work(self) -> tuple[int, int]:
        """The operations on visible keys, and the bytes of all that a row sees or writes."""
        shape, pairs, seen = self.shape, 0, 0
        for cached, new in zip(self.cached, self.new, strict=True):
            positions = torch.arange(cached, cached + new)
            first = (positions - shape.window).clamp(min=0) if shape.window else 0 * positions
            end = positions + 1 if shape.causal or shape.tree else cached + new
            pairs += int((end - first).sum())
            seen += cached - int(first[0])
        per_key = shape.kv_heads * (shape.qk if shape.absorbed else shape.qk + shape.v)
        per_token = shape.heads * (shape.qk + shape.v) + per_key
        moved = seen * per_key * self.k_cache.itemsize + len(self.q) * per_token * self.q.itemsize
        return 2 * pairs * shape.heads * (shape.qk + shape.v), moved

    def _keys_and_values(self, rows: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        shape = self.shape
        k = self.inputs.normal(rows, shape.kv_heads, shape.qk).to(dtype)
        if shape.absorbed:
            return k, k[..., : shape.v]
        return k, self.inputs.normal(rows, shape.kv_heads, shape.v).to(dtype)

    def _tree(self, new: int) -> Tensor:
        """Each new token sees itself, and about half of those before it."""
        earlier = (self.inputs.normal(new, new) > 0).tril(-1)
        return earlier | torch.eye(new, dtype=torch.bool, device=earlier.device)

    def _checker(self, sinks: bool) -> Callable[[Tensor], list[Error]]:
        def formula(dtype: torch.dtype) -> Tensor:
            return torch.cat([self._attend(i, dtype, sinks) for i in self._samples])

        def sample(out: Tensor) -> Tensor:
            sequences = out.split(self.new)
            return torch.cat([sequences[index][rows] for index, rows in self._samples.items()])

        return checker(formula, sample)

    def _attend(self, index: int, dtype: torch.dtype, sinks: bool) -> Tensor:
        shape, rows = self.shape, self._samples[index]

        def adjust(scores: Tensor) -> Tensor:
            if shape.cap:
                scores = shape.cap * torch.tanh(scores / shape.cap)
            if shape.temperature:
                positions = (self.cached[index] + rows[:, None]).double()
                gain = positions.clamp(min=shape.temperature).log() / math.log(shape.temperature)
                scores = scores * gain.to(dtype)
            return scores

        q = self.q.split(self.new)[index][rows]
        q, k, v = (x.to(dtype) for x in (q, *self.gather(index)))
        visible = self.visible(index, rows)
        return attend(q, k, v, visible, adjust=adjust, sinks=self.sinks if sinks else None)
