"""SGLang's attention for one new token of each sequence."""

import json

import torch
from torch import Tensor

from hopkern.compat.sglang._arguments import (
    CACHE_NAMES,
    first,
    is_wider,
    positive,
    read_cache,
    refuse_score_mod,
)
from hopkern.ops.attention import require_tensors
from hopkern.ops.attention.args import AttentionArgs, Rows
from hopkern.ops.attention.operators import dispatch

_NAMES = json.dumps({**CACHE_NAMES, "out": "o", "lse": "lse_out or attn_lse"})


def decode_attention_fwd(
    q: Tensor,
    k_buffer: Tensor,
    v_buffer: Tensor,
    o: Tensor,
    kv_indptr: Tensor,
    kv_indices: Tensor,
    attn_logits: Tensor | None,
    attn_lse: Tensor | None,
    num_kv_splits: Tensor | None,
    max_kv_splits: int,
    sm_scale: float,
    k_scale: float | Tensor | None,
    v_scale: float | Tensor | None,
    logit_cap: float = 0.0,
    sinks: Tensor | None = None,
    xai_temperature_len: int = -1,
    has_mla: bool = False,
    use_pdl: bool = False,
    page_size: int = 1,
    score_mod: object = None,
    aux_tensors: object = None,
    enable_lean: bool | None = None,
    lean_Mp: Tensor | None = None,
    lean_Lp: Tensor | None = None,
    lean_Op: Tensor | None = None,
    lean_locks: Tensor | None = None,
    uneven_batch: Tensor | None = None,
    stop_at_request_splits: bool = False,
    lse_out: Tensor | None = None,
    gate_sink: tuple[Tensor, Tensor] | None = None,
) -> None:
    """One query for each sequence, `[B, H, D]`, over its cached keys. The result is written to `o`.

    `lse_out` receives the LSE, which leaves out the sinks. So does the first split of `attn_lse`,
    unless there are sinks, `o` has q's dtype and there is no `lse_out`. `attn_logits` and the
    arguments about splits, launches and lean attention are hints, and are not read.
    """
    refuse_score_mod(score_mod, aux_tensors)
    require_tensors(q=q, k_buffer=k_buffer, v_buffer=v_buffer, o=o, kv_indptr=kv_indptr)
    if q.ndim != 3:
        raise ValueError(f"q must have shape [batch, heads, head size], got {list(q.shape)}")
    batch, heads, _ = q.shape
    if o.shape != (shape := (batch, heads, v_buffer.shape[-1])):
        raise ValueError(f"o must have shape {list(shape)}, got {list(o.shape)}")
    if gate_sink is not None and sinks is not None:
        raise ValueError("sinks must be None with gate_sink, got a tensor")
    if has_mla and heads != v_buffer.shape[-2]:  # SGLang then takes the values from the keys.
        v_buffer = k_buffer[..., : v_buffer.shape[-1]]

    first_split = None if attn_lse is None else attn_lse[:batch, :heads, 0]
    lse = first_split if lse_out is None else lse_out
    widens = is_wider(o, q)
    # The kernel's LSE includes the sinks. Where the caller reads one, they are applied afterwards.
    is_direct = not widens and gate_sink is None and (sinks is None or lse_out is None)
    if is_direct and sinks is not None:
        lse = None
    elif lse is None and not is_direct:
        lse = q.new_empty(batch, heads, dtype=torch.float32)
    gate = None
    if gate_sink is not None:
        gate, sinks = gate_sink[0].reshape(shape).float().sigmoid(), gate_sink[1]
    wanted = (heads,) if gate is None else (batch, heads)
    if sinks is not None and sinks.shape != wanted:
        raise ValueError(f"sinks must have shape {list(wanted)}, got {list(sinks.shape)}")

    kv_indptr = first(kv_indptr, batch + 1)
    args = AttentionArgs(
        q[:, None],
        None,
        None,
        scale=sm_scale,
        softcap=positive(logit_cap),
        sinks=sinks if is_direct else None,
        rows=Rows(temperature_length=positive(xai_temperature_len)),
        cache=read_cache(q, k_buffer, v_buffer, kv_indptr, kv_indices, k_scale, v_scale, page_size),
        with_lse=lse is not None,
        spelling=_NAMES,
    )
    out = q.new_empty(shape) if widens else o
    dispatch(args, out[:, None], None if lse is None else lse[:, None])
    if lse_out is not None and first_split is not None:
        first_split.copy_(lse_out)
    if is_direct:
        return
    if lse is not None and sinks is not None:
        share = (lse - sinks).sigmoid().masked_fill(lse == -torch.inf, 0)[..., None]
        out = out * (share if gate is None else share * gate)
    o.copy_(out)
