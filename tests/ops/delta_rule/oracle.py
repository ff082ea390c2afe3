"""The recurrence in float64, token by token. It shares no code with the product."""

from itertools import pairwise

import torch

INPUTS = ("q", "k", "v", "g", "beta", "a_log", "dt_bias", "initial_state")


class Recurrence(torch.autograd.Function):
    """Over [T, B, H, ...] tokens. Autograd would do, at five times the launches and memory."""

    @staticmethod
    def forward(ctx, q, k, v, decay, beta, state):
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
        grad_out = grad_out.unsqueeze(3)
        grad_k, grad_updates = torch.empty_like(k), torch.empty_like(errors)
        grad_decay = decay.new_empty(decay.shape[:3])
        for t in reversed(range(len(q))):
            grad_state = torch.addcmul(grad_state, q[t].mT, grad_out[t])
            grad_updates[t] = grad_update = k[t] @ grad_state
            grad_k[t] = errors[t] @ grad_state.mT
            grad_state = torch.addcmul(grad_state, k[t].mT, beta[t] * grad_update, value=-1)
            grad_decay[t] = (grad_state * states[t]).sum((2, 3))
            grad_state = decay[t] * grad_state
        grad_v = beta * grad_updates
        grad_k = beta * grad_k - decay * (grad_v @ states[:-1].mT)
        grad_q = grad_out @ states[1:].mT
        grad_beta = (grad_updates * errors).sum((3, 4))
        return *(x.squeeze(3) for x in (grad_q, grad_k, grad_v)), grad_decay, grad_beta, grad_state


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
):
    """Takes float64 tensors, and returns the output and the final state."""
    batch, tokens, heads, value_dim = v.shape
    if normalize_qk:
        q, k = (x / torch.sqrt((x * x).sum(3, keepdim=True) + 1e-6) for x in (q, k))
    key_head = torch.arange(heads, device=q.device) * q.shape[2] // heads
    q, k = q[:, :, key_head] * (q.shape[3] ** -0.5 if scale is None else scale), k[:, :, key_head]
    if a_log is not None:
        shifted = g if dt_bias is None else g + dt_bias
        g = -torch.exp(a_log) * torch.logaddexp(shifted, torch.zeros_like(g))
    if sigmoid_beta:
        beta = (1 + allow_neg_eigval) / (1 + torch.exp(-beta))

    spans = [(0, tokens)] if cu_seqlens is None else list(pairwise(cu_seqlens.tolist()))
    if initial_state is None:
        initial_state = v.new_zeros(batch * len(spans), heads, q.shape[3], value_dim)
    elif state_v_first:
        initial_state = initial_state.mT

    out, finals = torch.zeros_like(v), []
    for (begin, end), state in zip(spans, initial_state.split(batch), strict=True):
        part = [x[:, begin:end].transpose(0, 1) for x in (q, k, v, torch.exp(g), beta)]
        result, final = Recurrence.apply(*part, state)
        out[:, begin:end] = result.transpose(0, 1)
        finals.append(final)
    return out, torch.cat(finals).mT if state_v_first else torch.cat(finals)
