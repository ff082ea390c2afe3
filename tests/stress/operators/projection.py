"""Both passes of the fused layers' projection, with its adapters' kernels."""

import torch

from checks import assert_accurate, rounding
from hopkern._runtime.library import binding
from hopkern.blocks.direct import refusal
from hopkern.blocks.layers import Mlp
from hopkern.blocks.linear_cross_entropy import FusedArgs
from hopkern.blocks.node import Gradients
from hopkern.blocks.projection import Projection
from hopkern.blocks.projection_args import AdaptedRowsArgs, Layers
from hopkern.blocks.weights import Adapter, Linear, MlpWeights
from hopkern.ops.norm import Norm
from ops import layer_oracle as oracle
from stress.operators.layers import (
    FORMS,
    as_weight,
    decoder_layer,
    draw_dtypes,
    randn,
    stored_weight,
)
from stress.problem import HALVES, Operator, Problem, integer, length, poison

SCALE = 0.25


def projection(rows, width, layers, dtype=torch.bfloat16, kept=torch.float32, has_room=False):
    """Each of the `layers` is (output channels, the weight's form, each adapter's rank and p).

    With `has_room`, y's gradient comes with spare columns.
    """
    outputs = sum(size for size, _, _ in layers)
    inputs = {"x": randn(dtype, rows, width) / 8, "grad": randn(dtype, rows, outputs) / 8}
    inputs["seed"] = torch.randint(2**62, (1,))
    weights, names = [], []
    for i, (size, form, adapters) in enumerate(layers):
        tensors, weight = stored_weight(form, dtype, size, width)
        inputs |= {f"{name}_{i}": x for name, x in tensors.items()}
        weights.append(weight.to(dtype).double())
        for j, (rank, _) in enumerate(adapters):
            names += f"a{i}{j}", f"b{i}{j}"
            pair = (randn(dtype, *shape).to(kept) for shape in ((rank, width), (size, rank)))
            inputs |= zip(names[-2:], pair, strict=True)

    def forward(x, grad, seed, **tensors):
        def linear(i):
            own = {name[:-2]: x for name, x in tensors.items() if name.endswith(f"_{i}")}
            adapters = [
                Adapter(tensors[f"a{i}{j}"], tensors[f"b{i}{j}"], SCALE, probability)
                for j, (_, probability) in enumerate(layers[i][2])
            ]
            return Linear(as_weight(**own), None, tuple(adapters))

        layer = Projection(tuple(map(linear, range(len(layers)))), dtype)
        if layer.layers.seed is not None:
            layer.layers = layer.layers._replace(seed=seed)
        operand = layer.new_operand(x).fill_(torch.nan)
        operand[:, :width] = x
        y = layer.forward(operand)
        if has_room:
            grad, given = torch.full_like(y, torch.nan), grad
            grad[:, :outputs] = given
        gradients = Gradients([id(tensors[name]) for name in names])
        results = {"y": y[:, :outputs], "x": layer.backward(operand, grad, gradients)}
        return results | dict(zip(names, gradients.found.values(), strict=True))

    def formula(x, *leaves):
        """t and its gradient are rounded, so a small sum over them is judged by those."""
        parts, stream, leaves = [], 0, iter(leaves)
        for weight, (_, _, adapters) in zip(weights, layers, strict=True):
            parts.append(x @ weight.T)
            for rank, probability in adapters:
                seed = inputs["seed"].item()
                mask = oracle.kept(rows, width, seed, stream, probability) if probability else 1
                t = (x * mask / (1 - probability)) @ next(leaves).T
                if t.requires_grad:
                    t.register_hook(lambda grad: grad.to(dtype).double())
                t = t + (t.to(dtype) - t).detach()
                parts[-1] = parts[-1] + SCALE * t @ next(leaves).T
                stream += rank + -rank % 8
        return torch.cat(parts, dim=1)

    def check(results):
        leaves = [inputs[name] for name in ("x", *names)]
        expected = oracle.exact(formula, leaves, inputs["grad"])
        for result, exact in zip(results.values(), expected, strict=True):
            assert_accurate(result, exact, floor=torch.finfo(dtype).eps)  # two roundings, in series

    return Problem(inputs, forward, check)


def mlp(rows, width, units, rank, has_bias=False, dtype=torch.bfloat16):
    """The whole block, whose backward pass recomputes the gate and the value."""
    shapes = {"gate": (units, width), "up": (units, width), "down": (width, units)}
    inputs = {name: randn(dtype, rows, width) for name in ("x", "grad")}
    inputs["scale"] = randn(dtype, width) / 4
    for name, (size, depth) in shapes.items():
        inputs[name] = randn(dtype, size, depth) / depth**0.5
        inputs[f"{name}_bias"] = randn(dtype, size) if has_bias else None
        inputs |= {
            f"{name}_a": torch.randn(rank, depth) / depth**0.5,
            f"{name}_b": torch.randn(size, rank),
        }
    names = [f"{name}_{part}" for name in shapes for part in "ab"]

    def forward(x, grad, scale, **tensors):
        def linear(name):
            adapter = Adapter(tensors[f"{name}_a"], tensors[f"{name}_b"], SCALE)
            return Linear(as_weight(tensors[name]), tensors.get(f"{name}_bias"), (adapter,))

        block = Mlp(MlpWeights(Norm(scale, 1.0, 1e-6), *map(linear, shapes)), dtype)
        gradients = Gradients([id(tensors[name]) for name in names])
        (y,), saved = block.forward((x,))
        results = {"y": y, "x": block.backward(saved, (grad,), gradients)[0]}
        return results | dict(zip(names, gradients.found.values(), strict=True))

    def formula(x, *leaves):
        given = inputs | dict(zip(names, leaves, strict=True))

        def linear(name, h):
            weight, a, b = (given[name + part].to(h.dtype) for part in ("", "_a", "_b"))
            y = h @ weight.T + SCALE * (h @ a.T) @ b.T
            return y + given[f"{name}_bias"] if has_bias else y

        h = oracle.normed(x.double(), Norm(inputs["scale"], 1.0, 1e-6)).to(x.dtype)
        return x + linear("down", torch.nn.functional.silu(linear("gate", h)) * linear("up", h))

    def check(results):
        leaves = [inputs[name].clone().requires_grad_() for name in ("x", *names)]
        plain = [y := formula(*leaves), *torch.autograd.grad(y, leaves, inputs["grad"])]
        expected = oracle.exact(formula, leaves, inputs["grad"])
        for triple in zip(results.values(), expected, plain, strict=True):
            assert_accurate(*triple, floor=torch.finfo(dtype).eps)

    return Problem(inputs, forward, check)


def adapted_rows(size, width, rank, dtype=torch.bfloat16):
    inputs = {"weight": randn(dtype, size, width), "other": torch.rand(size, width)}
    inputs |= {"a": randn(dtype, rank, width).abs(), "b": randn(dtype, size, rank).abs()}

    def forward(weight, a, b, other):
        layers = Layers((Linear(as_weight(weight), None, (Adapter(a, b, SCALE),)),), None)
        results = {name: other.new_empty(size) for name in ("norms", "products")}
        for given, out in zip((None, other), results.values(), strict=True):
            args = AdaptedRowsArgs(layers, weight.new_empty(1, 8), given, out)
            assert refusal(binding.adapted_rows, args) is None
        return results

    def check(results):
        weight, other, a, b = (x.double() for x in inputs.values())
        adapted = weight + SCALE * b @ a
        for result, exact in zip(
            results.values(), (adapted.norm(dim=1), (adapted * other).sum(1)), strict=True
        ):
            assert_accurate(result, exact, floor=rounding(dtype))

    return Problem(inputs, forward, check)


def linear_cross_entropy(rows, classes, width, offset=0, index_dtype=torch.int64):
    """Every other row's logits lie around `offset`."""
    x, weight = (torch.randint(-4, 5, (n, width)).bfloat16() / 4 for n in (rows, classes))
    x[:, 0], weight[:, 0] = offset * (torch.arange(rows) % 2), 1  # Their sums are exact in fp32.
    labels = torch.randint(classes, (rows,)).masked_fill(torch.rand(rows) < 0.2, -100)
    inputs = {"x": x, "weight": weight, "labels": labels.to(index_dtype)}
    outputs = {"gradient": poison([rows, classes], x.dtype)}
    outputs |= {name: poison([rows], torch.float32) for name in ("factors", "losses")}

    def forward(**tensors):
        assert refusal(binding.linear_cross_entropy, FusedArgs(**tensors, ignored=-100)) is None
        return {name: tensors[name] for name in outputs}

    def check(results):
        logits, loss = (
            (x.float() @ weight.float().T).bfloat16(),
            torch.nn.CrossEntropyLoss(reduction="none"),
        )
        losses, gradient = oracle.exact(lambda x: loss(x, labels), [logits], torch.ones(rows))
        assert_accurate(results["losses"], losses)
        found = results["gradient"].double() * results["factors"][:, None]
        assert_accurate(found, gradient, floor=rounding(x.dtype))

    return Problem(inputs | outputs, forward, check, [*outputs])


def draw_adapted_rows(rng, on_cpu):
    sizes = {"size": length(rng, 200, 1), "width": 8 * length(rng, 80, 8)}
    return sizes | {"rank": length(rng, 70, 2), "dtype": rng.choice(HALVES)}


def draw_linear_cross_entropy(rng, on_cpu):
    sizes = {"rows": length(rng, 300, 4), "classes": 8 * length(rng, 100, 1)}
    sizes |= {"width": length(rng, 140, 1), "index_dtype": integer(rng)}
    return sizes | {"offset": rng.choice([0, 0, 56, -48, 96, -160])}


def draw_mlp(rng, on_cpu):
    sizes = {name: 8 * length(rng, 40, 4) for name in ("width", "units")}
    sizes |= {"rows": length(rng, 600, 16), "rank": length(rng, 20, 4)}
    return sizes | {"has_bias": rng.random() < 0.3, "dtype": rng.choice(HALVES)}


def draw_projection(rng, on_cpu):
    most, probabilities = rng.choice([16, 16, 80]), rng.choice([[0], [0, 0.1, 0.5]])

    def layer():
        count = rng.choice([0, 1, 1, 1, 3])
        adapters = [(length(rng, most, 1), rng.choice(probabilities)) for _ in range(count)]
        return length(rng, rng.choice([40, 600]), 3), rng.choice(FORMS), adapters

    return {
        "rows": length(rng, 400, 3),
        "width": 8 * length(rng, 90, 1),
        "layers": [layer() for _ in range(rng.randint(1, 4))],
        "has_room": rng.random() < 0.5,
        **draw_dtypes(rng),
    }


OPERATORS = {
    "projection": decoder_layer(
        projection,
        draw_projection,
        edges=[
            {"rows": 70, "width": 648, "layers": [(261, "block", [(12, 0)])], "has_room": True},
            {
                "rows": 70,
                "width": 72,
                "layers": [
                    (19, "plain", [(70, 0.3), (3, 0)]),
                    (3, "fp32", []),
                    (5, "nested", [(8, 0.1)]),
                ],
            },
        ],
        full=[
            {
                "rows": 2100,
                "width": 520,
                "layers": [(size, "plain", [(16, p)]) for size in (4096, 16)],
            }
            for p in (0, 0.05)
        ],
    ),
    "adapted_rows": decoder_layer(
        adapted_rows, draw_adapted_rows, edges=[{"size": 5, "width": 264, "rank": 3}], full=[]
    ),
    "linear_cross_entropy": Operator(
        linear_cross_entropy,
        draw_linear_cross_entropy,
        edges=[{"rows": 67, "classes": 264, "width": 72, "offset": x} for x in (0, 96, -160)],
        full=[{"rows": 300, "classes": 30_000, "width": 256, "offset": 96}],
        backends=["hopper"],
    ),
    "mlp": decoder_layer(
        mlp,
        draw_mlp,
        edges=[
            {"rows": 70, "width": 200, "units": 136, "rank": 5, "has_bias": x}
            for x in (False, True)
        ],
        full=[{"rows": 2400, "width": 256, "units": 1800, "rank": 16}],
    ),
}
