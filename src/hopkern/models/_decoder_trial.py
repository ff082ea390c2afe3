"""A family of transformers' decoders, with the tiny model that tells whether a version fits."""

import inspect
from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from transformers import GenerationConfig

from hopkern.models._family import Family
from hopkern.models._replacement import Replacement
from hopkern.models._transformers import CACHE, tiny_config

_SIZES = {
    "vocab_size": 32,
    "pad_token_id": None,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}
HYBRID: dict[str, Any] = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 16,
}
EXPERTS: dict[str, Any] = {
    "num_experts": 2,
    "num_experts_per_tok": 2,  # With no choice to make, a rounding cannot change it.
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 16,
    "_experts_implementation": "eager",
}
# transformers binds these to fla and causal-conv1d, which need a GPU, if those are installed.
_KERNELS = (
    *("torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule"),
    *("causal_conv1d_fn", "causal_conv1d_update"),
)


def decoder_family(
    causal_lm: Any, config: type, replacements: tuple[type[Replacement], ...], **sizes: Any
) -> Family:
    """`causal_lm` and `config` are the stock classes, and `sizes` make the rest of it tiny."""

    def build(modules: Sequence[Any]) -> nn.Module:
        configs = (getattr(part, "config", None) for each in modules for part in each.modules())
        given = next((each for each in configs if isinstance(each, config)), None)
        model: nn.Module = causal_lm(tiny_config(given or config(), **_SIZES | sizes))
        return model

    return Family(replacements, build, _run, partial(_on_cpu, inspect.getmodule(causal_lm)))


def _on_cpu(stock: Any) -> AbstractContextManager[Any]:
    plain = {name: inspect.unwrap(x) for name, x in vars(stock).items() if name in _KERNELS}
    return mock.patch.dict(vars(stock), plain)


def _run(model: Any) -> list[Tensor]:
    ids, positions = torch.randint(32, (2, 6)), torch.arange(6).expand(2, 6)
    model.training = True  # The loss is fused in training alone. The layers' dropout stays off.
    padded = model(ids, attention_mask=positions > 0, labels=ids.where(positions > 1, -100))
    model.training = False
    outputs = [padded.loss, padded.logits[:, 1:]]
    if isinstance(model, Replacement):  # Packed documents give what they give apart.
        ids, positions = ids.view(1, 12), positions.reshape(1, 12)
    outputs.append(model(ids, position_ids=positions, use_cache=False).logits.view(2, 6, -1))
    return outputs + _generate(model, ids.view(2, 6)) + _loop(model, ids.view(2, 6))


def _loop(model: Any, ids: Tensor) -> list[Tensor]:
    """`generate`'s own, for one step after a padded prompt."""
    if hasattr(model.config, "num_experts"):  # Those keep transformers' loop.
        return []
    mask = (torch.arange(6) >= torch.arange(2)[:, None]).long()
    model.generation_config = GenerationConfig(return_dict_in_generate=True, output_logits=True)
    return [*model.generate(ids, attention_mask=mask, max_new_tokens=2).logits]


@torch.no_grad()
def _generate(model: Any, ids: Tensor) -> list[Tensor]:
    """A prompt, a token, and three of which one is rolled back. Also what the cache then holds."""
    first = model(ids[:, :2], use_cache=True)
    cache = first[CACHE]
    outputs = [first.logits, model(ids[:, 2:3], **{CACHE: cache}).logits]
    is_recurrent = "linear_attention" in (getattr(model.config, "layer_types", None) or ())
    rolls_back = is_recurrent and hasattr(cache, "get_recurrent_states_to_keep")  # from 5.25 on
    if rolls_back:
        cache.activate_past_recording(recurrent_states_to_keep=2)
    outputs.append(model(ids[:, 3:], **{CACHE: cache}).logits)
    if rolls_back:
        cache.crop(-1)
    held = tree_leaves([vars(layer) for layer in cache.layers])
    return outputs + [x for x in held if isinstance(x, Tensor)]
