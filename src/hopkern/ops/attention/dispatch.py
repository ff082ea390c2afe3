"""Sends a call to the kernels, to PyTorch for its gradient, or to the compiler's operators."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.compiler import is_compiling

from hopkern import _native
from hopkern.ops.attention import launch, library
from hopkern.ops.attention.launch import Names
from hopkern.reference import attention as reference
from hopkern.reference.attention.args import AttentionArgs, Extras
from hopkern.reference.attention.dense import Result


def dispatch(
    args: AttentionArgs,
    names: Names,
    with_lse: bool = False,
    out: Tensor | None = None,
    lse: Tensor | None = None,
) -> Result:
    """Returns the output and, `with_lse`, the LSE: in `out` and `lse` where those are given."""
    args = _prepared(args, names, out)
    if torch.is_grad_enabled() and _needs_gradient(args, out, names):
        return _differentiable(args, names, with_lse, out, lse)
    is_callers = out is not None
    if out is None:
        out = launch.new_output(args)
    if with_lse and lse is None:
        lse = launch.new_lse(args)
    if is_compiling():
        library.attention(out, lse, *library.flatten(args, names))
        return out, lse
    launch.run_in_place(args, out, lse, names)
    if is_callers:
        increment_version(out if lse is None else (out, lse))
    return out, lse


def dispatch_dense(
    q: Tensor, k: Tensor, v: Tensor, options: tuple[Any, ...], names: Names
) -> Tensor:
    """`dispatch` for the commonest call, whose kernel is as brief as the general path's Python.

    `options` holds the fields of `AttentionArgs` from `scale` to `mask`.
    """
    if (
        is_compiling()
        or not (type(q) is Tensor and type(v) is Tensor and q.ndim == v.ndim == 4)
        or torch.is_autocast_enabled("cuda" if q.is_cuda else "cpu")
        or (torch.is_grad_enabled() and _any_requires_grad(q, k, v, options[2]))
    ):
        return dispatch(AttentionArgs(q, k, v, *options), names)[0]
    batch, tokens, heads, _ = q.shape
    out = q.new_empty(batch, tokens, heads, v.shape[3])
    try:
        if _native.run("attention", q, k, v, *options, out, None, False):
            return out
    except (TypeError, ValueError) as error:
        raise launch.renamed(error, names) from None
    return reference.attention(AttentionArgs(q, k, v, *options), False, out)[0]


def dispatch_extras(args: AttentionArgs, extras: Extras, names: Names, with_lse: bool) -> Result:
    """`dispatch`, or the reference if one of the extras is set."""
    if extras.dropout == 0 and extras.bias is None and extras.alibi_slopes is None:
        return dispatch(args, names, with_lse)
    if not 0 <= extras.dropout <= 1:
        raise ValueError(f"dropout_p must be between 0 and 1, got {extras.dropout}")
    args = _prepared(args, names, None)
    if not is_compiling():
        launch.check(args, None, None, names)
        if not (torch.is_grad_enabled() and _needs_gradient(args, None, names)):
            _native.fall_back("attention", "no kernel has dropout, ALiBi or an additive bias")
    return reference.attention(args, with_lse, extras=extras)


def _prepared(args: AttentionArgs, names: Names, out: Tensor | None) -> AttentionArgs:
    """Autocast lowers q, k and v as for PyTorch's attention, unless a buffer fixes the dtype."""
    q = args.q
    if not isinstance(q, Tensor):
        raise TypeError(f"{names.get('q', 'q')} must be a tensor, got {type(q).__name__}")
    device = "cuda" if q.is_cuda else "cpu"
    if not torch.is_autocast_enabled(device):
        return args
    dtype = torch.get_autocast_dtype(device)
    if args.cache is not None and _is_castable(args.cache.k):
        dtype = args.cache.k.dtype
    elif out is not None and _is_castable(out):
        dtype = out.dtype
    q, k, v = (_cast(x, dtype) for x in args[:3])
    return args._replace(q=q, k=k, v=v, sinks=_cast(args.sinks, torch.float32))


def _is_castable(x: object) -> bool:
    return isinstance(x, Tensor) and x.dtype in (torch.float32, torch.float16, torch.bfloat16)


def _cast(x: Any, dtype: torch.dtype) -> Any:
    return x.to(dtype) if _is_castable(x) else x


def _any_requires_grad(*inputs: object) -> bool:
    return any([getattr(x, "requires_grad", False) for x in inputs])  # noqa: C419 (a list is faster)


def _needs_gradient(args: AttentionArgs, out: Tensor | None, names: Names) -> bool:
    if args.cache is None:
        return _any_requires_grad(args.q, args.k, args.v, args.sinks, out)
    inputs = {"q": args.q, "k": args.k, "v": args.v, "sinks": args.sinks, "out": out}
    for name, tensor in {**inputs, "cache.k": args.cache.k, "cache.v": args.cache.v}.items():
        if getattr(tensor, "requires_grad", False):
            raise RuntimeError(
                f"attention over a cache is for inference, but {names.get(name, name)} requires a "
                "gradient: call it under torch.no_grad() or torch.inference_mode()"
            )
    return False


def _differentiable(
    args: AttentionArgs, names: Names, with_lse: bool, out: Tensor | None, lse: Tensor | None
) -> Result:
    if not is_compiling():
        launch.check(args, out, lse, names)
        return reference.attention(args, with_lse, out, lse)
    if reference.is_one_call(args, with_lse):
        return reference.attention(args, with_lse, out, lse)
    background = None if out is None else out.detach()
    values, sums = library.differentiable_attention(
        background, with_lse, *library.flatten(args, names)
    )
    return values if out is None else out.copy_(values), sums if with_lse else None
