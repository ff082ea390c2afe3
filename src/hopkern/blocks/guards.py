"""What autograd checks for its own operators, and a fused backward pass must check for itself."""

from collections.abc import Sequence

import torch
from torch import Tensor


class Unchanged:
    """Tensors that a backward pass reads again.

    Saving them in the context would check the same, but it costs the host several times as much,
    sends every weight through the saved-tensor hooks, and checks nothing under a checkpoint.
    """

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.tensors = tensors
        self.versions = [x._version for x in tensors]

    def check(self) -> None:
        for x, version in zip(self.tensors, self.versions, strict=True):
            if x._version != version:
                raise RuntimeError(
                    "one of the variables needed for gradient computation has been modified by an "
                    f"inplace operation: a {x.dtype} {list(x.shape)} is at version {x._version}, "
                    f"and the forward pass read version {version}"
                )


def refuse_second_derivative() -> None:
    """`once_differentiable` would drop the terms that come through saved tensors, with no error."""
    if torch.is_grad_enabled():
        raise NotImplementedError(
            "hopkern's fused layers and loss have no second derivative: for create_graph=True, "
            "call hopkern.unpatch(model) first"
        )
