"""How a layer takes the place of the checkpoint that transformers would wrap it in."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual
from torch.utils.checkpoint import checkpoint

from hopkern.models._replacement import Replacement

#: The keyword that tells `forward` to be a checkpoint. Its value is PyTorch's, to fall back on.
CHECKPOINT = "hopkern_checkpoint"
_NAME = "_gradient_checkpointing_func"  # transformers' attribute, for which it has no public name


class OwnCheckpoint(Replacement):
    """Where PyTorch's checkpoint would do no more than ours, the call goes on to `forward`.

    So the layer's hooks, FSDP2's among them, run around the checkpoint.
    """

    # transformers' own, again: Dynamo would look its name up through the property, for ever.
    _hopkern_checkpoint: Callable[..., Any] | None

    def adopt(self) -> None:
        vars(self)["_hopkern_checkpoint"] = vars(self).get(_NAME)

    def can_recompute(self) -> bool:
        raise NotImplementedError

    @property
    def _gradient_checkpointing_func(self) -> Callable[..., Any]:
        if (wrapper := self._hopkern_checkpoint) is None:
            raise AttributeError(_NAME)
        if torch.compiler.is_compiling() or not _is_plain(wrapper):
            return wrapper
        if "forward" in vars(self) or self._compiled_call_impl or not self.can_recompute():
            return wrapper
        return partial(_pass_on, wrapper)

    @_gradient_checkpointing_func.setter
    def _gradient_checkpointing_func(self, wrapper: Callable[..., Any]) -> None:
        vars(self)[_NAME] = wrapper
        self.adopt()


def _is_plain(wrapper: Any) -> bool:
    is_pytorchs = type(wrapper) is partial and wrapper.func is checkpoint
    return is_pytorchs and wrapper.keywords == {"use_reentrant": False}


def _pass_on(wrapper: Any, function: Any, *args: Any) -> Any:
    if len(args) != 1 or any(map(is_differentiated, getattr(function, "keywords", {}).values())):
        return wrapper(function, *args)
    return function(*args, **{CHECKPOINT: wrapper})


def is_differentiated(x: object) -> bool:
    if not isinstance(x, Tensor) or not x.is_floating_point():
        return False
    return x.requires_grad or unpack_dual(x).tangent is not None
