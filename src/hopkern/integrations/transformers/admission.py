"""Refuses `attn_implementation="hopkern"` for a model that it would not serve exactly.

transformers accepts any registered name for any model, and has no hook to object. So three methods
of `PreTrainedModel` are wrapped: `get_correct_attn_implementation`, which a model calls before it
builds its layers; `post_init`, when it is known which layers those are; and
`set_attn_implementation`, which for some models calls neither.
"""

import inspect
from collections.abc import Callable, Iterator
from functools import wraps
from types import SimpleNamespace
from typing import Any

import torch

from hopkern.integrations.transformers import relay
from hopkern.integrations.transformers.attention import attention_forward
from hopkern.integrations.transformers.masks import is_text
from hopkern.integrations.transformers.survey import claims_fused_attention, survey

_NAME = "hopkern"
_KEYWORDS = {
    *inspect.signature(attention_forward).parameters,
    *("sliding_window", "position_ids", "cu_seq_lens_q", "cu_seq_lens_k", "output_attentions"),
    *("max_length_q", "max_length_k", "deterministic", "use_cache", "cache_position"),  # hints
}
_UNUSED = "none of its layers calls transformers' attention interface"


def register() -> None:
    from transformers import PreTrainedModel

    stock_get = PreTrainedModel.get_correct_attn_implementation
    stock_post_init: Any = PreTrainedModel.post_init
    stock_set = PreTrainedModel.set_attn_implementation

    # A part of a model, such as a convolutional backbone, need not call us if another part does.
    @wraps(stock_get)
    def get_correct(self: Any, requested_attention: Any, is_init_check: bool = False) -> Any:
        if requested_attention == _NAME and is_init_check:
            _refuse(self, _obstacle(type(self)))
            if not _may_call_us(type(self)) and not _is_part_of_another():
                _refuse(self, _UNUSED)
        return stock_get(self, requested_attention, is_init_check)

    @wraps(stock_post_init)
    def post_init(self: Any) -> None:
        is_ours = self.config._attn_implementation == _NAME
        # A base class's constructor may end before a subclass has built the layers.
        if is_ours and not _is_part_of_another(or_a_subclass=True) and not _calls_us(self):
            _refuse(self, _UNUSED)
        stock_post_init(self)
        _prepare(self)

    @wraps(stock_set)
    def set_implementation(self: Any, attn_implementation: Any, *args: Any, **kwargs: Any) -> None:
        models = [x for x in self.modules() if isinstance(x, PreTrainedModel)]
        _check_switch(models, attn_implementation)
        stock_set(self, attn_implementation, *args, **kwargs)
        for model in models:
            _prepare(model)

    PreTrainedModel.get_correct_attn_implementation = get_correct  # type: ignore[method-assign]
    PreTrainedModel.post_init = post_init  # type: ignore[method-assign]
    PreTrainedModel.set_attn_implementation = set_implementation  # type: ignore[method-assign]


def _prepare(model: Any) -> None:
    if model.config._attn_implementation == _NAME:
        model_class: type = type(model)
        found = survey(model_class)
        is_decoder = found.is_decoder or any(survey(part).is_decoder for part in found.parts)
        if is_decoder and found.drops_keywords and is_text(model.config):
            relay.install(model)


def _refuse(model: Any, reason: str | None) -> None:
    if reason is not None:
        instead = "sdpa" if model._supports_sdpa else "eager"
        raise ValueError(
            f'{type(model).__name__} cannot use attn_implementation="hopkern": {reason}. Use '
            f'"{instead}" for it. A model of several parts takes a dict, such as '
            '{"text_config": "hopkern"}'
        )


def _check_switch(models: list[Any], request: Any) -> None:
    """Before anything changes. `models` are a model and those inside it, outermost first."""
    named = [id(config) for config in _named_configs(models[0].config, request)]
    parts: set[int] = set()
    for model in (x for x in models if request == _NAME or id(x.config) in named):
        _refuse(model, _obstacle(type(model)))
        if id(model) in parts or model.config._attn_implementation == _NAME:
            continue
        parts |= {id(x) for x in model.modules()}
        if not _calls_us(model):
            _refuse(model, _UNUSED)
        if not model._can_set_attn_implementation():
            _refuse(model, "transformers can set its attention only as it builds it")


def _named_configs(config: Any, request: Any) -> Iterator[Any]:
    if (request.get("") if isinstance(request, dict) else request) == _NAME:
        yield config
    for key in config.sub_configs:
        if (part := getattr(config, key, None)) is not None:
            yield from _named_configs(
                part, request.get(key) if isinstance(request, dict) else request
            )


def _is_part_of_another(or_a_subclass: bool = False) -> bool:
    """Whether another constructor, of a model on hopkern, is at work. Only the stack knows."""
    from transformers import PreTrainedModel

    frame, builders = inspect.currentframe(), []
    while frame is not None:
        owner: Any = frame.f_locals.get("self") if frame.f_code.co_name == "__init__" else None
        is_model = isinstance(owner, PreTrainedModel) and hasattr(owner, "config")
        if is_model and owner.config._attn_implementation == _NAME:
            builders.append(id(owner))
        frame = frame.f_back
    return len(builders if or_a_subclass else set(builders)) > 1


def _may_call_us(model_class: type, seen: frozenset[type] = frozenset()) -> bool:
    found, seen = survey(model_class), seen | {model_class}
    in_parts = (_may_call_us(part, seen) for part in found.parts - seen)
    return found.calls_interface or found.builds_parts or any(in_parts)


def _calls_us(model: Any) -> bool:
    classes: set[type] = {type(module) for module in model.modules()}
    return any(survey(each, with_children=False).calls_interface for each in classes)


def _obstacle(model_class: type) -> str | None:
    found = survey(model_class)
    if found.branches:
        return f"{min(found.branches)} works only with transformers' own implementations"
    if unknown := found.keywords - _KEYWORDS:
        return f"its attention takes `{min(unknown)}`, and hopkern's does not"
    if found.is_sparse:
        return "its attention is sparse, and chooses keys across packed documents"
    if not claims_fused_attention(model_class):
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
