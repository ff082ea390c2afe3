"""Dynamic Tanh, and its follow-up Derf. Below the public functions, a `shift` selects Derf."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.compiler import is_compiling

from hopkern import _backend, _native
from hopkern.reference import dyt as reference


def dyt(
    x: Tensor,
    alpha: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    channels_last: bool = True,
) -> Tensor:
    """weight * tanh(alpha * x) + bias, in x's dtype. Parameters are fp32 or have x's dtype.

    Args:
        x: [..., C], bf16, fp16 or fp32.
        alpha: [] or [1].
        weight: [C].
        bias: [C].
        channels_last: If False, x is [N, C, ...].
    """
    return _dispatch(x, alpha, weight, bias, None, channels_last)


def derf(
    x: Tensor,
    alpha: Tensor,
    shift: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    channels_last: bool = True,
) -> Tensor:
    """weight * erf(alpha * x + shift) + bias. `shift` is [] or [1], and the rest is as in `dyt`."""
    if shift is None:
        _reject_non_tensor(shift=shift)
    return _dispatch(x, alpha, weight, bias, shift, channels_last)


def _reject_non_tensor(**arguments: object) -> NoReturn:
    name = next(name for name, value in arguments.items() if not isinstance(value, Tensor))
    raise TypeError(f"{name} must be a tensor, got {type(arguments[name]).__name__}") from None


def _dispatch(
    x: Tensor,
    alpha: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    shift: Tensor | None,
    channels_last: bool,
) -> Tensor:
    try:
        wants_gradient = x.requires_grad | alpha.requires_grad | weight.requires_grad
        if bias is not None:
            wants_gradient |= bias.requires_grad
        if shift is not None:
            wants_gradient |= shift.requires_grad
    except AttributeError:
        optional = {"bias": x if bias is None else bias, "shift": shift}
        _reject_non_tensor(x=x, alpha=alpha, weight=weight, **optional)
    if torch.is_autocast_enabled("cuda" if x.is_cuda else "cpu"):
        alpha, weight = _fit_dtype(alpha, x), _fit_dtype(weight, x)
        bias = None if bias is None else _fit_dtype(bias, x)
        shift = None if shift is None else _fit_dtype(shift, x)
    arguments = x, alpha, weight, bias, shift, channels_last
    out: Tensor
    if is_compiling():
        out = _forward_op(*arguments)
    elif wants_gradient and torch.is_grad_enabled():
        out = _Function.apply(*arguments)  # type: ignore[no-untyped-call]
    else:
        out = _forward(*arguments)
    return out


def _fit_dtype(parameter: Tensor, x: Tensor) -> Tensor:
    """Under autocast, x's dtype is not the user's choice, so any 16-bit parameter will do."""
    misfit = parameter.dtype != x.dtype and parameter.dtype in (torch.bfloat16, torch.float16)
    return parameter.float() if misfit else parameter


def _new_output(x: Tensor, channels_last: bool) -> Tensor:
    """Contiguous, like a LayerNorm's. Images keep their memory format."""
    if channels_last and not x.is_contiguous():
        return x.new_empty(x.shape)
    return torch.empty_like(x)


def _forward(
    x: Tensor,
    alpha: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    shift: Tensor | None,
    channels_last: bool,
) -> Tensor:
    out = _new_output(x, channels_last)
    if not _native.run("dyt", x, alpha, weight, bias, shift, channels_last, out):
        with torch.no_grad():
            out.copy_(reference.forward(x, alpha, weight, bias, shift, channels_last))
    return out


def _new_gradients(inputs: Sequence[Any], wanted: Sequence[bool]) -> list[Tensor | None]:
    """Of x, alpha, weight, bias and shift. The kernel always writes x's."""
    return [torch.empty_like(inputs[i]) if i == 0 or wanted[i] else None for i in range(5)]


def _backward(
    grad_out: Tensor,
    inputs: Sequence[Any],
    channels_last: bool,
    wanted: Sequence[bool],
    backend: str | None = None,
) -> list[Tensor | None]:
    x, alpha, weight, _, shift = inputs
    gradients = _new_gradients(inputs, wanted)
    if torch.is_grad_enabled():
        _native.fall_back("dyt_backward", "no kernel has second derivatives", backend)
    elif _native.run(
        "dyt_backward",
        x,
        alpha,
        weight,
        shift,
        channels_last,
        grad_out,
        *gradients,
        backend=backend,
    ):
        return gradients
    unrounded = reference.backward(grad_out, x, alpha, weight, shift, channels_last)
    return [
        None if gradient is None else gradient.copy_(values)
        for gradient, values in zip(gradients, unrounded, strict=True)
    ]


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        ctx.save_for_backward(*arguments[:5])
        ctx.channels_last, ctx.backend = arguments[5], _backend.current()
        return _forward(*arguments)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        inputs, wanted = ctx.saved_tensors, ctx.needs_input_grad
        return *_backward(grad_out, inputs, ctx.channels_last, wanted, ctx.backend), None


# Under compilation, the same two passes as operators.

_forward_op = torch.library.custom_op("hopkern::dyt", _forward, mutates_args=())


@torch.library.custom_op("hopkern::dyt_backward", mutates_args=())
def _backward_op(
    grad_out: Tensor, inputs: list[Tensor | None], channels_last: bool, wanted: list[bool]
) -> list[Tensor]:
    with torch.no_grad():
        return _present(_backward(grad_out, inputs, channels_last, wanted))


def _present(gradients: list[Tensor | None]) -> list[Tensor]:
    return [gradient for gradient in gradients if gradient is not None]


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:5])
    ctx.channels_last = inputs[5]


def _differentiate(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
    wanted = [True, *ctx.needs_input_grad[1:]]
    present = iter(_backward_op(grad_out, list(ctx.saved_tensors), ctx.channels_last, wanted))
    return tuple(next(present) if want else None for want in wanted)


_forward_op.register_fake(lambda x, *arguments: _new_output(x, arguments[-1]))
_forward_op.register_autograd(_differentiate, setup_context=_save_inputs)
_backward_op.register_fake(
    lambda grad_out, inputs, channels_last, wanted: _present(_new_gradients(inputs, wanted))
)
