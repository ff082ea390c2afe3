"""SGLang's gated delta rule, on its pool of `[rows, HV, V, K]` states."""

from torch import Tensor

from hopkern.compat._delta_rule import CHUNK, in_one_dtype, refuse, unpacked, with_raw_gates
from hopkern.ops.delta_rule import pool, serving
from hopkern.ops.delta_rule.args import RuleArgs

_ROWS = "initial_state_indices"


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    initial_state_indices: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    head_first: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    inplace_update: bool = True,
    chunk_indices: Tensor | None = None,
    chunk_offsets: Tensor | None = None,
    out: Tensor | None = None,
    output_indices: Tensor | None = None,
    track_state: Tensor | None = None,
    track_chunk_idx: Tensor | None = None,
) -> tuple[Tensor, None, None]:
    """Prefill from rows of a pool, which advance in place. Returns `(output, None, None)`.

    A sequence with a negative index starts from zeros, and stores nothing. SGLang's third result,
    every chunk's state, is not computed: `track_state[n]` receives the one before chunk
    `track_chunk_idx[n]`. `chunk_indices` and `chunk_offsets` are hints, and are not read.
    """
    refuse(head_first=head_first)
    if (out is None) != (output_indices is None):
        raise ValueError("out and output_indices must come together, got one of them")
    if (track_state is None) != (track_chunk_idx is None):
        raise ValueError("track_state and track_chunk_idx must come together, got one of them")
    args = RuleArgs(
        q, k, v, g, beta, None, None, initial_state, cu_seqlens, scale, use_qk_l2norm_in_kernel,
        state_v_first=True,
    )  # fmt: skip
    call = serving.checked(args, initial_state_indices, _ROWS, writes=inplace_update)
    if out is not None:
        places, is_placed = _places(out, output_indices, call.args)
    if track_state is not None:
        serving.check_states("track_state", track_state, args)
        chunks = pool.check_indices("track_chunk_idx", track_chunk_idx, call.indices.shape, v)
    states = call.read()
    result = serving.prefill(call, states, writes=inplace_update)
    if track_state is not None:
        counts = CHUNK * chunks.long().clamp(-1, v.shape[1])
        serving.store_states_after(call.args._replace(initial_state=states), counts, track_state)
    if out is None:
        return result, None, None
    pool.write(out[0], places, is_placed, result[0])
    return out, None, None


def _places(out: Tensor, indices: Tensor | None, args: RuleArgs) -> tuple[Tensor, Tensor]:
    """Each token's row of `out`, and whether it has one. Tokens of no sequence have none."""
    v, offsets = args.v, args.cu_seqlens
    if offsets is None:
        raise ValueError("cu_seqlens must be given with out, got None")
    like = (1, *v.shape[2:]), v.dtype, v.device
    if (out.shape[:1] + out.shape[2:], out.dtype, out.device) != like or out.shape[1] == 0:
        raise ValueError(
            f"out must be like v but for its number of tokens, got {out.dtype} of shape "
            f"{list(out.shape)} on {out.device}"
        )
    places = pool.check_indices("output_indices", indices, v.shape[1:2], v)
    tokens = places.new_ones(places.shape).cumsum(0)
    is_used = (tokens > offsets[0]) & (tokens <= offsets[-1])
    is_outside = is_used & ((places < 0) | (places >= out.shape[1]))
    return places, is_used & ~pool.fault(is_outside, "output_indices must stay inside out")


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
    """One token for each row of q, k and v in `mixed_qkv`. Returns `out` and the pool."""
    args = unpacked(
        mixed_qkv, a, b, A_log, dt_bias, scale, initial_state, out, use_qk_l2norm_in_kernel
    )
    return serving.advance(args, ssm_state_indices, out), initial_state


def fused_sigmoid_gating_delta_rule_update(
    A_log: Tensor,
    a: Tensor,
    dt_bias: Tensor,
    softplus_beta: float,
    softplus_threshold: float,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    b: Tensor,
    initial_state_source: Tensor,
    initial_state_indices: Tensor,
    scale: float | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
    is_kda: bool = False,
    lower_bound: float | None = None,
    disable_state_update: bool = False,
    intermediate_states_buffer: Tensor | None = None,
    intermediate_state_indices: Tensor | None = None,
    cache_steps: int | None = None,
    retrieve_parent_token: Tensor | None = None,
    cache_ring: bool = False,
    replayssm_rawv: Tensor | None = None,
    replayssm_rawk: Tensor | None = None,
    replayssm_g: Tensor | None = None,
    replayssm_beta: Tensor | None = None,
    ring_indices: Tensor | None = None,
    match_cutedsl_decode: bool = False,
    round_beta_to_input_dtype: bool = False,
    u_states_buffer: Tensor | None = None,
    k_states_buffer: Tensor | None = None,
    g_states_buffer: Tensor | None = None,
) -> Tensor:
    """Decoding, or verifying a chain or a tree of drafts. Returns the output, in q's dtype.

    The state after token t of sequence n goes to
    `intermediate_states_buffer[intermediate_state_indices[n], t]`. beta is never rounded.
    KDA, `cache_ring` and the buffers of u, k and g are a ValueError.
    """
    refuse(
        is_kda=is_kda,
        lower_bound=lower_bound,
        cache_ring=cache_ring,  # Without it, SGLang does not read the rings.
        match_cutedsl_decode=match_cutedsl_decode,
        u_states_buffer=u_states_buffer,
        k_states_buffer=k_states_buffer,
        g_states_buffer=g_states_buffer,
    )
    args = RuleArgs(
        q, k, v, a, b, A_log, dt_bias, initial_state_source, cu_seqlens, scale,
        use_qk_l2norm_in_kernel, state_v_first=True,
    )  # fmt: skip
    args = with_raw_gates(in_one_dtype(args), softplus_beta, softplus_threshold)
    buffer, writes = intermediate_states_buffer, not disable_state_update
    if buffer is None and retrieve_parent_token is not None:
        raise ValueError("intermediate_states_buffer must be given with a tree, got None")
    if buffer is None and writes:
        return serving.advance(args, initial_state_indices).to(q.dtype)
    if buffer is None:
        return serving.verify(args, initial_state_indices, _ROWS).to(q.dtype)

    _, _, own = serving.split(args, initial_state_indices, _ROWS)
    pool.check_pool("intermediate_states_buffer", buffer, 5, serving.state_shape(args), v)
    # The buffers are sized for the largest batch and the most drafts.
    count, steps = own.shape[0], min(buffer.shape[1], v.shape[1])
    parents, name = retrieve_parent_token, "intermediate_state_indices"
    if parents is not None:
        parents = pool.check_indices("retrieve_parent_token", parents, (None, None), v)
        steps = min(steps, parents.shape[1])
        parents = parents[:count, :steps]
    rows = pool.check_indices(name, intermediate_state_indices, (None,), v)[:count]
    store = serving.TokenStates(buffer, rows, name, parents)
    return serving.verify(args, own, _ROWS, store, steps, writes=writes).to(q.dtype)
