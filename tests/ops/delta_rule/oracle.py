"""The recurrence in float64, token by token. It shares no code with the product."""

from itertools import pairwise

import torch

INPUTS = ("q", "k", "v", "g", "beta", "a_log", "dt_bias", "initial_state")


class Recurrence(torch.autograd.Function):
    """Over [T, B, H, ...] tokens. Autograd would do, at five times the launches and memory.

    The gradients of log(decay), beta and the state are sums, which may cancel. Three `probes` of
    their shapes change nothing, and as their gradients get the sums of the squares of those terms.
    """

    @staticmethod
    def forward(ctx, q, k, v, decay, beta, state, *probes):
        # Tokens become rows, [T, B, H, 1, D].
        q, k, v = (x.unsqueeze(3) for x in (q, k, v))
        decay, beta = decay[..., None, None], beta[..., None, None]
        states = state.new_empty(len(q) + 1, *state.shape)
        states[0] = state
        errors = torch.empty_like(v)
        for t in range(len(q)):
            decayed = decay[t] * states[t]
            errors[t] = error = v[t] - k[t] @ decayed
            torch.addcmul(decayed, k[t].mT, beta[t] * error, out=states[t + 1])
        ctx.save_for_backward(q, k, decay, beta, states, errors)
        return (q @ states[1:]).squeeze(3), states[-1].clone()

    @staticmethod
    def backward(ctx, grad_out, grad_state):
        q, k, decay, beta, states, errors = ctx.saved_tensors
        grad_out, grad_final = grad_out.unsqueeze(3), grad_state
        grad_k, grad_updates = torch.empty_like(k), torch.empty_like(errors)
        grad_decay, decay_squares, beta_squares = decay.new_empty(3, *decay.shape[:3])
        for t in reversed(range(len(q))):
            grad_state = torch.addcmul(grad_state, q[t].mT, grad_out[t])
            grad_updates[t] = grad_update = k[t] @ grad_state
            grad_k[t] = errors[t] @ grad_state.mT
            # beta's gradient is the sum of k[i] dS[i, j] error[j].
            beta_squares[t] = (k[t] ** 2 @ grad_state**2 * errors[t] ** 2).sum((2, 3))
            grad_state = torch.addcmul(grad_state, k[t].mT, beta[t] * grad_update, value=-1)
            terms = grad_state * states[t]
            grad_decay[t], decay_squares[t] = terms.sum((2, 3)), terms.square().sum((2, 3))
            grad_state = decay[t] * grad_state
        grad_v = beta * grad_updates
        grad_k = beta * grad_k - decay * (grad_v @ states[:-1].mT)
        grad_q = grad_out @ states[1:].mT
        grad_beta = (grad_updates * errors).sum((3, 4))

        # With a the decay since the start, the state's gradient is the sum of the final state's
        # times a, and of each token's a q dO^T and -a k dV^T.
        state_squares = (decay.prod(0) * grad_final) ** 2
        for x, y in ((q, grad_out), (k, grad_v)):
            state_squares += torch.einsum("tbhxk,tbhxv->bhkv", (decay.cumprod(0) * x) ** 2, y**2)
        squares = (decay[..., 0, 0] ** 2 * decay_squares, beta_squares, state_squares)
        grads = (x.squeeze(3) for x in (grad_q, grad_k, grad_v))
        return (*grads, grad_decay, grad_beta, grad_state, *squares)[: len(ctx.needs_input_grad)]


def activate(g, beta, a_log=None, dt_bias=None, sigmoid_beta=False, allow_neg_eigval=False):
    """The log of the decay, and beta."""
    if a_log is not None:
        shifted = g if dt_bias is None else g + dt_bias
        g = -torch.exp(a_log) * torch.logaddexp(shifted, torch.zeros_like(g))
    return g, (1 + allow_neg_eigval) / (1 + torch.exp(-beta)) if sigmoid_beta else beta


def gated_delta_rule(
    q,
    k,
    v,
    g,
    beta,
    scale=None,
    initial_state=None,
    normalize_qk=False,
    cu_seqlens=None,
    a_log=None,
    dt_bias=None,
    sigmoid_beta=False,
    allow_neg_eigval=False,
    state_v_first=False,
    probe=lambda name, like: torch.zeros_like(like),
):
    """Takes float64 tensors, and returns the output and the final state."""
    batch, tokens, heads, value_dim = v.shape
    if normalize_qk:
        q, k = (x / torch.sqrt((x * x).sum(3, keepdim=True) + 1e-6) for x in (q, k))
    key_head = torch.arange(heads, device=q.device) * q.shape[2] // heads
    q, k = q[:, :, key_head] * (q.shape[3] ** -0.5 if scale is None else scale), k[:, :, key_head]
    g, beta = activate(g, beta, a_log, dt_bias, sigmoid_beta, allow_neg_eigval)

    spans = [(0, tokens)] if cu_seqlens is None else list(pairwise(cu_seqlens.tolist()))
    if initial_state is None:
        initial_state = v.new_zeros(batch * len(spans), heads, q.shape[3], value_dim)
    elif state_v_first:
        initial_state = initial_state.mT

    tensors = (q, k, v, torch.exp(g), beta, probe("g", g), probe("beta", beta))
    states = (x.split(batch) for x in (initial_state, probe("initial_state", initial_state)))
    out, finals = torch.zeros_like(v), []
    for (begin, end), state, state_probe in zip(spans, *states, strict=True):
        *part, g_probe, beta_probe = (x[:, begin:end].transpose(0, 1) for x in tensors)
        result, final = Recurrence.apply(*part, state, g_probe, beta_probe, state_probe)
        out[:, begin:end] = result.transpose(0, 1)
        finals.append(final)
    return out, torch.cat(finals).mT if state_v_first else torch.cat(finals)
