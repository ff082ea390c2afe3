"""What `patch` promises for every family, shown on DINOv2."""

import copy
import pickle

import pytest
import torch
from accelerate.hooks import ModelHook, add_hook_to_module, remove_hook_from_module
from transformers import Dinov2Config, Dinov2Model
from transformers.models.dinov2.modeling_dinov2 import Dinov2SelfAttention

import hopkern

NAMES = [f"encoder.layer.{i}.attention.attention" for i in range(2)]
PIXELS = torch.ones(1, 3, 28, 28)


@pytest.fixture
def model():
    config = Dinov2Config(hidden_size=16, num_attention_heads=2, num_hidden_layers=2, image_size=28)
    return Dinov2Model(config).eval()


@torch.no_grad()
def calls_hopkern(model):
    """fp32 has no Hopper kernel, so with fallback forbidden a patched model fails."""
    try:
        with hopkern.backend("hopper"):
            model(PIXELS)
    except RuntimeError as error:
        if "cannot run on the hopper back end" not in str(error):
            raise
        return True
    return False


def test_changes_this_model_only_and_reports_it(model):
    sibling, keys = Dinov2Model(model.config), list(model.state_dict())
    report = hopkern.patch(model)
    assert report.changes == dict.fromkeys(NAMES, "attention")
    assert str(report) == "attention: 2 modules"
    assert calls_hopkern(model)
    assert not calls_hopkern(sibling)
    assert list(model.state_dict()) == keys
    assert str(hopkern.patch(model)) == "nothing changed"


def test_unpatch(model):
    report = hopkern.patch(model)
    assert hopkern.unpatch(model) == report
    assert type(model.get_submodule(NAMES[0])) is Dinov2SelfAttention
    assert not calls_hopkern(model)
    assert hopkern.unpatch(model).changes == {}


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_is_patched_and_independent(model, duplicate):
    hopkern.patch(model)
    twin, expected = duplicate(model), model(PIXELS).last_hidden_state
    hopkern.unpatch(model)
    model.get_submodule(NAMES[0]).value.weight.data.normal_()
    assert calls_hopkern(twin)
    assert torch.equal(twin(PIXELS).last_hidden_state, expected)
    assert list(hopkern.unpatch(twin).changes) == NAMES


def test_modules_with_accelerates_hooks(model):
    add_hook_to_module(model, ModelHook())
    for name in NAMES:
        add_hook_to_module(model.get_submodule(name), ModelHook())
    hopkern.patch(model)
    assert calls_hopkern(model)
    remove_hook_from_module(model, recurse=True)
    assert calls_hopkern(model)
    hopkern.unpatch(model)
    assert not calls_hopkern(model)


@pytest.mark.parametrize("training", [False, True])
def test_compiles_whole(model, training):
    hopkern.patch(model)
    torch.compiler.reset()
    compiled = torch.compile(model.train(training), fullgraph=True, backend="aot_eager")
    with torch.set_grad_enabled(training):
        torch.testing.assert_close(compiled(PIXELS)[0], model(PIXELS)[0])


def test_unknown_model():
    with pytest.raises(ValueError, match="Linear has no module that hopkern can patch"):
        hopkern.patch(torch.nn.Linear(2, 2))
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, got str"):
        hopkern.patch("facebook/dinov2-small")


def reads_more(self, hidden_states, **kwargs):
    return self.query(hidden_states) * self.temperature


def takes_more(self, hidden_states, head_mask=None):
    return self.query(hidden_states)


@pytest.mark.parametrize(
    ("forward", "reason"),
    [(reads_more, "uses 'temperature'"), (takes_more, r"takes \(hidden_states, head_mask\)")],
)
def test_a_version_with_another_forward_pass(model, monkeypatch, forward, reason):
    monkeypatch.setattr(Dinov2SelfAttention, "forward", forward)
    model.get_submodule(NAMES[1]).temperature = 2.0
    with pytest.raises(RuntimeError, match=rf"Dinov2SelfAttention of transformers 5\..*{reason}"):
        hopkern.patch(model)
    assert hopkern.unpatch(model).changes == {}


def test_a_version_with_other_attributes(model):
    del model.get_submodule(NAMES[1]).scaling
    with pytest.raises(RuntimeError, match="it has no attribute 'scaling'"):
        hopkern.patch(model)


def test_a_forward_pass_that_other_code_replaced(model):
    model.get_submodule(NAMES[1]).forward = lambda x: (x, None)
    with pytest.raises(RuntimeError, match="other code has already replaced its forward pass"):
        hopkern.patch(model)


def test_subclasses_such_as_fsdps(model):
    first, second = map(model.get_submodule, NAMES)
    first.__class__ = type("Sharded", (Dinov2SelfAttention,), {})
    assert list(hopkern.patch(model).changes) == NAMES
    second.__class__ = type("Sharded", (type(second),), {})
    with pytest.raises(RuntimeError, match="it became a Sharded after it was patched"):
        hopkern.unpatch(model)
    assert calls_hopkern(model)
