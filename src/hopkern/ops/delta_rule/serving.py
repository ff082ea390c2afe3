"""The rule as an engine calls it, on rows of a pool. `args.initial_state` is the pool.

Decoding and drafts are one launch on a GPU. A prefill, and drafts elsewhere, copy their rows out in
fp32, run a kernel on the copy, and write rows back.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from hopkern._runtime.fused import try_launch
from hopkern._runtime.index_checks import is_checked
from hopkern.ops.delta_rule import operators, pool
from hopkern.ops.delta_rule.args import DecodeArgs, DraftArgs, RuleArgs

HALF_DTYPES = (torch.bfloat16, torch.float16)


class Call(NamedTuple):
    """A checked call on a pool."""

    args: RuleArgs  # with no state
    pool: Tensor
    indices: Tensor  # [N]
    is_wrong: Tensor  # [N]

    def read(self) -> Tensor:
        dtype = torch.promote_types(self.args.v.dtype, torch.float32)
        return pool.read(self.pool, self.indices, self.is_wrong, dtype)

    def write(self, states: Tensor) -> None:
        pool.write(self.pool, self.indices, self.is_live(), states)

    def is_live(self) -> Tensor:
        return (self.indices >= 0) & ~self.is_wrong


class TokenStates(NamedTuple):
    """Where the state after token t of sequence n goes. A negative index stores nothing."""

    pool: Tensor  # [rows, *state], or [rows, steps, *state]
    indices: Tensor  # pool[indices[n, t]], or pool[indices[n], t]
    name: str  # the caller's, for the indices
    # [N, steps], with the second kind. A token after the first goes on from this earlier token's
    # stored state, as in a tree of drafts.
    parents: Tensor | None = None


def checked(args: RuleArgs, indices: object, name: str, *, writes: bool = True) -> Call:
    """Several sequences may name a row that the call only reads."""
    rule, states, rows = split(args, indices, name)
    is_wrong = pool.past_the_end(name, rows, states.shape[0])
    if writes:
        is_wrong = is_wrong | pool.repeated(name, rows, states.shape[0])
    return Call(rule, states, rows, is_wrong)


def split(args: RuleArgs, indices: object, name: str) -> tuple[RuleArgs, Tensor, Tensor]:
    """The call with no state, its pool and its rows, whose shapes are checked."""
    if torch.is_grad_enabled() and any(
        getattr(x, "requires_grad", False) for x in args.differentiable().values()
    ):
        raise ValueError(
            f"{name} must be None in a call that needs gradients, got a tensor: "
            "update a pool under torch.no_grad()"
        )
    check_tokens(args)
    rule = args._replace(initial_state=None, return_state=False)
    states = pool.check_pool("initial_state", args.initial_state, 4, state_shape(rule), rule.v)
    return rule, states, pool.check_indices(name, indices, (count_sequences(rule),), rule.v)


def check_tokens(args: RuleArgs) -> None:
    """What must hold to gather tokens. The kernel's call checks the rest, before any write."""
    for name, x in _tokens(args).items():
        if not isinstance(x, Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(x).__name__}")
        rank = 3 if name in ("g", "beta") else 4
        if x.ndim != rank or x.shape[:2] != args.q.shape[:2] or x.device != args.q.device:
            raise ValueError(
                f"{name} must have {rank} dimensions, and q's batch, tokens and device, "
                f"got shape {list(x.shape)} on {x.device}"
            )
    if args.cu_seqlens is not None:
        pool.check_indices("cu_seqlens", args.cu_seqlens, (None,), args.q)
        if args.q.shape[0] != 1 or args.cu_seqlens.shape[0] == 0:
            raise ValueError("cu_seqlens must have an entry, and q a batch size of 1 with it")


def count_sequences(args: RuleArgs) -> int:
    return args.v.shape[0] if args.cu_seqlens is None else args.cu_seqlens.shape[0] - 1


def state_shape(args: RuleArgs) -> tuple[int, int, int]:
    heads, keys, values = args.v.shape[2], args.k.shape[3], args.v.shape[3]
    return (heads, values, keys) if args.state_v_first else (heads, keys, values)


def extents(args: RuleArgs) -> tuple[Tensor, Tensor]:
    """Each sequence's first token among all B * T, and its length. Offsets are clamped."""
    batch, tokens = args.v.shape[:2]
    if args.cu_seqlens is None:
        starts = torch.arange(batch, device=args.v.device) * tokens
        return starts, torch.full_like(starts, tokens)
    offsets = args.cu_seqlens.long().clamp(0, tokens).cummax(0).values
    return offsets[:-1], offsets.diff()


def advance(args: RuleArgs, indices: Tensor, out: Tensor | None = None) -> Tensor:
    """Token by token, in place."""
    into = None if out is None else {"out": out}
    return operators.gated_delta_rule_decode(DecodeArgs(indices, args), into)["out"]


def prefill(call: Call, states: Tensor, *, writes: bool = True) -> Tensor:
    """Chunk by chunk from `states`, which are the call's. A skipped row's are zeros."""
    results = operators.gated_delta_rule(
        call.args._replace(initial_state=states, return_state=writes)
    )
    if writes:
        call.write(results["final_state"])
    return results["out"]


def clear_skipped(out: Tensor, call: Call) -> Tensor:
    """Zeros the outputs of the sequences whose index is negative."""
    is_skipped = call.indices < 0
    if call.args.cu_seqlens is None:
        return out.masked_fill_(pool.each_state(is_skipped), 0)
    starts, _ = extents(call.args)
    tokens = torch.arange(out.shape[1], device=out.device)
    # Tokens before the first sequence, or after the last, are zeros already.
    owners = torch.searchsorted(starts.contiguous(), tokens, right=True)
    return out.masked_fill_(torch.nn.functional.pad(is_skipped, (1, 0))[owners, None, None], 0)


def check_states(name: str, states: Tensor, args: RuleArgs) -> None:
    """One for each sequence."""
    pool.check_pool(name, states, 4, state_shape(args), args.v)
    if states.shape[0] != count_sequences(args):
        raise ValueError(f"{name} must have {count_sequences(args)} rows, got {states.shape[0]}")


def store_states_after(args: RuleArgs, counts: Tensor, states: Tensor) -> None:
    """states[n] becomes sequence n's state after counts[n] tokens, if it has more. Others stay.

    No kernel stores a state on its way, so this is a pass of its own. It cuts each sequence in two,
    and takes the first part's final state. `args.initial_state` has one for each sequence.
    """
    starts, lengths = extents(args)
    is_kept = (counts >= 0) & (counts < lengths)
    parts = torch.stack([starts, starts + counts.long() * is_kept], dim=1).flatten()
    offsets = torch.cat([parts, starts[-1:] + lengths[-1:]])
    initial = args.initial_state
    tokens = {name: x.flatten(0, 1)[None] for name, x in _tokens(args).items()}
    cut = args._replace(
        **tokens,  # type: ignore[arg-type]
        initial_state=None if initial is None else initial.repeat_interleave(2, dim=0),
        cu_seqlens=offsets,
        return_state=True,
    )
    found = operators.gated_delta_rule(cut)["final_state"][::2]
    states.copy_(torch.where(pool.each_state(is_kept), found, states))


def verify(
    args: RuleArgs,
    indices: object,
    name: str,
    store: TokenStates | None = None,
    steps: int = 0,
    *,
    writes: bool = False,
) -> Tensor:
    """Token by token, storing the state after each of up to `steps`. A longer sequence is wrong.

    The sequences' own rows are only read, but with `writes` they receive the final states.
    """
    rule, states, rows = split(args, indices, name)
    if not is_checked(rows) and not torch.is_autocast_enabled("cuda"):
        out = rule.v.new_empty(rule.v.shape)
        written = {"out": out, "pool": states} if writes else {"out": out}
        drafts = DraftArgs(rule, states, rows, None, None, steps)
        if store is not None:
            written["states"] = store.pool
            drafts = drafts._replace(indices=store.indices, parents=store.parents)
        if try_launch("gated_delta_rule_drafts", drafts, written):
            return out
    call = checked(args, rows, name, writes=writes)
    if store is None:
        return decode(call.args, call.read(), call.indices >= 0)
    return _advance_and_store(call, store, steps, writes)


def _advance_and_store(call: Call, store: TokenStates, steps: int, writes: bool) -> Tensor:
    """With a launch for each step."""
    args, rule = call.args, call.args._replace(cu_seqlens=None)
    if args.v.shape[:2].numel() == 0 or call.indices.shape[0] == 0:
        return args.v.new_zeros(args.v.shape)
    if steps < 1:
        raise ValueError(f"there must be room for a state after each token, got {steps} steps")
    starts, lengths = extents(args)
    if args.cu_seqlens is not None and is_checked(starts):  # No kernel sees them.
        is_moved = (starts != args.cu_seqlens[:-1]) | (lengths != args.cu_seqlens.diff())
        pool.fault(is_moved, "cu_seqlens must rise from 0 to at most the number of tokens")
    order = torch.arange(steps, device=starts.device)
    is_named = call.indices >= 0
    exists = (order < lengths[:, None]) & is_named[:, None]  # [N, steps]
    is_wrong = call.is_wrong | pool.fault(
        is_named & (lengths > steps), f"a sequence must have at most {steps} tokens, one a state"
    )
    rows, parents, is_misplaced = _places(store, args, exists)
    if store.pool is call.pool:
        is_wrong = is_wrong | _reads_a_draft(call.indices, rows, store.name)
    call = call._replace(is_wrong=is_wrong | is_misplaced)
    is_stored = (rows >= 0) & ~call.is_wrong[:, None]

    positions = (starts[:, None] + order).clamp(max=args.v.shape[:2].numel() - 1)
    tokens = {name: x.flatten(0, 1)[positions] for name, x in _tokens(args).items()}
    states, outs = call.read(), []
    for t in range(steps):
        if parents is not None and t > 0:
            row, parent = rows[:, t].clamp(0, store.pool.shape[0] - 1), parents[:, t].clamp(0, t)
            states = torch.where(pool.each_state(is_stored[:, t]), store.pool[row, parent], states)
        token = {name: x[:, t : t + 1] for name, x in tokens.items()}
        outs.append(decode(rule._replace(**token), states, exists[:, t]))  # type: ignore[arg-type]
        target = store.pool if store.pool.ndim == 4 else store.pool[:, t]
        pool.write(target, rows[:, t], is_stored[:, t], states)
    if writes:
        call.write(states)

    # Each token finds its sequence. One past `steps` takes the last output, which is NaN.
    places = torch.arange(args.v.shape[:2].numel(), device=starts.device)
    owners = (torch.searchsorted(starts.contiguous(), places, right=True) - 1).clamp(min=0)
    within = places - starts[owners]
    out = torch.cat(outs, dim=1)[owners, within.clamp(0, steps - 1)]
    is_outside = (within < 0) | (within >= lengths[owners])
    return out.masked_fill_(is_outside[:, None, None], 0).view(args.v.shape)


def _places(
    store: TokenStates, args: RuleArgs, exists: Tensor
) -> tuple[Tensor, Tensor | None, Tensor]:
    """Each token's row, or -1, its parent, and the sequences for which one of them is wrong."""
    (count, steps), size, name = exists.shape, store.pool.shape[0], store.name
    if store.pool.ndim == 4:
        rows = pool.check_indices(name, store.indices, (count, steps), args.v).where(exists, -1)
        is_repeated = pool.repeated(name, rows, size)
    else:
        rows = pool.check_indices(name, store.indices, (count,), args.v)[:, None].where(exists, -1)
        is_repeated = pool.repeated(name, rows[:, :1], size)
    is_wrong, parents = is_repeated | pool.past_the_end(name, rows, size), store.parents
    if parents is not None:
        parents = pool.check_indices("the parents", parents, (count, steps), args.v)
        order = torch.arange(steps, device=rows.device)
        is_orphan = (rows >= 0) & (order > 0) & ((parents < 0) | (parents >= order))
        is_wrong = is_wrong | pool.fault(is_orphan, "a token's parent must come before it")
    return rows, parents, is_wrong.any(1)


def _reads_a_draft(own: Tensor, rows: Tensor, name: str) -> Tensor:
    """Which sequences start from a row that another one stores to, at the same time."""
    is_other = ~torch.eye(own.shape[0], dtype=torch.bool, device=own.device)
    is_named = ((own[:, None, None] == rows).any(2) & is_other).any(1) & (own >= 0)
    return pool.fault(is_named, f"{name} must avoid the rows that other sequences start from")


def _tokens(args: RuleArgs) -> dict[str, Tensor]:
    return {"q": args.q, "k": args.k, "v": args.v, "g": args.g, "beta": args.beta}


def decode(args: RuleArgs, states: Tensor, advances: Tensor) -> Tensor:
    """Sequence n advances states[n] in place, or is skipped."""
    rows = torch.arange(states.shape[0], device=states.device).where(advances, -1)
    return advance(args._replace(initial_state=states), rows)
