"""A row's parameters, and their spelling on the command line: `tokens=256/529,heads=12,causal`."""

from __future__ import annotations

import dataclasses
import itertools
import re
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

from hopkern.bench.case import Case, Inputs
from hopkern.bench.results import BenchError

DType = Literal["bf16", "fp16", "fp32"]


class Span(NamedTuple):
    """Lengths drawn evenly from `low` to `high`, inclusive."""

    low: int
    high: int

    def __str__(self) -> str:
        return str(self.high) if self.low == self.high else f"{self.low}-{self.high}"


@dataclass(frozen=True, kw_only=True)
class Shape:
    """The base of every workload's shapes. A number may be 0 only where its default is."""

    kind: ClassVar[str] = ""  # the word that picks this class, if it is not the workload's first
    providers: ClassVar[tuple[str, ...]]
    always_shown: ClassVar[tuple[str, ...]] = ()  # fields spelled out even at their default

    dtype: DType = "bf16"

    def build(self, inputs: Inputs) -> Case:
        raise NotImplementedError

    def rehearsals(self) -> Sequence[Rehearsal]:
        """The peers' compilation that this row needs."""
        return ()

    def __str__(self) -> str:
        words = [self.kind] if self.kind else []
        first, *rest = dataclasses.fields(self)
        for field in (*rest, first):
            value = getattr(self, field.name)
            if value is True:
                words.append(field.name)
            elif value != field.default or field.name in (*self.always_shown, "dtype"):
                words.append(f"{field.name}={value}")
        return " ".join(words)


class Rehearsal(NamedTuple):
    """One call of a peer that fills its compiler's disk cache."""

    shape: Shape
    provider: str


Sections = Mapping[str, Sequence[Shape]]


@dataclass(frozen=True)
class Workload:
    name: str
    kinds: tuple[type[Shape], ...]
    rows: Callable[[bool, bool], Sections]  # (full, on a GPU)


def require(holds: bool, message: str) -> None:
    if not holds:
        raise BenchError(message)


def parse(text: str, kinds: Sequence[type[Shape]], defaults: Mapping[str, Any]) -> list[Shape]:
    """The shapes that `text` names: one for each combination of its `a/b` alternatives."""
    words = re.sub(r"\s*([=/])\s*", r"\1", text).replace(",", " ").split()
    kind = next((kind for kind in kinds if kind.kind in words), kinds[0])
    hints = typing.get_type_hints(kind)
    fields = {field.name: field for field in dataclasses.fields(kind)}
    try:
        choices: dict[str, list[Any]] = {}
        for word in words:
            if word == kind.kind:
                continue
            name, _, values = word.partition("=")
            known = [*fields, *(other.kind for other in kinds if other.kind)]
            require(name in fields, f"unknown name {name!r}. Known: {', '.join(known)}")
            require(name not in choices, f"{name} is given twice")
            choices[name] = [_value(fields[name], hints[name], v) for v in values.split("/")]
        for name, field in fields.items():
            require(name in choices or field.default is not dataclasses.MISSING, f"give {name}=")
        return [
            kind(**{**defaults, **dict(zip(choices, values, strict=True))})
            for values in itertools.product(*choices.values())
        ]
    except BenchError as error:
        raise BenchError(f"--shape {text!r}: {error}") from None


def _value(field: dataclasses.Field[Any], kind: Any, text: str) -> Any:
    options: Mapping[str, Any] | None = None
    if kind is bool:
        text, options = text or "yes", {"yes": True, "no": False}
    elif typing.get_origin(kind) is Literal:
        options = {option: option for option in typing.get_args(kind)}
    if options is not None:
        require(text in options, f"{field.name} must be {' or '.join(options)}, but is {text!r}")
        return options[text]

    least = 0 if field.default in (0, Span(0, 0)) else 1
    parts = text.split("-") if kind is Span else [text]
    numbers = [int(part) for part in parts if part.isdecimal() and len(part) < 13]
    what = f"a whole number from {least}" + (", or a range low-high" if kind is Span else "")
    valid = len(numbers) == len(parts) <= 2 and least <= numbers[0] <= numbers[-1]
    require(valid, f"{field.name} must be {what}, but is {text!r}")
    return Span(numbers[0], numbers[-1]) if kind is Span else numbers[0]
