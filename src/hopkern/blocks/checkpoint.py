"""A decoder layer that is its own gradient checkpoint, as one node of the autograd graph.

PyTorch's checkpoint would plan the layer again, pass every saved tensor through Python, and repeat
work whose result the backward pass does not read.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from hopkern._runtime.modes import is_watched
from hopkern.blocks.layers import AfterAttention, BeforeAttention, DeltaNet, Mlp, PullBack
from hopkern.blocks.node import Gradients, Tensors
from hopkern.ops.attention.args import AttentionArgs, BackwardArgs
from hopkern.ops.attention.backward import attention_backward
from hopkern.ops.attention.operators import attention

# For each value that it gives, causal attention does as much work as a linear layer with as many
# inputs as a document has tokens. From this many times the model's width, its output is kept.
_KEPT_LENGTH = 2


class Attention:
    """Both blocks around attention. `attend` is from and to `[rows, heads, size]`.

    `describe` takes the same, and gives the one call of hopkern's operator that this amounts to, or
    None. That call needs no graph.
    """

    def __init__(
        self,
        before: BeforeAttention,
        attend: Callable[..., Tensor],
        describe: Callable[..., AttentionArgs | None],
        after: AfterAttention,
    ) -> None:
        self.before, self.attend, self.describe, self.after = before, attend, describe, after

    def first_pass(self, hidden: Tensor) -> tuple[Tensor, Tensors]:
        q, k, v, *gate = self.before.forward((hidden,))[0]
        args, results = self._try_kernel(q, k, v, ())
        out = results[0].view(q.shape) if results else self.attend(q, k, v)
        is_kept = args is not None and _mean_length(args) >= _KEPT_LENGTH * hidden.shape[1]
        return self.after.forward((hidden, out, *gate))[0][0], results if is_kept else ()

    def second_pass(self, hidden: Tensor, kept: Tensors) -> tuple[Tensor, PullBack]:
        (q, k, v, *gate), first = self.before.forward((hidden,))
        args, results = self._try_kernel(q, k, v, kept)
        if results:
            out = results[0].view(q.shape)
        else:
            leaves = [x.detach().requires_grad_() for x in (q, k, v)]
            with torch.enable_grad():
                out = self.attend(*leaves)
        (result,), last = self.after.forward((hidden, out.detach(), *gate))

        def through_attention(grad: Tensor) -> Tensors:
            if args is None:
                return torch.autograd.grad(out, leaves, grad)
            output, lse = results
            found = attention_backward(BackwardArgs(args, output, lse, grad.view(output.shape)))
            return found["q"].view(q.shape), found["k"].view(k.shape), found["v"].view(v.shape)

        def pull_back(grad: Tensor, gradients: Gradients) -> Tensor:
            grad_y = torch.empty_like(first[2])
            grad_gate = self.before.split(grad_y)[3:]
            grad_out = self.after.backward(last, (grad,), gradients, *grad_gate)[1]
            (found,) = self.before.backward(first, through_attention(grad_out), gradients, grad_y)
            return found.add_(
                grad
            )  # Rounded as autograd would, so that a checkpoint changes no bit.

        return result, pull_back

    def _try_kernel(
        self, q: Tensor, k: Tensor, v: Tensor, kept: Tensors
    ) -> tuple[AttentionArgs | None, Tensors]:
        """The call, and its output and LSE. Or nothing."""
        if is_watched() or type(q) is not Tensor or (args := self.describe(q, k, v)) is None:
            return None, ()
        if kept:
            return args, kept
        found = attention.try_kernel(args)
        return (None, ()) if found is None else (args, (found["out"], found["lse"]))


def _mean_length(args: AttentionArgs) -> int:
    if args.rows is None or args.rows.q_starts is None:
        return args.q.shape[1]
    return args.q.shape[0] // (args.rows.q_starts.shape[0] - (args.rows.q_lengths is None))


class Checkpoint:
    """Saves the layer's input, and what takes little memory for the work that it spares."""

    def __init__(self, mixer: DeltaNet | Attention, mlp: Mlp) -> None:
        self.mixer, self.mlp = mixer, mlp

    def forward(self, inputs: Tensors) -> tuple[Tensors, Tensors]:
        middle, kept = self.mixer.first_pass(*inputs)
        outputs, (_, t) = self.mlp.forward((middle,))
        return outputs, (*inputs, t, *kept)

    def backward(self, saved: Tensors, grads: Tensors, gradients: Gradients) -> Tensors:
        middle, pull_back = self.mixer.second_pass(saved[0], saved[2:])
        (grad,) = self.mlp.backward((middle, saved[1]), grads, gradients)
        del middle
        return (pull_back(grad, gradients),)
