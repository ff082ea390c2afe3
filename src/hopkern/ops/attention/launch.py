"""One call of the attention binding, or of the reference in its place."""

from collections.abc import Mapping

import torch
from torch import Tensor

from hopkern import _native
from hopkern.reference import attention as reference
from hopkern.reference.attention.args import AttentionArgs

# The name of an argument in C++ -> the name that the caller knows it by.
Names = Mapping[str, str]


def call_binding(
    operator: str, arguments: tuple[object, ...], names: Names, backend: str | None = None
) -> bool:
    """`_native.run`, with the caller's name for the argument that begins an error message."""
    try:
        return _native.run(operator, *arguments, backend=backend)
    except (TypeError, ValueError) as error:
        raise renamed(error, names) from None


def renamed(error: Exception, names: Names) -> Exception:
    name, _, rest = str(error).partition(" ")
    return type(error)(f"{names.get(name, name)} {rest}")


def run_kernel(
    args: AttentionArgs, out: Tensor, lse: Tensor | None, names: Names, backend: str | None = None
) -> bool:
    """Checks the arguments and runs the kernel. False means: run the reference."""
    rows, cache, packed_mask = args[-3:]
    arguments: tuple[object, ...] = (*args[:-3], out, lse, rows is not None)
    if rows is not None:
        arguments += rows
        arguments += (False,) if cache is None else (True, *cache)
        arguments += (False,) if packed_mask is None else (True, *packed_mask)
    return call_binding("attention", arguments, names, backend)


def run_in_place(args: AttentionArgs, out: Tensor, lse: Tensor | None, names: Names) -> None:
    if not run_kernel(args, out, lse, names):
        with torch.no_grad():
            reference.attention(args, lse is not None, out, lse)


def check(args: AttentionArgs, out: Tensor | None, lse: Tensor | None, names: Names) -> None:
    """Only the checks, for a call that no kernel will see."""
    run_kernel(args, new_output(args) if out is None else out, lse, names, backend="reference")


def new_output(args: AttentionArgs) -> Tensor:
    q, values = args.q, args.v if args.cache is None else args.cache.v
    # Whatever is wrong with the values, the binding will say so before it looks at the output.
    size = values.shape[-1] if isinstance(values, Tensor) and values.ndim > 0 else 0
    return q.new_empty(*[*q.shape][:-1], size)  # PyTorch parses separate ints fastest.


def new_lse(args: AttentionArgs) -> Tensor:
    return args.q.new_empty(args.q.shape[:-1], dtype=torch.float32)
