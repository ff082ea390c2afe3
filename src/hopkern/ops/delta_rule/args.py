"""The delta rule's calls, as include/hopkern/delta_rule.h describes them."""

from typing import NamedTuple

from torch import Tensor

DIFFERENTIABLE = ("q", "k", "v", "g", "beta", "a_log", "dt_bias", "initial_state")


class RuleArgs(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor
    beta: Tensor
    a_log: Tensor | None = None
    dt_bias: Tensor | None = None
    initial_state: Tensor | None = None
    cu_seqlens: Tensor | None = None
    scale: float | None = None
    normalize_qk: bool = False
    sigmoid_beta: bool = False
    allow_neg_eigval: bool = False
    state_v_first: bool = False
    return_state: bool = False

    def differentiable(self) -> dict[str, Tensor]:
        """The inputs that gradients reach."""
        return {name: x for name in DIFFERENTIABLE if (x := getattr(self, name)) is not None}


class BackwardArgs(NamedTuple):
    rule: RuleArgs
    grad_out: Tensor
    grad_final_state: Tensor | None = None
    kept_states: Tensor | None = None  # as the forward kernel left them


class DecodeArgs(NamedTuple):
    state_indices: Tensor
    rule: RuleArgs  # whose initial state is the pool


class DraftArgs(NamedTuple):
    """csrc/ops/delta_rule/entries.h describes these."""

    rule: RuleArgs
    pool: Tensor
    state_indices: Tensor
    indices: Tensor | None
    parents: Tensor | None
    steps: int
