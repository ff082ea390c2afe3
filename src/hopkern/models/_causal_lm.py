"""The loss of a transformers language model, fused with its last layer."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.loss.loss_utils import ForCausalLMLoss

from hopkern.blocks.boundaries import can_read
from hopkern.blocks.head import Head, head_of
from hopkern.blocks.lazy_logits import loss_and_logits
from hopkern.blocks.linear_cross_entropy import linear_cross_entropy
from hopkern.blocks.weights import Linear
from hopkern.models._fusable import (
    FUSED_DTYPES,
    UnfusableError,
    is_sharded_linear,
    require,
    require_training_kernels,
    within_hooks,
)
from hopkern.models._generate import Generating
from hopkern.models._lazy_output import with_lazy_logits
from hopkern.models._log_probs import TEMPERATURE
from hopkern.models._reader import Reader
from hopkern.models._replacement import Obstacle
from hopkern.models._transformers import cache_in


class _Targets(NamedTuple):
    labels: Tensor  # of the token that follows each, flat
    ignored: int
    rows: Tensor | None  # those that are not ignored, since the others need no logits

    def beside(self, x: Tensor) -> "_Targets":
        rows = None if self.rows is None else self.rows.to(x.device)
        return _Targets(self.labels.to(x.device), self.ignored, rows)


def _targets(labels: Tensor, kwargs: dict[str, Any]) -> _Targets:
    """This waits for the device, so it comes before the layers are queued."""
    ignored, shifted = kwargs.get("ignore_index", -100), kwargs.get("shift_labels")
    if shifted is None:
        shifted = nn.functional.pad(labels, (0, 1), value=ignored)[..., 1:]
    shifted = shifted.flatten()
    rows = (shifted != ignored).nonzero()[:, 0] if can_read(shifted) else None
    return _Targets(shifted, ignored, rows)


class FusedLoss(Generating):
    """In training, gives the loss from a few rows of logits at a time."""

    change = "fused loss"
    needs = ("model", "lm_head", "config", "loss_function")
    is_optional = True  # TRL and Liger put their own chunked loss there.

    def obstacle(self: Any) -> Obstacle | None:
        dtypes = (x.dtype for x in self.lm_head.parameters())
        dtype = next((x for x in dtypes if x in FUSED_DTYPES.get()), torch.float32)
        try:
            require(self.loss_function is ForCausalLMLoss, "the model has its own loss_function")
            self._read(
                Reader(torch.empty(0, dtype=dtype, device="cpu"), is_preview=True),
                is_sharded_linear(self.lm_head),
            )
        except UnfusableError as error:
            return error.obstacle
        return None

    def forward(self: Any, *args: Any, return_logits: bool = False, **kwargs: Any) -> Any:
        if TEMPERATURE in kwargs:
            temperature, labels = kwargs.pop(TEMPERATURE), kwargs.pop("labels")
            targets = _targets(labels, {})
            return self._with_head(partial(self._log_probs, targets, temperature), args, kwargs)
        labels = kwargs.get("labels")
        if not (self.training and labels is not None and torch.is_grad_enabled()):
            return super().forward(*args, **kwargs)
        if len(args) <= 3 and kwargs.get("use_cache") is None and cache_in(kwargs) is None:
            kwargs["use_cache"] = False
        if return_logits or len(args) > 5 or not self._fuses(kwargs):
            return super().forward(*args, **kwargs)

        targets = _targets(labels, kwargs)
        step = partial(self._loss_and_logits, targets, kwargs.get("num_items_in_batch"))
        return with_lazy_logits(self._with_head(step, args, kwargs))

    def _fuses(self: Any, kwargs: dict[str, Any]) -> bool:
        as_dict, kept = kwargs.get("return_dict"), kwargs.get("logits_to_keep", 0)
        as_dict = self.config.return_dict if as_dict is None else as_dict
        if torch.compiler.is_compiling() or not as_dict or isinstance(kept, Tensor) or kept != 0:
            return False
        if self.loss_function is not ForCausalLMLoss:
            self.fall_back(Obstacle("the model has its own loss_function"))
        return self.loss_function is ForCausalLMLoss

    def _with_head(
        self: Any,
        step: Callable[[bool, Tensor], tuple[Tensor | None, Tensor]],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        """The stock forward pass, in which `step` gives the logits, and their loss if it knows it.

        So the pass keeps whatever else it does, such as an auxiliary loss. It runs on a twin that
        shares this module's parts, since another thread may be calling the module itself.
        """
        head = self.lm_head
        known: dict[str, Tensor | None] = {}

        def lm_head(hidden: Tensor) -> Tensor:
            is_sharded = is_sharded_linear(head)
            run = partial(step, is_sharded)
            loss, logits = within_hooks(head, run, hidden) if is_sharded else run(hidden)
            known.update(loss=loss, logits=logits)
            return logits

        def loss_function(logits: Tensor, *rest: Any, **options: Any) -> Any:
            is_known = known["loss"] is not None and logits is known["logits"]
            return known["loss"] if is_known else ForCausalLMLoss(logits, *rest, **options)

        twin = object.__new__(type(self))
        vars(twin).update(vars(self), lm_head=lm_head, _loss_function=loss_function)
        return super(FusedLoss, twin).forward(*args, **kwargs)

    def _read(self: Any, reader: Reader, is_sharded: bool) -> Linear:
        module = self.lm_head
        linear = reader.own_weights(module) if is_sharded else reader.linear(module)
        classes = self.config.get_text_config().vocab_size
        require(linear.weight.shape()[0] == classes, "is not as wide as vocab_size", module)
        return linear

    def _head(self: Any, hidden: Tensor, targets: _Targets, is_sharded: bool) -> Head | None:
        """It decides this late because a sharded weight's dtype need not be the gathered one."""
        try:
            require(targets.labels.dtype == torch.int64, "the labels are not int64")
            require_training_kernels()
            reader = Reader(hidden)
            return head_of(hidden, self._read(reader, is_sharded), reader.dtype)
        except UnfusableError as error:
            self.fall_back(error.obstacle)
            return None

    def _stock_logits(self: Any, hidden: Tensor, is_sharded: bool) -> Tensor:
        head = self.lm_head
        logits: Tensor = nn.Linear.forward(head, hidden) if is_sharded else head(hidden)
        return logits

    def _loss_and_logits(
        self: Any, targets: _Targets, count: Any, is_sharded: bool, hidden: Tensor
    ) -> tuple[Tensor | None, Tensor]:
        if (head := self._head(hidden, targets, is_sharded)) is None:
            return None, self._stock_logits(hidden, is_sharded)
        targets = targets.beside(hidden)
        total, logits = loss_and_logits(head, *targets)
        if count is not None:
            return total / (count.to(total.device) if isinstance(count, Tensor) else count), logits
        # With nothing to predict the loss is NaN, as in PyTorch, and the gradients are zero.
        count = (targets.labels != targets.ignored).sum()
        return torch.where(count > 0, total / count.clamp_min(1), torch.nan), logits

    def _log_probs(
        self: Any, targets: _Targets, temperature: float, is_sharded: bool, hidden: Tensor
    ) -> tuple[None, Tensor]:
        """They take the logits' place in the result."""
        head = None if torch.compiler.is_compiling() else self._head(hidden, targets, is_sharded)
        if head is None:
            logits = self._stock_logits(hidden, is_sharded).flatten(0, -2).float() / temperature
            losses = nn.functional.cross_entropy(
                logits, targets.beside(logits).labels, reduction="none"
            )
        else:
            head = head if temperature == 1 else head._replace(x=head.x / temperature)
            losses = linear_cross_entropy(head, *targets.beside(hidden), summed=False)
        return None, -losses.view(hidden.shape[:-1])
