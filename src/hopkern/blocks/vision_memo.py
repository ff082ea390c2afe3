"""A call of vision blocks whose arguments stay in C++, as addresses.

It runs again only after a check that the modules which they came from have not changed, and that
their tensors still lie there. csrc/binding/snapshot.h says what that compares.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from hopkern._runtime import Outputs
from hopkern._runtime.backend import current
from hopkern._runtime.library import binding
from hopkern.blocks.vision import BlockArgs, TokensArgs

# The attributes whose contents a block's reading may depend on: PyTorch's, and one of PEFT's.
_CONTAINERS = frozenset(
    (
        "_modules",
        "_parameters",
        "_buffers",
        "_forward_hooks",
        "_forward_pre_hooks",
        "merged_adapters",
    )
)


class Remembered(NamedTuple):
    handle: object
    shape: torch.Size | None  # of the result, if it is not that of the input
    dtype: torch.dtype


class _RepeatArgs(NamedTuple):
    call: Remembered
    x: Tensor
    given: object


def remember(
    args: BlockArgs, tokens: TokensArgs | None, objects: list[object], given: object
) -> Remembered | None:
    """With `tokens`, the call begins with them, and takes images.

    None if it has a tensor that neither the `objects` nor `given` hold, such as a new one.
    """
    try:
        handle = binding.remember_vision_block(args, tokens, objects, _CONTAINERS, given)
    except (TypeError, ValueError):
        return None
    return handle and Remembered(handle, None if tokens is None else args.x.shape, args.x.dtype)


def _allocate(args: _RepeatArgs) -> Outputs:
    (_, shape, dtype), x, _ = args
    return {"out": torch.empty_like(x) if shape is None else x.new_empty(shape, dtype=dtype)}


def repeat(call: Remembered, x: Tensor, given: object) -> Tensor | None:
    """Its result for another x, without gradients. None if it must be read again."""
    args = _RepeatArgs(call, x, given)
    try:
        answer = binding.repeat_vision_block(current(), args, None, _allocate, False)
    except (TypeError, ValueError):
        return None
    return answer["out"] if type(answer) is dict else None
