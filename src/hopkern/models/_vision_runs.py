"""Several vision blocks as one call, which is not read again while its modules stay as they are.

With one image the GPU waits for the host until the first block is launched. After other work has
had the CPU's caches, reading the modules in Python takes several times as long as checking them.
"""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, is_grad_enabled, nn

from hopkern._runtime.modes import autocast_dtype
from hopkern.blocks.vision import BlockArgs, Parts, TokensArgs, vision_block
from hopkern.blocks.vision_memo import Reading, Remembered, remember, repeat
from hopkern.models._fusable import UnfusableError
from hopkern.models._replacement import can_revert
from hopkern.models._vision import Block, as_cast

Calls = Sequence[tuple[Any, dict[str, Any]]]  # blocks, and the keywords of their calls

#: The blocks of a model's first call. The GPU works on them while the next are checked.
OPENING = 3


class Memo:
    """One fused call, as it was last read."""

    def __init__(self) -> None:
        self._known: tuple[object, Remembered | None] = (None, None)  # Threads share it.
        self._misses = 0

    def repeat(self, x: Tensor, key: object, given: object) -> Tensor | None:
        """None unless `key` is equal, and `given` and the modules are as they were."""
        (known, call), out = self._known, None
        if call and known == (key, x.dtype, autocast_dtype(x)) and not is_grad_enabled():
            out = repeat(call, x, given)
        self._misses = self._misses + 1 if out is None else 0
        return out

    def is_due(self) -> bool:
        """Whether to remember this call. Where all differ, that happens ever more seldom."""
        return self._misses.bit_count() == 1

    def keep(self, call: Remembered | None, x: Tensor, key: object) -> None:
        self._known = (key, x.dtype, autocast_dtype(x)), call

    def forget(self) -> None:
        self._known = None, None


# By a call's first block, or for an opening by its model. A copy or a pickle has none.
_MEMOS: WeakKeyDictionary[nn.Module, Memo] = WeakKeyDictionary()


def _memo_of(module: nn.Module) -> Memo:
    return _MEMOS.get(module) or _MEMOS.setdefault(module, Memo())


def is_called_plainly(module: Any, kind: type) -> bool:
    """Whether calling it runs the forward pass of that replacement, and nothing else."""
    own = module.__dict__
    has_hooks = own["_forward_hooks"] or own["_forward_pre_hooks"] or "forward" in own
    return not has_hooks and isinstance(module, kind) and can_revert(module)  # type: ignore[arg-type]


def _read(calls: Calls, x: Tensor) -> BlockArgs | None:
    if not all(is_called_plainly(block, Block) for block, _ in calls):
        return None
    try:
        parts = [Parts._make((*each.read(), each.tokens_for(**more))) for each, more in calls]
    except (UnfusableError, KeyError):
        return None
    return as_cast(BlockArgs(x, *parts[0], None, tuple(parts[1:])))


def _reading(calls: Calls, x: Tensor, tokens: TokensArgs | None = None) -> Reading | None:
    """None too if autocast widens x first."""
    args = _read(calls, x)
    return Reading(args, tokens) if args is not None and args.x is x else None


def _all_read(calls: Calls, others: Iterable[nn.Module] = ()) -> list[object]:
    """The objects on whose attributes a reading depends."""
    modules = [*others, *(part for block, _ in calls for part in block.modules())]
    configs = [vars(each)["config"] for each in modules if vars(each).get("config") is not None]
    return [*{id(each): each for each in (*modules, *configs)}.values()]


def run_in_turn(calls: Calls, x: Tensor, before: int = 0) -> Tensor:
    """x = block(x, **keywords) for each, in inference. The model has `before` blocks before these.

    Several make one call, which spares the host and lets their launches overlap. The model's first
    calls are short, so that the GPU has work while the later blocks are read.
    """
    done = 0
    while some := calls[done : done + max(OPENING, before + done + 1)]:
        out = _run_together(some, x.contiguous()) if type(x) is Tensor else None
        if out is None:
            for block, keywords in some:
                x = block(x, **keywords)
        else:
            x = out
        done += len(some)
    return x


def _run_together(calls: Calls, x: Tensor) -> Tensor | None:
    memo = _memo_of(calls[0][0])
    if (out := memo.repeat(x, None, calls)) is not None:
        return out
    args = _read(calls, x)
    if args is None or isinstance(result := vision_block(args), str):
        return None
    if memo.is_due():
        memo.keep(remember(lambda: _reading(calls, x), _all_read(calls), calls), x, None)
    return result


class Opening:
    """A model's tokens and its first blocks. A repeated call launches them before it reads any."""

    def __init__(self, model: nn.Module, embedding: Any, images: Tensor, blocks: int) -> None:
        self._memo, self._embedding, self._images = _memo_of(model), embedding, images
        self._given = given = blocks, getattr(type(embedding), "interpolate_pos_encoding", None)
        #: After those blocks. None if the model must find it.
        self.result = self._memo.repeat(images, images.shape, given)

    def discard(self) -> None:
        """The model has run them for nothing, and they have changed nothing."""
        self._memo.forget()

    def remember(self, calls: Calls, others: Iterable[nn.Module]) -> None:
        """`others` are the modules outside the blocks on which the tokens and `calls` depend."""

        def read() -> Reading | None:
            with suppress(UnfusableError, KeyError):
                if (tokens := self._embedding.read_tokens(self._images)) is not None:
                    return _reading(calls, tokens.out, tokens)
            return None

        # It is called no more, and a user's might depend on anything.
        home = str(getattr(self._embedding.interpolate_pos_encoding, "__module__", ""))
        is_librarys = home.startswith(("transformers.", "depth_anything_3."))
        if calls and is_librarys and self._memo.is_due():
            call = remember(read, _all_read(calls, others), self._given)
            self._memo.keep(call, self._images, self._images.shape)
