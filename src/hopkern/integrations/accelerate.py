"""Offloading and dispatching a model with FP8 layers.

accelerate takes a tensor's name in its module for its name in the state dict. In an FP8 layer, the
codes have another there, and `weight_like` has none.
"""

import functools
import sys
from typing import Any

import torch
from torch import nn

from hopkern.integrations._watcher import after_import
from hopkern.nn import FP8Linear
from hopkern.ops.linear.reference import FP8


def register_on_import() -> None:
    after_import("accelerate.utils", _register)


def _register() -> None:
    offloaded = sys.modules["accelerate.utils.offload"].PrefixedDataset
    modeling = sys.modules["accelerate.utils.modeling"]
    stock_get, stock_set = offloaded.__getitem__, modeling.set_module_tensor_to_device

    @functools.wraps(stock_get)
    def get(self: Any, key: str) -> Any:
        try:
            return stock_get(self, key)
        except KeyError:
            part = key.rpartition(".")[2]
            if part == "weight_codes":
                return stock_get(self, key.removesuffix("_codes"))
            if part == "weight_like":
                return torch.zeros(1)
            raise

    @functools.wraps(stock_set)
    def put(module: nn.Module, tensor_name: str, device: Any, *args: Any, **kwargs: Any) -> None:
        *path, part = tensor_name.split(".")
        layer = functools.reduce(getattr, path, module)
        if part == "weight" and isinstance(layer, FP8Linear):
            if getattr(kwargs.get("value"), "dtype", FP8) != FP8 or kwargs.get("dtype"):
                raise ValueError(f"{tensor_name} is in FP8: load FP8 values, and pass no dtype")
            stock_set(layer, "weight_like", device, torch.zeros(1))
            tensor_name += "_codes"
        stock_set(module, tensor_name, device, *args, **kwargs)

    offloaded.__getitem__, modeling.set_module_tensor_to_device = get, put  # type: ignore[attr-defined]
