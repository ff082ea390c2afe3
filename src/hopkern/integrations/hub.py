"""`PyTorchModelHubMixin` for a model with FP8 layers, DyT or Derf.

It skips the tensors that a model lacks, and so would load codes without their scales. Only a wrong
shape stops it. So one tensor is saved under another name, with an empty one in its place.
"""

import functools
import sys
from typing import Any

from torch import Tensor, nn

from hopkern.integrations._watcher import after_import
from hopkern.nn._restore import ADDED, is_converted, restore

_MOVED = "import hopkern before loading "


def register_on_import() -> None:
    after_import("huggingface_hub.hub_mixin", _register)


def _register() -> None:
    mixin = sys.modules["huggingface_hub.hub_mixin"].PyTorchModelHubMixin
    stock_save, stock_load = mixin._save_pretrained, mixin._load_as_safetensor.__func__

    @functools.wraps(stock_save)
    def save(self: Any, *args: Any, **kwargs: Any) -> Any:
        model = getattr(self, "module", self)
        if not any(map(is_converted, model.modules())):
            return stock_save(self, *args, **kwargs)
        with model.register_state_dict_post_hook(_move_one):
            return stock_save(self, *args, **kwargs)

    @functools.wraps(stock_load)
    def load(cls: type, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        with model.register_load_state_dict_pre_hook(_move_back):
            return stock_load(cls, model, *args, **kwargs)

    mixin._save_pretrained, mixin._load_as_safetensor = save, classmethod(load)


def _move_one(model: nn.Module, state: dict[str, Tensor], *rest: Any) -> None:
    plain = [key for key in state if key.rpartition(".")[2] not in ADDED]
    if key := min(plain, key=lambda key: state[key].numel(), default=None):
        state[_MOVED + key], state[key] = state[key].clone(), state[key].new_empty(0, 0)


def _move_back(model: nn.Module, state: dict[str, Tensor], *rest: Any) -> None:
    for key in [key for key in state if key.startswith(_MOVED)]:
        state[key.removeprefix(_MOVED)] = state.pop(key)
    restore(model, state)
