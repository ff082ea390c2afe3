"""A language model's loss. csrc/ops/cross_entropy/entries.h has the shapes."""

import torch

from hopkern._runtime import Outputs, operator
from hopkern.ops.cross_entropy import reference
from hopkern.ops.cross_entropy.reference import CrossEntropyArgs


@operator(reference=reference.cross_entropy, outputs=("losses",), mutates="logits")
def cross_entropy(args: CrossEntropyArgs) -> Outputs:
    """Replaces the logits with the gradient of the losses, times `gradient_scale`."""
    return {"losses": args.logits.new_empty(args.logits.shape[0], dtype=torch.float32)}
