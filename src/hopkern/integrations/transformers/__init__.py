"""What hopkern adds to transformers' registries, once transformers is loaded."""

from contextlib import suppress
from importlib import import_module

from hopkern.integrations._watcher import after_import

# Each of these modules has a `register()`, and may import transformers at its top.
_PARTS = (
    "hopkern.integrations.transformers.attention",
    "hopkern.integrations.transformers.admission",
    "hopkern.integrations.transformers.paged",
    "hopkern.integrations.transformers.loading",
    "hopkern.integrations.transformers.saving",
    "hopkern.integrations.transformers.unmarked",
    "hopkern.integrations.transformers.scales",
    "hopkern.integrations.transformers.modelopt",
)


def register_on_import() -> None:
    after_import("transformers.modeling_utils", _register)


def _register() -> None:
    for part in _PARTS:
        # A transformers that lacks a registry must still import. It then refuses our name itself.
        with suppress(ImportError, AttributeError):
            import_module(part).register()
