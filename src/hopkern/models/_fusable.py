"""Reads a module's parameters for fused code, if that code can stand in for calling the module."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from hopkern.blocks.projection import Projection
from hopkern.reference.decoder import AdaptedLinear

HALF_DTYPES = (torch.bfloat16, torch.float16)


class UnfusableError(Exception):
    """The modules must be called one by one."""


def require(condition: object) -> None:
    if not condition:
        raise UnfusableError


def is_plain(module: nn.Module, kind: type | None) -> bool:
    """Whether calling `module` would run the forward pass of `kind`, and nothing else."""
    if type(module) is not kind or "forward" in vars(module):
        return False
    if module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks:
        return False
    # transformers leaves its own on attention for good. They collect only "eager"'s weights.
    hooks = module._forward_hooks
    return not hooks or all(
        getattr(hook, "__name__", "") == "output_capturing_hook" for hook in hooks.values()
    )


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


def within_hooks(module: nn.Module, forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Calls `module` with another forward pass, so that FSDP2 gathers its weight around that."""
    vars(module)["forward"] = forward
    try:
        result: Tensor = module(x)
    finally:
        del vars(module)["forward"]
    return result


def keeps_dtype(x: Tensor) -> bool:
    """Whether `x` is 16-bit, and autocast would leave it so."""
    kind = x.device.type
    if x.dtype not in HALF_DTYPES or kind not in ("cuda", "cpu"):
        return False
    return not torch.is_autocast_enabled(kind) or torch.get_autocast_dtype(kind) == x.dtype


def parameter(module: nn.Module, name: str, x: Tensor, *, may_train: bool = False) -> Tensor:
    """One that is neither sharded nor quantised, and that a kernel can read beside `x`."""
    value = module._parameters.get(name)
    if type(value) is not nn.Parameter or (value.requires_grad and not may_train):
        raise UnfusableError
    require(value.dtype in (x.dtype, torch.float32) and value.device == x.device)
    return value


def linear_weight(module: Any, x: Tensor, *, may_train: bool = False) -> Tensor:
    require(is_plain(module, nn.Linear) and module._parameters.get("bias") is None)
    return parameter(module, "weight", x, may_train=may_train)


def projection(owner: nn.Module, names: tuple[str, ...], x: Tensor) -> Projection:
    """`owner`'s frozen linear layers, each with at most one plain LoRA adapter."""
    linears = [_adapted_linear(owner._modules.get(name), x) for name in names]
    require(all(each.weight.dtype == x.dtype for each in linears))
    require(linears[0].weight.shape[1] % 8 == 0)
    return Projection(linears)


def _adapted_linear(module: Any, x: Tensor) -> AdaptedLinear:
    if not is_plain(module, getattr(sys.modules.get("peft.tuners.lora.layer"), "Linear", None)):
        return AdaptedLinear(linear_weight(module, x))
    parts = module._modules  # Reading them as attributes would add milliseconds to a step.
    require(not module.merged)
    weight = linear_weight(parts["base_layer"], x)
    names = [name for name in module.active_adapters if name in parts["lora_A"]._modules]
    if module.disable_adapters or not names:
        return AdaptedLinear(weight)
    name = names[0]
    require(len(names) == 1 and name not in module.lora_variant)
    dropout = parts["lora_dropout"]._modules[name]
    if not is_plain(dropout, nn.Identity):
        require(is_plain(dropout, nn.Dropout) and not dropout.training)
    a = linear_weight(parts["lora_A"]._modules[name], x, may_train=True)
    b = linear_weight(parts["lora_B"]._modules[name], x, may_train=True)
    return AdaptedLinear(weight, a, b, float(module.scaling[name]))
