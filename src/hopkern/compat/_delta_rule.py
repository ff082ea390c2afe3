"""What fla's, SGLang's and vLLM's calls of the gated delta rule share."""

import torch
from torch import Tensor

from hopkern.ops.delta_rule.args import RuleArgs
from hopkern.ops.tensors import is_castable

CHUNK = 64  # the tokens between the states that a prefix cache can keep


def refuse(**options: object) -> None:
    """For options that would change the result."""
    for name, value in options.items():
        if value is not None and value is not False:
            got = "a tensor" if isinstance(value, Tensor) else repr(value)
            raise ValueError(f"{name} is not supported and must be left out, but it was {got}")


def in_one_dtype(args: RuleArgs) -> RuleArgs:
    """The kernels take q, k and v in one dtype. Mixed ones become bf16, whose range holds all."""
    q, k, v = args.q, args.k, args.v
    if not all(map(is_castable, (q, k, v))) or q.dtype == k.dtype == v.dtype:
        return args
    return args._replace(q=q.bfloat16(), k=k.bfloat16(), v=v.bfloat16())


def with_raw_gates(
    args: RuleArgs, softplus_beta: float, threshold: float, beta_scale: float = 1.0
) -> RuleArgs:
    """g and beta come before their activations, as `[B, T, HV]` or `[B * T, HV]`."""
    a_log, dt_bias = args.a_log, args.dt_bias
    if a_log is None or dt_bias is None:
        raise TypeError(f"{'A_log' if a_log is None else 'dt_bias'} must be a tensor, got None")
    shape = args.v.shape[:3]
    for name, x in (("a", args.g), ("b", args.beta)):
        if x.shape[-1:] != shape[2:] or x.numel() != shape.numel():
            raise ValueError(f"{name} must have shape {list(shape)}, got {list(x.shape)}")
    g, beta = args.g.reshape(shape), args.beta.reshape(shape)
    if beta_scale in (1, 2):
        args = args._replace(beta=beta, sigmoid_beta=True, allow_neg_eigval=beta_scale == 2)
    else:
        args = args._replace(beta=beta_scale * beta.float().sigmoid())
    if softplus_beta == 1 and threshold >= 20:  # From 20 on, softplus(x) is x in fp32.
        return args._replace(g=g)
    rate = torch.nn.functional.softplus(g.float() + dt_bias, softplus_beta, threshold)
    return args._replace(g=-a_log.float().exp() * rate, a_log=None, dt_bias=None)


def unpacked(
    mixed_qkv: Tensor,
    a: Tensor,
    b: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    scale: float,
    pool: Tensor,
    out: Tensor,
    normalize_qk: bool,
) -> RuleArgs:
    """One token for each row of `mixed_qkv`, which holds q, k and v side by side. No copy."""
    if pool.ndim != 4:
        raise ValueError(f"initial_state must have shape [rows, HV, V, K], got {list(pool.shape)}")
    _, heads, values, keys = pool.shape
    width = mixed_qkv.shape[-1] - heads * values
    if mixed_qkv.ndim != 2 or width <= 0 or width % (2 * keys):
        raise ValueError(
            f"mixed_qkv must have shape [B, 2 * H * {keys} + {heads * values}], "
            f"got {list(mixed_qkv.shape)}"
        )
    if out.shape != (shape := (mixed_qkv.shape[0], 1, heads, values)):
        raise ValueError(f"out must have shape {list(shape)}, got {list(out.shape)}")
    q, k, v = mixed_qkv[:, None].split([width // 2, width // 2, heads * values], dim=2)
    q, k, v = q.unflatten(2, (-1, keys)), k.unflatten(2, (-1, keys)), v.unflatten(2, shape[2:])
    args = RuleArgs(q, k, v, a, b, a_log, dt_bias, pool, None, scale, normalize_qk)
    return with_raw_gates(args._replace(state_v_first=True), 1, 20)
