"""`patch` and `unpatch`: run another library's model on hopkern's kernels."""

import importlib
import sys
from collections import Counter
from dataclasses import dataclass

from torch import nn

from hopkern.models import _replacement
from hopkern.models._replacement import Replacement

__all__ = ["PatchReport", "patch", "unpatch"]

# The package that defines a family's modules -> our file for it, which lists `REPLACEMENTS`.
# A file is imported only when a model needs it, since it may import that package.
_FAMILIES = {
    "transformers.models.dinov2.": "_dinov2",
    "transformers.models.vit.": "_vit",
    "transformers.models.qwen3_5.": "_qwen3_5",
    "timm.layers.attention": "_timm",
    "depth_anything_3.model.dinov2.": "_depth_anything",
}
_SUPPORTED = (
    "transformers' DINOv2, ViT and Qwen3.5, timm's vision transformers and Depth Anything 3"
)


@dataclass(frozen=True)
class PatchReport:
    """What `patch` or `unpatch` changed: each module's name in the model, and its change."""

    changes: dict[str, str]

    def __str__(self) -> str:
        counts = Counter(self.changes.values()).items()
        lines = [f"{change}: {count} module{'s' * (count != 1)}" for change, count in counts]
        return "\n".join(lines) or "nothing changed"


def patch(model: nn.Module) -> PatchReport:
    """Make `model`, and no other instance of its class, run on hopkern's operators.

    Parameters and state-dict keys do not change. Patching twice changes nothing more.

    Raises:
        ValueError: the model has no module that hopkern knows.
        RuntimeError: its code is not what hopkern was written for. The model is left as it was.
    """
    plan: list[tuple[str, nn.Module, type[Replacement]]] = []
    patched_before = False
    for name, module in _named_modules(model):
        if isinstance(module, Replacement):
            patched_before = True
        elif replacement := _find_replacement(module):
            _check_fit(name, module, replacement)
            plan.append((name, module, replacement))
    if not plan and not patched_before:
        raise ValueError(
            f"model must contain one of {_SUPPORTED}, but {type(model).__name__} has no module "
            "that hopkern can patch"
        )
    for _, module, replacement in plan:
        _replacement.apply(module, replacement)
    return PatchReport({name: replacement.change for name, _, replacement in plan})


def unpatch(model: nn.Module) -> PatchReport:
    """Undo `patch`. A model that is not patched is left as it is."""
    patched = {name: m for name, m in _named_modules(model) if isinstance(m, Replacement)}
    for name, module in patched.items():
        if not _replacement.can_revert(module):
            raise RuntimeError(
                f"cannot unpatch {name or 'the model'}: it became a {type(module).__name__} "
                "after it was patched"
            )
    report = PatchReport({name: module.change for name, module in patched.items()})
    for module in patched.values():
        _replacement.revert(module)
    return report


def _named_modules(model: nn.Module) -> list[tuple[str, nn.Module]]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    return list(model.named_modules())


def _find_replacement(module: nn.Module) -> type[Replacement] | None:
    owner = _replacement.forward_owner(module)
    for package, file in _FAMILIES.items():
        if owner.__module__.startswith(package):
            try:
                family = importlib.import_module(f"{__name__}.{file}")
            except ImportError as error:
                raise _version_error(owner, str(error)) from error
            return next((r for r in family.REPLACEMENTS if r.replaces == owner.__name__), None)
    return None


def _check_fit(name: str, module: nn.Module, replacement: type[Replacement]) -> None:
    if _replacement.is_overridden(module):
        raise RuntimeError(
            f"cannot patch {name or 'the model'}: other code has already replaced its forward pass"
        )
    if reason := _replacement.misfit(module, replacement):
        raise _version_error(_replacement.forward_owner(module), reason)


def _version_error(stock: type, reason: str) -> RuntimeError:
    library = stock.__module__.partition(".")[0]
    version = getattr(sys.modules.get(library), "__version__", "as installed")
    return RuntimeError(f"cannot patch {stock.__name__} of {library} {version}: {reason}")
