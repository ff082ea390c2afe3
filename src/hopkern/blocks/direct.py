"""How a block of csrc/blocks is called, if its record holds its outputs too.

It is no `Operator`: `torch.library` takes no lists of records, and a step has hundreds of calls.
"""

from collections.abc import Callable
from typing import Any

from hopkern._runtime import Outputs
from hopkern._runtime.backend import current, fall_back
from hopkern._runtime.modes import is_watched

_NO_OUTPUTS: Outputs = {}


def refusal(entry: Callable[..., Any], args: tuple[Any, ...]) -> str | None:
    """Runs it and gives None, or says why no kernel covers it: "" if PyTorch must see the call."""
    if is_watched():
        return ""
    answer = entry(current(), args, _NO_OUTPUTS, None, False)
    if answer is _NO_OUTPUTS:
        return None
    return "" if type(answer) is int else str(answer[1])


def run(entry: Callable[..., Any], reference: Callable[[Any], None], args: tuple[Any, ...]) -> None:
    """The block, or where the back end allows it, its reference."""
    if (reason := refusal(entry, args)) is not None:
        if reason:
            fall_back(entry.__name__, reason)
        reference(args)
