"""flash-linear-attention's gated delta rule entry points, on hopkern's operator."""

from typing import Any

from torch import Tensor

from hopkern.ops.delta_rule import gated_delta_rule

__all__ = ["chunk_gated_delta_rule", "fused_recurrent_gated_delta_rule"]

# fla's options that would change the result, its hints, and the keywords that are read.
_UNSUPPORTED = ("gk", "gv", "cp_context", "head_first", "return_intermediate_states")
_HINTS = ("chunk_size", "chunk_indices", "disable_recompute", "use_graph", "max_num_seqs")
_OPTIONS = ("use_gate_in_kernel", "A_log", "dt_bias", "transpose_state_layout", "state_indices")
_KEYWORDS = frozenset(_UNSUPPORTED + _HINTS + _OPTIONS)


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """Returns the output, and the final state or None.

    `use_gate_in_kernel`, `A_log`, `dt_bias` and `state_indices` are taken as keywords.
    `cu_seqlens_cpu` and fla's other hints are not read. Any other keyword is a TypeError.
    """
    for name in kwargs:
        if name not in _KEYWORDS:
            raise TypeError(f"{name} is not a keyword of fla's gated delta rule")
    for name in _UNSUPPORTED:
        value = kwargs.get(name)
        if value is not None and value is not False:
            got = "a tensor" if isinstance(value, Tensor) else repr(value)
            raise ValueError(f"{name} is not supported and must be left out, but it was {got}")
    fused_gate = kwargs.get("use_gate_in_kernel", False)
    if fused_gate and kwargs.get("A_log") is None:
        raise ValueError("A_log must be a tensor when use_gate_in_kernel is true, but it was None")

    result = gated_delta_rule(
        q,
        k,
        v,
        g,
        beta,
        scale=scale,
        initial_state=initial_state,
        return_state=output_final_state,
        normalize_qk=use_qk_l2norm_in_kernel,
        cu_seqlens=cu_seqlens,
        a_log=kwargs["A_log"] if fused_gate else None,
        dt_bias=kwargs.get("dt_bias") if fused_gate else None,
        sigmoid_beta=use_beta_sigmoid_in_kernel,
        allow_neg_eigval=allow_neg_eigval,
        # transpose_state_layout is fla's older name for state_v_first.
        state_v_first=state_v_first or kwargs.get("transpose_state_layout", False),
        state_indices=kwargs.get("state_indices"),
    )
    return result if isinstance(result, tuple) else (result, None)


def fused_recurrent_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    gk: Tensor | None = None,
    gv: Tensor | None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """The same rule in the recurrent entry's argument order. g defaults to 0, and beta to 1."""
    if g is None:
        if use_gate_in_kernel:
            raise ValueError("g must be a tensor when use_gate_in_kernel is true, but it was None")
        g = v.new_zeros(v.shape[:-1])
    if beta is None:
        beta = v.new_ones(v.shape[:-1])
    return chunk_gated_delta_rule(
        q,
        k,
        v,
        g,
        beta,
        scale,
        initial_state,
        output_final_state,
        use_qk_l2norm_in_kernel,
        use_beta_sigmoid_in_kernel,
        allow_neg_eigval,
        state_v_first,
        cu_seqlens,
        gk=gk,
        gv=gv,
        use_gate_in_kernel=use_gate_in_kernel,
        A_log=A_log,
        dt_bias=dt_bias,
        **kwargs,
    )
