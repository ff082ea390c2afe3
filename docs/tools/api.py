"""Writes docs/api.md from the docstrings, the command line's help and the C++ headers."""

import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import typer

import hopkern
from hopkern.bench.commands import app

ROOT = Path(__file__).parents[2]
INTRODUCTION = """\
<!-- `make docs` writes this page from the code. -->
# API reference

This is all of the public interface. Anything else may change. The pages on
[attention](attention.md), [the delta rule](delta-rule.md), [linear](linear.md), [DyT](dyt.md),
[models](models.md) and [other libraries](migrating.md) have examples and limits."""


def modules(module: ModuleType) -> Iterator[str]:
    members = [getattr(module, name) for name in module.__all__]
    if entries := [member for member in members if not inspect.ismodule(member)]:
        yield f"## `{module.__name__}`"
    for member in entries:
        yield f"### `{module.__name__}.{member.__name__}`"
        yield from entry(member.__name__, member)
    for member in filter(inspect.ismodule, members):
        if not set(member.__all__) <= set(module.__all__):  # else it only repeats this one
            yield from modules(member)


def entry(name: str, member: Any) -> Iterator[str]:
    if not member.__doc__:
        raise ValueError(f"{name} is public, and has no docstring")
    calls = dict(methods(name, member)) if inspect.isclass(member) else {name: member}
    if calls:
        yield "\n".join(["```text", *(signature(*call) for call in calls.items()), "```"])
    yield from prose(member.__doc__)
    for title, call in calls.items():
        if "." in title and call.__doc__:
            yield from prose(f"`{title.partition('.')[2]}`: {call.__doc__}")


def methods(name: str, kind: type) -> Iterator[tuple[str, Any]]:
    """The constructor, the call and the class methods. The rest are `torch.nn.Module`'s."""
    if hasattr(kind, "forward"):
        yield name, kind.__init__
        yield f"{name}.forward", kind.forward
    for method, value in vars(kind).items():
        if isinstance(value, classmethod) and not method.startswith("_"):
            yield f"{name}.{method}", getattr(kind, method)


def signature(name: str, function: Any) -> str:
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    text = re.sub(r"<class '[\w.]*?(\w+)'>", r"\1", str(inspect.Signature(parameters)))
    text = re.sub(r", (?![a-zA-Z*])", ",\0", text.replace("'", '"'))  # keeps a tuple on one line
    lines = textwrap.fill(name + text, 100, subsequent_indent="    ", break_on_hyphens=False)
    return lines.replace("\0", " ")


def prose(docstring: str) -> Iterator[str]:
    """Markdown for a docstring in Google's style."""
    for paragraph in inspect.cleandoc(docstring).split("\n\n"):
        if paragraph.startswith(" "):  # a formula
            yield paragraph
            continue
        text = re.sub(r"`[^`]*`|(\*)", lambda found: "\\*" if found[1] else found[0], paragraph)
        title, _, body = text.partition(":\n")
        if title in ("Args", "Raises"):
            items = re.sub(r"^(\S.*?): ", r"- `\1`: ", textwrap.dedent(body), flags=re.MULTILINE)
            yield ("Raises:\n\n" if title == "Raises" else "") + items.replace("\n    ", "\n  ")
        elif title == "Returns":
            yield f"Returns: {textwrap.dedent(body)}"
        else:
            yield text


def commands() -> Iterator[str]:
    yield "## The command line"
    yield "[Benchmarking](benchmark.md) has examples, the method and the exit codes."
    for name, command in typer.main.get_command(app).commands.items():
        yield f"### `hopkern {name}`"
        yield command.help
        yield "\n".join(
            f"- `{', '.join(option.opts + option.secondary_opts)}`: {option.help}"
            for option in command.params
        )


def headers() -> Iterator[str]:
    yield "## C++"
    yield "The headers' comments are the reference, and [cpp.md](cpp.md) shows how to link."
    before = r"struct HOPKERN_API|struct|enum class|using|(?:HOPKERN_API|constexpr) \S+"
    rows = ["| Header | Declares |", "|---|---|"]
    for header in sorted(ROOT.glob("include/hopkern/*.h")):
        if names := re.findall(rf"^(?:{before}) (\w+)", header.read_text(), re.MULTILINE):
            link = f"[hopkern/{header.name}](../include/hopkern/{header.name})"
            rows.append(f"| {link} | {', '.join(f'`{name}`' for name in names)} |")
    yield "\n".join(rows)


def page() -> str:
    return "\n\n".join([INTRODUCTION, *modules(hopkern), *commands(), *headers()]) + "\n"


if __name__ == "__main__":
    (ROOT / "docs/api.md").write_text(page(), encoding="utf-8")
