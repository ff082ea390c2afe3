import pytest
import timm
import torch
from transformers import Dinov2Config, Dinov2Model, ViTConfig, ViTModel

import hopkern
from models.compare import assert_as_close_as_stock, sharpen, variants

SIZES = {"hidden_size": 128, "num_attention_heads": 2, "num_hidden_layers": 2}
IMAGES = {"image_size": 56, "patch_size": 8}


def dinov2(**options):
    return sharpen(Dinov2Model(Dinov2Config(**SIZES, **IMAGES, mlp_ratio=1, **options)))


def vit(**options):
    return sharpen(ViTModel(ViTConfig(**SIZES, **IMAGES, intermediate_size=128, **options)))


def timm_vit(**options):
    sizes = {"img_size": 56, "patch_size": 8, "embed_dim": 128, "num_heads": 2, "depth": 2}
    return sharpen(timm.models.VisionTransformer(**sizes, mlp_ratio=1, **options))


def pixels(device, *leading):
    return torch.randn(*leading, 3, 56, 56, device=device).half()


def like(x, model):
    return x.to(next(model.parameters()).dtype)


@pytest.mark.parametrize("build", [dinov2, vit])
@torch.no_grad()
def test_transformers(device, build):
    models, x = variants(build(), device, torch.float16), pixels(device, 2)
    assert_as_close_as_stock(models, lambda model: [model(x).last_hidden_state])


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
@torch.no_grad()
def test_vit_with_a_padding_mask(implementation):
    models = variants(vit(attn_implementation=implementation), "cpu", torch.float16)
    x, mask = pixels("cpu", 2), torch.rand(2, 50) < 0.5
    assert_as_close_as_stock(models, lambda model: [model(x, attention_mask=mask)[0]])


@pytest.mark.parametrize("build", [dinov2, vit])
def test_attention_weights_are_still_returned(build):
    model, x = build(attn_implementation="eager"), pixels("cpu", 1)
    expected = model(x, output_attentions=True).attentions
    hopkern.patch(model)
    torch.testing.assert_close(model(x, output_attentions=True).attentions, expected)


@pytest.mark.parametrize("build", [dinov2, vit])
def test_attention_dropout_in_training(build):
    model, x = build(attention_probs_dropout_prob=0.5), pixels("cpu", 1)
    hopkern.patch(model)
    assert torch.equal(model(x)[0], model(x)[0])
    assert not torch.equal(model.train()(x)[0], model(x)[0])


def test_fine_tuning_gradients(device):
    models, x = variants(dinov2().train(), device, torch.bfloat16), pixels(device, 2)
    target = torch.randn(2, 50, 128, device=device)

    def gradients(model):
        (model(x)[0] * target).sum().backward()
        return [torch.cat([p.grad.flatten() for p in model.encoder.parameters()])]

    assert_as_close_as_stock(models, gradients)


@pytest.mark.parametrize(
    "options", [{}, {"qk_norm": True, "scale_attn_norm": True, "reg_tokens": 2}], ids=str
)
@torch.no_grad()
def test_timm(device, options):
    models, x = variants(timm_vit(**options), device, torch.float16), pixels(device, 2)
    assert_as_close_as_stock(models, lambda model: [model.forward_features(like(x, model))])


@torch.no_grad()
def test_timm_layer_with_a_gate_and_masks(device):
    layer = timm.layers.Attention(96, 2, attn_head_dim=64, gated=True)
    models, x = variants(sharpen(layer), device, torch.float16), torch.randn(2, 30, 96).half()
    x, mask = x.to(device), torch.rand(2, 1, 30, 30, device=device) < 0.6
    assert_as_close_as_stock(
        models, lambda model: [model(like(x, model), mask), model(like(x, model), is_causal=True)]
    )


@torch.no_grad()
def test_a_module_shaped_like_depth_anything_3s(device):
    def forward(self, x, pos=None, attn_mask=None):
        return hopkern.nn.Attention.forward(self, x, pos, attn_mask)

    members = {"__module__": "depth_anything_3.model.dinov2.layers.attention", "forward": forward}
    options = {"qk_norm": True, "rope": hopkern.nn.RotaryPositionEmbedding2D()}
    layer = type("Attention", (hopkern.nn.Attention,), members)
    models = variants(sharpen(layer(128, 2, attn_backend="sdpa", **options)), device, torch.float16)
    x, pos = torch.randn(2, 30, 128).half().to(device), torch.randint(9, (2, 30, 2), device=device)
    assert_as_close_as_stock(models, lambda model: [model(like(x, model), pos)])


@pytest.mark.parametrize("views", [1, 2])
@torch.no_grad()
def test_depth_anything_3(device, views):
    # Its package pins NumPy 1 and needs Open3D, so it is not a test dependency.
    backbone = pytest.importorskip("depth_anything_3.model.dinov2.vision_transformer")
    sizes = {"img_size": 56, "patch_size": 8, "embed_dim": 128, "num_heads": 2, "depth": 4}
    model = backbone.DinoVisionTransformer(**sizes, alt_start=1, qknorm_start=1, rope_start=2)
    models, x = variants(sharpen(model), device, torch.float16), pixels(device, 1, views)
    assert_as_close_as_stock(
        models, lambda model: model.get_intermediate_layers(like(x, model))[0][0]
    )
