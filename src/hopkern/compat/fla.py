"""flash-linear-attention's gated delta rule entry points, on hopkern's operator."""

from typing import Any

from torch import Tensor

from hopkern.compat._delta_rule import in_one_dtype, refuse
from hopkern.ops.delta_rule import gated_delta_rule
from hopkern.ops.delta_rule.args import RuleArgs

__all__ = ["chunk_gated_delta_rule", "fused_recurrent_gated_delta_rule"]

# fla's options that would change the result, its hints, and the keywords that are read.
_UNSUPPORTED = ("gk", "gv", "cp_context", "head_first", "return_intermediate_states")
_HINTS = (
    "cu_seqlens_cpu",
    "chunk_size",
    "chunk_indices",
    "disable_recompute",
    "use_graph",
    "max_num_seqs",
)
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
    chunk_indices: Tensor | None = None,
    cp_context: object = None,
    return_intermediate_states: bool = False,
    disable_recompute: bool = False,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """Returns the output, in q's dtype, and the final state or None.

    `use_gate_in_kernel`, `A_log`, `dt_bias` and `state_indices` are taken as keywords.
    `cu_seqlens_cpu` and fla's other hints are not read. Any other keyword is a TypeError.
    """
    refuse(cp_context=cp_context, return_intermediate_states=return_intermediate_states)
    args = RuleArgs(
        q, k, v, g, beta, None, None, initial_state, cu_seqlens, scale, use_qk_l2norm_in_kernel,
        use_beta_sigmoid_in_kernel, allow_neg_eigval, state_v_first, output_final_state,
    )  # fmt: skip
    return _run(args, kwargs, chunked=True)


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
    """The same rule in the recurrent entry's argument order, with the output in v's dtype.

    g defaults to 0, and beta to 1.
    """
    if g is None:
        if use_gate_in_kernel:
            raise ValueError("g must be a tensor when use_gate_in_kernel is true, but it was None")
        g = v.new_zeros(v.shape[:-1])
    if beta is None:
        beta = v.new_ones(v.shape[:-1])
    args = RuleArgs(
        q, k, v, g, beta, None, None, initial_state, cu_seqlens, scale, use_qk_l2norm_in_kernel,
        use_beta_sigmoid_in_kernel, allow_neg_eigval, state_v_first, output_final_state,
    )  # fmt: skip
    gates = {"use_gate_in_kernel": use_gate_in_kernel, "A_log": A_log, "dt_bias": dt_bias}
    return _run(args, {"gk": gk, "gv": gv, **gates, **kwargs}, chunked=False)


def _run(args: RuleArgs, keywords: dict[str, Any], chunked: bool) -> tuple[Tensor, Tensor | None]:
    for name in keywords:
        if name not in _KEYWORDS:
            raise TypeError(f"{name} is not a keyword of fla's gated delta rule")
    refuse(**{name: keywords.get(name) for name in _UNSUPPORTED})
    if keywords.get("use_gate_in_kernel", False):
        if keywords.get("A_log") is None:
            raise ValueError(
                "A_log must be a tensor when use_gate_in_kernel is true, but it was None"
            )
        args = args._replace(a_log=keywords["A_log"], dt_bias=keywords.get("dt_bias"))
    if keywords.get("transpose_state_layout", False):  # fla's older name for state_v_first
        args = args._replace(state_v_first=True)

    unified = in_one_dtype(args)
    result = gated_delta_rule(
        **unified._asdict(), state_indices=keywords.get("state_indices"), chunked=chunked
    )
    out, state = result if isinstance(result, tuple) else (result, None)
    return out if unified is args else out.to((args.q if chunked else args.v).dtype), state
