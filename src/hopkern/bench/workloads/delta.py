"""`delta`: the gated delta rule with L2 normalisation. `step` has the training step around it."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

import torch
from torch import Tensor

from hopkern.bench import peers
from hopkern.bench.case import DTYPES, Case, Inputs, RefusedError, Runner, precision, relative_error
from hopkern.bench.results import OURS, Error
from hopkern.bench.shapes import Rehearsal, Sections, Shape, Workload, require
from hopkern.compat import fla as ours

_LIMITS = {"output": 6e-3, "q": 1e-2, "k": 1e-2, "v": 1e-2, "g": 2e-2, "beta": 2e-2}
_CHUNK = 256  # of the float64 check. Unlike any provider's, and long, to save launches


@dataclass(frozen=True, kw_only=True)
class _Heads(Shape):
    always_shown = ("batch", "passes")

    batch: int = 1
    heads: int = 16
    value_heads: int = 0  # as many as there are heads
    dim: int = 128
    value_dim: int = 0  # the same as dim

    def __post_init__(self) -> None:
        require(self.value_heads % self.heads == 0, "value_heads must be a multiple of heads")

    def tensors(self, inputs: Inputs, tokens: int) -> list[Tensor]:
        """q, k, v, g and beta. The decay of a token runs from 1e-5 in the first head to 0.1."""
        dtype, heads = DTYPES[self.dtype], self.value_heads or self.heads
        q, k = (inputs.normal(self.batch, tokens, self.heads, self.dim, dtype=dtype) for _ in "qk")
        v = inputs.normal(self.batch, tokens, heads, self.value_dim or self.dim, dtype=dtype)
        decay = torch.logspace(-5, -1, heads, device=inputs.device)
        g = -2 * decay * inputs.normal(self.batch, tokens, heads).sigmoid()
        return [q, k, v, g, inputs.normal(self.batch, tokens, heads).sigmoid().to(dtype)]


@dataclass(frozen=True, kw_only=True)
class Rule(_Heads):
    providers = (OURS, "flashqla", "fla", "transformers")

    tokens: int
    packed: int = 0  # sequences of random lengths, which share the tokens
    passes: Literal["forward", "both"] = "both"

    def __post_init__(self) -> None:
        super().__post_init__()
        require(not self.packed or self.batch == 1, "packed sequences need batch=1")
        require(self.packed <= self.tokens, "packed must be at most tokens")

    def rehearsals(self) -> Sequence[Rehearsal]:
        short = dataclasses.replace(self, batch=1, tokens=max(1024, self.packed))
        # FlashQLA picks its kernels by the length, and fla does not.
        return [Rehearsal(self, "flashqla"), Rehearsal(short, "fla")]

    def build(self, inputs: Inputs) -> Case:
        tensors = self.tensors(inputs, self.tokens)
        backward = self.passes == "both"
        dy = inputs.normal(*tensors[2].shape, dtype=tensors[2].dtype) if backward else None
        cuts = inputs.random.sample(range(1, self.tokens), max(self.packed - 1, 0))
        offsets = [0, *sorted(cuts), self.tokens]
        packing = {"cu_seqlens": inputs.indices(offsets, torch.int64)} if self.packed else {}
        check = _checker(tensors, dy, max(itertools.pairwise(offsets), key=lambda s: s[1] - s[0]))

        def runner(function: Callable[..., Any], *, capturable: bool = True) -> Runner:
            rule = functools.partial(function, use_qk_l2norm_in_kernel=True, **packing)
            call = functools.partial(_run, lambda *operands: rule(*operands)[0], tensors, dy)
            return Runner([call], check, capturable=capturable)

        def stock() -> Runner:
            if self.packed:
                raise RefusedError("ignores the ends of packed sequences")
            return runner(_stock("torch_chunk_gated_delta_rule"), capturable=False)

        q, k, v, g, beta = (tensor.nbytes for tensor in tensors)
        moved = q + k + 2 * v + g + beta
        return Case(
            {
                OURS: lambda: runner(ours.chunk_gated_delta_rule),
                "flashqla": lambda: runner(_flash_qla(inputs).chunk_gated_delta_rule),
                "fla": lambda: runner(_fla(inputs).chunk_gated_delta_rule),
                "transformers": stock,
            },
            # The recurrence has three products with the state. Backward has twice as many.
            flops=(18 if backward else 6) * tensors[2].numel() * self.dim,
            bytes_moved=3 * moved - v if backward else moved,
            precision=precision(tensors[0].dtype),
        )


@dataclass(frozen=True, kw_only=True)
class Decode(_Heads):
    """One token for each of `batch` states, which are cold."""

    kind = "decode"
    providers = (OURS, "fla", "transformers")

    def build(self, inputs: Inputs) -> Case:
        q, k, v, g, beta = tensors = self.tensors(inputs, 1)
        state = inputs.normal(self.batch, v.shape[2], self.dim, v.shape[3])
        copies, note = inputs.cold_copies(state.nbytes)
        states = [state.clone() for _ in range(copies)]

        def check(results: Sequence[Tensor]) -> list[Error]:
            exact = exact_rule(*(tensor[-1].double() for tensor in (*tensors, state)))
            return [
                Error(name, relative_error(result[-1], expected), _LIMITS["output"])
                for name, result, expected in zip(("output", "state"), results, exact, strict=True)
            ]

        def runner(function: Callable[..., Any]) -> Runner:
            rule = functools.partial(function, q, k, v, g=g, beta=beta, output_final_state=True)
            rule = functools.partial(rule, use_qk_l2norm_in_kernel=True)
            return Runner([functools.partial(rule, initial_state=s) for s in states], check)

        return Case(
            {
                OURS: lambda: runner(ours.fused_recurrent_gated_delta_rule),
                "fla": lambda: runner(_fla(inputs).fused_recurrent_gated_delta_rule),
                "transformers": lambda: runner(_stock("torch_recurrent_gated_delta_rule")),
            },
            flops=6 * state.numel(),
            bytes_moved=2 * state.nbytes,
            precision="fp32",
            note=note,
        )


Recipe = Literal["lora", "dropout", "dora", "qlora", "autocast", "multimodal", "full"]


@dataclass(frozen=True, kw_only=True)
class Step(Shape):
    """A training step of Qwen3.5. It has no `Case`: `step.StepBench` measures it."""

    kind = "step"
    providers = (OURS, "stock", "fla", "fla+liger", "fla+flashqla+liger")

    recipe: Recipe = "lora"
    size: Literal["0.8B", "4B"] = "0.8B"
    batch: int = 1
    tokens: int
    documents: int = 1  # of equal length, in each row
    varying: bool = False  # Each step has a new length, of up to an eighth more.

    def __post_init__(self) -> None:
        require(self.tokens >= 2 * self.documents, "a step needs at least 2 tokens, to predict one")
        require(self.dtype != "fp32" or self.recipe != "autocast", "autocast needs a 16-bit dtype")

    def model(self) -> tuple[str, ...]:
        """Rows with the same one share their processes."""
        return self.dtype, self.recipe, self.size

    def rehearsals(self) -> Sequence[Rehearsal]:
        return Rule(batch=self.batch, tokens=self.tokens, dtype=self.dtype).rehearsals()


def _fla(inputs: Inputs) -> Any:
    inputs.need_gpu()
    return peers.load("fla.ops.gated_delta_rule")


def _flash_qla(inputs: Inputs) -> Any:
    inputs.need_gpu()
    module = peers.load("flash_qla")
    peers.configure_inductor()  # its L2 normalisation is compiled
    return module


def _stock(name: str) -> Callable[..., Any]:
    """A PyTorch function of transformers, which would hand over to fla if it found it."""
    with peers.hidden("fla", "causal_conv1d"):
        function = getattr(peers.load("transformers.models.qwen3_5.modeling_qwen3_5"), name)
    function = inspect.unwrap(function)  # in case the module was imported before, with fla in sight

    def rule(q: Tensor, k: Tensor, v: Tensor, *rest: Tensor, **options: Any) -> Any:
        if (group := v.shape[2] // q.shape[2]) > 1:
            q, k = q.repeat_interleave(group, 2), k.repeat_interleave(group, 2)
        return function(q, k, v, *rest, **options)

    return rule


def _run(rule: Callable[..., Tensor], tensors: list[Tensor], dy: Tensor | None) -> list[Tensor]:
    """The output and, if `dy` is given, the gradients."""
    if dy is None:
        return [rule(*tensors)]
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    out = rule(*leaves)
    return [out.detach(), *torch.autograd.grad(out, leaves, dy)]


def _checker(
    tensors: list[Tensor], dy: Tensor | None, span: tuple[int, int]
) -> Callable[[Sequence[Tensor]], list[Error]]:
    """Checks one whole sequence, in the first and the last key head: the ends of the decay."""
    heads = tensors[0].shape[2]

    def sample(tensor: Tensor) -> Tensor:
        by_key_head: Tensor = tensor[-1, slice(*span)].unflatten(1, (heads, -1))
        return by_key_head[:, :: max(heads - 1, 1)].flatten(1, 2)

    @functools.cache
    def exact() -> list[Tensor]:
        operands = [sample(tensor).double() for tensor in tensors]
        weights = None if dy is None else sample(dy).double()
        return _run(lambda *xs: exact_rule(*xs)[0], operands, weights)

    def check(results: Sequence[Tensor]) -> list[Error]:
        return [
            Error(
                name if name == "output" else f"{name}'s gradient",
                relative_error(sample(result), expected) if result.isfinite().all() else None,
                limit,
            )
            for (name, limit), result, expected in zip(
                _LIMITS.items(), results, exact(), strict=False
            )
        ]

    return check


def exact_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The output and the final state of one sequence, from [tokens, heads, ...] in float64."""

    def unit(x: Tensor) -> Tensor:
        x = x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
        return x.repeat_interleave(v.shape[1] // x.shape[1], 1)

    if state is None:
        state = v.new_zeros(v.shape[1], k.shape[2], v.shape[2])
    operands = (unit(q) * q.shape[2] ** -0.5, unit(k), v, g[..., None], beta[..., None])
    outs = []
    chunks = zip(*(x.transpose(0, 1).split(_CHUNK, 1) for x in operands), strict=True)
    for q, k, v, g, beta in chunks:
        total = g.cumsum(1)
        decay = (total - total.mT).tril().exp().tril()  # from token j to token i
        # What each token writes depends on what the earlier ones wrote.
        writes = torch.linalg.solve_triangular(
            beta * decay * (k @ k.mT),
            beta * (v - total.exp() * (k @ state)),
            upper=False,
            unitriangular=True,
        )
        outs.append(total.exp() * (q @ state) + (decay * (q @ k.mT)) @ writes)
        state = total[:, -1:].exp() * state + (decay[:, -1:] * k.mT) @ writes
    return torch.cat(outs, 1).transpose(0, 1), state


def _rows(full: bool, on_gpu: bool) -> Sections:
    if on_gpu:
        sizes = [(1, 4096), (1, 8192), (1, 16_384), (8, 8192)] if full else [(1, 4096)]
        steps = [4096, 8192, 16_384] if full else [4096]
    else:
        sizes = [(1, 512), (1, 1024), (4, 256)] if full else [(1, 512)]
        steps = [256, 512] if full else [256]
    length = steps[len(steps) // 2]
    recipes = [
        Step(tokens=512 if on_gpu else steps[0], varying=True),
        Step(tokens=length, documents=8),
        *(Step(tokens=length, recipe=recipe) for recipe in get_args(Recipe)[1:]),
        *[Step(tokens=length, size="4B")] * on_gpu,
    ]
    return {
        "rule, forward": [Rule(batch=b, tokens=t, passes="forward") for b, t in sizes],
        "rule, forward + backward": [Rule(batch=b, tokens=t) for b, t in sizes],
        **{f"Qwen3.5 LoRA step, {tokens:,} tokens": [Step(tokens=tokens)] for tokens in steps},
        **({"Qwen3.5 recipes": recipes} if full else {}),
    }


WORKLOAD = Workload("delta", (Rule, Decode, Step), _rows)
