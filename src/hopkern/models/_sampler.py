"""Reads transformers' logits processors and stopping criteria as the settings of our sampler."""

import math
from typing import Any

import torch
import transformers
from torch import Tensor

from hopkern.blocks.decoding.loop import Decoder, Sampler
from hopkern.models._fusable import require
from hopkern.ops.sample import Settings

# In the order in which they apply, each with the attribute that is a setting of the same name.
_PROCESSORS = {
    transformers.RepetitionPenaltyLogitsProcessor: "penalty",
    transformers.MinLengthLogitsProcessor: None,
    transformers.MinNewTokensLengthLogitsProcessor: None,
    transformers.TemperatureLogitsWarper: "temperature",
    transformers.TopKLogitsWarper: "top_k",
    transformers.TopPLogitsWarper: "top_p",
    transformers.MinPLogitsWarper: "min_p",
}


def read(processors: Any, criteria: Any, config: Any, prompt: Tensor, decoder: Decoder) -> Sampler:
    """Raises UnfusableError unless the sampler does just what they do."""
    kinds = [type(each) for each in processors]
    require(kinds == [kind for kind in _PROCESSORS if kind in kinds], "a processor is not ours")
    max_length, end_tokens = _limits(criteria)
    pad_token = int(config._pad_token_tensor) if end_tokens else 0
    require(0 <= pad_token < len(decoder.embedding), "the pad token has no embedding")

    device, classes = decoder.embedding.device, len(decoder.head.weight.values)
    settings: dict[str, Any] = {"pad_token": pad_token, "min_steps": 0}
    seen = None
    for each in processors:
        is_usual = getattr(each, "filter_value", -math.inf) == -math.inf
        require(is_usual and getattr(each, "min_tokens_to_keep", 1) == 1, "a filter is unusual")
        if name := _PROCESSORS[type(each)]:
            settings[name] = getattr(each, name)
        else:
            require(_listed(each.eos_token_id) == end_tokens, "other tokens are held back")
            settings["min_steps"] = max(settings["min_steps"], _min_length(each) - prompt.shape[1])
        if name == "penalty":  # Versions differ in whether padding counts.
            skipped = torch.as_tensor(0 if (n := each.prompt_ignore_length) is None else n)
            require((skipped <= prompt.shape[1]).all(), "the penalty spares some new tokens")
            seen = each(prompt.to(device), torch.ones(len(prompt), classes, device=device)) != 1
    ends = torch.tensor(end_tokens, device=device) if end_tokens else None
    steps = max(max_length - prompt.shape[1], 1)
    return Sampler(Settings(**settings), steps, bool(config.do_sample), ends, seen)


def _limits(criteria: Any) -> tuple[int, list[int]]:
    """The longest sequence, and the end tokens."""
    lengths = [x.max_length for x in criteria if type(x) is transformers.MaxLengthCriteria]
    ends = [x.eos_token_id for x in criteria if type(x) is transformers.EosTokenCriteria]
    require(lengths and len(lengths) + len(ends) == len(criteria), "a criterion is not ours")
    return min(lengths), [token for each in ends for token in _listed(each)]


def _min_length(processor: Any) -> int:
    if type(processor) is transformers.MinLengthLogitsProcessor:
        return int(processor.min_length)
    return int(processor.prompt_length_to_skip + processor.min_new_tokens)


def _listed(tokens: Tensor) -> list[int]:
    return tokens.flatten().tolist()
