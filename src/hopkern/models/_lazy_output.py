"""A model's result, which notes who takes its lazy logits."""

import functools
from typing import Any

from hopkern.blocks.lazy_logits import LazyLogits


def with_lazy_logits(output: Any) -> Any:
    """Whoever asks `output` for `logits` by name or place reads them. Walking it does not."""
    stock: type = type(output)
    output.__class__ = _claiming(stock)
    return output


@functools.cache
def _claiming(stock: Any) -> type:
    class Output(stock):  # type: ignore[misc]
        def __post_init__(self) -> None:
            super().__post_init__()
            _claim(vars(self).get("logits"), False)

        def __getattribute__(self, name: str) -> Any:
            value = super().__getattribute__(name)
            return _claim(value) if name == "logits" else value

        def __getitem__(self, key: Any) -> Any:
            if isinstance(key, str):
                return _claim(super().__getitem__(key))
            found = tuple(self.values())[key]
            return tuple(map(_claim, found)) if isinstance(key, slice) else _claim(found)

        def get(self, key: str, default: Any = None) -> Any:
            return _claim(super().get(key, default))

        def __reduce__(self) -> Any:
            return stock, *super().__reduce__()[1:]

    return type(stock)(stock.__name__, (Output,), {"__module__": __name__})  # type: ignore[no-any-return]


def _claim(value: Any, is_claimed: bool = True) -> Any:
    if isinstance(value, LazyLogits):
        value.is_claimed = is_claimed
    return value
