"""Replayed and captured vision blocks follow every change of their inputs and weights."""

import copy

import pytest
import torch

import hopkern
from checks import batch_invariance, relative_error
from hopkern._runtime.backend import on_hopper
from models.tiny_vision import (
    FAMILIES,
    PIXELS,
    encoder,
    like,
    patched,
)

pytestmark = pytest.mark.usefixtures("_no_gradients")
DINOV2 = FAMILIES["dinov2"]


@pytest.mark.gpu
@pytest.mark.parametrize("is_fp8", [False, True])
def test_a_repeated_call_is_replayed_and_follows_every_change(is_fp8):
    ours, _ = patched(DINOV2, device="cuda")
    if is_fp8:
        hopkern.quantize(ours)
    layer, x = ours.encoder.layer[0], like(torch.randn(2, 300, 64), ours)
    changes = [
        lambda: None,
        x.normal_,
        layer.norm1.weight.neg_,
        lambda: setattr(layer.norm2, "eps", 0.5),
        lambda: setattr(layer.mlp.fc2.bias, "data", -layer.mlp.fc2.bias),
    ]
    for change in changes:
        change()
        expected = copy.deepcopy(layer)(x)
        for _ in range(8):
            assert torch.equal(layer(x), expected)
    if not on_hopper(x.device):
        return  # cuBLAS takes scratch of its own, so nothing is recorded.
    for other in (lambda: hopkern.backend("ampere"), batch_invariance):
        with other():
            assert torch.equal(layer(x), copy.deepcopy(layer)(x))
    for _ in range(8):
        assert torch.equal(layer(x), expected)
    for is_replayed in (True, False):
        layer.norm1.eps *= 1 if is_replayed else 2
        with torch.profiler.profile() as profile:
            layer(x)
        assert any("LaunchKernel" in event.name for event in profile.events()) != is_replayed


@pytest.mark.gpu
def test_a_repeated_model_follows_every_change():
    ours, _ = patched(encoder("dinov2_with_registers", num_hidden_layers=4), device="cuda")
    x, tokens, last = like(PIXELS, ours), ours.embeddings, ours.encoder.layer[3]
    changes = [
        x.normal_,
        tokens.position_embeddings.neg_,
        lambda: setattr(tokens.register_tokens, "data", torch.randn_like(tokens.register_tokens)),
        lambda: setattr(last.norm2, "eps", 0.5),
        lambda: last.register_forward_pre_hook(lambda _, args: (-args[0], *args[1:])),
    ]
    for change in changes:
        change()
        expected = copy.deepcopy(ours)(x, return_dict=True)[0]  # by the library's own loop
        for _ in range(8):
            assert torch.equal(ours(x)[0], expected)


@pytest.mark.gpu
@pytest.mark.parametrize("weights", ["fp16", "fp32", "fp8", "fp8 after dyt"])
@pytest.mark.parametrize("is_gated", [False, True])
def test_blocks_that_overlap_give_the_bits_of_blocks_that_do_not(weights, is_gated):
    """Weights are joined, rounded and bounded while the previous block's last product runs."""
    sizes = {"hidden_size": 512, "num_attention_heads": 8, "num_hidden_layers": 2}
    tinies = [encoder("dinov2", **sizes, mlp_ratio=n, use_swiglu_ffn=is_gated) for n in (4, 1)]
    ours, other = (tiny.model().cuda() for tiny in tinies)
    ours.encoder.layer.extend([*other.encoder.layer, *ours.encoder.layer[::-1]])
    if "dyt" in weights:
        ours = hopkern.nn.convert_norms(ours)
    hopkern.patch(ours if weights == "fp32" else ours.half())
    if "fp8" in weights:
        hopkern.quantize(ours)
    x = like(torch.randn(70, 3, 32, 32), ours)
    with torch.autocast("cuda", torch.bfloat16, enabled=weights == "fp32"):
        expected = ours.embeddings(x)
        for layer in ours.encoder.layer:
            expected = layer(expected)
        expected = ours.layernorm(expected)
        for _ in range(30):
            assert torch.equal(ours(x)[0], expected)


@pytest.mark.gpu
@pytest.mark.parametrize("views", [1, 2])
def test_depth_anythings_backbone_can_be_captured(views):
    ours, _ = patched(FAMILIES["depth anything"], device="cuda")
    x, graph = like(torch.randn(2, views, 3, 32, 32), ours), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = ours.get_intermediate_layers(x)[0][0][0]
    x.normal_()
    expected = ours.get_intermediate_layers(x)[0][0][0]  # before the graph has filled anything
    graph.replay()
    assert relative_error(out, expected) < 1e-3
    assert relative_error(out, ours.get_intermediate_layers(x)[0][0][0]) < 1e-3


@pytest.mark.gpu
@pytest.mark.parametrize("is_fp8", [False, True])
def test_a_graph_needs_no_warm_up_and_follows_the_weights(calls, is_fp8):
    ours, _ = patched(DINOV2)
    layer, x = ours.cuda().encoder.layer[0], like(torch.randn(2, 300, 64), ours)
    if is_fp8:
        hopkern.quantize(ours)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = layer(x)
    x.normal_()
    for parameter in layer.parameters():
        parameter.neg_()
    graph.replay()
    assert relative_error(out, layer(x)) < 1e-3
    assert len(calls) == 2
