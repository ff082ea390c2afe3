"""The RMS norm and its gradient, against their definitions in float64."""

import pytest
import torch

from hopkern.ops.norm import Norm
from ops import layer_calls as calls
from ops.layer_calls import assert_written, draw, each_dtype, outputs, random
from ops.layer_oracle import exact, normed, rotated

pytestmark = pytest.mark.no_cpu_kernel


@each_dtype
@pytest.mark.parametrize("shape", [(37, 1024), (5, 8), (9, 3, 40), (3, 2568), (0, 64)], ids=str)
def test_rms_norm(device, dtype, shape):
    x, grad, residual = (draw(device, dtype, *shape) for _ in range(3))
    norm = Norm(draw(device, dtype, shape[-1]), 1.0, 0.1)
    out, grad_x = outputs(2, x)
    calls.rms_norm(x, norm, out.tensor)
    calls.rms_norm_backward(x, norm, grad, grad_x.tensor, grad_residual=residual)
    expected = exact(lambda x: normed(x, norm), [x], grad)
    assert_written([out, grad_x], [expected[0], expected[1] + residual])


@each_dtype
@pytest.mark.parametrize("margin", [8, 3], ids=["aligned", "unaligned"])
def test_gated_norm(device, dtype, margin):
    x, gate, grad = (draw(device, dtype, 13, 3, 128, margin=margin) for _ in range(3))
    norm = Norm(random(device, 128), 0.0, 1e-6)
    written = outputs(3, x)
    out, grad_x, grad_gate = (each.tensor for each in written)
    calls.rms_norm(x, norm, out, gate=gate)
    calls.rms_norm_backward(x, norm, grad, grad_x, gate=gate, grad_gate=grad_gate)
    assert_written(written, exact(lambda x, z: normed(x, norm) * z * z.sigmoid(), [x, gate], grad))


@each_dtype
@pytest.mark.parametrize(("size", "pairs"), [(256, 32), (64, 32), (64, 8)])
def test_norm_and_rotation(device, dtype, size, pairs):
    x, grad = (draw(device, dtype, 11, 3, size) for _ in range(2))
    rotation = draw(device, dtype, 11, pairs), draw(device, dtype, 11, pairs)
    norm = Norm(draw(device, dtype, size), 1.0, 1e-6)
    out, grad_x = outputs(2, x)
    calls.rms_norm(x, norm, out.tensor, rotation=rotation)
    calls.rms_norm_backward(x, norm, grad, grad_x.tensor, rotation=rotation)
    assert_written([out, grad_x], exact(lambda x: rotated(normed(x, norm), *rotation), [x], grad))


@each_dtype
def test_rotation_alone(device, dtype):
    x, grad, cos, sin = (draw(device, dtype, *size) for size in [(11, 3, 64)] * 2 + [(11, 32)] * 2)
    out, grad_x = outputs(2, x)
    calls.rms_norm(x, None, out.tensor, rotation=(cos, sin))
    calls.rms_norm_backward(x, None, grad, grad_x.tensor, rotation=(cos, sin))
    assert_written([out, grad_x], exact(lambda x: rotated(x, cos, sin), [x], grad))


@each_dtype
@pytest.mark.parametrize("rows", [0, 37])
def test_an_fp32_stream_and_a_trained_weight(device, dtype, rows):
    x, residual = (draw(device, torch.float32, rows, 72) for _ in range(2))
    grad, weight = draw(device, dtype, rows, 72), random(device, 72)
    written = [*outputs(1, grad), *outputs(1, x), *outputs(1, weight)]
    out, grad_x, grad_weight = (each.tensor for each in written)
    calls.rms_norm(x, Norm(weight, 1.0, 0.1), out)
    calls.rms_norm_backward(
        x, Norm(weight, 1.0, 0.1), grad, grad_x, grad_residual=residual, grad_weight=grad_weight
    )
    expected = exact(lambda x, weight: normed(x, Norm(weight, 1.0, 0.1)), [x, weight], grad)
    assert_written(written, [expected[0], expected[1] + residual, expected[2]])
