"""Which back end serves a call."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch

NAMES = ("auto", "hopper", "cpu", "reference")  # in the order of the binding's Backend

_choice: ContextVar[str | None] = ContextVar("hopkern.backend", default=None)
_open_choices: dict[int, str] = {}  # of all threads, oldest first


class FallbackWarning(UserWarning):
    """A call ran on the PyTorch reference, because no native kernel covers it."""


def current() -> str:
    """This thread's choice."""
    name = _choice.get()
    if name is not None:
        return name
    # A checkpoint is recomputed on a thread of autograd's, and must take the same path again.
    if _open_choices and torch._C._current_graph_task_id() != -1:
        return ["auto", *_open_choices.values()][-1]
    return "auto"


@contextmanager
def backend(name: str) -> Iterator[None]:
    """Chooses the back end for this thread's calls, and for their backward passes.

    Args:
        name: "hopper" and "cpu" make it a RuntimeError if no kernel of that back end covers a
            call. "reference" runs plain PyTorch. "auto", the default, takes a kernel where there
            is one, and otherwise the reference, with a `FallbackWarning`.
    """
    if name not in NAMES:
        raise ValueError(f"name must be one of {', '.join(map(repr, NAMES))}, got {name!r}")
    token = _choice.set(name)
    key = id(token)
    _open_choices[key] = name
    try:
        yield
    finally:
        _choice.reset(token)
        del _open_choices[key]
