import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from checks import Guarded, assert_accurate
from hopkern.ops.dyt import operators
from hopkern.ops.dyt.reference import BackwardArgs, DytArgs
from ops.dyt.oracle import (
    assert_matches,
    check,
    differentiate,
    formula,
    make_gradient,
    make_inputs,
    product,
)


def scattered(values, order, margins, last_step=1):
    """`values` as a view into NaNs, with its dimensions lying in `order`."""
    steps = [1] * (len(order) - 1) + [last_step]
    places = list(zip(values.permute(order).shape, margins, steps, strict=True))
    memory = values.new_full([size * step + 2 * margin for size, margin, step in places], torch.nan)
    view = memory[tuple(slice(margin, margin + size * step, step) for size, margin, step in places)]
    return view.permute([order.index(dim) for dim in range(len(order))]).copy_(values)


@pytest.mark.parametrize(
    "shape",
    [(1,), (8,), (4099,), (1, 8200), (3, 520), (700, 1), (300, 8), (65, 3), (600, 512), (530, 70)],
    ids=str,
)
def test_sizes_with_channels_last(device, few_multiprocessors, shape):
    check(torch.randn(shape, device=device, dtype=torch.bfloat16))


@pytest.mark.parametrize(
    "shape",
    [(5, 16), (2, 8, 1, 1), (40, 8, 3), (2, 5, 16, 16), (3, 5, 264), (1, 2, 1031), (2, 1, 20, 20)],
    ids=str,
)
def test_sizes_with_channels_first(device, few_multiprocessors, shape):
    check(torch.randn(shape, device=device, dtype=torch.bfloat16), channels_last=False)


@st.composite
def views(draw, rank):
    orders = st.just(list(range(rank))) | st.permutations(range(rank))
    margins = st.lists(st.sampled_from([0, 0, 8, 1]), min_size=rank, max_size=rank)
    return draw(orders), draw(margins), draw(st.sampled_from([1, 1, 1, 2]))


@given(st.data())
@settings(max_examples=60)
def test_any_strides_and_nothing_read_outside(device, data):
    shape = data.draw(st.lists(st.sampled_from([1, 2, 3, 8]), min_size=1, max_size=3))
    shape.append(data.draw(st.sampled_from([1, 5, 8, 40, 264])))
    dtype = data.draw(st.sampled_from([torch.bfloat16, torch.float32]))
    torch.manual_seed(0)
    x = torch.randn(shape, device=device, dtype=dtype)
    check(
        scattered(x, *data.draw(views(x.ndim))),
        scattered(make_gradient(x), *data.draw(views(x.ndim))),
        channels_last=data.draw(st.booleans()),
        erf=data.draw(st.booleans()),
    )


@pytest.mark.gpu
def test_more_groups_than_a_grid_is_high(device):
    x = torch.randn(301, 300, 302, 9, device=device, dtype=torch.bfloat16)
    check(x[:, :257, :257, :2])


def test_eight_dimensions_that_do_not_merge(device):
    x = torch.randn([3] * 7 + [8], device=device, dtype=torch.bfloat16)
    check(x[:2, :2, :2, :2, :2, :2, :2])


@pytest.mark.parametrize("stored", [(), (24,), (10, 1)], ids=str)
def test_broadcast_input_and_gradient(device, stored):
    x = (1 + torch.rand(stored, device=device, dtype=torch.float16)).expand(10, 24)
    check(x, x)


@pytest.mark.parametrize(("margin", "step"), [(1, 1), (0, 3)])
def test_strided_and_misaligned_parameters(device, margin, step):
    x = torch.randn(6, 32, device=device, dtype=torch.bfloat16)
    inputs = {k: scattered(v, [0], [margin], step) for k, v in make_inputs(x[0], erf=True).items()}
    inputs["x"], grad_out = x, make_gradient(x)
    assert_matches(differentiate(product, inputs, grad_out), inputs, grad_out)


def test_output_is_contiguous_but_images_keep_their_format(device):
    x = torch.randn(2, 8, 4, 8, device=device).to(memory_format=torch.channels_last)
    assert check(x)["out"].is_contiguous()
    assert check(x, channels_last=False)["out"].stride() == x.stride()


@pytest.mark.parametrize("channels_last", [True, False])
@pytest.mark.parametrize("shape", [(0, 16), (4, 0), (2, 0, 8), (2, 8, 0)], ids=str)
def test_empty_input_has_zero_gradients(device, shape, channels_last):
    results = check(torch.empty(shape, device=device), erf=True, channels_last=channels_last)
    assert all((result == 0).all() for result in results.values())


@pytest.mark.native
@pytest.mark.parametrize("step", [1, 2])
@pytest.mark.parametrize(
    ("shape", "channels_last"),
    [((67, 72), True), ((9, 13), True), ((2, 3, 264), False), ((3, 8, 5), False)],
    ids=str,
)
def test_outputs_are_filled_and_nothing_else_is_written(device, shape, channels_last, step):
    x = torch.randn(shape, device=device, dtype=torch.bfloat16)
    inputs, grad_out = make_inputs(x, erf=True, channels_last=channels_last), make_gradient(x)
    guards = {
        name: Guarded((*like.shape, step), like.dtype, device)
        for name, like in ({"out": x} | inputs).items()
    }
    results = {name: guard.tensor[..., 0] for name, guard in guards.items()}
    args = DytArgs(*inputs.values(), channels_last)
    operators.dyt(args, {"out": results["out"]})
    gradients = {name: results[name] for name in inputs}
    operators.dyt_backward(BackwardArgs(args, grad_out, *[True] * 4), gradients)
    assert_matches(results, inputs, grad_out, channels_last)
    for guard in guards.values():
        guard.assert_bands_intact()
        assert guard.tensor[..., 1:].isnan().all()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "channels_last"),
    [((2**25 + 3, 64), True), ((2**30 + 5, 2), True), ((3, 2, 2**29 + 8), False)],
    ids=str,
)
@pytest.mark.alone
def test_past_2_to_the_31_elements(device, shape, channels_last):
    x = torch.empty(shape, device=device, dtype=torch.bfloat16).normal_()
    inputs = make_inputs(x, channels_last=channels_last)
    long = 0 if channels_last else 2
    grad_out = torch.zeros_like(x)

    def tail(tensor):
        return tensor.narrow(long, shape[long] - 64, 64)

    tail(grad_out).copy_(make_gradient(tail(x)))
    results = differentiate(product, inputs, grad_out, channels_last)
    head = inputs | {"x": x.narrow(long, 0, 64).double()}
    assert_accurate(
        results["out"].narrow(long, 0, 64), formula(**head, channels_last=channels_last)
    )
    results |= {"out": tail(results["out"]), "x": tail(results["x"])}
    assert_matches(results, inputs | {"x": tail(x)}, tail(grad_out), channels_last)


@pytest.mark.gpu
def test_aligned_views_are_not_copied(device):
    x = torch.randn(16, 197, 2, 384, device=device, dtype=torch.bfloat16)[:, 1:, 0]
    inputs = make_inputs(x)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    product(**inputs)
    assert torch.cuda.max_memory_allocated() - before < 1.5 * x.nbytes
