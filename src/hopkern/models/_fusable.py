"""Reads a module's parameters for fused code, if that code can stand in for calling the module."""

import sys
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import _has_any_global_hook

from hopkern.blocks.projection import Projection
from hopkern.models._replacement import Obstacle
from hopkern.ops.pack_linears import AdaptedLinear

# What the kernels take. The reference fuses fp32 too, where rounding cannot hide a mistake.
FUSED_DTYPES: ContextVar[tuple[torch.dtype, ...]] = ContextVar(
    "hopkern.fused_dtypes", default=(torch.bfloat16, torch.float16)
)
TRAINED = "is trained"


class UnfusableError(Exception):
    """The modules must be called one by one."""

    def __init__(self, cause: str, part: nn.Module | None = None) -> None:
        self.obstacle = Obstacle(cause, part)


def require(condition: object, cause: str, part: nn.Module | None = None) -> None:
    if not condition:
        raise UnfusableError(cause, part)


def require_plain(module: Any, kind: Any) -> None:
    """Calling `module` must run the forward pass of `kind`, and nothing else."""
    if type(module) is not kind:
        raise UnfusableError(f"is a {type(module).__name__}", module)
    if "forward" in vars(module):
        raise UnfusableError("has a forward pass that other code has set", module)
    if module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks:
        raise UnfusableError("has hooks", module)
    for hook in module._forward_hooks.values():
        # transformers leaves its own on attention for good. They collect only "eager"'s weights.
        require(getattr(hook, "__name__", "") == "output_capturing_hook", "has hooks", module)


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


class Reader:
    """Reads for one call on activations like `x`, and lists in `reads` what it has handed out.

    With `is_preview`, reads for a training call to come: dropout will be on, and the weights
    gathered and on the device.
    """

    def __init__(self, x: Tensor, *, is_preview: bool = False) -> None:
        self.dtype, self.device, self.is_preview = x.dtype, x.device, is_preview
        self.reads: list[Tensor] = []
        self._lora = getattr(sys.modules.get("peft.tuners.lora.layer"), "Linear", None)
        if x.dtype not in FUSED_DTYPES.get():
            raise UnfusableError("the model is not bf16 or fp16")
        require(not _has_any_global_hook(), "a global module hook is registered")
        if not is_preview:
            require(keeps_dtype(x), "autocast's dtype is not the model's")
            require(x.device.type in ("cuda", "cpu"), "the model is on neither a GPU nor the CPU")

    def parameter(self, module: nn.Module, name: str, *, may_train: bool = False) -> Tensor:
        """One that is neither sharded nor quantized, and that a kernel can read."""
        value: Any = module._parameters.get(name)
        if type(value) is not nn.Parameter or value.device != self.device:
            is_to_come = self.is_preview and type(value).__name__ in ("Parameter", "DTensor")
            require(is_to_come, "has a weight that is quantized, sharded or elsewhere", module)
        if value.requires_grad and not may_train:
            raise UnfusableError(TRAINED, module)
        if value.dtype not in (self.dtype, torch.float32):
            raise UnfusableError("has another dtype than its input", module)
        self.reads.append(value)
        return value  # type: ignore[no-any-return]

    def linear(self, module: Any, *, may_train: bool = False) -> Tensor:
        require_plain(module, nn.Linear)
        if module._parameters.get("bias") is not None:
            raise UnfusableError("has a bias", module)
        return self.parameter(module, "weight", may_train=may_train)

    def projection(self, owner: nn.Module, names: tuple[str, ...]) -> Projection:
        """`owner`'s frozen linear layers, each with at most one plain LoRA adapter."""
        linears = [self._adapted_linear(owner._modules.get(name)) for name in names]
        for each in linears:
            require(each.weight.dtype == self.dtype, "has fp32 weights", owner)
        require(linears[0].weight.ndim == 2, "has weights that are sharded", owner)  # by DeepSpeed
        require(linears[0].weight.shape[1] % 8 == 0, "has a width that is no multiple of 8", owner)
        return Projection(linears)

    def _adapted_linear(self, module: Any) -> AdaptedLinear:
        if type(module) is not self._lora:
            return AdaptedLinear(self.linear(module))
        require_plain(module, self._lora)
        parts = module._modules  # Reading them as attributes would add milliseconds to a step.
        require(not module.merged, "has a merged adapter", module)
        weight = self.linear(parts["base_layer"])
        names = [name for name in module.active_adapters if name in parts["lora_A"]._modules]
        if module.disable_adapters or not names:
            return AdaptedLinear(weight)
        name = names[0]
        require(len(names) == 1, "has several active adapters", module)
        require(name not in module.lora_variant, "has DoRA or another variant of LoRA", module)
        dropout = parts["lora_dropout"]._modules[name]
        if type(dropout) is nn.Dropout:
            require(not (dropout.training or self.is_preview), "has LoRA dropout", module)
        require_plain(dropout, nn.Dropout if type(dropout) is nn.Dropout else nn.Identity)
        a = self.linear(parts["lora_A"]._modules[name], may_train=True)
        b = self.linear(parts["lora_B"]._modules[name], may_train=True)
        scale = module.scaling[name]
        require(not isinstance(scale, Tensor), "has a tensor for its LoRA scale", module)
        return AdaptedLinear(weight, a, b, float(scale))
