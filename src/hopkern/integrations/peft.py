"""Keeps FP8 codes out of an adapter's file, which gets loaded into models that know no scales.

Beside its own tensors, PEFT saves `modules_to_save`, and the output layer if that has an adapter or
the vocabulary has changed.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

from torch import nn

from hopkern.integrations._watcher import after_import
from hopkern.nn import FP8Linear
from hopkern.nn._fp8_linear import dequantize_entry
from hopkern.nn._quantize import saved_with_adapter


def register_on_import() -> None:
    after_import("peft.peft_model", _register)


def _register() -> None:
    nn.modules.module.register_module_module_registration_hook(_on_new_child)
    model = sys.modules["peft.peft_model"].PeftModel
    saving, loading = model.register_state_dict_post_hook, model.register_load_state_dict_pre_hook
    model.save_pretrained = _with_hook(model.save_pretrained, saving, dequantize_entry)
    model.load_adapter = _with_hook(model.load_adapter, loading, _load_head)


def _on_new_child(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    for layer in saved_with_adapter(name, child):
        if isinstance(layer, FP8Linear):
            layer._become_linear()


def _with_hook(stock: Callable[..., Any], register: Any, hook: Callable[..., None]) -> Any:
    """`stock`, with `hook` on the state dict during the call if the output layer is in FP8."""

    @functools.wraps(stock)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        names = {layer: name for name, layer in self.named_modules() if type(layer) is FP8Linear}
        head = getattr(self, "get_output_embeddings", lambda: None)() if names else None
        if head not in names:
            return stock(self, *args, **kwargs)
        with register(self, lambda _, state, *rest: hook(head, names[head], state)):
            return stock(self, *args, **kwargs)

    return method


def _load_head(head: FP8Linear, name: str, state: dict[str, Any]) -> None:
    if f"{name}.weight" in state and state[f"{name}.weight"].dtype != head.weight_codes.dtype:
        head._become_linear()
