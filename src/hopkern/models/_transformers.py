"""`attn_implementation="hopkern"`, and what the patches of transformers' models share."""

import sys
import warnings
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from hopkern.ops.attention import varlen_attention
from hopkern.ops.attention.like_pytorch import attend

_REGISTRY_MODULE = "transformers.modeling_utils"


def wants_weights(module: Any, kwargs: dict[str, Any]) -> bool:
    """Whether someone may read the attention weights, which only "eager" gives.

    `output_attentions` collects them through hooks, and does not reach every model's layers.
    """
    is_watched = bool(module._forward_hooks or kwargs.get("output_attentions"))
    return is_watched and module.config._attn_implementation == "eager"


def attend_projected(
    projected: tuple[Tensor, ...], head_size: int, scale: float, mask: Tensor | None, dropout: float
) -> Tensor:
    """Attention from `[B, T, H * D]` queries, keys and values, to that shape."""
    q, k, v = (x.view(*x.shape[:2], x.shape[2] // head_size, head_size) for x in projected)
    return attend(q, k, v, mask, dropout, scale=scale).flatten(2)


def attention_forward(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """From `[B, H, T, D]` to `[B, T, H, D]`. The masks are those made for "sdpa"."""
    if kwargs.get("output_attentions"):
        message = 'hopkern has no attention weights to return: use attn_implementation="eager"'
        warnings.warn(message, stacklevel=2)
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    mask, queries = attention_mask, q.shape[1]
    is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    options: dict[str, Any] = {"scale": scaling, "softcap": softcap or None, "causal": False}
    options["sinks"] = None if s_aux is None else s_aux.float()
    if is_causal and mask is None and queries > 1:  # A mask holds the causal part too.
        options["causal"] = True
        # Here more keys than queries means a static cache's first call: the rest is unused.
        k, v = k[:, :queries], v[:, :queries]

    offsets = kwargs.get("cu_seq_lens_q"), kwargs.get("cu_seq_lens_k")
    if mask is None and offsets[0] is not None and offsets[1] is not None:
        if dropout != 0 or position_bias is not None:
            raise ValueError("cu_seq_lens_q must come with position_ids for dropout or a bias")
        q, k, v = q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1)
        out = varlen_attention(q, k, v, offsets[0], offsets[1], **options)
        return out.unflatten(0, (query.shape[0], queries)), None
    if position_bias is not None:
        mask = _with_bias(mask, position_bias[..., : k.shape[1]])
    return attend(q, k, v, mask, dropout, **options), None


def _with_bias(mask: Tensor | None, bias: Tensor) -> Tensor:
    if mask is None:
        return bias
    return bias + mask if mask.is_floating_point() else bias.where(mask, -torch.inf)


def register_on_import() -> None:
    """Registers the implementation once transformers is loaded, since loading it takes seconds."""
    if _REGISTRY_MODULE in sys.modules:
        _register(sys.modules[_REGISTRY_MODULE])
    else:
        sys.meta_path.insert(0, _Watcher())


def _register(modeling_utils: ModuleType) -> None:
    # Versions that lack either registry must still import. They then refuse the name.
    with suppress(ImportError, AttributeError):
        masking = import_module("transformers.masking_utils")
        masking.AttentionMaskInterface.register("hopkern", masking.sdpa_mask)
        modeling_utils.AttentionInterface.register("hopkern", attention_forward)


class _Watcher(MetaPathFinder):
    """Leaves every import as it is, and calls `_register` after one of them."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == _REGISTRY_MODULE else None
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_register(module: ModuleType) -> None:
            execute(module)
            _register(module)

        spec.loader.exec_module = execute_and_register  # type: ignore[method-assign]
        return spec
