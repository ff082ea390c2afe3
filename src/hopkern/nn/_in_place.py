"""Converts a module where it stands, so that its hooks and every reference to it stay valid."""

from types import MethodType

from torch import nn


def change_class(module: nn.Module, kind: type[nn.Module]) -> None:
    previous = type(module).forward
    module.__class__ = kind
    for name in ("forward", "_old_forward"):  # accelerate keeps the bound method on the instance
        if getattr(vars(module).get(name), "__func__", None) is previous:
            vars(module)[name] = MethodType(kind.forward, module)


def disable_fast_paths(model: nn.Module) -> None:
    """PyTorch's encoder has fused paths that take its layers' weights and never call them."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoderLayer):
            module.activation_relu_or_gelu = 0
        elif isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False
