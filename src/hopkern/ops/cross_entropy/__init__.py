"""A language model's loss. csrc/ops/cross_entropy/entries.h has the shapes."""

from typing import NamedTuple

import torch
from torch import Tensor

from hopkern._runtime import Outputs, operator
from hopkern.ops.tensors import widen


class CrossEntropyArgs(NamedTuple):
    logits: Tensor
    labels: Tensor
    ignored: int
    gradient_scale: float = 1.0


def _forward(args: CrossEntropyArgs) -> Outputs:
    logits, labels, ignored, gradient_scale = args
    counts = labels != ignored
    classes = labels.where(counts, 0).long()[:, None]
    logs = widen(logits).log_softmax(dim=1)
    chosen = logs.gather(1, classes)
    gradient = logs.exp_().scatter_(1, classes, chosen.expm1())
    logits.copy_(gradient.masked_fill_(~counts[:, None], 0).mul_(gradient_scale))
    return {"losses": (-chosen[:, 0]).where(counts, 0)}


@operator(reference=_forward, outputs=("losses",), mutates="logits")
def cross_entropy(args: CrossEntropyArgs) -> Outputs:
    """Replaces the logits with the gradient of the losses, times `gradient_scale`."""
    return {"losses": args.logits.new_empty(args.logits.shape[0], dtype=torch.float32)}
