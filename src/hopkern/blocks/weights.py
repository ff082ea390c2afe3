"""What a layer holds, in no library's terms. A family reads its modules into these records.

The tensors are the modules' own, never copies. Those with `requires_grad` get gradients.
"""

from typing import NamedTuple

from torch import Tensor

from hopkern.ops.norm import Norm
from hopkern.ops.pack import Weight


class Adapter(NamedTuple):
    """LoRA, which adds `scale * (dropout(x) @ a.T @ b.T + bias)`."""

    a: Tensor  # [rank, K]
    b: Tensor  # [N, rank]
    scale: float
    dropout: float = 0.0  # 0 outside training
    bias: Tensor | None = None
    magnitude: Tensor | None = None  # DoRA's [N]: the norms of the adapted weight's rows


class NewRows(NamedTuple):
    """Rows that take the place of some of a weight's, as trainable tokens do."""

    indices: Tensor
    values: Tensor


class Linear(NamedTuple):
    weight: Weight
    bias: Tensor | None = None
    adapters: tuple[Adapter, ...] = ()
    new_rows: NewRows | None = None
    input_scale: Tensor | None = None  # an FP8 layer's, if it is static


class MlpWeights(NamedTuple):
    """x + down(silu(gate(h)) * up(h)), where h = norm(x)."""

    norm: Norm
    gate: Linear
    up: Linear
    down: Linear


class AttentionWeights(NamedTuple):
    """x + out(attention(rope(q_norm(q(h))), rope(k_norm(k(h))), v(h)))."""

    norm: Norm
    q: Linear
    k: Linear
    v: Linear
    out: Linear
    q_norm: Norm | None
    k_norm: Norm | None
    head_size: int
    is_gated: bool  # Each head of q is followed by a gate, whose sigmoid scales that head's output.


class DeltaWeights(NamedTuple):
    """x + out(out_norm(rule(conv(qkv), a, b)) * silu(z)), where [qkv z a b] = inputs(h)."""

    norm: Norm
    inputs: tuple[Linear, ...]
    order: Tensor | None  # of the inputs' channels, unless they already lie in that one
    conv: Tensor  # [channels, 1, taps]
    a_log: Tensor  # [value heads]
    dt_bias: Tensor
    out_norm: Norm
    out: Linear
    key_size: int


class LayerWeights(NamedTuple):
    mixer: AttentionWeights | DeltaWeights
    mlp: MlpWeights | None  # None for a mixture of experts, which stays its library's
