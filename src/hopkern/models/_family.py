"""A family of models, and the trial that tells whether the installed library still fits it.

The trial builds a tiny model of the library's own classes, and runs it stock and patched. The
user's model gives it only settings, so that may be on any device, sharded, or without weights.
"""

import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from hopkern._runtime.backend import backend
from hopkern.models import _replacement
from hopkern.models._fusable import FUSED_DTYPES
from hopkern.models._replacement import Replacement

_TOLERANCE = 2e-4  # relative, in fp32, where the two differ by about 1e-6
_NOT_SETTINGS = ("training", "has_sliding_layers")  # The second follows from the tiny config.


@dataclass(frozen=True)
class Family:
    replacements: tuple[type[Replacement], ...]
    #: A tiny model with the settings of the user's modules, those that are to be patched.
    build: Callable[[Sequence[Any]], nn.Module]
    #: What that model computes, on every path that the replacements change.
    run: Callable[[Any], list[Tensor]]
    #: Keeps the library's stock code on the CPU.
    on_cpu: Callable[[], AbstractContextManager[Any]] = nullcontext

    def replacement_for(self, module: nn.Module) -> type[Replacement] | None:
        name = _replacement.forward_owner(module).__name__
        return next((each for each in self.replacements if each.replaces == name), None)

    def misfit(self, modules: Sequence[nn.Module]) -> str | None:
        """Why the replacements would not compute what `modules` do, or None if they fit."""
        # A new thread has none of the caller's modes: autocast, default device, tracers and so on.
        with ThreadPoolExecutor(1, "hopkern-trial") as thread:
            return thread.submit(self._trial, modules).result()

    def _trial(self, modules: Sequence[nn.Module]) -> str | None:
        FUSED_DTYPES.set((torch.float32,))
        try:
            with _unobserved(), self.on_cpu(), backend("reference"):
                model = _with_random_weights(self.build(modules))
                _copy_settings(modules, model)
                stock = self._seeded_run(model)
                for name, module in model.named_modules():
                    if replacement := self.replacement_for(module):
                        _replacement.apply(module, replacement, name, set())
                pairs = list(zip(self._seeded_run(model), stock, strict=True))
        except Exception as error:
            return f"a trial on a tiny model raised {type(error).__name__}: {error}"
        for ours, theirs in pairs:
            is_close = ours.shape == theirs.shape and (
                (ours - theirs).float().norm() <= _TOLERANCE * theirs.float().norm()
            )
            if not is_close:
                return "on a tiny input, its result differs from hopkern's"
        return None

    def _seeded_run(self, model: nn.Module) -> list[Tensor]:
        torch.default_generator.manual_seed(1)
        return self.run(model)


def _unobserved() -> ExitStack:
    """Leaves no trace in the generator, in the warnings, or in PyTorch's global module hooks."""
    stack = ExitStack()
    stack.enter_context(torch.random.fork_rng(devices=[]))
    stack.enter_context(warnings.catch_warnings(action="ignore"))
    for name, hooks in vars(nn.modules.module).items():  # PyTorch has no way to pause them.
        if name.startswith("_global_") and isinstance(hooks, dict):
            stack.enter_context(mock.patch.dict(hooks, clear=True))
    return stack


def _with_random_weights(model: nn.Module) -> nn.Module:
    """Large enough that every term shows in the result."""
    torch.default_generator.manual_seed(0)
    for module in model.modules():
        for name, old in module.named_parameters(recurse=False):
            scale = 0.5 if old.ndim < 2 else old[0].numel() ** -0.5
            values = torch.randn(old.shape, dtype=torch.float32, device="cpu") * scale
            # Assigning it would go through `register_parameter`, which accelerate may have wrapped.
            module._parameters[name] = nn.Parameter(values, requires_grad=False)
    return model.eval()


def _copy_settings(modules: Sequence[nn.Module], model: nn.Module) -> None:
    """An unknown attribute may be an option that changes the result. Integers are mostly sizes."""
    twins: dict[type, list[nn.Module]] = {}
    for twin in model.modules():
        twins.setdefault(type(twin), []).append(twin)
    for module in {part: None for each in modules for part in each.modules()}:
        kind = _replacement.forward_owner(module)
        for twin in () if kind.__module__.startswith("torch.") else twins.get(kind, ()):
            for name, value in vars(module).items():
                is_new = isinstance(value, int | str) and getattr(twin, name, None) is None
                is_setting = is_new or isinstance(value, bool | float)
                if is_setting and not name.startswith("_") and name not in _NOT_SETTINGS:
                    vars(twin)[name] = value
