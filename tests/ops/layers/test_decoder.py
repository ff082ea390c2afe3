"""The decoder's layers and their gradients, against their definitions in float64."""

import pytest
import torch

from checks import Guarded, assert_accurate
from hopkern.blocks import linear_cross_entropy
from hopkern.blocks.projection import Projection
from hopkern.ops import decoder
from hopkern.reference.decoder import AdaptedLinear, Norm
from ops.layers.oracle import convolved, exact, normed, rotated

pytestmark = pytest.mark.no_cpu_kernel

each_dtype = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=["fp16", "bf16"])


def draw(device, dtype, *shape, margin=8):
    """A view of wider rows, whose other columns hold NaN."""
    wide = torch.full((*shape[:-1], shape[-1] + margin), torch.nan, device=device, dtype=dtype)
    return wide[..., : shape[-1]].copy_(torch.randn(shape))


def random(device, *shape):
    return torch.randn(shape).to(device)


def outputs(count, like):
    return [Guarded(like.shape, like.dtype, like.device) for _ in range(count)]


def assert_written(guarded, expected):
    for each, value in zip(guarded, expected, strict=True):
        each.assert_bands_intact()
        assert_accurate(each.tensor, value)


@each_dtype
@pytest.mark.parametrize("shape", [(37, 1024), (5, 8), (9, 3, 40), (3, 2568), (0, 64)], ids=str)
def test_rms_norm(device, dtype, shape):
    x, grad, residual = (draw(device, dtype, *shape) for _ in range(3))
    norm = Norm(draw(device, dtype, shape[-1]), 1.0, 0.1)
    out, grad_x = outputs(2, x)
    decoder.rms_norm(x, norm, out.tensor)
    decoder.rms_norm_backward(x, norm, grad, grad_x.tensor, grad_residual=residual)
    expected = exact(lambda x: normed(x, norm), [x], grad)
    assert_written([out, grad_x], [expected[0], expected[1] + residual])


@each_dtype
@pytest.mark.parametrize("margin", [8, 3], ids=["aligned", "unaligned"])
def test_gated_norm(device, dtype, margin):
    x, gate, grad = (draw(device, dtype, 13, 3, 128, margin=margin) for _ in range(3))
    norm = Norm(random(device, 128), 0.0, 1e-6)
    written = outputs(3, x)
    out, grad_x, grad_gate = (each.tensor for each in written)
    decoder.rms_norm(x, norm, out, gate=gate)
    decoder.rms_norm_backward(x, norm, grad, grad_x, gate=gate, grad_gate=grad_gate)
    assert_written(written, exact(lambda x, z: normed(x, norm) * z * z.sigmoid(), [x, gate], grad))


@each_dtype
@pytest.mark.parametrize(("size", "pairs"), [(256, 32), (64, 32), (64, 8)])
def test_norm_and_rotation(device, dtype, size, pairs):
    x, grad = (draw(device, dtype, 11, 3, size) for _ in range(2))
    rotation = draw(device, dtype, 11, pairs), draw(device, dtype, 11, pairs)
    norm = Norm(draw(device, dtype, size), 1.0, 1e-6)
    out, grad_x = outputs(2, x)
    decoder.rms_norm(x, norm, out.tensor, rotation=rotation)
    decoder.rms_norm_backward(x, norm, grad, grad_x.tensor, rotation=rotation)
    assert_written([out, grad_x], exact(lambda x: rotated(normed(x, norm), *rotation), [x], grad))


@each_dtype
@pytest.mark.parametrize("is_silu", [True, False], ids=["silu", "sigmoid"])
@pytest.mark.parametrize("shape", [(7, 3584), (33, 3, 24), (0, 8)], ids=str)
def test_glu(device, dtype, shape, is_silu):
    x, gate, grad = (draw(device, dtype, *shape) for _ in range(3))
    gate[..., 0] = -200
    written = outputs(3, x)
    out, grad_x, grad_gate = (each.tensor for each in written)
    decoder.glu(x, gate, out, is_silu=is_silu)
    decoder.glu_backward(x, gate, grad, grad_x, grad_gate, is_silu=is_silu)
    expected = exact(lambda x, z: x * z.sigmoid() * (z if is_silu else 1), [x, gate], grad)
    assert_written(written, expected)


def convolve(x, weight, grad, length, positions):
    out, grad_x = outputs(2, x)
    decoder.causal_conv(x, weight, length, positions, out.tensor)
    decoder.causal_conv_backward(x, weight, length, positions, grad, grad_x.tensor)
    return out, grad_x


@each_dtype
@pytest.mark.parametrize("lengths", [[1], [2] * 5, [19] * 3, [8, 1, 2, 3, 30, 4, 1]], ids=str)
def test_causal_conv(device, dtype, lengths):
    x, grad = (draw(device, dtype, sum(lengths), 200) for _ in range(2))
    weight = random(device, 200, 4).to(dtype if len(lengths) > 1 else torch.float32)
    positions = torch.cat([torch.arange(n, device=device) for n in lengths])
    written = convolve(x, weight, grad, lengths[0], positions if len(set(lengths)) > 1 else None)
    assert_written(written, exact(lambda x: convolved(x, weight, lengths), [x], grad))


@each_dtype
def test_steps_give_what_the_whole_convolution_gives(device, dtype):
    x, weight = draw(device, dtype, 3, 7, 200), random(device, 200, 4)
    history, (out,) = Guarded((3, 200, 4), dtype, device), outputs(1, x)
    history.tensor[..., 1:] = 0  # The oldest token is NaN, and only leaves.
    for t in range(7):
        decoder.causal_conv_step(x[:, t], weight, history.tensor, out.tensor[:, t])
    assert_written([out], [convolved(x.flatten(0, 1).double(), weight, [7] * 3).view_as(x)])
    assert torch.equal(history.tensor, x[:, -4:].mT)
    history.assert_bands_intact()


def test_nan_stays_in_its_sequence(device):
    x, grad = (draw(device, torch.bfloat16, 15, 16) for _ in range(2))
    for each in (x, grad):
        each[:5] = each[10:] = torch.nan
    for result in convolve(x, random(device, 16, 4), grad, 5, None):
        assert result.tensor[5:10].isfinite().all()


@each_dtype
@pytest.mark.parametrize("classes", [3, 97, 9000])
def test_cross_entropy(device, dtype, classes):
    logits = draw(device, dtype, 6, classes).mul_(5).add_(100)
    logits[0, 1] = -torch.inf
    labels = torch.tensor([0, classes - 1, -100, 1, classes // 2, 2], device=device)
    loss = torch.nn.CrossEntropyLoss(reduction="none")
    expected = exact(lambda x: loss(x, labels), [logits], torch.ones(6, device=device))
    losses = Guarded((6,), torch.float32, device)
    decoder.cross_entropy(logits, labels, -100, losses.tensor)
    losses.assert_bands_intact()
    assert_accurate(losses.tensor, expected[0])
    assert_accurate(logits, expected[1])


@pytest.mark.parametrize("trains_weight", [False, True])
def test_linear_cross_entropy(device, monkeypatch, trains_weight):
    monkeypatch.setattr(linear_cross_entropy, "_CHUNK_ROWS", 16)
    x = draw(device, torch.bfloat16, 37, 64).clone().requires_grad_()
    weight = (draw(device, torch.bfloat16, 200, 64) / 4).requires_grad_(trains_weight)
    labels = torch.randint(200, (37,)).to(device)
    labels[::5] = -100
    leaves, scale = [x, weight][: 1 + trains_weight], torch.tensor(0.3, device=device)

    def formula(x, weight):
        logits = (x @ weight.T).to(torch.promote_types(x.dtype, torch.float32))
        return torch.nn.functional.cross_entropy(logits, labels, reduction="sum")

    ours = linear_cross_entropy.linear_cross_entropy(x, weight, labels, -100)
    ours, plain = ([y, *torch.autograd.grad(y, leaves, scale)] for y in (ours, formula(x, weight)))
    for triple in zip(ours, exact(formula, [x, weight], scale), plain, strict=False):
        assert_accurate(*triple)


@each_dtype
@pytest.mark.parametrize("ranks", [[16], [0], [3, 0, 70, 8]], ids=str)
@torch.no_grad()
def test_projection(device, dtype, ranks):
    linears = []
    for size, rank in zip([40, 16, 3, 5], ranks, strict=False):
        a, b = random(device, rank, 72) / 8, random(device, size, rank)
        adapter = (a, b.to(dtype) if rank == 8 else b, 2 / rank) if rank else ()
        linears.append(AdaptedLinear(draw(device, dtype, size, 72) / 8, *adapter))
    projection = Projection(linears)
    residual, grad = (draw(device, dtype, 50, sum(projection.sizes)) for _ in range(2))
    operand, x = projection.new_operand(grad)
    y = projection.forward(operand, x.copy_(random(device, 50, 72)), residual)
    grad_x, grad_adapters = projection.backward(operand, grad)

    def formula(x, *adapters):
        pairs = zip(adapters[::2], adapters[1::2], strict=True)
        weights = [each.weight.double() for each in linears]
        for i, each in enumerate(linears):
            if each.a is not None:
                a, b = next(pairs)
                weights[i] = weights[i] + each.scale * b @ a
        return residual + x @ torch.cat(weights).T

    with torch.enable_grad():
        expected = exact(formula, [x, *projection.adapters], grad)
    assert all(each.dtype == torch.float32 for each in grad_adapters)
    for ours, value in zip([y, grad_x, *grad_adapters], expected, strict=True):
        assert_accurate(ours, value, floor=torch.finfo(dtype).eps)  # two roundings, in series


@pytest.mark.gpu
def test_rows_past_two_to_the_31_elements(device):
    wide = torch.empty(9000, 248_320, device=device, dtype=torch.bfloat16).normal_()
    last, labels = wide[-9:].clone(), torch.arange(9000, device=device)
    x, gate, out = (wide[:, first : first + 64] for first in (0, 64, 128))
    norm, weight = Norm(random(device, 64), 1.0, 1e-6), random(device, 64, 4)
    losses = torch.empty(9000, device=device)
    for layer in (
        lambda x, gate, out: decoder.rms_norm(x, norm, out, gate=gate),
        lambda x, gate, out: decoder.glu(x, gate, out, is_silu=True),
        lambda x, gate, out: decoder.causal_conv(x, weight, 9, None, out),
    ):
        layer(x, gate, out)
        layer(*last[:, :192].chunk(3, dim=1))
        assert torch.equal(wide[-9:], last)
    decoder.cross_entropy(wide, labels, -100, losses)
    expected = torch.nn.functional.cross_entropy(last.double(), labels[-9:], reduction="none")
    assert_accurate(losses[-9:], expected)


def test_bad_arguments():
    x, out, labels = torch.ones(4, 16), torch.ones(4, 16), torch.tensor([0, 1, 16, 2])
    with pytest.raises(ValueError, match=r"weight must have shape \[16\]"):
        decoder.rms_norm(x, Norm(torch.ones(8), 0.0, 1e-6), out)
    with pytest.raises(TypeError, match="gate must be float32, got float16"):
        decoder.glu(x, x.half(), out, is_silu=True)
    with pytest.raises(ValueError, match="length must be positive, got 0"):
        decoder.causal_conv(x, torch.ones(16, 4), 0, None, out)
    with pytest.raises(ValueError, match=r"history must have shape \[4, 16, 4\]"):
        decoder.causal_conv_step(x, torch.ones(16, 4), torch.ones(4, 16, 3), out)
    with pytest.raises(ValueError, match="labels must be -100 or from 0 to 15, got 16"):
        decoder.cross_entropy(out, labels, -100, torch.ones(4))
    with pytest.raises(ValueError, match=r"out must have shape \[6, 18\]"):
        decoder.pack_linears([AdaptedLinear(x, torch.ones(2, 16), torch.ones(4, 2))], out)
    assert (out == 1).all()
