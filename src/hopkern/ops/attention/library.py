"""Attention as torch.library operators, which only compiled code calls."""

from typing import Any

import torch
from torch import Tensor

from hopkern.ops.attention import launch
from hopkern.ops.attention.launch import Names
from hopkern.reference import attention as reference
from hopkern.reference.attention.args import AttentionArgs, Cache, PackedMask, Rows

# `AttentionArgs`, with its three groups spread out. A group's absence is a flag or a None.
_ARGS = (
    "Tensor q, Tensor? k, Tensor? v, float? scale, float? softcap, Tensor? sinks, bool causal, "
    "SymInt? window_left, SymInt? window_right, Tensor? mask, "
    "bool is_ragged, Tensor? q_starts, Tensor? q_lengths, Tensor? k_starts, Tensor? k_lengths, "
    "SymInt? temperature_length, bool skip_cached, bool skip_new, "
    "Tensor? k_cache, Tensor? v_cache, Tensor? cache_indices, Tensor? cache_starts, "
    "Tensor? cache_lengths, float k_scale, Tensor? k_scale_tensor, float v_scale, "
    "Tensor? v_scale_tensor, "
    "Tensor? mask_values, Tensor? mask_starts, Tensor? mask_offsets, bool mask_ignores_cached, "
    "str names"
)
_DIFFERENTIABLE = (0, 1, 2, 5)  # q, k, v and the sinks
_NO_CACHE = (None, None, None, None, None, 1.0, None, 1.0, None)
_NO_MASK = (None, None, None, False)


def flatten(args: AttentionArgs, names: Names) -> tuple[Any, ...]:
    rows = (False, *Rows()) if args.rows is None else (True, *args.rows)
    cache = _NO_CACHE if args.cache is None else args.cache
    mask = _NO_MASK if args.packed_mask is None else args.packed_mask
    pairs = " ".join([f"{theirs}={ours}" for theirs, ours in names.items()])
    return (*args[:10], *rows, *cache, *mask, pairs)


def _unflatten(flat: tuple[Any, ...]) -> tuple[AttentionArgs, Names]:
    args = AttentionArgs(*flat[:10])._replace(
        rows=Rows(*flat[11:18]) if flat[10] else None,
        cache=None if flat[18] is None else Cache(*flat[18:27]),
        packed_mask=None if flat[27] is None else PackedMask(*flat[27:31]),
    )
    return args, dict(pair.split("=") for pair in flat[31].split())


@torch.library.custom_op(
    "hopkern::attention",
    mutates_args=("out", "lse"),
    schema=f"(Tensor(a!) out, Tensor(b!)? lse, {_ARGS}) -> ()",
)
def attention(out: Tensor, lse: Tensor | None, *flat: Any) -> None:
    args, names = _unflatten(flat)
    launch.run_in_place(args, out, lse, names)


@torch.library.custom_op(
    "hopkern::differentiable_attention",
    mutates_args=(),
    schema=f"(Tensor? background, bool with_lse, {_ARGS}) -> (Tensor, Tensor)",
)
def differentiable_attention(
    background: Tensor | None, with_lse: bool, *flat: Any
) -> tuple[Tensor, Tensor]:
    """The reference, which reads lengths on the host. `background` fills the rows it leaves."""
    args, names = _unflatten(flat)
    launch.check(args, background, None, names)
    if background is not None:
        background = background.clone(memory_format=torch.contiguous_format)
    out, lse = reference.attention(args, with_lse, background)
    return out, launch.new_lse(args).zero_() if lse is None else lse


@differentiable_attention.register_fake
def _(background: Tensor | None, with_lse: bool, *flat: Any) -> tuple[Tensor, Tensor]:
    args, _ = _unflatten(flat)
    return launch.new_output(args), launch.new_lse(args)


@torch.library.custom_op(
    "hopkern::attention_backward",
    mutates_args=(),
    schema=f"(Tensor grad_out, Tensor? grad_lse, {_ARGS}) -> Tensor[]",
)
def _attention_backward(grad_out: Tensor, grad_lse: Tensor | None, *flat: Any) -> list[Tensor]:
    """Runs the reference again, and differentiates that."""
    values = list(flat)
    # An operator's body runs below autograd, unless it asks to have it back.
    autograd = torch._C.DispatchKey.AutogradFunctionality
    with torch._C._SetExcludeDispatchKeyGuard(autograd, False), torch.enable_grad():
        positions = [i for i in _DIFFERENTIABLE if flat[i] is not None]
        for i in positions:
            values[i] = flat[i].detach().requires_grad_()
        out, lse = reference.attention(_unflatten(tuple(values))[0], grad_lse is not None)
        results = [(out, grad_out)] + ([] if lse is None or grad_lse is None else [(lse, grad_lse)])
        outputs, incoming = zip(*results, strict=True)
        inputs = [values[i] for i in positions]
        gradients = torch.autograd.grad(outputs, inputs, incoming, materialize_grads=True)
    return [gradient.contiguous() for gradient in gradients]


@_attention_backward.register_fake
def _(grad_out: Tensor, grad_lse: Tensor | None, *flat: Any) -> list[Tensor]:
    return [flat[i].new_empty(flat[i].shape) for i in _DIFFERENTIABLE if flat[i] is not None]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    _, ctx.with_lse, *flat = inputs
    ctx.constants = [None if isinstance(value, Tensor) else value for value in flat]
    ctx.save_for_backward(*(value if isinstance(value, Tensor) else None for value in flat))


def _backward(ctx: Any, grad_out: Tensor, grad_lse: Tensor) -> tuple[Tensor | None, ...]:
    pairs = zip(ctx.saved_tensors, ctx.constants, strict=True)
    flat = [constant if tensor is None else tensor for tensor, constant in pairs]
    gradients = _attention_backward(grad_out, grad_lse if ctx.with_lse else None, *flat)
    found = dict(zip([i for i in _DIFFERENTIABLE if flat[i] is not None], gradients, strict=True))
    return None, None, *(found.get(i) for i in range(len(flat)))


differentiable_attention.register_autograd(_backward, setup_context=_save)
