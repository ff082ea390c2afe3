"""The layers of a decoder's training step, as passes that an `autograd.Function` strings together.

They are private, and serve `models`. Each writes into views that its caller gives it, so that
results land side by side in a matrix product's operand. csrc/ops/layers/decoder.h has the shapes.
"""

from collections.abc import Callable, Sequence
from itertools import chain

import torch
from torch import Tensor

from hopkern import _native
from hopkern.reference import decoder as reference
from hopkern.reference.decoder import AdaptedLinear, Norm

Rotation = tuple[Tensor, Tensor] | tuple[None, None]  # cosines and sines


def rms_norm(
    x: Tensor,
    norm: Norm,
    out: Tensor,
    *,
    gate: Tensor | None = None,
    rotation: Rotation = (None, None),
) -> None:
    if not _native.run("rms_norm", x, *norm, gate, *rotation, out, None, None, None):
        out.copy_(reference.rms_norm(x, gate, norm, *rotation))


def rms_norm_backward(
    x: Tensor,
    norm: Norm,
    grad_out: Tensor,
    grad_x: Tensor,
    *,
    gate: Tensor | None = None,
    grad_gate: Tensor | None = None,
    rotation: Rotation = (None, None),
    grad_residual: Tensor | None = None,
) -> None:
    gradients = (grad_x, grad_out, grad_gate, grad_residual)
    if not _native.run("rms_norm", x, *norm, gate, *rotation, *gradients):
        arguments = (x, gate, norm, *rotation)
        _differentiate(reference.rms_norm, arguments, grad_out, grad_x, grad_gate)
        if grad_residual is not None:
            grad_x += grad_residual


def glu(x: Tensor, gate: Tensor, out: Tensor, *, is_silu: bool) -> None:
    if not _native.run("glu", x, gate, is_silu, out, None, None):
        out.copy_(reference.glu(x, gate, is_silu))


def glu_backward(
    x: Tensor, gate: Tensor, grad_out: Tensor, grad_x: Tensor, grad_gate: Tensor, *, is_silu: bool
) -> None:
    if not _native.run("glu", x, gate, is_silu, grad_x, grad_out, grad_gate):
        _differentiate(reference.glu, (x, gate, is_silu), grad_out, grad_x, grad_gate)


def causal_conv(
    x: Tensor, weight: Tensor, length: int, positions: Tensor | None, out: Tensor
) -> None:
    if not _native.run("causal_conv", x, weight, length, positions, out, None):
        out.copy_(reference.causal_conv(x, weight, length, positions))


def causal_conv_backward(
    x: Tensor,
    weight: Tensor,
    length: int,
    positions: Tensor | None,
    grad_out: Tensor,
    grad_x: Tensor,
) -> None:
    if not _native.run("causal_conv", x, weight, length, positions, grad_x, grad_out):
        _differentiate(reference.causal_conv, (x, weight, length, positions), grad_out, grad_x)


def causal_conv_step(x: Tensor, weight: Tensor, history: Tensor, out: Tensor) -> None:
    """For generation: moves each sequence's `history` on by its new token."""
    if not _native.run("causal_conv_step", x, weight, history, out):
        found, window = reference.causal_conv_step(x, weight, history)
        out.copy_(found)
        history.copy_(window)


def cross_entropy(logits: Tensor, labels: Tensor, ignored: int, losses: Tensor) -> None:
    """Replaces the logits with the gradient of the losses."""
    if not _native.run("cross_entropy", logits, labels, ignored, losses):
        found, gradient = reference.cross_entropy(logits, labels, ignored)
        losses.copy_(found)
        logits.copy_(gradient)


def pack_linears(linears: Sequence[AdaptedLinear], out: Tensor) -> None:
    if not _native.run("pack_linears", out, len(linears), *chain(*linears)):
        reference.pack_linears(linears, out)


def wide_product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b`, without rounding its fp32 sums."""
    if a.is_cuda:
        return torch.mm(a, b, out_dtype=torch.float32)
    with torch.autocast(a.device.type, enabled=False):
        return a.float() @ b.float()


def _differentiate(
    layer: Callable[..., Tensor],
    arguments: Sequence[object],
    grad_out: Tensor,
    *gradients: Tensor | None,
) -> None:
    """Fills `gradients` with those of the layer's first arguments."""
    wanted = [gradient for gradient in gradients if gradient is not None]
    leaves = [x.detach().requires_grad_() for x in arguments[: len(wanted)] if torch.is_tensor(x)]
    with torch.enable_grad():
        out = layer(*leaves, *arguments[len(wanted) :])
    for gradient, found in zip(wanted, torch.autograd.grad(out, leaves, grad_out), strict=True):
        gradient.copy_(found)
