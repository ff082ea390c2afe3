"""Real sizes, graphs, streams and overlapping launches."""

import itertools

import pytest
import torch

import hopkern
from hopkern.compat.flashrt import bf16_fp8_linear_bias_bf16
from ops.linear.oracle import (
    FP8,
    SCHEMES,
    Problem,
    assert_rounded_once,
    dynamic_scale,
    quantized,
    same_bits,
)

pytestmark = pytest.mark.gpu

SHAPES = [
    *itertools.product([1, 51, 105, 256, 512], [1152, 2048], [1536, 4608]),
    (8, 14336, 4096),
    (40, 4096, 14336),
    (160, 7168, 2560),
    (192, 14336, 4096),
    (300, 2048, 7168),
    (430, 4096, 6400),
    (600, 1024, 14336),
    (1000, 4000, 4100),
    (1000, 2048, 3000),
    (4096, 1024, 4096),
    (70000, 96, 40),
    (3, 96, 600001),
]


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize(("m", "k", "n"), SHAPES)
def test_real_sizes(device, m, k, n, scheme):
    for dtype, activation in ((torch.bfloat16, None), (torch.float16, "gelu")):
        problem = Problem.random(device, m, k, n, scheme, dtype)
        result = problem.check(activation, dtype)
        fp8_result = problem.with_fp8_input().call(activation=activation, out_dtype=dtype)
        assert same_bits(result, fp8_result)


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("static", [False, True])
def test_graph_replay_follows_new_values_and_scales(device, scheme, static):
    problem, other = (Problem.random(device, 51, 1536, 1536, scheme, static=static) for _ in "ab")
    problem.call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = problem.call()
    for name in ("x", "weight", "weight_scale", "bias", *["input_scale"] * static):
        getattr(problem, name).copy_(getattr(other, name))
    graph.replay()
    assert_rounded_once(out, other.exact())


@pytest.mark.parametrize("m", [1, 51, 105, 256, 768])
def test_a_graph_may_quantize_apart_but_gives_the_same_bits(device, m):
    problem = Problem.random(device, m, 2048, 2048, "tensor")
    expected = problem.call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = problem.call()
    graph.replay()
    assert same_bits(out, expected)


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("m", [1, 105, 2048])
def test_overlapping_launches_keep_a_chain_right(device, m, static):
    """Each layer reads what the last one wrote, and overwrites what the last one read."""
    layers = [Problem.random(device, m, 2048, 2048, "channel", static=False) for _ in range(4)]
    scale = torch.tensor(0.03, device=device) if static else None
    buffers = torch.empty(2, m, 2048, dtype=torch.bfloat16, device=device)

    def chain(pause):
        buffers[0] = layers[0].x
        for index, layer in enumerate(layers * 6):
            x, out = buffers[index % 2], buffers[1 - index % 2]
            hopkern.fp8_linear(
                x, layer.weight, layer.weight_scale, input_scale=scale, bias=layer.bias, out=out
            )
            pause()

    chain(torch.cuda.synchronize)
    expected = buffers.clone()
    assert expected.isfinite().all()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        chain(lambda: None)
    busy = torch.cuda.Stream()
    for repeat in range(20):
        if repeat % 2:
            with torch.cuda.stream(busy):
                layers[1].call()
        graph.replay()
        assert torch.equal(buffers, expected)
    torch.cuda.synchronize()


def test_weight_written_by_the_previous_launch(device):
    problem = Problem.random(device, 16, 2048, 2048)
    sources = torch.randn(8, 2048, 2048, dtype=torch.bfloat16, device=device)
    results = []
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for source in sources:
            problem.weight, problem.weight_scale = hopkern.quantize_fp8(source)
            results.append(problem.call())
    graph.replay()
    for source, result in zip(sources, results, strict=True):
        problem.weight_scale = dynamic_scale(source, "tensor")
        problem.weight = quantized(source, problem.weight_scale).to(FP8)
        assert_rounded_once(result, problem.exact())


@pytest.mark.parametrize("m", [4, 600])
@pytest.mark.parametrize("between", [0, 4, 600], ids="{} rows between".format)
@pytest.mark.parametrize("part", ["whole", "gate", "value"])
def test_a_graph_loads_no_weight_that_an_earlier_product_is_writing(device, part, between, m):
    like = {"dtype": torch.bfloat16, "device": device}
    # The long sum leaves SMs free, on which the later products start long before it ends.
    left, right = torch.randn(512, 16384, **like), torch.randn(1024, 16384, **like) / 128
    x, other = torch.randn(m, 1024, **like), torch.randn(512, 1024, **like)
    unrelated = torch.randn(between, 1024, **like)

    def products(pause):
        weight = hopkern.linear(left, right)
        pause()
        hopkern.linear(unrelated, other)
        if part == "whole":
            return hopkern.linear(x, weight)
        pair = (weight, other) if part == "gate" else (other, weight)
        return hopkern.linear(x, pair, activation="swiglu")

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = products(lambda: None)
    for _ in range(3):
        left.normal_()
        graph.replay()
        assert torch.equal(result, products(torch.cuda.synchronize))


@pytest.mark.parametrize("m", [4, 100])
def test_a_graph_loads_no_weight_that_is_being_quantized(device, m):
    first, second = (Problem.random(device, rows, 2048, 2048, "tensor") for rows in (2048, m))
    bias, scale = second.bias, first.input_scale
    codes = torch.empty_like(second.weight)

    def products(pause):
        bf16_fp8_linear_bias_bf16(first.x, first.weight, bias, scale, scale, input_fp8=codes)
        pause()
        return hopkern.fp8_linear(second.x, codes, scale, input_scale=scale)

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = products(lambda: None)
    for _ in range(3):
        first.x.normal_()
        graph.replay()
        assert torch.equal(result, products(torch.cuda.synchronize))


@pytest.mark.parametrize("m", [1, 40, 100, 700])
@pytest.mark.parametrize(("k", "activation"), [(256, None), (4112, None), (2048, "swiglu")])
def test_weights_loaded_ahead_in_a_graph_give_the_same_bits(device, k, activation, m):
    like = {"dtype": torch.bfloat16, "device": device}
    weights = torch.randn(6, k * 2 if activation else k, k, **like) * k**-0.5
    first = torch.randn(m, k, **like)

    def chain():
        x = first
        for weight in weights:
            x = hopkern.linear(x, weight, activation=activation, residual=x)
        return x

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = chain()
    graph.replay()
    assert torch.equal(result, chain())


@pytest.mark.parametrize(("k", "n"), [(2048, 8), (16, 2048)])
@pytest.mark.alone
def test_past_2_to_the_31_elements(device, k, n):
    tail = Problem.random(device, 300, k, n, "channel", static=False)
    x = torch.zeros(2**20 + 300, k, dtype=torch.bfloat16, device=device)
    x[-300:] = tail.x
    result = hopkern.fp8_linear(x, tail.weight, tail.weight_scale, bias=tail.bias)
    assert_rounded_once(result[-300:], tail.exact())
    assert torch.equal(result[:300], tail.bias.expand(300, n))


def test_tensors_on_different_devices(device):
    problem = Problem.random(device, 3, 32, 8)
    with pytest.raises(ValueError, match="input_scale must be on cuda:0, got cpu"):
        problem.call(input_scale=problem.input_scale.cpu())
