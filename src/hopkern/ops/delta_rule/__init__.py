"""The gated delta rule."""

from typing import Literal, TypedDict, Unpack, overload

from torch import Tensor

from hopkern.ops.delta_rule import operators, pool, serving
from hopkern.ops.delta_rule.args import RuleArgs


class _Keywords(TypedDict, total=False):
    scale: float | None
    initial_state: Tensor | None
    normalize_qk: bool
    cu_seqlens: Tensor | None
    a_log: Tensor | None
    dt_bias: Tensor | None
    sigmoid_beta: bool
    allow_neg_eigval: bool
    state_v_first: bool
    state_indices: Tensor | None
    chunked: bool
    token_state_indices: Tensor | None


# fmt: off
@overload
def gated_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor,
    *, return_state: Literal[False] = False, **keywords: Unpack[_Keywords],
) -> Tensor: ...
@overload
def gated_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor,
    *, return_state: Literal[True], **keywords: Unpack[_Keywords],
) -> tuple[Tensor, Tensor]: ...
@overload
def gated_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor,
    *, return_state: bool, **keywords: Unpack[_Keywords],
) -> Tensor | tuple[Tensor, Tensor]: ...
# fmt: on
def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    return_state: bool = False,
    normalize_qk: bool = False,
    cu_seqlens: Tensor | None = None,
    a_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    sigmoid_beta: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    state_indices: Tensor | None = None,
    chunked: bool = False,
    token_state_indices: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Returns the output, of v's shape and dtype, and with `return_state` the final state too.

    For each value head, with a state S of shape [K, V]:

        S = exp(g_t) * S;  S = S + outer(k_t, beta_t * (v_t - S.T @ k_t));  o_t = scale * S.T @ q_t

    Args:
        q, k: [B, T, H, K].
        v: [B, T, HV, V]. Value head j uses key head j // (HV / H).
        g: [B, T, HV], the log of the decay.
        beta: [B, T, HV].
        scale: Defaults to K ** -0.5.
        initial_state: [N, HV, K, V], where N is B or the number of packed sequences. States are
            fp32, and a 16-bit one is converted.
        normalize_qk: Divides q and k by sqrt(sum(x ** 2) + 1e-6).
        cu_seqlens: [N + 1] offsets of packed sequences, with B = 1. Tokens outside them get zeros.
        a_log, dt_bias: [HV]. The log of the decay becomes -exp(a_log) * softplus(g + dt_bias).
        sigmoid_beta: beta becomes sigmoid(beta), and twice that with `allow_neg_eigval`.
        state_v_first: Both states are [N, HV, V, K].
        state_indices: [N], for generation. `initial_state` is then a pool, in fp32 or 16 bits,
            whose chosen rows advance in place. A sequence with a negative index is skipped, and
            its output is zero.
        chunked: Advances a pool 64 tokens at a time, for prompts, and not token by token. Other
            calls always do.
        token_state_indices: [N, S], for sequences of up to S draft tokens. The state after token t
            goes to row [n, t] of the pool, unless that is negative. The sequence's own row is then
            only read.
    """
    if (
        state_indices is None
        and isinstance(initial_state, Tensor)
        and initial_state.dtype in serving.HALF_DTYPES
    ):
        initial_state = initial_state.float()
    args = RuleArgs(
        q, k, v, g, beta, a_log, dt_bias, initial_state, cu_seqlens, scale,
        normalize_qk, sigmoid_beta, allow_neg_eigval, state_v_first, return_state,
    )  # fmt: skip
    if token_state_indices is not None and (state_indices is None or chunked):
        raise ValueError("token_state_indices must come with state_indices, and without chunked")
    if state_indices is not None:
        out = _on_a_pool(args, state_indices, chunked, token_state_indices)
        return (out, initial_state) if return_state and initial_state is not None else out
    results = operators.gated_delta_rule(args)
    return (results["out"], results["final_state"]) if return_state else results["out"]


def _on_a_pool(args: RuleArgs, rows: Tensor, chunked: bool, token_rows: Tensor | None) -> Tensor:
    if token_rows is not None:
        name, (_, states, rows) = "token_state_indices", serving.split(args, rows, "state_indices")
        steps = pool.check_indices(name, token_rows, (rows.shape[0], None), args.v).shape[1]
        store = serving.TokenStates(states, token_rows, name)
        return serving.verify(args, rows, "state_indices", store, steps)
    if not chunked:
        return serving.advance(args, rows)
    call = serving.checked(args, rows, "state_indices")
    return serving.clear_skipped(serving.prefill(call, call.read()), call)
