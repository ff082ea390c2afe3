"""diffusers' and huggingface_hub's `save_pretrained`, on models with FP8 layers, DyT or Derf."""

import sys

import pytest
import safetensors.torch
import torch
from huggingface_hub import PyTorchModelHubMixin
from torch import nn

import hopkern
from hopkern.nn import Derf, DyT, convert_norms
from ops.linear.oracle import same_bits
from programs import environment, run

X = torch.linspace(-9, 9, 128).sin().view(2, 4, 4, 4)
CONVERSIONS = {
    "channel": lambda model, batch: hopkern.quantize(model),
    "static": lambda model, batch: hopkern.quantize(model, scheme="block", calibration=[batch]),
    "DyT": lambda model, batch: convert_norms(model, alpha_init_value=0.7),
    "both": lambda model, batch: hopkern.quantize(convert_norms(model, into=Derf)),
}


class Network(nn.Sequential, PyTorchModelHubMixin):
    def __init__(self, own_dyt: bool = False):
        last = DyT(8) if own_dyt else nn.RMSNorm(8)
        super().__init__(nn.Linear(4, 8), nn.LayerNorm(8, elementwise_affine=False), last)


def transformer():
    sizes = {"num_attention_heads": 2, "attention_head_dim": 8, "num_layers": 1, "sample_size": 4}
    return pytest.importorskip("diffusers").DiTTransformer2DModel(**sizes, num_embeds_ada_norm=4)


MODELS = {
    "hub": lambda: (Network(), (X,)),
    "own DyT": lambda: (Network(own_dyt=True), (X,)),
    "diffusers": lambda: (transformer(), (X, torch.tensor([1, 2]), torch.tensor([0, 3]))),
}


@torch.no_grad()
def converted(library, kind):
    model, batch = MODELS[library]()
    CONVERSIONS[kind](model.eval(), batch)
    for parameter in model.parameters():
        parameter += torch.randn_like(parameter) / 16
    return model, batch


@torch.no_grad()
def assert_same(found, model, batch):
    assert [type(m) for m in found.modules()] == [type(m) for m in model.modules()]
    ours, theirs = found.state_dict(), model.state_dict()
    assert ours.keys() == theirs.keys()
    assert all(same_bits(ours[key], theirs[key]) for key in ours)
    assert torch.equal(found(*batch)[0], model(*batch)[0])


@pytest.mark.parametrize("kind", CONVERSIONS)
@pytest.mark.parametrize("library", MODELS)
def test_the_same_model_comes_back(tmp_path, library, kind):
    model, batch = converted(library, kind)
    model.save_pretrained(tmp_path)
    options = {} if library == "diffusers" else {"strict": kind == "both"}
    assert_same(type(model).from_pretrained(tmp_path, **options), model, batch)


@pytest.mark.parametrize("options", [{"max_shard_size": "2KB"}, {"safe_serialization": False}])
def test_diffusers_other_files(tmp_path, options):
    model, batch = converted("diffusers", "both")
    model.save_pretrained(tmp_path, **options)
    assert "quantization_config" not in model.config
    assert_same(type(model).from_pretrained(tmp_path), model, batch)


@pytest.mark.parametrize("library", ["hub", "diffusers"])
def test_a_folder_with_only_the_state_dict_as_the_first_release_saved_it(tmp_path, library):
    MODELS[library]()[0].save_pretrained(tmp_path)
    model, batch = converted(library, "both")
    safetensors.torch.save_file(model.state_dict(), *tmp_path.glob("*.safetensors"))
    assert_same(type(model).from_pretrained(tmp_path), model, batch)


WITHOUT_HOPKERN = {
    "hub": """
from huggingface_hub import PyTorchModelHubMixin
from torch import nn
class Model(nn.Sequential, PyTorchModelHubMixin):
    def __init__(self):
        super().__init__(nn.Linear(4, 8), nn.LayerNorm(8, elementwise_affine=False), nn.RMSNorm(8))
message = "size mismatch"
""",
    "diffusers": """
from diffusers import DiTTransformer2DModel as Model
message = "import hopkern"
""",
}
READER = """
import pathlib, sys, pytest
for folder in pathlib.Path(sys.argv[1]).iterdir():
    with pytest.raises((ValueError, RuntimeError), match=message):
        Model.from_pretrained(folder)
assert "hopkern" not in sys.modules
import hopkern
assert any("hopkern" in type(m).__module__ for m in Model.from_pretrained(folder).modules())
"""


@pytest.mark.parametrize("library", WITHOUT_HOPKERN)
def test_a_reader_without_hopkern_gets_an_error(tmp_path, library):
    for kind in CONVERSIONS:
        converted(library, kind)[0].save_pretrained(tmp_path / kind)
    run(sys.executable, "-c", WITHOUT_HOPKERN[library] + READER, tmp_path, env=environment())
