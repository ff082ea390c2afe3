"""The gated delta rule in plain PyTorch, chunk by chunk.

The arithmetic is fp32 (float64 for float64 input). Tokens are taken a block at a time, so the
temporaries do not grow with the length, and `gradients` keeps only one state per block.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

_CHUNK = 64
_BLOCK = 16 * _CHUNK
_NORM_EPSILON = 1e-6


class Options(NamedTuple):
    """What a call computes, apart from its tensors."""

    scale: float | None = None
    normalize_qk: bool = False
    sigmoid_beta: bool = False
    allow_neg_eigval: bool = False


class Inputs(NamedTuple):
    """The tensors that gradients reach. States are `[N, HV, K, V]`."""

    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor
    beta: Tensor
    a_log: Tensor | None = None
    dt_bias: Tensor | None = None
    initial_state: Tensor | None = None


def gated_delta_rule(
    inputs: Inputs, options: Options, cu_seqlens: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Returns the output and the final state. Autograd can differentiate both."""
    step = _block_function(inputs, options)
    parameters = _gate_parameters(inputs)
    initial = _initial_state(inputs, cu_seqlens)
    out, final = inputs.v.new_zeros(inputs.v.shape), initial.clone()
    for rows, blocks in _sequences(inputs.v, cu_seqlens):
        state = initial[rows]
        for block in blocks:
            out[:, block], state = step(state, *parameters, *_tokens(inputs, block))
        final[rows] = state
    return out, final


def gradients(
    inputs: Inputs,
    options: Options,
    cu_seqlens: Tensor | None,
    grad_out: Tensor,
    grad_final_state: Tensor | None,
) -> Inputs:
    """Returns the gradient of each input, recomputing the forward pass a block at a time."""
    step = _block_function(inputs, options)
    parameters = _gate_parameters(inputs)
    initial = _initial_state(inputs, cu_seqlens)
    grad_tokens = [x.new_zeros(x.shape) for x in inputs[:5]]
    grad_parameters = [torch.zeros_like(x) for x in parameters]
    grad_states = torch.zeros_like(initial)
    if grad_final_state is not None:
        grad_states.copy_(grad_final_state)

    for rows, blocks in _sequences(inputs.v, cu_seqlens):
        states = [initial[rows]]
        for block in blocks[:-1]:
            states.append(step(states[-1], *parameters, *_tokens(inputs, block))[1])
        for block in reversed(blocks):
            pull_back = torch.func.vjp(step, states.pop(), *parameters, *_tokens(inputs, block))[1]
            grad_states[rows], *parts = pull_back((grad_out[:, block], grad_states[rows]))
            for total, part in zip(grad_parameters, parts[:2], strict=True):
                total += part
            for whole, part in zip(grad_tokens, parts[2:], strict=True):
                whole[:, block] = part

    optional = zip(inputs[5:], (*grad_parameters, grad_states), strict=True)
    return Inputs._make(
        [*grad_tokens, *(None if x is None else grad.to(x.dtype) for x, grad in optional)]
    )


def update_pool(
    inputs: Inputs, options: Options, cu_seqlens: Tensor | None, pool: Tensor, indices: Tensor
) -> Tensor:
    """Advances the states `pool[indices]` in place, skipping the indices outside the pool."""
    step = _block_function(inputs, options)
    parameters = _gate_parameters(inputs)
    out = inputs.v.new_zeros(inputs.v.shape)
    for rows, blocks in _sequences(inputs.v, cu_seqlens):
        chosen = indices[rows].long()
        live = ((chosen >= 0) & (chosen < pool.shape[0])).nonzero().flatten()
        state = pool[chosen[live]].to(_working_dtype(inputs))
        for block in blocks:
            tokens = (x[live] for x in _tokens(inputs, block))
            out[live, block], state = step(state, *parameters, *tokens)
        pool[chosen[live]] = state.to(pool.dtype)
    return out


def _working_dtype(inputs: Inputs) -> torch.dtype:
    return torch.promote_types(inputs.v.dtype, torch.float32)


def _tokens(inputs: Inputs, block: slice) -> list[Tensor]:
    return [x[:, block] for x in inputs[:5]]


def _gate_parameters(inputs: Inputs) -> list[Tensor]:
    """`a_log` and `dt_bias` at the working precision, and zeros for one that is absent."""
    zeros = inputs.v.new_zeros(inputs.v.shape[2], dtype=_working_dtype(inputs))
    return [zeros if x is None else x.to(zeros.dtype) for x in (inputs.a_log, inputs.dt_bias)]


def _initial_state(inputs: Inputs, cu_seqlens: Tensor | None) -> Tensor:
    if inputs.initial_state is not None:
        return inputs.initial_state.to(_working_dtype(inputs))
    batch, _, heads, value_dim = inputs.v.shape
    sequences = batch if cu_seqlens is None else cu_seqlens.shape[0] - 1
    shape = (sequences, heads, inputs.k.shape[3], value_dim)
    return inputs.v.new_zeros(shape, dtype=_working_dtype(inputs))


def _sequences(v: Tensor, cu_seqlens: Tensor | None) -> Iterator[tuple[slice, list[slice]]]:
    """Yields the rows of the state that advance together, and their blocks of tokens."""
    tokens = v.shape[1]
    offsets = [0, tokens] if cu_seqlens is None else cu_seqlens.clamp(0, tokens).tolist()
    for index, (begin, end) in enumerate(pairwise(offsets)):
        rows = slice(None) if cu_seqlens is None else slice(index, index + 1)
        yield rows, [slice(at, min(at + _BLOCK, end)) for at in range(begin, end, _BLOCK)]


def _block_function(inputs: Inputs, options: Options) -> Callable[..., tuple[Tensor, Tensor]]:
    return partial(_advance_block, options, inputs.a_log is not None)


def _advance_block(
    options: Options,
    raw_gate: bool,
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
        if raw_gate:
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
