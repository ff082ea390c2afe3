"""The `quantization_config` of a model with FP8 layers, DyT or Derf.

It is transformers' "fp8" one with one more entry, "hopkern", by which `loading` knows it.
transformers skips a `quant_method` that it does not know, and would then take FP8 codes for weights
and DyT for LayerNorm, so we cannot have our own.
"""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from torch import nn

from hopkern.nn import FP8Linear
from hopkern.nn._restore import is_converted

FORMAT = 1
# transformers refuses an activation scheme that it does not know, and prints it.
NEEDS_HOPKERN = "'import hopkern before loading this model'"


class Description(dict[str, Any]):
    """A `quantization_config`. transformers reads it as a dict, and PEFT calls `to_dict`."""

    def to_dict(self) -> dict[str, Any]:
        return dict(self)


def count_converted(model: nn.Module) -> dict[str, int]:
    kinds = (type(m) for m in model.modules() if is_converted(m))
    return dict(Counter("FP8Linear" if issubclass(k, FP8Linear) else k.__name__ for k in kinds))


def describe(model: Any, description: dict[str, Any] | None) -> None:
    """Marks the parts' configs too: a part, such as a text tower, can be loaded by itself."""
    for config in _configs(model.config):
        if description is not None:
            config.quantization_config = Description(description)
            description = {**description, "modules_to_not_convert": []}
        elif _is_ours(getattr(config, "quantization_config", None)):
            del config.quantization_config


def _is_ours(description: Any) -> bool:
    return isinstance(description, dict) and "hopkern" in description


def _configs(config: Any) -> Iterator[Any]:
    yield config
    for part in list(vars(config).values()):
        if getattr(part, "model_type", None):
            yield from _configs(part)
