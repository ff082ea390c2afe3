"""An operator's arguments are one named tuple, whose fields may be named tuples too.

Autograd and `torch.library` want them flat.
"""

from collections.abc import Iterator, Sequence
from types import NoneType, UnionType
from typing import Any, NamedTuple, get_args, get_type_hints

import torch
from torch import Tensor

_SCHEMA_TYPES = {
    Tensor: "Tensor",
    float: "float",
    int: "SymInt",
    bool: "bool",
    str: "str",
    torch.dtype: "ScalarType",
}


class Field(NamedTuple):
    name: str  # with those of the records around it, as in `cache_k`
    kind: type
    is_optional: bool


class Layout:
    """How one type of record lies flat. A record that is None lies as Nones."""

    def __init__(self, record: Any, prefix: str = "", is_optional: bool = False) -> None:
        self._record, self._is_optional = record, is_optional
        self._inner: list[Layout | None] = []
        self._own_tensors: list[tuple[int, str]] = []
        self.fields: list[Field] = []
        for i, (name, hint) in enumerate(get_type_hints(record).items()):
            kinds = get_args(hint) if isinstance(hint, UnionType) else (hint,)
            field = Field(prefix + name, kinds[0], is_optional or NoneType in kinds)
            is_record = issubclass(field.kind, tuple)
            inner = Layout(field.kind, f"{field.name}_", field.is_optional) if is_record else None
            self._inner.append(inner)
            self._own_tensors += [(i, field.name)] * (field.kind is Tensor)
            self.fields += [field] if inner is None else inner.fields
        self._is_flat = not any(self._inner)
        self.names = [field.name for field in self.fields]
        self.tensor_places = [i for i, field in enumerate(self.fields) if field.kind is Tensor]
        self._nested = [(i, inner) for i, inner in enumerate(self._inner) if inner is not None]

    def flatten(self, record: Any) -> Sequence[Any]:
        if record is None:
            return [None] * len(self.fields)
        if self._is_flat:
            return record  # type: ignore[no-any-return]
        flat: list[Any] = []
        for inner, value in zip(self._inner, record, strict=True):
            flat += [value] if inner is None else [*inner.flatten(value)]
        return flat

    def unflatten(self, flat: Sequence[Any]) -> Any:
        return self._record._make(flat) if self._is_flat else self._take(iter(flat))

    def _take(self, flat: Iterator[Any]) -> Any:
        values = [next(flat) if inner is None else inner._take(flat) for inner in self._inner]
        is_absent = self._is_optional and all(value is None for value in values)
        return None if is_absent else self._record(*values)

    def strip(self, record: Any, tensors: dict[str, Tensor]) -> list[Any]:
        """Moves its tensors to `tensors`, and returns the rest. It skips records that are None."""
        rest = [*record]
        for i, name in self._own_tensors:
            if rest[i] is not None:
                tensors[name], rest[i] = rest[i], None
        for i, inner in self._nested:
            if rest[i] is not None:
                rest[i] = inner.strip(rest[i], tensors)
        return rest

    def restore(self, rest: list[Any], tensors: dict[str, Tensor]) -> Any:
        values = rest.copy()
        for i, name in self._own_tensors:
            values[i] = tensors.get(name)
        for i, inner in self._nested:
            if values[i] is not None:
                values[i] = inner.restore(values[i], tensors)
        return self._record._make(values)

    def tensors(self, flat: Sequence[Any]) -> list[Tensor]:
        """Those that are given. Anything else in a tensor's place is a TypeError."""
        for i in self.tensor_places:
            value, field = flat[i], self.fields[i]
            if not isinstance(value, Tensor) and not (value is None and field.is_optional):
                raise TypeError(f"{field.name} must be a tensor, got {type(value).__name__}")
        return [flat[i] for i in self.tensor_places if flat[i] is not None]

    def schema(self, mutated: Sequence[str]) -> str:
        """The arguments of a `torch.library` operator."""
        return ", ".join(
            f"{_SCHEMA_TYPES[kind]}{f'(a{i}!)' * (name in mutated)}{'?' * is_optional} {name}"
            for i, (name, kind, is_optional) in enumerate(self.fields)
        )
