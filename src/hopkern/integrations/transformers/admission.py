"""Refuses `attn_implementation="hopkern"` for a model that it would not serve exactly.

transformers accepts any registered name for any model, and has no hook to object. So two methods of
`PreTrainedModel` are wrapped: `get_correct_attn_implementation`, which a model calls before it
builds its layers, and `set_attn_implementation`, which skips that call for some models.
"""

import inspect
from collections.abc import Callable, Iterator
from functools import wraps
from types import SimpleNamespace
from typing import Any

import torch

from hopkern.integrations.transformers.attention import attention_forward
from hopkern.integrations.transformers.survey import survey

_NAME = "hopkern"
_KEYWORDS = {
    *inspect.signature(attention_forward).parameters,
    *("sliding_window", "position_ids", "cu_seq_lens_q", "cu_seq_lens_k", "output_attentions"),
    *("max_length_q", "max_length_k", "deterministic", "use_cache", "cache_position"),  # hints
}
# By each of these, a class says that its attention is what its keywords describe.
_CLAIMS = ("_supports_sdpa", "_supports_flash_attn", "_supports_flex_attn")


def register() -> None:
    from transformers import PreTrainedModel

    get_stock = PreTrainedModel.get_correct_attn_implementation
    set_stock = PreTrainedModel.set_attn_implementation

    @wraps(get_stock)
    def get_correct(self: Any, requested_attention: Any, is_init_check: bool = False) -> Any:
        if requested_attention == _NAME and is_init_check:
            _check(self, must_call=not _is_part_of_another())
        return get_stock(self, requested_attention, is_init_check)

    @wraps(set_stock)
    def set_implementation(self: Any, attn_implementation: Any, *args: Any, **kwargs: Any) -> None:
        models = [x for x in self.modules() if isinstance(x, PreTrainedModel)]
        _check_request(self, attn_implementation, models)
        set_stock(self, attn_implementation, *args, **kwargs)

    PreTrainedModel.get_correct_attn_implementation = get_correct  # type: ignore[method-assign]
    PreTrainedModel.set_attn_implementation = set_implementation  # type: ignore[method-assign]


def _check(model: Any, must_call: bool, is_built: bool = False) -> None:
    """A part of a model, such as a convolutional backbone, need not call us if another does."""
    reason = _obstacle(type(model))
    if reason is None and must_call and not _calls_us(type(model), model.config):
        reason = "its code never calls transformers' attention interface"
    is_switched = is_built and model.config._attn_implementation != _NAME
    if reason is None and must_call and is_switched and not model._can_set_attn_implementation():
        reason = "transformers cannot switch it once it is built, so name it in from_pretrained"
    if reason is not None:
        instead = "sdpa" if model._supports_sdpa else "eager"
        raise ValueError(
            f'{type(model).__name__} cannot use attn_implementation="hopkern": {reason}. Use '
            f'"{instead}" for it. A model of several parts takes a dict, such as '
            '{"text_config": "hopkern"}'
        )


def _check_request(model: Any, request: Any, models: list[Any]) -> None:
    """Before anything changes. `models` are `model` and those inside it."""
    named = [id(config) for config in _named_configs(model.config, request)]
    chosen = [x for x in models if request == _NAME or id(x.config) in named]
    parts: set[int] = set()
    for each in chosen:  # Outermost first.
        _check(each, must_call=id(each) not in parts, is_built=True)
        parts |= {id(x) for x in each.modules()}


def _named_configs(config: Any, request: Any) -> Iterator[Any]:
    if (request.get("") if isinstance(request, dict) else request) == _NAME:
        yield config
    for key, part in _sub_configs(config).items():
        yield from _named_configs(part, request.get(key) if isinstance(request, dict) else request)


def _sub_configs(config: Any) -> dict[str, Any]:
    parts = {key: getattr(config, key, None) for key in config.sub_configs}
    return {key: part for key, part in parts.items() if part is not None}


def _is_part_of_another() -> bool:
    """Whether a model that has been checked is building this one. Only the stack knows."""
    from transformers import PreTrainedModel

    frame, builders = inspect.currentframe(), set()
    while frame is not None:
        owner = frame.f_locals.get("self") if frame.f_code.co_name == "__init__" else None
        if isinstance(owner, PreTrainedModel) and hasattr(owner, "config"):
            builders |= {id(owner)} if owner.config._attn_implementation == _NAME else set()
        frame = frame.f_back
    return len(builders) > 1


def _calls_us(model_class: type, config: Any, seen: frozenset[type] = frozenset()) -> bool:
    from transformers import MODEL_MAPPING

    found, seen = survey(model_class), seen | {model_class}
    if found.calls_interface or any(_calls_us(x, config, seen) for x in found.parts - seen):
        return True
    for part in _sub_configs(config).values() if found.builds_parts else ():
        known = MODEL_MAPPING.get(type(part), None)
        if not isinstance(known, type) or _calls_us(known, part):
            return True
    return False


def _obstacle(model_class: type) -> str | None:
    found = survey(model_class)
    if found.branches:
        return f"{min(found.branches)} works only with transformers' own implementations"
    if unknown := found.keywords - _KEYWORDS:
        return f"its attention takes `{min(unknown)}`, and hopkern's does not"
    if not any(getattr(model_class, claim, False) for claim in _CLAIMS):
        for function in found.eager_functions:
            if not _is_plain_attention(function):
                return f"its {function.__name__} is not plain softmax attention"
    return None


def _is_plain_attention(eager: Callable[..., Any]) -> bool:
    """By what it computes on a tiny input. It fails if it reads anything else from its layer."""
    numbers = torch.arange(3 * 2 * 5 * 4, device="cpu", dtype=torch.float32).square().sin() * 3
    q, k, v = numbers.view(3, 1, 2, 5, 4)
    mask = numbers[:25].view(1, 1, 5, 5)
    layer = SimpleNamespace(training=False, num_key_value_groups=1)
    with torch.autocast("cpu", enabled=False):
        expected = ((q @ k.mT * 0.75 + mask).softmax(-1) @ v).transpose(1, 2)
        try:
            found = eager(layer, q, k, v, mask, scaling=0.75, dropout=0.0)[0]
        except (AttributeError, TypeError, KeyError, RuntimeError):
            return False
    return found.shape == expected.shape and torch.allclose(found, expected, atol=1e-4)
