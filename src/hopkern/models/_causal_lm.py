"""The loss of a transformers language model, fused with its last layer."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.loss.loss_utils import ForCausalLMLoss
from transformers.modeling_outputs import CausalLMOutputWithPast

from hopkern.blocks.lazy_logits import LazyLogits, loss_and_logits
from hopkern.models._fusable import (
    Reader,
    UnfusableError,
    is_sharded_linear,
    require,
    require_plain,
    within_hooks,
)
from hopkern.models._replacement import Obstacle, Replacement
from hopkern.models._transformers import cache_in


class OutputWithLazyLogits(CausalLMOutputWithPast):
    """Whoever asks for `logits` by name or place reads them. Walking or rebuilding it does not."""

    def __post_init__(self) -> None:
        super().__post_init__()  # type: ignore[no-untyped-call]
        _claim(vars(self).get("logits"), False)

    def __getattribute__(self, name: str) -> Any:
        value = super().__getattribute__(name)
        return _claim(value) if name == "logits" else value

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str):
            return _claim(super().__getitem__(key))  # type: ignore[no-untyped-call]
        found = tuple(self.values())[key]
        return tuple(map(_claim, found)) if isinstance(key, slice) else _claim(found)

    def get(self, key: str, default: Any = None) -> Any:
        return _claim(super().get(key, default))  # type: ignore[no-untyped-call, unused-ignore]


def _claim(value: Any, is_claimed: bool = True) -> Any:
    if isinstance(value, LazyLogits):
        value.is_claimed = is_claimed
    return value


class FusedLoss(Replacement):
    """In training, gives the loss from a few rows of logits at a time."""

    change = "fused loss"
    needs = ("model", "lm_head", "config", "loss_function")
    is_optional = True  # TRL and Liger put their own chunked loss there.

    def obstacle(self: Any) -> Obstacle | None:
        try:
            self._check_head()
            self._read_head(Reader(self.lm_head.weight, is_preview=True))
        except UnfusableError as error:
            return error.obstacle
        return None

    def forward(self: Any, *args: Any, return_logits: bool = False, **kwargs: Any) -> Any:
        labels = kwargs.get("labels")
        if not (self.training and labels is not None and torch.is_grad_enabled()):
            return super().forward(*args, **kwargs)
        if len(args) <= 3 and kwargs.get("use_cache") is None and cache_in(kwargs) is None:
            kwargs["use_cache"] = False  # A cache that nobody asked for would keep layers unfused.
        if return_logits or len(args) > 5 or not self._fuses(kwargs):
            return super().forward(*args, **kwargs)

        for name in ("labels", "logits_to_keep", "return_dict"):
            kwargs.pop(name, None)
        rest = dict(self.model(*args, **kwargs, return_dict=True))
        hidden, step = rest.pop("last_hidden_state"), partial(self._head_and_loss, labels, kwargs)
        is_sharded = type(self.lm_head) is not nn.Linear
        loss, logits = within_hooks(self.lm_head, step, hidden) if is_sharded else step(hidden)
        return OutputWithLazyLogits(loss=loss, logits=logits, **rest)

    def _fuses(self: Any, kwargs: dict[str, Any]) -> bool:
        as_dict, kept = kwargs.get("return_dict"), kwargs.get("logits_to_keep", 0)
        as_dict = self.config.return_dict if as_dict is None else as_dict
        if torch.compiler.is_compiling() or not as_dict or isinstance(kept, Tensor) or kept != 0:
            return False
        try:
            self._check_head()
        except UnfusableError as error:
            self.fall_back(error.obstacle)
            return False
        return True

    def _check_head(self: Any) -> None:
        require(self.loss_function is ForCausalLMLoss, "the model has its own loss_function")
        if not is_sharded_linear(self.lm_head):
            require_plain(self.lm_head, nn.Linear)

    def _read_head(self: Any, reader: Reader) -> Tensor:
        head = self.lm_head
        require(head.bias is None, "has a bias", head)
        weight = reader.parameter(head, "weight", may_train=True)
        require(weight.dtype == reader.dtype, "has fp32 weights", head)
        require(weight.shape[0] == self.config.vocab_size, "is not as wide as vocab_size", head)
        return weight

    def _head_and_loss(
        self: Any, labels: Tensor, kwargs: dict[str, Any], hidden: Tensor
    ) -> tuple[Tensor, Tensor]:
        """It decides this late because a sharded weight's dtype need not be the gathered one."""
        head, ignored = self.lm_head, kwargs.get("ignore_index", -100)
        targets = kwargs.get("shift_labels")
        if targets is None:
            targets = nn.functional.pad(labels, (0, 1), value=ignored)[..., 1:]
        try:
            weight = self._read_head(Reader(hidden))
            require(targets.dtype == torch.int64, "the labels are not int64")
        except UnfusableError as error:
            self.fall_back(error.obstacle)
            logits = head(hidden) if type(head) is nn.Linear else nn.Linear.forward(head, hidden)
            return ForCausalLMLoss(logits, labels, self.config.vocab_size, **kwargs), logits

        targets = targets.flatten().to(weight.device)
        total, logits = loss_and_logits(hidden, weight, targets, ignored)
        if (count := kwargs.get("num_items_in_batch")) is not None:
            return total / (count.to(total.device) if isinstance(count, Tensor) else count), logits
        # With nothing to predict the loss is NaN, as in PyTorch, and the gradients are zero.
        count = (targets != ignored).sum()
        return torch.where(count > 0, total / count.clamp_min(1), torch.nan), logits
