"""What a model class's code does about attention, read from its source before any of it runs.

The survey follows names from the class's methods to the modules and functions that they use, so it
holds for remote code, and for one model among several in a file.
"""

import ast
import inspect
import re
import sys
from collections import ChainMap
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache
from types import ModuleType
from typing import Any

from torch import nn
from torch.compiler import assume_constant_result

Nodes = list[ast.AST]  # All of a function's.

_TOWARDS_ATTENTION = (
    r"(self_)?(attn|attention)|attention_interface|(decoder_)?layer(_module)?|block|model"
)
_BUILDERS = {"from_config", "_from_config", "from_pretrained", "load_backbone"}


@dataclass
class Survey:
    """Of a class's own code. That of the models inside it, its `parts`, is surveyed apart."""

    parts: set[type] = field(default_factory=set)
    builds_parts: bool = False  # Whether it has more, whose classes its configuration names.
    calls_interface: bool = False
    is_sparse: bool = False  # Whether an indexer chooses the keys for such a call.
    is_decoder: bool = False  # Whether it has transformers make a causal mask.
    drops_keywords: bool = False  # Whether a mask goes on towards attention without `**kwargs`.
    keywords: set[str] = field(default_factory=set)  # That those calls name.
    eager_functions: set[Callable[..., Any]] = field(default_factory=set)
    branches: set[str] = field(default_factory=set)  # Where only built-in implementations have one.


@cache
def survey(model_class: type, with_children: bool = True) -> Survey:
    """`with_children`, of the modules that the class may build too."""
    from transformers import AttentionInterface, PreTrainedModel

    found, seen, waiting = Survey(), {model_class}, list(_methods(model_class))
    while waiting:
        function = waiting.pop()
        tree, used = _parse(function), _used(function)
        found.builds_parts |= any(_last_name(node) in _BUILDERS for node in tree)
        found.is_decoder |= any(_last_name(node).endswith("causal_mask") for node in tree)
        found.drops_keywords |= any(map(_drops_keywords, tree))
        if any(isinstance(each, AttentionInterface) for each in used):
            found.calls_interface = True
            found.is_sparse |= any(_last_name(node) == "indexer" for node in tree)
            found.keywords |= _interface_keywords(tree)
            found.eager_functions |= {x for x in used if "eager" in getattr(x, "__name__", "")}
        if {"eager", "sdpa"} <= _names_tested(tree) or any(map(_is_closed_table, used)):
            found.branches.add(function.__qualname__)
        for each in used + [x for table in used if type(table) is dict for x in table.values()]:
            if not _is_models_own(each) or each in seen:
                continue
            seen.add(each)
            if inspect.isfunction(each):  # Another library's would lead to all of that library.
                waiting += [each] if _package(each) in (_package(function), "transformers") else []
            elif not issubclass(each, PreTrainedModel):
                waiting += _methods(each) if with_children else []
            elif not issubclass(model_class, each):
                found.parts.add(each)
    return found


def claims_fused_attention(model_class: type) -> bool:
    """Whether it says that its attention is what the keywords of the call describe."""
    flags = ("_supports_sdpa", "_supports_flash_attn", "_supports_flex_attn")
    return any(getattr(model_class, flag, False) for flag in flags)


@assume_constant_result  # type: ignore[untyped-decorator]
def uses_our_masks(layer_class: type) -> bool:
    """Whether the models in this layer's file have transformers make their masks."""
    names = _names_beside(layer_class)
    return "create_causal_mask" in names or "create_bidirectional_mask" in names


@assume_constant_result  # type: ignore[untyped-decorator]
def heeds_is_causal(layer_class: type) -> bool:
    """Where only "eager" runs a layer, nothing reads its `is_causal`, which may be wrong."""
    classes = (x for x in _names_beside(layer_class).values() if isinstance(x, type))
    return not uses_our_masks(layer_class) or any(map(claims_fused_attention, classes))


def _names_beside(layer_class: type) -> dict[str, Any]:
    """The globals of its file. Patches and FSDP give a layer a subclass elsewhere."""
    owners = [x for x in layer_class.__mro__ if _is_models_own(x) and x.__module__ in sys.modules]
    return vars(sys.modules[owners[0].__module__]) if owners else {}


def _is_models_own(x: Any) -> bool:
    if not (inspect.isfunction(x) or (inspect.isclass(x) and issubclass(x, nn.Module))):
        return False
    if _package(x) == "transformers":
        return x.__module__.startswith("transformers.models.")
    return _package(x) not in ("torch", "hopkern")


def _package(x: Any) -> str:
    return str(x.__module__).partition(".")[0]


def _methods(cls: type) -> Iterator[Any]:
    for base in filter(_is_models_own, cls.__mro__):
        for name, member in vars(base).items():
            member = getattr(member, "__func__", member)
            # A family's `_init_weights` names every one of its classes.
            if inspect.isfunction(member) and name != "_init_weights":
                yield member


@cache
def _parse(function: Callable[..., Any]) -> Nodes:
    try:
        source = inspect.getsource(function)
    except OSError:
        source = ""
    # Unlike removing the indent, this survives strings that run over several lines.
    return list(ast.walk(ast.parse("if True:\n" + source if source[:1].isspace() else source)))


@cache
def _used(function: Callable[..., Any]) -> list[Any]:
    """The objects outside the function that it names."""
    inner = inspect.unwrap(function)
    if not inspect.isfunction(inner):
        return []
    scope = ChainMap(dict(inspect.getclosurevars(inner).nonlocals), inner.__globals__)

    def resolve(node: ast.AST) -> Any:
        if isinstance(node, ast.Attribute) and isinstance(owner := resolve(node.value), ModuleType):
            return vars(owner).get(node.attr)
        return scope.get(node.id) if isinstance(node, ast.Name) else None

    return [x for x in map(resolve, _parse(function)) if x is not None]


def _last_name(node: ast.AST) -> str:
    return str(getattr(node, "attr", getattr(node, "id", "")))


def _interface_keywords(tree: Nodes) -> set[str]:
    """Of the calls of whatever is looked up by the implementation's name."""

    def is_lookup(node: ast.AST) -> bool:
        keys = node.args if isinstance(node, ast.Call) else [getattr(node, "slice", node)]
        is_named = any("attn_implementation" in _last_name(key) for key in keys if key is not node)
        return is_named or _last_name(node) in ("get_interface", "ALL_ATTENTION_FUNCTIONS")

    names = set()
    for node in tree:
        if isinstance(node, ast.Assign | ast.AnnAssign) and any(map(is_lookup, ast.walk(node))):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            names |= {_last_name(target) for target in targets} - {""}
    calls = [x for x in tree if isinstance(x, ast.Call)]
    calls = [x for x in calls if _last_name(x.func) in names or is_lookup(x.func)]
    return {keyword.arg for call in calls for keyword in call.keywords if keyword.arg}


def _names_tested(tree: Nodes) -> set[object]:
    """The implementations that have a branch. `!=` is left out: it sends us down the other one."""
    tests = [x for x in tree if isinstance(x, ast.Compare)]
    tests = [x for x in tests if "attn_implementation" in _last_name(x.left)]
    tests = [x for x in tests if not isinstance(x.ops[0], ast.NotEq)]
    names = {y.value for x in tests for y in ast.walk(x) if isinstance(y, ast.Constant)}
    return set() if "hopkern" in names else set(names)


def _drops_keywords(node: ast.AST) -> bool:
    if not isinstance(node, ast.Call) or not re.fullmatch(
        _TOWARDS_ATTENTION, _last_name(node.func)
    ):
        return False
    arguments = [*node.args, *(keyword.value for keyword in node.keywords)]
    has_mask = any("mask" in _last_name(y) for x in arguments for y in ast.walk(x))
    return has_mask and all(keyword.arg for keyword in node.keywords)


def _is_closed_table(x: Any) -> bool:
    return type(x) is dict and "eager" in x and "hopkern" not in x
