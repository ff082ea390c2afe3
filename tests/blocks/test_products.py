"""The fused products and their gradients, against their definitions in float64."""

import pytest
import torch

from checks import assert_accurate
from hopkern.blocks import linear_cross_entropy
from hopkern.blocks.projection import Projection
from hopkern.ops.pack_linears import AdaptedLinear
from ops.layer_calls import draw, each_dtype, random
from ops.layer_oracle import exact

pytestmark = pytest.mark.no_cpu_kernel


@pytest.mark.parametrize("trains_weight", [False, True])
def test_linear_cross_entropy(device, monkeypatch, trains_weight):
    monkeypatch.setattr(linear_cross_entropy, "_CHUNK_ROWS", 16)
    x = draw(device, torch.bfloat16, 37, 64).clone().requires_grad_()
    weight = (draw(device, torch.bfloat16, 200, 64) / 4).requires_grad_(trains_weight)
    labels = torch.randint(200, (37,)).to(device)
    labels[::5] = -100
    leaves, scale = [x, weight][: 1 + trains_weight], torch.tensor(0.3, device=device)

    def formula(x, weight):
        logits = (x @ weight.T).to(torch.promote_types(x.dtype, torch.float32))
        return torch.nn.functional.cross_entropy(logits, labels, reduction="sum")

    ours = linear_cross_entropy.linear_cross_entropy(x, weight, labels, -100)
    ours, plain = ([y, *torch.autograd.grad(y, leaves, scale)] for y in (ours, formula(x, weight)))
    for triple in zip(ours, exact(formula, [x, weight], scale), plain, strict=False):
        assert_accurate(*triple)


@each_dtype
@pytest.mark.parametrize("ranks", [[16], [0], [3, 0, 70, 8]], ids=str)
@torch.no_grad()
def test_projection(device, dtype, ranks):
    linears = []
    for size, rank in zip([40, 16, 3, 5], ranks, strict=False):
        a, b = random(device, rank, 72) / 8, random(device, size, rank)
        adapter = (a, b.to(dtype) if rank == 8 else b, 2 / rank) if rank else ()
        linears.append(AdaptedLinear(draw(device, dtype, size, 72) / 8, *adapter))
    projection = Projection(linears)
    residual, grad = (draw(device, dtype, 50, sum(projection.sizes)) for _ in range(2))
    operand, x = projection.new_operand(grad)
    y = projection.forward(operand, x.copy_(random(device, 50, 72)), residual)
    grad_x, grad_adapters = projection.backward(operand, grad)

    def formula(x, *adapters):
        pairs = zip(adapters[::2], adapters[1::2], strict=True)
        weights = [each.weight.double() for each in linears]
        for i, each in enumerate(linears):
            if each.a is not None:
                a, b = next(pairs)
                weights[i] = weights[i] + each.scale * b @ a
        return residual + x @ torch.cat(weights).T

    with torch.enable_grad():
        expected = exact(formula, [x, *projection.adapters], grad)
    assert all(each.dtype == torch.float32 for each in grad_adapters)
    for ours, value in zip([y, grad_x, *grad_adapters], expected, strict=True):
        assert_accurate(ours, value, floor=torch.finfo(dtype).eps)  # two roundings, in series
