"""A language model's loss in plain PyTorch, rounded once."""

from typing import NamedTuple

from torch import Tensor

from hopkern.ops.tensors import widen


class CrossEntropyArgs(NamedTuple):
    logits: Tensor
    labels: Tensor
    ignored: int
    gradient_scale: float = 1.0


def cross_entropy(args: CrossEntropyArgs) -> dict[str, Tensor]:
    logits, labels, ignored, gradient_scale = args
    counts = labels != ignored
    classes = labels.where(counts, 0).long()[:, None]
    logs = widen(logits).log_softmax(dim=1)
    chosen = logs.gather(1, classes)
    gradient = logs.exp_().scatter_(1, classes, chosen.expm1())
    logits.copy_(gradient.masked_fill_(~counts[:, None], 0).mul_(gradient_scale))
    return {"losses": (-chosen[:, 0]).where(counts, 0)}
