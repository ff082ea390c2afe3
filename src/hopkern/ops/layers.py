"""The small layers around attention. They are private, and serve `nn` and `models`."""

import torch
from torch import Tensor

from hopkern import _native
from hopkern.reference.layers import HeadNorm, norm_rope


def qk_norm_rope(
    q: Tensor, k: Tensor, q_norm: HeadNorm, k_norm: HeadNorm, positions: Tensor | None, base: float
) -> tuple[Tensor, Tensor]:
    """Normalises each head of `[B, N, H, D]` queries and keys, then turns it, in one launch.

    A call that needs gradients runs on PyTorch, and so does compiled code, which fuses it.
    """
    if not torch.compiler.is_compiling():
        inputs = (q, k, *q_norm[1:], *k_norm[1:])
        trains = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in inputs)
        outs = q.new_empty(*q.shape), k.new_empty(*k.shape)
        arguments = (q, outs[0], *q_norm, k, outs[1], *k_norm, positions, base)
        if _native.run("qk_norm_rope", *arguments, backend="reference" if trains else None):
            return outs
    return norm_rope(q, q_norm, positions, base), norm_rope(k, k_norm, positions, base)
