"""A model that is called again is not read again, and yet follows every change."""

import copy
import gc
import warnings
import weakref

import peft
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

import hopkern
from checks import relative_error
from hopkern._runtime.backend import current
from hopkern.models import _vision_runs
from models.tiny_vision import PIXELS, depth_anything, encoder, like, patched

pytestmark = [
    pytest.mark.usefixtures("_no_gradients"),
    pytest.mark.filterwarnings("ignore::hopkern.FallbackWarning"),
]
DINOV2 = encoder("dinov2_with_registers", mlp_ratio=1, num_hidden_layers=4, hidden_dropout_prob=0.5)


@pytest.fixture
def repeats(monkeypatch):
    """The shape of the input of each call that ran without being read."""
    found, real = [], _vision_runs.repeat

    def record(call, x, given):
        out = real(call, x, given)
        found.extend([] if out is None else [x.shape])
        return out

    monkeypatch.setattr(_vision_runs, "repeat", record)
    return found


def assert_follows(run, model, change):
    def outcome(model):
        torch.manual_seed(0)
        return run(model).float()

    before = [outcome(model) for _ in range(2)][-1]
    change()
    expected = outcome(copy.deepcopy(model))  # which has never been called, so it is read
    assert not torch.equal(expected, before)
    for _ in range(2):
        assert torch.equal(outcome(model), expected)


def negate(module, args, out):
    return -out


def set_data(parameter, convert):
    parameter.data = convert(parameter.data)


def move_storage(parameter):
    """As sharding libraries do."""
    values, storage = parameter.clone(), parameter.untyped_storage()
    storage.resize_(2 * storage.nbytes())
    parameter.copy_(-values)


class Halved(nn.LayerNorm):
    def forward(self, x):
        return super().forward(x) / 2


OF_A_BLOCK = {
    "values": lambda x: x.norm1.weight.data.neg_(),
    "data": lambda x: set_data(x.mlp.fc2.bias, torch.neg),
    "strides": lambda x: set_data(x.mlp.fc1.weight, torch.t),
    "storage": lambda x: move_storage(x.mlp.fc2.bias),
    "swap": lambda x: torch.utils.swap_tensors(x.norm1.weight, x.norm2.weight),
    "parameter": lambda x: setattr(x.norm2, "bias", nn.Parameter(-x.norm2.bias)),
    "no parameter": lambda x: setattr(x.mlp.fc1, "bias", None),
    "number": lambda x: [setattr(x.norm2, "eps", 1 / n) for n in (2, 3, 4)],
    "part": lambda x: setattr(x, "norm1", copy.deepcopy(x.norm2)),
    "class": lambda x: setattr(x.norm2, "__class__", Halved),
    "forward": lambda x: setattr(x.norm2, "forward", torch.tanh),
    "hook on a part": lambda x: x.mlp.fc1.register_forward_hook(negate),
    "hook": lambda x: x.register_forward_pre_hook(lambda _, args: (-args[0], *args[1:])),
    "quantize": hopkern.quantize,
}
OF_THE_MODEL = {
    "positions": lambda x: set_data(x.embeddings.position_embeddings, torch.neg),
    "registers": lambda x: set_data(x.embeddings.register_tokens, torch.randn_like),
    "hook on the tokens": lambda x: x.embeddings.register_forward_hook(negate),
    "hook on their part": lambda x: x.embeddings.dropout.register_forward_hook(negate),
    "hook on the loop": lambda x: x.encoder.register_forward_pre_hook(lambda _, y: -y[0]),
    "order": lambda x: x.encoder.layer.append(x.encoder.layer.pop(0)),
    "fewer": lambda x: x.encoder.layer.pop(1),
    "more": lambda x: x.encoder.layer.append(x.encoder.layer[0]),
    "training": nn.Module.train,
    "dtype": nn.Module.bfloat16,
}


@pytest.mark.native
def test_a_repeated_call_is_not_read(device, repeats):
    ours, _ = patched(DINOV2, device=device)
    first = DINOV2.run(ours)
    assert not repeats
    assert torch.equal(DINOV2.run(ours), first)
    is_on_cpu = current() == "cpu"  # which leaves the tokens to PyTorch
    assert repeats == [first.shape if is_on_cpu else PIXELS.shape, first.shape]


@pytest.mark.native
@pytest.mark.parametrize(
    "shape", [(1, 3, 32, 32), (2, 3, 16, 64), (2, 3, 39, 33), (2, 3, 16, 16)], ids=str
)
def test_other_images(device, shape):
    ours, _ = patched(DINOV2, device=device)
    DINOV2.run(ours)
    for _ in range(3):
        x = like(torch.randn(shape), ours)
        assert torch.equal(ours(x)[0], copy.deepcopy(ours)(x)[0])


@pytest.mark.parametrize("change", OF_A_BLOCK)
@pytest.mark.parametrize("index", [0, 3])
def test_it_follows_a_block(change, index):
    ours, _ = patched(DINOV2)
    assert_follows(DINOV2.run, ours, lambda: OF_A_BLOCK[change](ours.encoder.layer[index]))


@pytest.mark.native
@pytest.mark.parametrize("change", OF_THE_MODEL)
def test_it_follows_the_model(device, change):
    ours, _ = patched(DINOV2, device=device)
    with hopkern.backend("auto"):
        assert_follows(DINOV2.run, ours, lambda: OF_THE_MODEL[change](ours))


@pytest.mark.native
def test_it_follows_autocast(device):
    (ours, _), dtypes = patched(DINOV2, torch.float32, device), [torch.bfloat16]

    def run(model):
        with torch.autocast(torch.device(device).type, dtypes[-1]):
            return DINOV2.run(model)

    assert_follows(run, ours, lambda: dtypes.append(torch.float16))


def test_it_follows_a_lazy_negation():
    ours, stock = patched(DINOV2)
    DINOV2.run(ours)
    for model in (ours, stock):
        set_data(model.encoder.layer[0].mlp.fc2.bias, torch._neg_view)
    assert relative_error(DINOV2.run(ours), DINOV2.run(stock)) < 5e-3


def test_it_follows_an_adapter_that_is_unmerged(repeats):
    ours, _ = patched(DINOV2)
    config = peft.LoraConfig(target_modules=["fc1"], init_lora_weights=False)
    peft.get_peft_model(ours, config).eval().merge_adapter()
    merged = [DINOV2.run(ours) for _ in range(2)][-1]
    assert len(repeats) == 2
    for layer in ours.encoder.layer:
        layer.mlp.fc1.unmerge()
    assert relative_error(DINOV2.run(ours), merged) < 5e-3
    assert len(repeats) == 2


@pytest.mark.native
def test_it_follows_the_config(device):
    ours, _ = patched(DINOV2, device=device)
    assert ours(pixel_values=like(PIXELS, ours)).hidden_states is None
    ours.config.output_hidden_states = True
    assert len(ours(pixel_values=like(PIXELS, ours)).hidden_states) == 5


def test_it_follows_the_attention_implementation():
    ours, _ = patched(DINOV2)
    layer = ours.encoder.layer[3].attention_module()
    layer.config = copy.deepcopy(layer.config)
    DINOV2.run(ours)
    layer.config._attn_implementation_internal = "unknown"
    with warnings.catch_warnings(action="error"), pytest.raises(Warning, match="is 'unknown'"):
        DINOV2.run(ours)


@pytest.mark.native
@pytest.mark.parametrize("change", ["taken", "rope", "start", "tokens", "camera"])
def test_it_follows_depth_anything(device, repeats, change):
    (ours, _), taken = patched(depth_anything(mlp_ratio=1), device=device), [3]
    ours.alt_start = 2
    changes = {
        "taken": lambda: taken.insert(0, 0),
        "rope": lambda: setattr(ours, "rope_start", 3),
        "start": lambda: setattr(ours, "alt_start", 0),
        "tokens": lambda: set_data(ours.pos_embed, torch.randn_like),
        "camera": ours.camera_token.normal_,
    }

    def run(model):
        return model.get_intermediate_layers(like(PIXELS, model)[:, None], taken)[0][0][0]

    assert_follows(run, ours, changes[change])
    assert repeats


def test_nothing_is_kept_alive(repeats):
    ours, _ = patched(DINOV2)
    for _ in range(2):
        out = DINOV2.run(ours)
    assert repeats
    first = ours.encoder.layer[0]
    watched = [weakref.ref(x) for x in (first.mlp, first.mlp.fc1.weight, out)]
    del first.mlp, first, out
    assert [each() for each in watched] == 3 * [None]
    watched = [weakref.ref(x) for x in (ours, ours.config, *ours.modules(), *ours.parameters())]
    del ours, _
    gc.collect()
    assert not [each for each in watched if each() is not None]


def test_a_parametrized_model_is_not_kept_alive():
    ours, _ = patched(depth_anything(mlp_ratio=1))
    parametrize.register_parametrization(ours, "camera_token", nn.Identity())
    ours.get_intermediate_layers(like(PIXELS, ours)[:, None])
    ours = weakref.ref(ours)
    gc.collect()
    assert ours() is None


@pytest.mark.gpu_kernels
@pytest.mark.parametrize("is_in_place_at_first", [False, True])
def test_it_follows_other_positions(device, monkeypatch, is_in_place_at_first):
    (ours, stock), is_on = patched(DINOV2, device=device), []

    def positions(self, *_):
        return -self.position_embeddings if is_on else self.position_embeddings

    def install():
        monkeypatch.setattr(type(stock.embeddings), "interpolate_pos_encoding", positions)

    if is_in_place_at_first:
        install()
    assert_follows(DINOV2.run, ours, lambda: (is_on.append(True), install()))


@pytest.mark.parametrize("step", ["vision_block", "_reading"])
def test_a_change_during_a_call_shows_in_the_next(monkeypatch, step):
    """As one that another thread makes."""
    (ours, _), real = patched(DINOV2), getattr(_vision_runs, step)

    def then_change(*args):
        result = real(*args)
        ours.encoder.layer[0].norm1.eps = 0.5
        return result

    monkeypatch.setattr(_vision_runs, step, then_change)
    DINOV2.run(ours)
    assert torch.equal(DINOV2.run(ours), DINOV2.run(copy.deepcopy(ours)))


def test_calls_that_all_differ_are_seldom_remembered(monkeypatch):
    ours, _ = patched(encoder("dinov2", mlp_ratio=1))
    given, real = [], _vision_runs.remember
    monkeypatch.setattr(_vision_runs, "remember", lambda *x: given.append(x[2]) or real(*x))
    for count in range(40):
        ours.encoder.layer[0].count = count
        DINOV2.run(ours)
    assert sum(type(each) is list for each in given) == 6  # of the blocks, without the opening
