import copy
from types import MethodType

import pytest
import torch
from torch import nn

import hopkern
from checks import relative_error
from hopkern.nn import Derf, DyT, convert_norms
from models.tiny_qwen import qwen

pytestmark = pytest.mark.filterwarnings("error:convert_norms")


def norms_of(model, kind=DyT):
    return [module for module in model.modules() if isinstance(module, kind)]


def test_keeps_parameters_sharing_mode_and_freezing():
    shared = nn.LayerNorm((2, 4))
    frozen = nn.RMSNorm(4, dtype=torch.bfloat16).requires_grad_(False)
    model = nn.Sequential(shared, nn.Sequential(shared, frozen), nn.GroupNorm(1, 2)).eval()
    assert convert_norms(model, alpha_init_value=0.25) is model
    first, second = norms_of(model)
    assert model[0] is model[1][0] is first
    assert first.weight is shared.weight
    assert first.bias is shared.bias
    assert first.alpha.item() == 0.25
    assert not first.training
    assert second.bias is None
    assert second.alpha.dtype == torch.bfloat16
    assert not second.alpha.requires_grad
    assert isinstance(model[2], nn.GroupNorm)


def test_a_bare_norm_without_weights_learns_only_its_scalars():
    module = convert_norms(nn.LayerNorm(4, elementwise_affine=False), into=Derf)
    assert list(module.state_dict()) == ["alpha", "shift"]
    x = torch.randn(3, 4)
    torch.testing.assert_close(module(x), torch.erf(0.5 * x))


def test_pytorchs_encoder_uses_the_new_modules_for_inference_too():
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
    model = convert_norms(nn.TransformerEncoder(layer, 2))
    x, padding = torch.randn(2, 3, 8), torch.tensor([[False, False, True], [False] * 3])
    expected = model(x, src_key_padding_mask=padding)
    with torch.no_grad():
        torch.testing.assert_close(model.eval()(x, src_key_padding_mask=padding), expected)


@pytest.mark.parametrize("where", ["cpu", "meta"])
def test_finds_the_channels_of_a_convnext(where):
    timm = pytest.importorskip("timm")
    with torch.device(where):
        model = timm.models.ConvNeXt(depths=(1, 1, 1, 1), dims=(3, 8, 8, 8))
    layouts = [not isinstance(m, timm.layers.LayerNorm2d) for m in norms_of(model, nn.LayerNorm)]
    assert set(layouts) == {True, False}
    assert [module.channels_last for module in norms_of(convert_norms(model))] == layouts
    assert {parameter.device.type for parameter in model.parameters()} == {where}


@pytest.mark.parametrize("family", ["llama", "gemma"])  # Gemma multiplies by 1 + weight
def test_language_models_start_with_unit_scale_and_train(family):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "vocab_size": 32, "head_dim": 8}
    counts = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(family, **sizes, **counts)
    model = transformers.AutoModelForCausalLM.from_config(config)
    random_state = torch.get_rng_state()
    norms = norms_of(convert_norms(model))
    assert torch.equal(torch.get_rng_state(), random_state)
    assert len(norms) == 3
    tokens = torch.randint(32, (2, 5))
    model(tokens, labels=tokens).loss.backward()
    for norm in norms:
        assert (norm.weight == 1).all()
        assert norm.alpha.grad.abs() > 0


class GatedRMSNorm(nn.RMSNorm):
    def forward(self, x, gate=1):
        return super().forward(x) * gate


class LayerNormAct(nn.LayerNorm):
    def forward(self, x):
        return super().forward(x).relu()


def test_leaves_a_norm_that_does_more_and_says_so():
    scaled = nn.LayerNorm(8)
    scaled.scale = nn.Parameter(torch.ones(1))
    model = nn.Sequential(GatedRMSNorm(8), LayerNormAct(8), scaled, nn.LayerNorm(8))
    with pytest.warns(
        UserWarning, match=r"0 \(GatedRMSNorm\), 1 \(LayerNormAct\), 2 \(LayerNorm\)"
    ):
        convert_norms(model)
    assert norms_of(model) == [model[3]]


def test_nothing_to_convert_is_a_warning():
    with pytest.warns(UserWarning, match="found no LayerNorm or RMSNorm"):
        convert_norms(nn.Linear(2, 2))


def test_bad_arguments_change_nothing():
    model = nn.Sequential(nn.LayerNorm(8))
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, got OrderedDict"):
        convert_norms(model.state_dict())
    with pytest.raises(TypeError, match=r"into must be .*, got 'derf'"):
        convert_norms(model, into="derf")
    with pytest.raises(TypeError, match="alpha_init_value must be a number, got None"):
        convert_norms(model, alpha_init_value=None)
    assert type(model[0]) is nn.LayerNorm


def test_hooks_attributes_and_references_stay():
    norm = nn.LayerNorm(4, eps=0.25)
    model, x = nn.Sequential(norm), torch.randn(3, 4)
    handle = norm.register_forward_hook(lambda _, args, y: y + 1)
    convert_norms(model)
    assert model[0].eps == 0.25
    torch.testing.assert_close(model(x), torch.tanh(x / 2) + 1)
    handle.remove()
    torch.testing.assert_close(norm(x), torch.tanh(x / 2))


def test_a_bare_norm_is_not_changed():
    norm = nn.LayerNorm(4)
    assert convert_norms(norm).weight is norm.weight
    assert type(norm) is nn.LayerNorm


class OffsetRMSNorm(nn.RMSNorm):
    def forward(self, x):
        return nn.functional.rms_norm(x, self.normalized_shape, 1 + self.weight)


def test_tied_weights_stay_tied():
    model = nn.Sequential(OffsetRMSNorm(8), OffsetRMSNorm(8))
    model[1].weight = model[0].weight
    convert_norms(model)
    assert model[0].weight is model[1].weight
    assert (model[0].weight == 2).all()


class Parent(nn.Module):
    def __init__(self):
        super().__init__()
        self.inlined, self.called = nn.LayerNorm(8), nn.LayerNorm(8)

    def forward(self, x):
        x = nn.functional.layer_norm(x, (8,), self.inlined.weight, eps=self.inlined.eps)
        return self.called(x.to(self.called.weight.dtype)) + self.called.eps


def test_leaves_a_norm_that_its_parent_computes():
    model = Parent()
    with pytest.warns(UserWarning, match=r"never called: inlined \(LayerNorm\)$"):
        convert_norms(model)
    assert norms_of(model) == [model.called]
    model(torch.randn(2, 8)).sum().backward()
    assert model.called.alpha.grad != 0


def test_a_forward_pass_on_the_instance_is_judged_and_replaced():
    model, x = nn.Sequential(nn.RMSNorm(8), nn.RMSNorm(8), nn.RMSNorm(8)), torch.randn(2, 8)
    model[0].forward = MethodType(lambda self, x: nn.RMSNorm.forward(self, x), model[0])
    model[1].forward = MethodType(lambda self, x: nn.RMSNorm.forward(self, x).relu(), model[1])
    model[2].forward = torch.relu
    with pytest.warns(UserWarning, match=r"1 \(RMSNorm\), 2 \(RMSNorm\)"):
        convert_norms(model)
    torch.testing.assert_close(model[0](x), torch.tanh(x / 2))


def test_a_16_bit_model_with_an_fp32_residual_stream():
    transformers = pytest.importorskip("transformers")
    config = transformers.MambaConfig(vocab_size=40, hidden_size=32, num_hidden_layers=1)
    model, tokens = convert_norms(transformers.MambaModel(config)), torch.randint(40, (2, 5))
    expected = model(tokens)[0]
    torch.testing.assert_close(model.bfloat16()(tokens)[0].float(), expected, atol=0.01, rtol=0.05)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.usefixtures("plain_pytorch_rule")
@torch.no_grad()
def test_a_patched_model_runs_the_new_modules(order):
    model, tokens = qwen().bfloat16(), torch.randint(90, (1, 16))

    def convert(model):
        with pytest.warns(UserWarning, match="RMSNormGated"):
            return convert_norms(model)

    expected = convert(copy.deepcopy(model))(tokens).logits
    for step in (hopkern.patch, convert)[::order]:
        step(model)
    assert relative_error(model(tokens).logits, expected) < 0.03
