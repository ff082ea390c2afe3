"""The delta rule's passes: called directly, under autograd, and as operators for the compiler.

Each begins with the binding's arguments, in its order: the eight inputs that gradients reach,
`cu_seqlens`, `scale` and four flags.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from hopkern import _backend, _native
from hopkern.reference import delta_rule as reference

_INPUTS = 8
_STATE, _OFFSETS, _V_FIRST = 7, 8, 13
_CALL_SCHEMA = (
    "Tensor q, Tensor k, Tensor v, Tensor g, Tensor beta, Tensor? a_log, Tensor? dt_bias, "
    "Tensor{}? initial_state, Tensor? cu_seqlens, float? scale, bool normalize_qk, "
    "bool sigmoid_beta, bool allow_neg_eigval, bool state_v_first"
)


def forward(*arguments: Any) -> list[Tensor]:
    """The output, and if the last argument is true the final state."""
    *call, return_state = arguments
    results = _new_results(call, return_state)
    state = results[1] if return_state else None
    if not _native.run("gated_delta_rule", *call, results[0], state):
        out, final_state = reference.gated_delta_rule(*_for_reference(call))
        results[0].copy_(out)
        if state is not None:
            _key_first(state, call).copy_(final_state)
    return results


def backward(
    *arguments: Any, backend: str | None = None, into: Sequence[Tensor] = ()
) -> list[Tensor]:
    """From the results' two gradients, those of the inputs that are not None.

    The first ones are written `into` the caller's views, if it gives any.
    """
    *call, grad_out, grad_state = arguments
    grads = [*into, *(None if x is None else _new_like(x) for x in call[len(into) : _INPUTS])]
    if not _native.run("gated_delta_rule_backward", *arguments, *grads, backend=backend):
        found = reference.gradients(*_for_reference(call), grad_out, _key_first(grad_state, call))
        for grad, value in zip(
            (*grads[:_STATE], _key_first(grads[_STATE], call)), found, strict=True
        ):
            if grad is not None and value is not None:
                grad.copy_(value)
    return [grad for grad in grads if grad is not None]


def decode(*arguments: Any) -> Tensor:
    """The output, after advancing the rows of the pool that the last argument names."""
    *call, state_indices = arguments
    out = _new_like(call[2])
    if not _native.run("gated_delta_rule_decode", *arguments, out):
        pool = _key_first(call[_STATE], call)
        out.copy_(reference.update_pool(*_for_reference(call), pool, state_indices))
    torch.autograd.graph.increment_version(call[_STATE])
    return out


def _new_like(x: Tensor) -> Tensor:
    return torch.empty_like(x, memory_format=torch.contiguous_format)


def _new_results(call: Sequence[Any], return_state: bool) -> list[Tensor]:
    if not return_state:
        return [_new_like(call[2])]
    q, v, offsets = call[0], call[2], call[_OFFSETS]
    try:
        sequences = v.shape[0] if offsets is None else torch.sym_max(offsets.shape[0] - 1, 0)
        sizes = (v.shape[3], q.shape[3]) if call[_V_FIRST] else (q.shape[3], v.shape[3])
        shape: tuple[int, ...] = (sequences, v.shape[2], *sizes)
    except (AttributeError, IndexError):
        shape = (0,)  # the binding names the argument at fault
    dtype = torch.float64 if v.dtype == torch.float64 else torch.float32
    return [_new_like(v), v.new_empty(shape, dtype=dtype)]


def _key_first(state: Any, call: Sequence[Any]) -> Any:
    return state.mT if call[_V_FIRST] and state is not None else state


def _for_reference(
    call: Sequence[Any],
) -> tuple[reference.Inputs, reference.Options, Tensor | None]:
    inputs = reference.Inputs._make((*call[:_STATE], _key_first(call[_STATE], call)))
    return inputs, reference.Options._make(call[_OFFSETS + 1 : _V_FIRST]), call[_OFFSETS]


def _save_call(ctx: Any, inputs: Sequence[Any], output: object = None) -> None:
    ctx.save_for_backward(*inputs[: _OFFSETS + 1])
    ctx.options = inputs[_OFFSETS + 1 : _V_FIRST + 1]


def _differentiate(
    ctx: Any, grad_results: Sequence[Tensor | None], run: Any, **keywords: str
) -> tuple[Tensor | None, ...]:
    """A gradient, or None, for each saved tensor."""
    tensors = ctx.saved_tensors
    grad_out, grad_state = (*grad_results, None)[:2]
    if grad_out is None:
        grad_out = torch.zeros_like(tensors[2])
    grads = iter(run(*tensors, *ctx.options, grad_out, grad_state, **keywords))
    found = [None if x is None else next(grads) for x in tensors[:_INPUTS]]
    return (*found, None)


class _Differentiable(torch.autograd.Function):
    """Saves only the inputs: the backward pass recomputes the rest.

    The options and `return_state` come as one tuple, because `apply` takes time for each argument.
    """

    @staticmethod
    def forward(ctx: Any, options: tuple[Any, ...], *tensors: Tensor | None) -> tuple[Tensor, ...]:
        arguments = tensors + options
        results = forward(*arguments)
        _save_call(ctx, arguments)
        ctx.backend = _backend.current()
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grad_results: Tensor | None) -> tuple[Tensor | None, ...]:
        return (None, *_differentiate(ctx, grad_results, backward, backend=ctx.backend))


def differentiable(options: tuple[Any, ...], *tensors: Tensor | None) -> tuple[Tensor, ...]:
    """Skips `apply`'s slow Python wrapper, which serves only `torch.func`."""
    apply: Any = _Differentiable.apply if torch._C._are_functorch_transforms_active() else _apply
    results: tuple[Tensor, ...] = apply(options, *tensors)
    return results


_apply = super(torch.autograd.Function, _Differentiable).apply


def _backward_flat(ctx: Any, grads: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
    return (*_differentiate(ctx, grads, backward_op), *(None for _ in ctx.options), None)


forward_op = torch.library.custom_op(
    "hopkern::gated_delta_rule",
    forward,
    mutates_args=(),
    schema=f"({_CALL_SCHEMA.format('')}, bool return_state) -> Tensor[]",
)
backward_op = torch.library.custom_op(
    "hopkern::gated_delta_rule_backward",
    backward,
    mutates_args=(),
    schema=f"({_CALL_SCHEMA.format('')}, Tensor grad_out, Tensor? grad_state) -> Tensor[]",
)
decode_op = torch.library.custom_op(
    "hopkern::gated_delta_rule_decode",
    decode,
    mutates_args=("initial_state",),
    schema=f"({_CALL_SCHEMA.format('(a!)')}, Tensor state_indices) -> Tensor",
)
forward_op.register_fake(lambda *call: _new_results(call, call[-1]))
backward_op.register_fake(lambda *call: [_new_like(x) for x in call[:_INPUTS] if x is not None])
decode_op.register_fake(lambda *call: _new_like(call[2]))
forward_op.register_autograd(_backward_flat, setup_context=_save_call)
