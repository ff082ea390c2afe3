"""Whether fused code can stand in for calling a module."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from hopkern._runtime.backend import current
from hopkern.models._replacement import Obstacle

# What the kernels take. The reference fuses fp32 too, where rounding cannot hide a mistake.
FUSED_DTYPES: ContextVar[tuple[torch.dtype, ...]] = ContextVar(
    "hopkern.fused_dtypes", default=(torch.bfloat16, torch.float16)
)


class UnfusableError(Exception):
    """The modules must be called one by one."""

    def __init__(self, cause: str, part: nn.Module | None = None) -> None:
        self.obstacle = Obstacle(cause, part)


def require(condition: object, cause: str, part: nn.Module | None = None) -> None:
    if not condition:
        raise UnfusableError(cause, part)


def require_training_kernels() -> None:
    """`backend("cpu")` forbids the references on which the fused blocks run there."""
    require(current() != "cpu", 'the "cpu" back end has no kernels for it')


def require_plain(module: Any, kind: Any) -> None:
    """Calling `module` must run the forward pass of `kind`, and nothing else."""
    if type(module) is not kind:
        raise UnfusableError(f"is a {type(module).__name__}", module)
    own = module.__dict__  # A step asks this of a thousand modules, and attributes are slower.
    if "forward" in own:
        raise UnfusableError("has a forward pass that other code has set", module)
    if own["_forward_pre_hooks"] or own["_backward_hooks"] or own["_backward_pre_hooks"]:
        raise UnfusableError("has hooks", module)
    if hooks := own["_forward_hooks"]:
        # transformers leaves its own on attention for good. They collect only "eager"'s weights.
        names = {getattr(hook, "__name__", "") for hook in hooks.values()}
        require(names == {"output_capturing_hook"}, "has hooks", module)


def is_sharded_linear(module: nn.Module) -> bool:
    """Whether `module` is a linear layer in a unit of FSDP2's, and nothing else watches it."""
    first, *rest = type(module).__bases__
    if rest != [nn.Linear] or not _is_fsdps(first):
        return False
    if "forward" in vars(module) or module._backward_hooks or module._backward_pre_hooks:
        return False
    hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
    return all(map(_is_fsdps, hooks))


def _is_fsdps(thing: object) -> bool:
    return str(getattr(thing, "__module__", "")).startswith("torch.distributed.fsdp")


def within_hooks(module: nn.Module, forward: Callable[[Tensor], Any], x: Tensor) -> Any:
    """Calls `module` with another forward pass, so that FSDP2 gathers its weight around that."""
    vars(module)["forward"] = forward
    try:
        return module(x)
    finally:
        del vars(module)["forward"]


def keeps_dtype(x: Tensor) -> bool:
    """Whether autocast would leave `x` as it is."""
    kind = x.device.type
    if kind not in ("cuda", "cpu") or not torch.is_autocast_enabled(kind):
        return True
    return torch.get_autocast_dtype(kind) == x.dtype
