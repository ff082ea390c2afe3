"""Whole blocks of vision transformers run as one call, or say why not."""

import gc
import re
import warnings
import weakref

import peft
import pytest
import timm
import torch
from torch.nn.utils import parametrize

import hopkern
from checks import assert_accurate, relative_error
from hopkern.blocks import vision
from hopkern.models import _patch_embedding, _vision
from models.compare import variants
from models.tiny_vision import (
    EVA,
    FAMILIES,
    PIXELS,
    TEXT,
    VARIANTS,
    VIT,
    depth_anything,
    encoder,
    like,
    of_timm,
    patched,
)

pytestmark = pytest.mark.usefixtures("_no_gradients")
DINOV2 = FAMILIES["dinov2"]


def check(tiny, models, calls):
    with warnings.catch_warnings(action="error", category=hopkern.FallbackWarning):
        assert_accurate(*map(tiny.run, models))
    assert len(calls) % tiny.blocks == 0 < len(calls)


@pytest.mark.native
@pytest.mark.parametrize("name", FAMILIES)
def test_each_family(device, calls, name):
    check(FAMILIES[name], variants(FAMILIES[name].model(), device, torch.float16), calls)


@pytest.mark.ampere
def test_another_gpu_fuses_by_itself(device, monkeypatch, calls):
    monkeypatch.setenv("HOPKERN_EMULATED_GPU", "86")
    monkeypatch.setenv("HOPKERN_EMULATED_SMS", "28")
    tiny = FAMILIES["dinov2 with registers"]
    models = variants(tiny.model(), device, torch.float16)
    with hopkern.backend("auto"):
        check(tiny, models, calls)
        hopkern.quantize(models[0])
        with warnings.catch_warnings(action="error", category=hopkern.FallbackWarning):
            assert relative_error(*map(tiny.run, models[:2])) < 0.14
    assert len(calls) == 2 * tiny.blocks


@pytest.mark.parametrize("name", VARIANTS)
def test_their_variants(calls, name):
    check(VARIANTS[name], variants(VARIANTS[name].model(), "cpu", torch.bfloat16), calls)


@pytest.mark.native
@pytest.mark.parametrize("name", ["dinov2", "clip", "eva", "qwen3.5", "depth anything"])
def test_fp32_weights_under_autocast(device, calls, name):
    tiny = FAMILIES[name]
    ours, stock = patched(tiny, torch.float32, device)
    with torch.autocast(torch.device(device).type, torch.bfloat16):
        result, plain = tiny.run(ours), tiny.run(stock)
    assert result.dtype == plain.dtype
    assert_accurate(result, tiny.run(stock), plain)
    assert len(calls) == tiny.blocks
    assert name == "qwen3.5" or {args.x.dtype for args in calls} == {torch.float32}


@pytest.mark.parametrize("into", [hopkern.nn.DyT, hopkern.nn.Derf])
def test_dyt_for_every_norm(calls, into):
    tiny = VARIANTS["timm, every norm"]
    model = hopkern.nn.convert_norms(tiny.model(), into=into)
    check(tiny, variants(model, "cpu", torch.float16), calls)


def test_hidden_states_a_mask_and_any_size(calls):
    models = variants(FAMILIES["vit"].model(), "cpu", torch.float16)
    for side in (32, 48):
        x, mask = torch.randn(2, 3, side, 16), torch.rand(2, side // 4 + 1) < 0.7
        call = {"output_hidden_states": True, "interpolate_pos_encoding": True}
        results = (model(x, attention_mask=mask, **call).hidden_states for model in models)
        for triple in zip(*results, strict=True):
            assert_accurate(*triple)
    assert [args.tokens.mask is not None for args in calls] == 4 * [True]


@pytest.mark.parametrize(
    "mask",
    [torch.arange(7) >= torch.tensor([[0], [3]]), torch.ones(2, 1, 7, 7, dtype=torch.bool).triu()],
    ids=["left padding", "4-D"],
)
def test_a_mask_means_what_it_does_to_eager_attention(mask):
    ours, stock = patched(VARIANTS["clip, text"])
    for model in (ours, stock):
        model.set_attn_implementation("eager")
    with pytest.warns(hopkern.FallbackWarning, match="its mask is made for 'eager'"):
        assert torch.equal(*(model(TEXT, attention_mask=mask)[0] for model in (ours, stock)))


def test_the_report_knows_that_grouped_queries_are_not_fused():
    tiny = of_timm(EVA, use_rot_pos_emb=True, attn_type="rope", qkv_fused=False, num_kv_heads=1)
    models = variants(tiny.model(), "cpu", torch.float16)
    assert_accurate(*map(tiny.run, models))
    assert hopkern.unpatch(models[0]).fallbacks["blocks.0"] == "attn has grouped queries"


@pytest.mark.parametrize("name", ["dinov2", "dinov3", "siglip", "qwen3.5", "eva", "depth anything"])
def test_a_hook_on_each_part_keeps_its_effect(name):
    def shifted(module, inputs, out):
        return (out[0].roll(1, -1), *out[1:]) if isinstance(out, tuple) else out.roll(1, -1)

    tiny = FAMILIES[name]
    ours, stock = patched(tiny, torch.float32)
    *_, block = (path for path, x in ours.named_modules() if isinstance(x, _vision.Block))
    with hopkern.backend("reference"):  # which fuses fp32
        for part, _ in ours.get_submodule(block).named_modules(prefix=block):
            results = []
            for model in (ours, stock):
                with model.get_submodule(part).register_forward_hook(shifted):
                    results.append(tiny.run(model))
            assert relative_error(*results) < 1e-4, part


@pytest.mark.parametrize("name", ["timm", "eva"])
def test_timms_intermediate_layers(calls, name):
    models, x = variants(FAMILIES[name].model(), "cpu", torch.float16), PIXELS.half()
    layers = (model.forward_intermediates(like(x, model))[1] for model in models)
    for triple in zip(*layers, strict=True):
        assert_accurate(*triple)
    assert len(calls) == 2
    ours, _, stock = (timm.models.create_feature_extractor(m, ["blocks.1.mlp"]) for m in models)
    torch.testing.assert_close(ours(x), stock(x), rtol=0, atol=0)


class Doubled(torch.nn.Module):
    def forward(self, x):
        return 2 * x


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda x: setattr(x.mlp, "act", torch.nn.ReLU()), "mlp.act is a ReLU"),
        (
            lambda x: x.norm2.register_forward_pre_hook(lambda _, y: 1 + y[0].abs()),
            "norm2 has hooks",
        ),
        (lambda x: setattr(x.ls1, "forward", torch.neg), "ls1 has a forward pass that other"),
        (lambda x: setattr(x, "extra", Doubled()), "it has a part that hopkern does not know"),
        (
            lambda x: parametrize.register_parametrization(x.mlp.fc1, "weight", Doubled()),
            "mlp.fc1 is a ParametrizedLinear",
        ),
    ],
)
def test_a_changed_block_runs_its_own_code(calls, change, cause):
    tiny = FAMILIES["timm"]
    models = variants(tiny.model(), "cpu", torch.float16)
    tiny.run(models[0])
    for model in models:
        change(model.blocks[1])
    with pytest.warns(hopkern.FallbackWarning, match=f"fused block of blocks.1 .* because {cause}"):
        assert_accurate(*map(tiny.run, models))
    assert len(calls) == 3
    assert hopkern.unpatch(models[0]).fallbacks["blocks.1"].startswith(cause)


def test_lora_fuses_once_it_is_merged(calls):
    tiny, config = (
        FAMILIES["timm"],
        peft.LoraConfig(target_modules=["qkv"], init_lora_weights=False),
    )
    model = peft.get_peft_model(tiny.model(), config).half().eval()
    expected = tiny.run(model)
    hopkern.patch(model)
    with pytest.warns(hopkern.FallbackWarning, match="qkv has an adapter that is not merged"):
        assert relative_error(tiny.run(model), expected) < 5e-3
    model.merge_adapter()
    assert relative_error(tiny.run(model), expected) < 5e-3
    assert len(calls) == 2


def test_the_causes_that_a_call_brings():
    ours, _ = patched(DINOV2)
    with torch.enable_grad(), pytest.warns(hopkern.FallbackWarning, match="gradients are on"):
        assert DINOV2.run(ours).requires_grad
    with pytest.warns(hopkern.FallbackWarning, match="the model is not bf16 or fp16"):
        DINOV2.run(ours.float())
    args = vision.BlockArgs(torch.ones(1, 3, 64), *ours.encoder.layer[0].read(), vision.Tokens())
    assert "not bf16 or fp16" in vision.vision_block(vision.under_autocast(args, torch.float32))


@pytest.mark.gpu_kernels
@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"dim": 36, "num_heads": 1}, "widths that are multiples of 8"),
        ({"dim": 48, "num_heads": 1, "qk_norm": True}, "head sizes 32, 64, 128 and 256"),
    ],
)
def test_sizes_that_a_gpus_kernels_do_not_take(device, options, cause):
    block = timm.models.vision_transformer.Block(**options, mlp_ratio=1).eval()
    models, x = variants(block, device, torch.float16), torch.randn(1, 5, options["dim"]).half()
    with hopkern.backend("auto"), pytest.warns(hopkern.FallbackWarning) as caught:
        assert_accurate(*(model(like(x, model)) for model in models))
    assert re.search(f"fused block .* because the kernel takes {cause}", str(caught[0].message))


def test_stocks_errors_stay():
    ours, _ = patched(FAMILIES["timm"])
    ours.blocks[0].mlp.fc1.bfloat16()
    with pytest.raises(RuntimeError, match="same dtype"):
        FAMILIES["timm"].run(ours)
    with pytest.raises(RuntimeError, match="normalized_shape"):
        ours.blocks[1](torch.ones(1, 3, 48).half())


def test_no_weight_is_kept_between_calls(calls):
    ours, stock = patched(DINOV2)
    DINOV2.run(ours)
    for model in (ours, stock):
        for parameter in model.encoder.parameters():
            parameter.data.neg_()
    assert relative_error(DINOV2.run(ours), DINOV2.run(stock)) < 5e-3
    assert len(calls) == 4
    weight = weakref.ref(ours.encoder.layer[0].mlp.fc1.weight)
    calls.clear()
    hopkern.quantize(ours)
    gc.collect()
    assert weight() is None


@pytest.mark.parametrize(
    "tiny",
    [
        encoder("dinov2", drop_path_rate=0.5),
        encoder("vit", hidden_dropout_prob=0.5, intermediate_size=64),
        of_timm(VIT, attn_drop_rate=0.5),
    ],
)
def test_dropout_is_left_to_the_stock_code_without_a_word(calls, tiny):
    ours, _ = patched(tiny)
    with warnings.catch_warnings(action="error", category=hopkern.FallbackWarning):
        tiny.run(ours)
    assert len(calls) == 2
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert not torch.equal(tiny.run(ours.train()), tiny.run(ours))
    assert len(calls) == 2
    assert not [each for each in caught if "fused block" in str(each.message)]


@pytest.mark.parametrize("name", FAMILIES)
def test_training_runs_on_our_attention(calls, name):
    tiny = FAMILIES[name]
    models = variants(tiny.model(), "cpu", torch.bfloat16)
    graphs = []

    @torch.enable_grad()
    def gradients(model):
        torch.manual_seed(0)  # DINOv3 shifts its positions at random.
        out = tiny.run(model.train())
        graphs.append(_nodes(out.grad_fn, set()))
        (out * torch.randn(out.shape)).sum().backward()
        return torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])

    with warnings.catch_warnings(action="error", category=hopkern.FallbackWarning):
        assert_accurate(*map(gradients, models))
    ours, _, stock = ([x for x in each if "ScaledDotProduct" in x.name()] for each in graphs)
    assert stock
    assert not ours
    assert not calls


def _nodes(node, seen):
    if node is not None and node not in seen:
        seen.add(node)
        for following, _ in node.next_functions:
            _nodes(following, seen)
    return seen


def test_frozen_blocks_fuse_while_a_later_one_trains(calls):
    ours, _ = patched(DINOV2)
    ours.train().requires_grad_(False).encoder.layer[1].requires_grad_()
    with torch.enable_grad(), warnings.catch_warnings(action="error"):
        DINOV2.run(ours).sum().backward()
    assert len(calls) == 1
    assert ours.encoder.layer[1].norm1.weight.grad.any()


@pytest.mark.gpu_kernels
@pytest.mark.parametrize("name", [name for name in FAMILIES if name != "qwen3.5"])
def test_the_patch_embedding_is_a_linear_layer(device, monkeypatch, name):
    models = variants(FAMILIES[name].model(), device, torch.float16)
    convs = [next(x for x in model.modules() if isinstance(x, torch.nn.Conv2d)) for model in models]
    x = torch.randn(2, 3, 35, 18).half()
    exact, plain = (conv(like(x, conv)) for conv in convs[1:])
    with pytest.raises(RuntimeError, match="type"):
        convs[0](x.to(device).float())
    with torch.enable_grad():
        assert convs[0](x.to(device)).requires_grad
    monkeypatch.delattr(torch.nn.Conv2d, "_conv_forward")
    assert_accurate(convs[0](x.to(device)), exact, plain)


@pytest.mark.gpu_kernels
@pytest.mark.parametrize("name", ["dinov2", "dinov2 with registers", "depth anything"])
def test_the_tokens_and_their_positions_are_one_call(device, monkeypatch, name):
    models = variants(FAMILIES[name].model(), device, torch.float16)

    def embed(model, x):
        if name == "depth anything":
            return model.prepare_tokens_with_masks(like(x, model)[None])
        return model.embeddings(x.to(device))  # which rounds fp32 pixels

    images = [torch.randn(2, 3, 32, width).half().float() for width in (32, 48)]
    expected = [[embed(model, x) for model in models[1:]] for x in images]
    with pytest.raises((ValueError, RuntimeError), match="channel"):
        embed(models[0], images[0][:, :2])
    monkeypatch.delattr(_patch_embedding.PatchEmbedding, "forward")
    monkeypatch.delattr(torch.nn.Conv2d, "_conv_forward")
    for x, (exact, plain) in zip(images, expected, strict=True):
        assert_accurate(embed(models[0], x), exact, plain)


@pytest.mark.native
def test_dinov2_runs_several_blocks_a_call(device, calls):
    tiny = encoder("dinov2", mlp_ratio=1, num_hidden_layers=7)
    models = variants(tiny.model(), device, torch.float16)
    together = tiny.run(models[0])
    assert [len(args.following) for args in calls] == 3 * [2] + 4 * [3]
    assert torch.equal(together, tiny.run(models[0], return_dict=True))
    for model in models:
        model.encoder.layer[5].norm2.register_forward_hook(lambda _, x, out: -out)
    with pytest.warns(hopkern.FallbackWarning, match="layer.5 .* norm2 has hooks"):
        assert_accurate(*map(tiny.run, models))


@pytest.mark.native
@pytest.mark.parametrize("taken", [1, [0, 2, 3]])
def test_depth_anything_runs_several_blocks_a_call_on_one_view(device, calls, taken):
    models = variants(depth_anything(mlp_ratio=1, depth=8).model(), device, torch.float16)
    options = {"cam_token": None, "export_feat_layers": [], "ref_view_strategy": "first"}
    results = [
        m.get_intermediate_layers(like(PIXELS, m)[:, None], taken, **options) for m in models
    ]
    assert [extra for _, extra in results] == [[], [], []]
    for pairs in zip(*(layers for layers, _ in results), strict=True):
        for ours, exact, stock in zip(*pairs, strict=True):
            assert (ours.shape, ours.stride()[-1], ours.dtype) == (stock.shape, 1, stock.dtype)
            assert_accurate(ours, exact, stock)
    assert len(calls) == 8
    assert any(args.following for args in calls)


@pytest.mark.parametrize("name", ["dinov2", "dinov2 with registers", "depth anything"])
@pytest.mark.parametrize("kind", ["register_forward_hook", "register_forward_pre_hook"])
def test_hooks_outside_the_blocks_still_run(name, kind):
    tiny = FAMILIES[name]
    ours, stock = patched(tiny, torch.float32)

    def count_calls(model, path):
        seen = []
        with getattr(model.get_submodule(path), kind)(lambda *_: seen.append(path)):
            tiny.run(model)
        return len(seen)

    with hopkern.backend("reference"):  # which fuses fp32
        for path, _ in ours.named_modules():
            if not re.search(r"\d\.", path):
                assert count_calls(ours, path) == count_calls(stock, path), path
