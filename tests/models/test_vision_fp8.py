"""Fused blocks of quantized vision transformers, and the scales that they find."""

import copy
import warnings

import pytest
import timm
import torch

import hopkern
from checks import relative_error
from hopkern._runtime.backend import on_hopper
from models.compare import variants
from models.tiny_vision import (
    FAMILIES,
    PIXELS,
    like,
    patched,
)

pytestmark = pytest.mark.usefixtures("_no_gradients")
DINOV2 = FAMILIES["dinov2"]


@pytest.mark.native
@pytest.mark.parametrize(
    ("name", "dtype", "options"),
    [
        ("dinov2", torch.float16, {}),
        ("dinov2", torch.float32, {"scheme": "tensor", "calibration": [PIXELS]}),
        ("clip", torch.bfloat16, {"skip": "*.fc2"}),
        ("eva", torch.float16, {"scheme": "block"}),
        ("depth anything", torch.float16, {}),
    ],
)
def test_fp8(device, calls, name, dtype, options):
    tiny = FAMILIES[name]
    ours, stock = patched(tiny, dtype, device)
    exact = tiny.run(copy.deepcopy(stock).float())
    if "calibration" in options:
        options = options | {"calibration": [like(x, stock) for x in options["calibration"]]}
    with hopkern.backend("auto"):  # A GPU has no kernel for fp32 attention.
        for model in (ours, stock):
            hopkern.quantize(model, **options)
    calls.clear()
    result, plain = tiny.run(ours), tiny.run(stock)
    assert result.dtype == plain.dtype
    assert relative_error(result, exact) < 1.2 * relative_error(plain, exact)
    assert [args.attention.q.weight.dtype for args in calls] == tiny.blocks * [torch.float8_e4m3fn]


@pytest.mark.native
@pytest.mark.parametrize("scheme", ["channel", "block"])
@pytest.mark.parametrize("kind", ["values", "hidden"])
def test_a_token_that_meets_a_bound_does_not_saturate(device, calls, kind, scheme):
    block = timm.models.vision_transformer.Block(256, 4, 1, True, init_values=1.0)
    x = torch.tensor([1.0, -1.0]).repeat(128)
    for norm in (block.norm1, block.norm2):
        norm.weight.fill_(3)
        norm.bias.copy_(2 * x)
    first, idle = (block.attn.qkv, block.ls2) if kind == "values" else (block.mlp.fc1, block.ls1)
    first.weight.copy_(first.weight.sign() / 256)
    first.weight[-2] = x / 256
    first.bias[-2] = 4
    idle.gamma.zero_()
    ours, exact, stock = variants(block.eval(), device, torch.float16)
    for model in (ours, stock):
        hopkern.quantize(model, scheme=scheme)
    x = x.view(1, 1, -1).to(device)
    ours, exact, stock = (model(like(x, model)) - x for model in (ours, exact, stock))
    assert relative_error(ours, exact) < 2 * relative_error(stock, exact) < 0.1
    assert len(calls) == 1


@pytest.mark.native
@pytest.mark.parametrize("scheme", ["channel", "block"])
@pytest.mark.parametrize(("width", "hidden", "channel"), [(648, 44, 43), (264, 300, 18)])
def test_the_hidden_layers_bound_is_tight(device, calls, scheme, width, hidden, channel):
    """A value at the bound is 448 times the scale. Under a higher one, it would be rounded."""
    torch.manual_seed(0)
    block = timm.models.vision_transformer.Block(width, width // 8, init_values=1.0)
    block.mlp = timm.layers.Mlp(width, hidden)
    x = torch.randn(width) * torch.linspace(0.2, 1, width)
    x -= x.mean()
    block.norm2.weight.uniform_(0.5, 3)
    block.norm2.bias.copy_(x * torch.rand(width))
    block.mlp.fc1.weight.mul_(0.1)[channel] = x / block.norm2.weight / 8
    block.mlp.fc1.bias[channel] = 4
    block.mlp.fc2.weight.zero_()[:, channel] = 1
    block.ls1.gamma.zero_()
    ours, _, stock = variants(block.eval(), device, torch.float16)
    for model in (ours, stock):
        hopkern.quantize(model, scheme=scheme)
    x = x.view(1, 1, -1).to(device, torch.float16)
    assert relative_error(ours(x), stock(x)) < 0.005
    assert len(calls) == 1


def test_static_input_scales_saturate_as_in_the_layers(calls):
    ours, stock = patched(DINOV2)
    for model in (ours, stock):
        hopkern.quantize(model, calibration=[PIXELS])
    unclipped = DINOV2.run(stock)
    for name, scale in (*ours.named_buffers(), *stock.named_buffers()):
        if name.endswith("input_scale"):
            scale /= 8
    clipped = DINOV2.run(stock)
    calls.clear()
    assert relative_error(DINOV2.run(ours), clipped) < relative_error(unclipped, clipped) / 10
    assert len(calls) == 2


def test_calibration_does_not_use_up_the_warning_about_hooks():
    ours, _ = patched(DINOV2)
    with warnings.catch_warnings(action="error", category=hopkern.FallbackWarning):
        hopkern.quantize(ours, calibration=[PIXELS])
    ours.encoder.layer[1].norm1.register_forward_hook(lambda *_: None)
    with pytest.warns(hopkern.FallbackWarning, match="norm1 has hooks"):
        DINOV2.run(ours)


@pytest.mark.native
@pytest.mark.parametrize("size", [1e-4, 1.0, 100.0])
def test_fp8_after_dyt_takes_a_stream_of_any_size(device, size):
    block = timm.models.vision_transformer.Block(64, 2, 1, proj_bias=False).eval()
    models = variants(hopkern.nn.convert_norms(block), device, torch.bfloat16)
    for model in models[::2]:
        hopkern.quantize(model)
    x = (size * torch.randn(1, 9, 64)).bfloat16().to(device)
    for model in models:
        for norm in (model.norm1, model.norm2):
            norm.weight.mul_(8 * max(size, 1))  # so that the branches show beside the stream
    ours, exact, stock = (model(like(x, model)) for model in models)
    assert relative_error(ours, exact) < 1.5 * relative_error(stock, exact)


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", ["tensor", "channel", "block"])
@pytest.mark.parametrize("has_dyt", [False, True])
@pytest.mark.parametrize("options", [{}, {"swiglu_mlp": True}, {"scale_mlp": True}], ids=str)
def test_no_launch_is_spent_on_quantizing(calls, scheme, has_dyt, options):
    block = timm.models.eva.EvaBlock(128, 2, **options).eval()
    block = (hopkern.nn.convert_norms(block) if has_dyt else block).cuda().half()
    if not on_hopper(torch.device("cuda")):
        pytest.skip("cuBLAS has no such epilogue")
    hopkern.patch(block)
    hopkern.quantize(block, scheme=scheme)
    with torch.profiler.profile() as profile:
        block(like(torch.randn(2, 300, 128), block))
        torch.cuda.synchronize()
    names = [x.name for x in profile.events() if "hopkern" in x.name]
    assert len(names) == 7 + has_dyt + ("scale_mlp" in options), names
    assert len(calls) == 1
