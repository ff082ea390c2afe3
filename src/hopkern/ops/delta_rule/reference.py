"""The gated delta rule in plain PyTorch, chunk by chunk.

The arithmetic is fp32 (float64 for float64 input). Tokens are taken a block at a time, so the
temporaries do not grow with the length, and `backward` keeps only one state per block.
"""

from collections.abc import Iterator
from functools import partial
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from hopkern.ops.delta_rule.args import DIFFERENTIABLE, BackwardArgs, DecodeArgs, RuleArgs

_CHUNK = 64
_BLOCK = 16 * _CHUNK
_NORM_EPSILON = 1e-6


def forward(args: RuleArgs) -> dict[str, Tensor]:
    """Autograd can differentiate this."""
    parameters, initial = _gate_parameters(args), _initial_state(args)
    out, final = args.v.new_zeros(args.v.shape), initial.clone()
    for rows, blocks in _sequences(args):
        state = initial[rows]
        for block in blocks:
            out[:, block], state = _advance_block(args, state, *parameters, *_tokens(args, block))
        final[rows] = state
    return {"out": out, "final_state": _turned(final, args)}


def backward(call: BackwardArgs) -> dict[str, Tensor]:
    """Recomputes the forward pass a block at a time."""
    args = call.rule
    step = partial(_advance_block, args)
    parameters, initial = _gate_parameters(args), _initial_state(args)
    grad_tokens = [x.new_zeros(x.shape) for x in _tokens(args, slice(None))]
    grad_parameters = [torch.zeros_like(x) for x in parameters]
    grad_states = torch.zeros_like(initial)
    if call.grad_final_state is not None:
        grad_states.copy_(_turned(call.grad_final_state, args))

    for rows, blocks in _sequences(args):
        states = [initial[rows]]
        for block in blocks[:-1]:
            states.append(step(states[-1], *parameters, *_tokens(args, block))[1])
        for block in reversed(blocks):
            pull_back = torch.func.vjp(step, states.pop(), *parameters, *_tokens(args, block))[1]
            grad_states[rows], *parts = pull_back((call.grad_out[:, block], grad_states[rows]))
            for total, part in zip(grad_parameters, parts[:2], strict=True):
                total += part
            for whole, part in zip(grad_tokens, parts[2:], strict=True):
                whole[:, block] = part
    gradients = (*grad_tokens, *grad_parameters, _turned(grad_states, args))
    return dict(zip(DIFFERENTIABLE, gradients, strict=True))


def decode(call: DecodeArgs) -> dict[str, Tensor]:
    """Advances the pool's rows in place. A row outside it, or named twice, gives NaN instead."""
    args, indices = call.rule, call.state_indices.long()
    assert args.initial_state is not None
    parameters, pool = _gate_parameters(args), _turned(args.initial_state, args)
    is_repeated = (indices[:, None] == indices).sum(1) > 1
    is_wrong = (indices >= 0) & (is_repeated | (indices >= pool.shape[0]))
    out = torch.zeros(args.v.shape, dtype=args.v.dtype, device=args.v.device)
    for rows, blocks in _sequences(args):
        chosen = indices[rows]
        live = ((chosen >= 0) & ~is_wrong[rows]).nonzero().flatten()
        state = pool[chosen[live]].to(_working_dtype(args))
        for block in blocks:
            tokens = (x[live] for x in _tokens(args, block))
            out[live, block], state = _advance_block(args, state, *parameters, *tokens)
            out[:, block].masked_fill_(is_wrong[rows, None, None, None], torch.nan)
        pool[chosen[live]] = state.to(pool.dtype)
    return {"out": out}


def _working_dtype(args: RuleArgs) -> torch.dtype:
    return torch.promote_types(args.v.dtype, torch.float32)


def _turned(state: Tensor, args: RuleArgs) -> Tensor:
    """From the caller's order of dimensions to `[N, HV, K, V]`, or back."""
    return state.mT if args.state_v_first else state


def _tokens(args: RuleArgs, block: slice) -> list[Tensor]:
    return [x[:, block] for x in (args.q, args.k, args.v, args.g, args.beta)]


def _gate_parameters(args: RuleArgs) -> list[Tensor]:
    """`a_log` and `dt_bias` at the working precision, and zeros for one that is absent."""
    zeros = args.v.new_zeros(args.v.shape[2], dtype=_working_dtype(args))
    return [zeros if x is None else x.to(zeros.dtype) for x in (args.a_log, args.dt_bias)]


def _initial_state(args: RuleArgs) -> Tensor:
    if args.initial_state is not None:
        return _turned(args.initial_state, args).to(_working_dtype(args))
    batch, _, heads, value_dim = args.v.shape
    sequences = batch if args.cu_seqlens is None else args.cu_seqlens.shape[0] - 1
    shape = (sequences, heads, args.k.shape[3], value_dim)
    return args.v.new_zeros(shape, dtype=_working_dtype(args))


def _sequences(args: RuleArgs) -> Iterator[tuple[slice, list[slice]]]:
    """Yields the rows of the state that advance together, and their blocks of tokens."""
    tokens, cu_seqlens = args.v.shape[1], args.cu_seqlens
    offsets = [0, tokens] if cu_seqlens is None else cu_seqlens.clamp(0, tokens).tolist()
    for index, (begin, end) in enumerate(pairwise(offsets)):
        rows = slice(None) if cu_seqlens is None else slice(index, index + 1)
        yield rows, [slice(at, min(at + _BLOCK, end)) for at in range(begin, end, _BLOCK)]


def _advance_block(
    options: RuleArgs,
    state: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    *tokens: Tensor,
) -> tuple[Tensor, Tensor]:
    """Applies the options to a block of q, k, v, g and beta, and runs the rule over it."""
    with torch.autocast(state.device.type, enabled=False):
        q, k, v, g, beta = (x.to(state.dtype) for x in tokens)
        if options.normalize_qk:
            q, k = (x * (x.square().sum(-1, keepdim=True) + _NORM_EPSILON).rsqrt() for x in (q, k))
        q = q * (q.shape[3] ** -0.5 if options.scale is None else options.scale)
        if q.shape[2] != v.shape[2]:
            q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], dim=2) for x in (q, k))
        if options.a_log is not None:
            g = -a_log.exp() * F.softplus(g + dt_bias)
        if options.sigmoid_beta:
            beta = beta.sigmoid() * (2 if options.allow_neg_eigval else 1)

        chunks = (_split_chunks(x) for x in (q, k, v, g[..., None], beta[..., None]))
        out, state = _scan_chunks(state, *chunks)
        return out.flatten(2, 3).transpose(1, 2)[:, : v.shape[1]].to(tokens[2].dtype), state


def _split_chunks(x: Tensor) -> Tensor:
    """`[B, T, H, D]` as `[B, H, chunks, C, D]`. The padding, all zeros, changes no state."""
    size = min(_CHUNK, x.shape[1])
    padded = F.pad(x.transpose(1, 2), (0, 0, 0, -x.shape[1] % size))
    chunks: Tensor = padded.unflatten(2, (padded.shape[2] // size, size))
    return chunks


def _scan_chunks(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    size = q.shape[3]
    # decay[i, j] = exp(g[j + 1] + ... + g[i]). Summing each span on its own, instead of
    # subtracting prefix sums, leaves no terms that cancel in g's gradient.
    decay = g.expand(*g.shape[:-1], size).tril(-1).cumsum(-2).exp().tril()
    from_start = g.cumsum(-2).exp()
    to_end = decay[..., -1, :, None]

    overlap = (beta * (k @ k.mT) * decay).tril(-1)
    identity = torch.eye(size, dtype=q.dtype, device=q.device)
    inverse = torch.linalg.solve_triangular(overlap, identity, upper=False, unitriangular=True)
    factors = (
        inverse @ (beta * v),
        inverse @ (beta * from_start * k),
        from_start * q,
        (q @ k.mT) * decay,
        (to_end * k).mT,
        from_start[..., -1:, :],
    )

    outs = []
    for values, reads, queries, scores, writes, carry in zip(
        *(x.unbind(2) for x in factors), strict=True
    ):
        updates = values - reads @ state
        outs.append(queries @ state + scores @ updates)
        state = carry * state + writes @ updates
    return torch.stack(outs, 2), state
