"""How much of a model's weights is in FP8, and a warning if its experts are not."""

import warnings
from collections.abc import Collection
from typing import Any

from torch import nn

from hopkern._runtime.backend import FallbackWarning
from hopkern.nn._fp8_linear import FP8Linear

# Nobody takes these for linear layers.
_OTHER_KINDS = (nn.Linear, nn.Embedding, nn.modules.conv._ConvNd, nn.MultiheadAttention)


def matrices(module: nn.Module) -> list[nn.Parameter]:
    return [
        x
        for name, x in module.named_parameters(recurse=False)
        if not nn.parameter.is_lazy(x) and x.dim() > 1 and "_scale" not in name
    ]


def report_share(model: nn.Module, converted: Collection[nn.Module]) -> float:
    """The part of the matrices' elements that is in `FP8Linear`s, once `converted` are such."""
    modules: dict[str, Any] = dict(model.named_modules())
    ours = {x for x in modules.values() if isinstance(x, FP8Linear) or x in converted}
    in_fp8 = sum(layer.in_features * layer.out_features for layer in ours)
    others = {name: matrices(x) for name, x in modules.items() if x not in ours}
    total = in_fp8 + sum({id(x): x.numel() for each in others.values() for x in each}.values())
    share: float = in_fp8 / max(total, 1)

    sizes = {
        name: sum(x.numel() for x in each)
        for name, each in others.items()
        if each and not isinstance(modules[name], _OTHER_KINDS)
    }
    if sum(sizes.values()) > in_fp8 or any("experts" in name for name in sizes):
        name = max(sizes, key=sizes.__getitem__)
        warnings.warn(
            f"{share:.1%} of the weights are on hopkern's FP8 kernels. "
            f"{sum(sizes.values()) / total:.1%} are in modules that are not an nn.Linear, and stay "
            f"as they are, such as {name or 'the model'} ({type(modules[name]).__name__})",
            FallbackWarning,
            stacklevel=3,
        )
    return share
