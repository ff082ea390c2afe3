"""`linear`'s gradients, and the layer among PyTorch's modes."""

import pytest
import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import hopkern
from checks import assert_accurate
from ops.linear.layer import Layer
from ops.linear.oracle import same_bits

KINDS = {
    "plain": {},
    "gelu": {"activation": "gelu", "dtype": torch.float16},
    "gelu_tanh": {"activation": "gelu_tanh", "residual": True},
    "silu": {"activation": "silu", "residual": True, "fp32_out": True},
    "halves": {"activation": "swiglu", "bias": False},
    "pair": {"activation": "swiglu", "pair": True, "residual": True},
}
each_kind = pytest.mark.parametrize("options", KINDS.values(), ids=list(KINDS))


def plain(layer, tensors):
    """The formula in PyTorch, at the tensors' dtypes."""
    y = functional.linear(tensors["x"], tensors["weight"], tensors.get("bias"))
    if layer.pair:
        value = functional.linear(tensors["x"], tensors["value_weight"], tensors.get("value_bias"))
        y = torch.cat([y, value], -1)
    if layer.activation == "swiglu":
        y = functional.silu(y[..., : layer.n]) * y[..., layer.n :]
    elif layer.activation == "silu":
        y = functional.silu(y)
    elif layer.activation is not None:
        y = functional.gelu(y, approximate="none" if layer.activation == "gelu" else "tanh")
    return y + tensors.get("residual", 0)


def gradients(call, tensors, incoming, names=None, dtype=None):
    leaves = {name: x.detach().to(dtype or x.dtype) for name, x in tensors.items()}
    wanted = [leaves[name].requires_grad_() for name in names or leaves]
    out = call(leaves)
    return torch.autograd.grad(out, wanted, incoming.to(out.dtype))


def check_gradients(layer, call, tensors, names=None):
    incoming = torch.randn(*layer.leading, layer.n, device=tensors["x"].device).to(layer.dtype)
    found = gradients(call, tensors, incoming, names)
    exact = gradients(layer.exact, tensors, incoming, names, torch.float64)
    usual = gradients(lambda leaves: plain(layer, leaves), tensors, incoming, names)
    for each in zip(found, exact, usual, strict=True):
        assert each[0].dtype == each[2].dtype
        assert_accurate(*each)


@each_kind
def test_gradients(device, options):
    layer = Layer((2, 9), 48, 40, **options)
    tensors = layer.tensors(device)
    for names in (None, *([name] for name in tensors)):
        check_gradients(layer, layer.call, tensors, names)


@pytest.mark.parametrize(
    ("leading", "k", "n"), [((), 40, 72), ((0, 3), 8, 8), ((9,), 0, 8), ((2,), 8, 0)]
)
def test_gradients_of_a_vector_and_of_nothing(device, leading, k, n):
    layer = Layer(leading, k, n, **KINDS["pair"])
    check_gradients(layer, layer.call, layer.tensors(device))


def test_a_residual_may_be_updated_in_place_while_training(device):
    def call(leaves):
        stream = leaves["residual"].clone()
        assert layer.call(leaves | {"residual": stream}, out=stream) is stream
        return stream

    layer = Layer((9,), 48, 40, **KINDS["gelu_tanh"])
    check_gradients(layer, call, layer.tensors(device))


def test_an_input_that_the_output_overwrote_is_an_error_in_backward(device):
    x, weight = torch.randn(2, 16, 16, device=device).bfloat16().requires_grad_()
    x = x.clone()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        hopkern.linear(x, weight, out=x).sum().backward()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("stream", [None, torch.float32, torch.bfloat16], ids=str)
def test_autocast(device, dtype, stream):
    layer = Layer((9,), 48, 40, dtype, **KINDS["pair"] | {"residual": stream is not None})
    tensors = {name: x.float() for name, x in layer.tensors(device).items()}
    if stream is not None:
        tensors["residual"] = tensors["residual"].to(stream)
    with torch.autocast(device.type, dtype):
        result, usual = layer.call(tensors), plain(layer, tensors)
        check_gradients(layer, layer.call, tensors)
    assert result.dtype == usual.dtype
    assert_accurate(result, layer.exact(tensors))


TRACERS = {
    "compile": lambda f: torch.compile(f, fullgraph=True, dynamic=True, backend="aot_eager"),
    "checkpoint": lambda f: lambda leaves: checkpoint(f, leaves, use_reentrant=False),
}


@pytest.mark.parametrize("tracer", TRACERS)
@pytest.mark.parametrize("kind", ["plain", "halves", "pair"])
def test_a_trace_has_the_same_gradients(kind, tracer):
    def call(t):
        weight, bias = t["weight"], t.get("bias")
        if layer.pair:
            weight, bias = (weight, t["value_weight"]), torch.cat([bias, t["value_bias"]])
        activation = layer.activation
        return hopkern.linear(
            t["x"], weight, bias, activation=activation, residual=t.get("residual")
        )

    torch.compiler.reset()
    layer = Layer((2, 9), 48, 40, **KINDS[kind])
    tensors, incoming = layer.tensors(), torch.randn(2, 9, 40)
    found = gradients(TRACERS[tracer](call), tensors, incoming)
    assert all(map(same_bits, found, gradients(call, tensors, incoming)))


@each_kind
def test_second_and_forward_derivatives(options):
    def derivatives(formula, tensors):
        def call(x):
            return formula(tensors | {"x": x}).double()

        x = tensors["x"].detach().requires_grad_()
        (first,) = torch.autograd.grad(call(x).square().sum(), x, create_graph=True)
        (second,) = torch.autograd.grad(first, x, direction.to(x.dtype))
        return second, torch.func.jvp(call, (x.detach(),), (direction.to(x.dtype),))[1]

    layer = Layer((9,), 48, 40, **options)
    tensors, direction = layer.tensors(), torch.randn(9, 48).to(layer.dtype)
    with hopkern.backend("reference"):
        found = derivatives(layer.call, tensors)
    exact = derivatives(layer.exact, {name: x.double() for name, x in tensors.items()})
    usual = derivatives(lambda leaves: plain(layer, leaves), tensors)
    for each in zip(found, exact, usual, strict=True):
        assert_accurate(*each)


def test_vmap():
    layer = Layer((9,), 48, 40, **KINDS["pair"])
    cases = [layer.tensors() for _ in range(3)]
    stacked = {name: torch.stack([case[name] for case in cases]) for name in cases[0]}
    assert same_bits(torch.vmap(layer.call)(stacked), torch.stack([*map(layer.call, cases)]))


def test_a_models_options_trace_but_have_no_gradient():
    layer = Layer((9,), 48, 40, norm="layer", channel_scale=True, **KINDS["pair"])
    tensors = layer.tensors()
    assert same_bits(torch.func.functionalize(layer.call)(tensors), layer.call(tensors))
    tensors["norm_weight"].requires_grad_()
    with pytest.raises(RuntimeError, match="for inference"):
        layer.call(tensors).sum().backward()
