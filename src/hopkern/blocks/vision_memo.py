"""A call of vision blocks whose arguments stay in C++, as addresses.

It runs again only after a check that the modules which they came from have not changed, and that
their tensors still lie there. csrc/binding/snapshot.h says what that compares.
"""

from collections.abc import Callable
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


class Reading(NamedTuple):
    blocks: BlockArgs
    tokens: TokensArgs | None = None  # With them, the call takes images, and their `out` is x.


class Remembered(NamedTuple):
    handle: object
    shape: torch.Size | None  # of the result, if it is not that of the input
    dtype: torch.dtype


class _RepeatArgs(NamedTuple):
    call: Remembered
    x: Tensor
    given: object


def remember(
    read: Callable[[], Reading | None], objects: list[object], given: object
) -> Remembered | None:
    """None if the call has a tensor that neither the `objects` nor `given` hold."""
    readings: list[Reading | None] = []

    def read_and_note() -> Reading | None:
        readings.append(read())
        return readings[0]

    try:
        handle = binding.remember_vision_block(read_and_note, objects, _CONTAINERS, given)
    except (TypeError, ValueError):
        return None
    if handle is None or readings[0] is None:
        return None
    blocks, tokens = readings[0]
    return Remembered(handle, None if tokens is None else blocks.x.shape, blocks.x.dtype)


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
