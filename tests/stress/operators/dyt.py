"""DyT and Derf, with their gradients."""

import torch

from ops.dyt import oracle
from stress.problem import HALVES, Operator, Problem, floating, length


def dyt(shape, dtype=torch.bfloat16, own_dtype=False, channels_last=True, **options):
    """With `own_dtype` the parameters have x's."""
    x, kept = torch.randn(shape).to(dtype), dtype if own_dtype else torch.float32
    inputs = oracle.make_inputs(x, channels_last=channels_last, dtype=kept, **options)
    grad_out = oracle.make_gradient(x)
    return Problem(
        inputs,
        lambda **tensors: {"out": oracle.product(**tensors, channels_last=channels_last)},
        lambda results: oracle.assert_matches(results, inputs, grad_out, channels_last),
        learned=list(inputs),
        incoming={"out": grad_out},
    )


def draw(rng, on_cpu):
    most = rng.choice([[5000], [9, 17000], [600, 600], [5000, 40], [5, 70, 600], [3, 40, 9, 24]])
    shape = [length(rng, each, least=int(rng.random() < 0.9)) for each in most]
    if rng.random() < 0.5:
        shape[-1] = -(-shape[-1] // 8) * 8
    flags = {name: rng.random() < 0.5 for name in ("own_dtype", "bias", "erf")}
    channels_last = len(shape) == 1 or rng.random() < 0.6
    return {"shape": shape, "dtype": floating(rng, True), "channels_last": channels_last, **flags}


OPERATORS = {
    "dyt": Operator(
        dyt,
        draw,
        edges=[
            {"shape": shape, "channels_last": len(shape) == 2, "dtype": dtype, "erf": erf}
            for shape in ([67, 264], [9, 13], [2, 3, 264], [3, 5, 131])
            for dtype in (*HALVES, torch.float32)
            for erf in (True, False)
        ],
        full=[{"shape": [4096, 1024]}],
    ),
}
