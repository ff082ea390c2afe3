"""The signatures of vLLM's Triton kernels for the gated delta rule. States are `[HV, V, K]`."""

import torch
from torch import Tensor

from hopkern.compat._delta_rule import CHUNK, in_one_dtype, refuse, unpacked, with_raw_gates
from hopkern.ops.delta_rule import gated_delta_rule, pool, serving
from hopkern.ops.delta_rule.args import RuleArgs

__all__ = [
    "chunk_gated_delta_rule",
    "fused_recurrent_gated_delta_rule",
    "fused_recurrent_gated_delta_rule_packed_decode",
    "fused_sigmoid_gating_delta_rule_update",
]

_ROWS = "ssm_state_indices"


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    chunk_offsets: Tensor | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    core_attn_out: Tensor | None = None,
    checkpoint_state: Tensor | None = None,
    checkpoint_offsets: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Prefill, from a state for each sequence. Returns the output, and the final state or None.

    `checkpoint_state[n]` receives the state after `checkpoint_offsets[n]` tokens, if that is a
    multiple of 64 inside the sequence. `chunk_indices` and `chunk_offsets` are not read.
    """
    if (checkpoint_state is None) != (checkpoint_offsets is None):
        raise ValueError("checkpoint_state and checkpoint_offsets must come together, got one")
    target = None
    if core_attn_out is not None:
        target = core_attn_out[: v.numel()]
        if target.numel() != v.numel() or not target.is_contiguous():
            raise ValueError(
                f"core_attn_out must be contiguous, and flat or of v's {v.numel()} elements, "
                f"got shape {list(core_attn_out.shape)}"
            )
    if getattr(initial_state, "dtype", None) in (torch.bfloat16, torch.float16):
        initial_state = initial_state.float()  # type: ignore[union-attr]
    args = RuleArgs(
        q, k, v, g, beta, None, None, initial_state, cu_seqlens, scale, use_qk_l2norm_in_kernel,
        state_v_first=True, return_state=output_final_state,
    )  # fmt: skip
    result = gated_delta_rule(**args._asdict())
    out, state = result if isinstance(result, tuple) else (result, None)
    if checkpoint_state is not None:
        serving.check_states("checkpoint_state", checkpoint_state, args)
        shape = checkpoint_state.shape[:1]
        counts = pool.check_indices("checkpoint_offsets", checkpoint_offsets, shape, v)
        counts = counts.where((counts > 0) & (counts % CHUNK == 0), -1)
        serving.store_states_after(args, counts, checkpoint_state)
    return out if target is None else target.view(v.shape).copy_(out), state


def fused_recurrent_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    inplace_final_state: bool = True,
    cu_seqlens: Tensor | None = None,
    ssm_state_indices: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
    use_qk_l2norm_in_kernel: bool = False,
) -> tuple[Tensor, Tensor]:
    """Decoding on a pool. Returns the output, in q's dtype, and the pool.

    With `ssm_state_indices` of `[N, S]`, the state after token t goes to row [n, t], and the
    sequence starts from row [n, num_accepted_tokens[n] - 1]. Row 0 is vLLM's null block: it skips
    the sequence, as a negative one does. Without `inplace_final_state` the pool is only read, and
    the second result holds the state after each token.
    """
    beta = v.new_ones(v.shape[:-1]) if beta is None else beta
    args = RuleArgs(
        q, k, v, g, beta, None, None, initial_state, cu_seqlens, scale, use_qk_l2norm_in_kernel,
        state_v_first=True,
    )  # fmt: skip
    return _update(args, ssm_state_indices, num_accepted_tokens, inplace_final_state)


def fused_sigmoid_gating_delta_rule_update(
    A_log: Tensor,
    a: Tensor,
    b: Tensor,
    dt_bias: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: float = 1.0,
    threshold: float = 20.0,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    inplace_final_state: bool = True,
    cu_seqlens: Tensor | None = None,
    ssm_state_indices: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    is_kda: bool = False,
    beta_scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """`fused_recurrent_gated_delta_rule`, from the gates' logits. `is_kda` is a ValueError."""
    refuse(is_kda=is_kda)
    args = RuleArgs(
        q, k, v, a, b, A_log, dt_bias, initial_state, cu_seqlens, scale, use_qk_l2norm_in_kernel,
        state_v_first=True,
    )  # fmt: skip
    args = with_raw_gates(args, beta, threshold, beta_scale)
    return _update(args, ssm_state_indices, num_accepted_tokens, inplace_final_state)


def fused_recurrent_gated_delta_rule_packed_decode(
    mixed_qkv: Tensor,
    a: Tensor,
    b: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    scale: float,
    initial_state: Tensor,
    out: Tensor,
    ssm_state_indices: Tensor,
    use_qk_l2norm_in_kernel: bool = False,
) -> tuple[Tensor, Tensor]:
    """SGLang's function of this name, but row 0 skips its sequence."""
    args = unpacked(
        mixed_qkv, a, b, A_log, dt_bias, scale, initial_state, out, use_qk_l2norm_in_kernel
    )
    pool.check_indices(_ROWS, ssm_state_indices, out.shape[:1], out)
    return serving.advance(args, _skipping_null(ssm_state_indices), out), initial_state


def _skipping_null(indices: Tensor) -> Tensor:
    return torch.threshold(indices, 0, -1)


def _update(
    args: RuleArgs, indices: Tensor | None, accepted: Tensor | None, in_place: bool
) -> tuple[Tensor, Tensor]:
    serving.check_tokens(args)
    dtype, args = args.q.dtype, in_one_dtype(args)
    v, count = args.v, serving.count_sequences(args)
    if not isinstance(indices, Tensor) or args.initial_state is None:
        raise ValueError(f"initial_state must be a pool, and {_ROWS} its rows, but one is missing")
    indices = indices[:count]  # vLLM's buffers are sized for its largest batch.
    is_table = indices.ndim == 2
    pool.check_indices(_ROWS, indices, (count, None) if is_table else (count,), v)
    indices = _skipping_null(indices)
    if in_place and not is_table and accepted is None:
        return serving.advance(args, indices).to(dtype), args.initial_state

    table = indices if is_table else indices[:, None]
    width = table.shape[1]
    if width == 0:
        raise ValueError(f"{_ROWS} must have at least one column, got none")
    rows = table[:, 0]
    if accepted is not None:
        last = pool.check_indices("num_accepted_tokens", accepted[:count], (count,), v).long() - 1
        inside = last.clamp(0, width - 1)
        is_used = (rows >= 0) & (serving.extents(args)[1] > 0)
        is_wrong = pool.fault(
            is_used & (inside != last), f"num_accepted_tokens must lie between 1 and {width}"
        )
        rows = table.gather(1, inside[:, None])[:, 0].where(~is_wrong, args.initial_state.shape[0])
    _, own, rows = serving.split(args, rows, _ROWS)
    steps = min(width, v.shape[1]) if is_table or in_place else v.shape[1]
    if in_place:
        store = serving.TokenStates(own, table[:, :steps], _ROWS)
    else:
        states = own.new_zeros(v.shape[:2].numel(), *own.shape[1:])
        places = serving.extents(args)[0][:, None] + torch.arange(steps, device=v.device)
        store = serving.TokenStates(states, places, _ROWS)
    return serving.verify(args, rows, _ROWS, store, steps).to(dtype), store.pool
