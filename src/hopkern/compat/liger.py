"""Liger Kernel's DyT."""

import torch
from torch import Tensor, nn

from hopkern.ops.dyt import dyt

__all__ = ["LigerDyT", "LigerDyTFunction", "liger_dyt"]


def liger_dyt(x: Tensor, alpha: Tensor, gamma: Tensor, beta: Tensor | None) -> Tensor:
    """gamma * tanh(alpha * x) + beta. Errors call gamma `weight` and beta `bias`."""
    return dyt(x, alpha, gamma, beta)


class LigerDyTFunction:
    """Liger's autograd function, as far as its callers use it."""

    @classmethod
    def apply(cls, x: Tensor, alpha: Tensor, gamma: Tensor, beta: Tensor | None) -> Tensor:
        """`liger_dyt`, with gradients."""
        return dyt(x, alpha, gamma, beta)


class LigerDyT(nn.Module):
    """`hopkern.nn.DyT` with Liger's arguments and state-dict keys."""

    def __init__(self, hidden_size: int, beta: bool = True, init_alpha: float = 0.5) -> None:
        super().__init__()
        self.hidden_size, self.init_alpha = hidden_size, init_alpha
        self.alpha = nn.Parameter(torch.full((1,), float(init_alpha)))
        self.gamma = nn.Parameter(torch.ones(hidden_size))
        self.beta = nn.Parameter(torch.zeros(hidden_size)) if beta else None

    def forward(self, x: Tensor) -> Tensor:
        return dyt(x, self.alpha, self.gamma, self.beta)

    def extra_repr(self) -> str:
        return f"{self.hidden_size}, beta={self.beta is not None}, init_alpha={self.init_alpha}"
