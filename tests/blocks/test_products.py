"""The fused products and their gradients, against their definitions in float64."""

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from checks import assert_accurate
from hopkern.blocks import linear_cross_entropy
from hopkern.blocks.dora import projection_of
from hopkern.blocks.head import head_of
from hopkern.blocks.node import Gradients
from hopkern.blocks.weights import Adapter, Linear
from hopkern.ops.pack import Weight
from ops.layer_calls import draw, each_dtype, random
from ops.layer_oracle import exact

pytestmark = pytest.mark.no_cpu_kernel


@pytest.mark.parametrize("summed", [True, False])
@pytest.mark.parametrize(("trains_weight", "skips"), [(False, False), (True, True)])
def test_linear_cross_entropy(device, monkeypatch, trains_weight, skips, summed):
    classes = 203 if trains_weight else 200
    monkeypatch.setattr(linear_cross_entropy, "_CHUNK_ROWS", 16)
    x = draw(device, torch.bfloat16, 37, 64).clone().requires_grad_()
    weight = (draw(device, torch.bfloat16, classes, 64) / 4).requires_grad_(trains_weight)
    labels = torch.randint(classes, (37,)).to(device)
    labels[::5] = -100
    leaves = [x, weight][: 1 + trains_weight]
    scale = torch.tensor(0.3, device=device) if summed else random(device, 37)

    def formula(x, weight):
        logits = (x @ weight.T).to(torch.promote_types(x.dtype, torch.float32))
        return torch.nn.functional.cross_entropy(
            logits, labels, reduction="sum" if summed else "none"
        )

    head = head_of(x, Linear(Weight(weight)), x.dtype)
    rows = (labels != -100).nonzero()[:, 0] if skips else None
    ours = linear_cross_entropy.linear_cross_entropy(head, labels, -100, rows, summed=summed)
    ours, plain = ([y, *torch.autograd.grad(y, leaves, scale)] for y in (ours, formula(x, weight)))
    for triple in zip(ours, exact(formula, [x, weight], scale), plain, strict=False):
        assert_accurate(*triple)


# Each layer's adapters, by their rank and options, and then what else it trains.
LAYERS = {
    "one adapter": [([16], "")],
    "none": [([], "")],
    "mixed ranks": [([3], ""), ([], ""), ([70], ""), ([8], "")],
    "weights and biases": [([], "weight bias"), ([4], "fp32 weight"), ([], "bias")],
    "several adapters": [([4, (8, "bias")], "bias"), ([2], "")],
    "dropout": [([(8, "dropout"), (3, "dropout")], ""), ([4], ""), ([(4, "dropout")], "weight")],
    "DoRA": [([(8, "DoRA")], "bias"), ([4], "weight"), ([(3, "DoRA dropout")], "bias")],
}


def build(device, dtype, size, adapters, trained):
    def adapter(rank, options=""):
        a, b = random(device, rank, 72) / 8, random(device, size, rank)
        bias = random(device, size) if "bias" in options else None
        magnitude = 1 + random(device, size).abs() if "DoRA" in options else None
        b = b.to(dtype) if rank == 8 else b
        return Adapter(a, b, 1 / rank, 0.25 * ("dropout" in options), bias, magnitude)

    weight = draw(device, dtype, size, 72) / 8
    bias = random(device, size).to(dtype) if "bias" in trained else None
    made = tuple(adapter(*each) if isinstance(each, tuple) else adapter(each) for each in adapters)
    linear = Linear(Weight(weight.float() if "fp32" in trained else weight), bias, made)
    leaves = [x for x in tree_leaves(linear) if torch.is_tensor(x)]
    leaves[0].requires_grad_("weight" in trained)
    return linear, leaves[0 if "weight" in trained else 1 :]


def definition(x, linear, masks):
    weight = linear.weight.values
    y = x @ weight.T + (0 if linear.bias is None else linear.bias)
    for a, b, scale, _, bias, magnitude in linear.adapters:
        change = scale * b @ a
        if magnitude is not None:
            adapted = weight + change
            change = (magnitude / adapted.detach().norm(dim=1))[:, None] * adapted - weight
        y = y + (x * next(masks)) @ change.T + (0 if bias is None else scale * bias)
    return y


@each_dtype
@pytest.mark.parametrize("case", LAYERS)
@torch.no_grad()
def test_projection(device, dtype, case):
    pairs = zip([40, 16, 19, 5], LAYERS[case], strict=False)
    linears, trained = zip(
        *(build(device, dtype, size, *each) for size, each in pairs), strict=True
    )
    trained, projection = tree_leaves(trained), projection_of(linears, dtype)
    residual, grad = (draw(device, dtype, 50, projection.outputs) for _ in range(2))
    operand = projection.new_operand(grad).fill_(torch.nan)
    x = operand[:, :72].copy_(random(device, 50, 72))
    y = projection.added_to(residual, operand)
    gradients = Gradients([id(each) for each in trained])
    grad_x, layers = projection.backward(operand, grad, gradients), projection.layers
    masks = [
        layers.dropped(torch.ones_like(x), term).bool().double() / (1 - term.adapter.dropout)
        for term in layers.terms()
    ]
    dropping = [mask for mask in masks if not mask.all()]
    assert len({mask.sum(0).cpu().numpy().tobytes() for mask in dropping}) == len(dropping)
    assert len(dropping) == str(LAYERS[case]).count("dropout")

    def formula(x, *leaves):
        given, each_mask = dict(zip(map(id, trained), leaves, strict=True)), iter(masks)
        wide = tree_map_only(torch.Tensor, lambda x: given.get(id(x), x.double()), linears)
        return residual + torch.cat([definition(x, each, each_mask) for each in wide], dim=1)

    with torch.enable_grad():
        expected = exact(formula, [x, *trained], grad)
    found = list(gradients.found.values())
    assert all(
        g.dtype == torch.float32 for g, p in zip(found, trained, strict=True) if p.itemsize == 4
    )
    for ours, value in zip([y, grad_x, *found], expected, strict=True):
        assert_accurate(ours, value, floor=torch.finfo(dtype).eps)  # two roundings, in series
