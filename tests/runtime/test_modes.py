"""Every operator under PyTorch's tracers, subclasses and transforms."""

import contextlib

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import hopkern
from checks import relative_error
from hopkern._runtime.modes import is_in_backward, is_watched
from runtime.calls import SHAPE, build, each_call, each_differentiable, inputs

pytestmark = pytest.mark.filterwarnings(
    "ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning"
)


class Module(torch.nn.Module):
    def __init__(self, call):
        super().__init__()
        self.call = call

    def forward(self, x, y):
        return self.call(x, y)


TRACERS = {
    "make_fx": lambda f, example: make_fx(f)(*example),
    "pre_dispatch": lambda f, example: make_fx(f, pre_dispatch=True)(*example),
    "jit": lambda f, example: torch.jit.trace(f, tuple(example), check_trace=False),
    "export": lambda f, example: torch.export.export(Module(f), tuple(example)).module(),
    "functionalize": lambda f, example: torch.func.functionalize(f),
    "compile": lambda f, example: torch.compile(f, fullgraph=True, backend="aot_eager"),
}


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.mark.native
@pytest.mark.parametrize("tracer", TRACERS)
@each_call
def test_a_trace_holds_the_kernel(device, name, tracer):
    if (name, tracer) == ("decode", "functionalize"):
        pytest.skip("the reference serves it: see the next test")
    call, example, given = build(name, device), inputs(device), inputs(device)
    traced = TRACERS[tracer](call, example)
    torch.testing.assert_close(traced(*given), call(*given), rtol=0, atol=0)


def test_functionalization_follows_a_pool():
    call, given = build("decode", "cpu"), inputs("cpu")
    torch.testing.assert_close(torch.func.functionalize(call)(*given), call(*given))


@pytest.mark.parametrize("tracer", ["jit", "export", "compile", "checkpoint"])
@each_differentiable
def test_a_trace_has_the_gradients(name, tracer):
    call, example = build(name, "cpu"), inputs("cpu")
    given = [x.requires_grad_() for x in inputs("cpu")]
    if tracer == "checkpoint":
        found = checkpoint(call, *given, use_reentrant=False)
    else:
        found = TRACERS[tracer](call, example)(*given)
    weights = torch.randn_like(found)
    expected = torch.autograd.grad(call(*given), given, weights)
    torch.testing.assert_close(torch.autograd.grad(found, given, weights), expected)


def test_a_trace_that_trains_follows_new_offsets():
    def call(x, offsets):
        return hopkern.varlen_attention(x, x, x, offsets, offsets)

    x, offsets = torch.randn(9, 2, 8, requires_grad=True), torch.tensor([[0, 2, 9], [0, 7, 9]])
    torch.testing.assert_close(
        torch.jit.trace(call, (x, offsets[0]))(x, offsets[1]), call(x, offsets[1])
    )


@pytest.mark.parametrize("kind", ["fake", "meta"])
@each_call
def test_tensors_with_no_memory_give_the_shape(name, kind):
    expected = build(name, "cpu")(*inputs("cpu"))
    with FakeTensorMode() if kind == "fake" else contextlib.nullcontext():
        device = "cpu" if kind == "fake" else "meta"
        found = build(name, device)(*inputs(device))
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)


def test_tensors_without_values_are_refused_beside_real_ones():
    x, freed = torch.ones(3, 8), torch.ones(8)
    with pytest.raises(ValueError, match="on one device"):
        hopkern.dyt(x, x[0, 0], torch.ones(8, device="meta"))
    freed.untyped_storage().resize_(0)  # as FSDP does
    with pytest.raises(TypeError, match="weight must be a dense tensor"):
        hopkern.dyt(x, x[0, 0], freed)


@each_call
def test_a_lazy_negation_and_a_subclass_keep_their_values(device, name):
    class Tagged(torch.Tensor):
        pass

    call, (x, y) = build(name, device), inputs(device)
    expected = call(x, y)
    assert torch.equal(call(torch._neg_view(-x), torch._neg_view(-y)), expected)
    assert torch.equal(call(x.as_subclass(Tagged), y), expected)


@pytest.mark.parametrize("name", ["attention", "varlen", "merge", "rule", "dyt", "fp8"])
def test_vmap(name):
    call, (xs, ys) = build(name, "cpu"), torch.randn(2, 3, *SHAPE)
    expected = torch.stack([call(x, y) for x, y in zip(xs, ys, strict=True)])
    torch.testing.assert_close(torch.vmap(call)(xs, ys), expected)


def slope(call, x, y, direction, step=1e-2):
    return (call(x + step * direction, y) - call(x - step * direction, y)) / (2 * step)


@pytest.mark.parametrize("how", ["dual", "jvp", "jvp of vmap"])
@pytest.mark.parametrize("name", ["lse", "merge", "rule", "dyt"])
def test_forward_mode(name, how):
    call, (x, y), direction = build(name, "cpu"), inputs("cpu"), torch.randn(SHAPE)
    if how == "dual":
        with forward_ad.dual_level():
            found = forward_ad.unpack_dual(call(forward_ad.make_dual(x, direction), y)).tangent
    elif how == "jvp":
        found = torch.func.jvp(lambda x: call(x, y), (x,), (direction,))[1]
    else:
        found = torch.func.jvp(torch.vmap(lambda x: call(x, y)), (x[None],), (direction[None],))[1][
            0
        ]
    assert relative_error(found, slope(call, x, y, direction)) < 2e-3


@pytest.mark.parametrize("name", ["fp8", "decode", "extend"])
def test_forward_mode_is_refused_for_inference(name):
    x, y = inputs("cpu")
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match=r"differentiate|forward AD"):
        build(name, "cpu")(forward_ad.make_dual(x, y), y)


@each_differentiable
def test_torch_func_gradients(name):
    call, (x, y) = build(name, "cpu"), inputs("cpu")
    found = torch.func.grad(lambda x: call(x, y).exp().sum())(x)
    (expected,) = torch.autograd.grad(call(x.requires_grad_(), y).exp().sum(), x)
    assert relative_error(found, expected) < 1e-5


def test_a_second_derivative_is_refused_not_dropped(device):
    x, y = (each.requires_grad_() for each in inputs(device))
    out = build("rule", device)(x, y).sum()
    (first,) = torch.autograd.grad(out, y, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        (out + first.square().sum()).backward()


def test_each_watcher_is_noticed():
    """They are found through private interfaces of PyTorch's."""
    seen = []

    def look(x):
        seen.append(is_watched())
        return x + 1

    class Mode(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            return function(*args, **kwargs or {})

    x = torch.ones(2)
    make_fx(look, pre_dispatch=True)(x)
    torch.jit.trace(look, x, check_trace=False)
    torch.vmap(look)(x)
    for context in (Mode(), forward_ad.dual_level()):
        with context:
            look(x)
    look(x)
    assert seen == [True] * 5 + [False]


def test_a_backward_pass_is_noticed():
    seen = [is_in_backward()]
    x = torch.ones((), requires_grad=True)
    x.register_hook(lambda grad: seen.append(is_in_backward()))
    x.sin().backward()
    assert seen == [False, True]
