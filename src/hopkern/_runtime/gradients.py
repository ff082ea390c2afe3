"""An operator's node in the autograd graph, for direct calls and for `torch.library` alike."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from hopkern._runtime.backend import backend, current
from hopkern._runtime.outputs import Outputs


def _save(ctx: Any, operator: Any, tensors: Outputs, rest: list[Any], outputs: Outputs) -> None:
    """Saves the inputs, and the outputs that the operator keeps. Backward recomputes the rest."""
    if len(outputs) > 1:
        ctx.set_materialize_grads(False)
    if operator.unsaved:
        tensors = {name: x for name, x in tensors.items() if name not in operator.unsaved}
    if isinstance(operator.backward, str):
        likes = {name: (x.shape, x.dtype) for name, x in tensors.items() if x.requires_grad}
        ctx.call = operator, likes, None, (*outputs,), None
    else:
        ctx.save_for_backward(*tensors.values(), *map(outputs.get, operator.keeps))
        ctx.call = operator, (*tensors,), rest, (*outputs,), current()


def _differentiate(ctx: Any, incoming: Sequence[Tensor | None]) -> Outputs:
    operator, inputs, rest, outputs, choice = ctx.call
    grads = {name: x for name, x in zip(outputs, incoming, strict=True) if x is not None}
    if not grads:
        return {}
    if choice is None:
        message = f"hopkern cannot differentiate {operator.name}: {operator.backward}"
        never = _refuse(next(iter(grads.values())), message)
        return {name: never.to(dtype).expand(shape) for name, (shape, dtype) in inputs.items()}

    saved = ctx.saved_tensors
    tensors = dict(zip(inputs, saved, strict=False))
    if operator.backward is None:  # The call was traced while it needed no gradient.
        return _through_reference(operator, tensors, rest, grads)
    given = operator.layout.restore(rest, tensors), grads, *saved[len(inputs) :]
    differentiate: Callable[..., Outputs] = operator.backward
    if choice == current():
        return differentiate(*given)
    with backend(choice):
        return differentiate(*given)


def _through_reference(operator: Any, tensors: Outputs, rest: list[Any], grads: Outputs) -> Outputs:
    def formula(leaves: Outputs) -> Outputs:
        results = operator.reference(operator.layout.restore(rest, tensors | leaves))
        return {name: results[name] for name in grads}

    leaves = {name: x for name, x in tensors.items() if x.requires_grad}
    found: Outputs = torch.func.vjp(formula, leaves)[1](grads)[0]
    return found


class _Node(torch.autograd.Function):
    """Adopts outputs that are computed already. `apply` takes time for each argument, so it gets
    one tuple, and the tensors that need gradients."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *sources: Tensor) -> tuple[Tensor, ...]:
        operator, tensors, rest, outputs, ctx.sources = call
        _save(ctx, operator, tensors, rest, outputs)
        return (*outputs.values(),)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *map(_differentiate(ctx, incoming).get, ctx.sources)


def record(operator: Any, args: Any, into: Outputs | None) -> Outputs:
    """Runs a direct call, as a node of the graph. The caller's outputs stay outside it."""
    outputs: Outputs = operator.run(args, into)
    if into is not None:
        outputs = {name: x.detach() for name, x in outputs.items()}
    return adopt(operator, args, outputs)


def adopt(operator: Any, args: Any, outputs: Outputs) -> Outputs:
    """Makes a node of the graph of a direct call that has run."""
    tensors: Outputs = {}
    rest = operator.layout.strip(args, tensors)
    sources = {name: x for name, x in tensors.items() if x.requires_grad}
    _Node.apply((operator, tensors, rest, outputs, (*sources,)), *sources.values())  # type: ignore[no-untyped-call]
    return outputs


def register(operator: Any, library_operator: Any) -> None:
    layout = operator.layout

    def save(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        tensors: Outputs = {}
        rest = layout.strip(layout.unflatten(inputs), tensors)
        results = [output] if len(operator.outputs) == 1 else output
        _save(ctx, operator, tensors, rest, dict(zip(operator.outputs, results, strict=True)))

    def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
        found = _differentiate(ctx, incoming)
        pairs = zip(layout.names, ctx.needs_input_grad, strict=False)
        return tuple(found.get(name) if is_needed else None for name, is_needed in pairs)

    library_operator.register_autograd(backward, setup_context=save)


# An operator, so that the compiler can trace a backward pass that fails only if it is run.
@torch.library.custom_op("hopkern::refuse_gradient", mutates_args=())
def _refuse(grad: Tensor, message: str) -> Tensor:
    raise RuntimeError(message)


_refuse.register_fake(lambda grad, message: grad.new_empty(()))


class _Refusal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, name: str, result: Tensor, *sources: Tensor) -> Tensor:
        ctx.name_and_likes = name, [(x.shape, x.dtype) for x in sources]
        return result.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        name, likes = ctx.name_and_likes
        never = _refuse(grad, f"hopkern cannot differentiate {name}")
        return None, None, *(never.to(dtype).expand(shape) for shape, dtype in likes)


def without_gradient(result: Tensor, inputs: Sequence[Tensor | None], name: str) -> Tensor:
    """For a result from `no_grad`: a backward pass through it is an error, and not just short."""
    sources = [x for x in inputs if x is not None and x.requires_grad]
    if sources and torch.is_grad_enabled():
        return _Refusal.apply(name, result, *sources)  # type: ignore[no-untyped-call,no-any-return]
    return result


def pull_back(
    formula: Callable[[Any], dict[str, Tensor]],
    args: Any,
    inputs: Sequence[str],
    grads: dict[str, Tensor],
    *,
    create_graph: bool = False,
) -> dict[str, Tensor]:
    """A reference's backward pass: autograd's gradients for those of `inputs` that are given."""

    def leaf(x: Tensor) -> Tensor:
        # A view of its own keeps an input apart from another that is the same tensor, or its base.
        return x.view_as(x) if create_graph and x.requires_grad else x.detach().requires_grad_()

    # A torch.library operator's body runs below autograd, and leaving inference mode restores it.
    with torch.inference_mode(False), torch.enable_grad():
        leaves = {name: leaf(x) for name in inputs if (x := getattr(args, name)) is not None}
        results = formula(args._replace(**leaves))
        found = torch.autograd.grad(
            [results[name] for name in grads],
            [*leaves.values()],
            [*grads.values()],
            create_graph=create_graph,
            materialize_grads=True,
        )
    return dict(zip(leaves, found, strict=True))
