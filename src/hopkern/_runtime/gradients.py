"""An operator's node in the autograd graph, for direct calls and for `torch.library` alike."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from hopkern._runtime.backend import backend, current


def _save(operator: Any, ctx: Any, inputs: Sequence[Any]) -> None:
    """Saves the inputs alone: every backward pass recomputes the rest."""
    ctx.set_materialize_grads(False)
    if isinstance(operator.backward, str):
        ctx.likes = [(x.shape, x.dtype) if isinstance(x, Tensor) else None for x in inputs]
        return
    places, constants = operator.layout.tensor_places, list(inputs)
    ctx.save_for_backward(*[inputs[i] for i in places])
    for i in places:
        constants[i] = None
    ctx.constants, ctx.backend = constants, current()


def _differentiate(
    operator: Any, ctx: Any, wanted: Sequence[bool], incoming: Sequence[Tensor | None]
) -> list[Tensor | None]:
    layout = operator.layout
    grads = {name: x for name, x in zip(operator.outputs, incoming, strict=True) if x is not None}
    if not grads:
        return [None] * len(layout.names)
    if isinstance(operator.backward, str):
        message = f"hopkern cannot differentiate {operator.name}: {operator.backward}"
        never = _refuse(next(iter(grads.values())), message)
        pairs = zip(wanted, ctx.likes, strict=False)
        return [never.to(like[1]).expand(like[0]) if wants else None for wants, like in pairs]

    flat = list(ctx.constants)
    for i, tensor in zip(layout.tensor_places, ctx.saved_tensors, strict=True):
        flat[i] = tensor
    if operator.backward is None:  # The call was traced while it needed no gradient.
        return _through_reference(operator, flat, wanted, grads)
    arguments = layout.unflatten(flat), grads, dict(zip(layout.names, wanted, strict=False))
    if ctx.backend == current():
        found = operator.backward(*arguments)
    else:
        with backend(ctx.backend):
            found = operator.backward(*arguments)
    return list(map(found.get, layout.names))


def _through_reference(
    operator: Any, flat: list[Any], wanted: Sequence[bool], grads: dict[str, Tensor]
) -> list[Tensor | None]:
    def formula(leaves: dict[int, Tensor]) -> dict[str, Tensor]:
        args = operator.layout.unflatten([leaves.get(i, x) for i, x in enumerate(flat)])
        results = operator.reference(args)
        return {name: results[name] for name in grads}

    leaves = {i: flat[i] for i, wants in enumerate(wanted) if wants}
    (found,) = torch.func.vjp(formula, leaves)[1](grads)
    return [found.get(i) for i in range(len(flat))]


class Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, operator: Any, into: Any, *flat: Any) -> tuple[Tensor | None, ...]:
        outputs = operator.run(operator.layout.unflatten(flat), into)
        if into is not None:
            outputs = {name: x.detach() for name, x in outputs.items()}
        ctx.operator = operator
        _save(operator, ctx, flat)
        return tuple(map(outputs.get, operator.outputs))

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, *_differentiate(ctx.operator, ctx, ctx.needs_input_grad[2:], incoming)


def register(operator: Any, library_operator: Any) -> None:
    def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
        return tuple(_differentiate(operator, ctx, ctx.needs_input_grad, incoming))

    def save(ctx: Any, inputs: Sequence[Any], output: object) -> None:
        _save(operator, ctx, inputs)

    library_operator.register_autograd(backward, setup_context=save)


# An operator, so that the compiler can trace a backward pass that fails only if it is run.
@torch.library.custom_op("hopkern::refuse_gradient", mutates_args=())
def _refuse(grad: Tensor, message: str) -> Tensor:
    raise RuntimeError(message)


_refuse.register_fake(lambda grad, message: grad.new_empty(()))


def pull_back(
    formula: Callable[[Any], dict[str, Tensor]],
    args: Any,
    inputs: Sequence[str],
    grads: dict[str, Tensor],
) -> dict[str, Tensor]:
    """A reference's backward pass: autograd's gradients for those of `inputs` that are given."""
    # A torch.library operator's body runs below autograd, and leaving inference mode restores it.
    with torch.inference_mode(False), torch.enable_grad():
        given = {name: x for name in inputs if (x := getattr(args, name)) is not None}
        leaves = {name: x.detach().requires_grad_() for name, x in given.items()}
        results = formula(args._replace(**leaves))
        found = torch.autograd.grad(
            [results[name] for name in grads],
            [*leaves.values()],
            [*grads.values()],
            materialize_grads=True,
        )
    return dict(zip(leaves, found, strict=True))
