"""Each token's log-probability, as preference and reinforcement learning need it."""

import math
from typing import Any

from torch import Tensor, nn

# The keyword that asks a patched language model for them. It passes through any wrapper.
TEMPERATURE = "hopkern_log_probs_temperature"


def token_log_probs(
    model: nn.Module,
    input_ids: Tensor,
    labels: Tensor | None = None,
    *,
    temperature: float = 1.0,
    **inputs: Any,
) -> Tensor:
    """fp32 `[batch, tokens - 1]`: log p(labels[:, t + 1] | input_ids[:, : t + 1]), with gradients.

    The logits exist only for 1,024 tokens at a time.

    Args:
        model: A language model that `patch` has changed, inside PEFT, DDP or FSDP2 if you use them.
        input_ids: `[batch, tokens]`.
        labels: The same shape. A label of -100 gives 0, and costs no logits. The default is
            `input_ids`, but for padding and the token that padding would predict.
        temperature: Divides the logits.
        inputs: The model's other arguments, such as `attention_mask`.
    """
    if not isinstance(input_ids, Tensor) or input_ids.ndim != 2:
        got = list(input_ids.shape) if isinstance(input_ids, Tensor) else type(input_ids).__name__
        raise ValueError(f"input_ids must be a tensor [batch, tokens], got {got}")
    if not 0 < temperature < math.inf:
        raise ValueError(f"temperature must be positive and finite, got {temperature}")
    if labels is None:
        labels, mask = input_ids, inputs.get("attention_mask")
        if isinstance(mask, Tensor) and mask.shape == input_ids.shape:
            labels = labels.long().where(mask.bool() & mask.bool().roll(1, 1), -100)
    if labels.shape != input_ids.shape or labels.is_floating_point():
        raise ValueError(
            f"labels must be integers of shape {list(input_ids.shape)}, "
            f"got {labels.dtype} {list(labels.shape)}"
        )
    for name in ("logits_to_keep", "shift_labels", "ignore_index"):
        if name in inputs:
            raise TypeError(f"token_log_probs takes no {name}: label the tokens to skip with -100")
    asked = {TEMPERATURE: temperature, "labels": labels.long(), "return_dict": True}
    result = model(input_ids=input_ids, **{"use_cache": False} | inputs | asked)
    found = getattr(result, "logits", None)
    if found is None or found.ndim != 2 or found.shape[1] < input_ids.shape[1]:
        raise ValueError(
            "model must be a language model that hopkern.patch has given its fused loss, "
            f"got a {type(model).__name__} without one"
        )
    return found[:, -input_ids.shape[1] : -1].float()  # type: ignore[no-any-return]
