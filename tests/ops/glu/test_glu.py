"""Gated linear units and their gradients, against their definitions in float64."""

import pytest

from ops import layer_calls as calls
from ops.layer_calls import assert_written, draw, each_dtype, outputs
from ops.layer_oracle import exact

pytestmark = pytest.mark.no_cpu_kernel


@each_dtype
@pytest.mark.parametrize("is_silu", [True, False], ids=["silu", "sigmoid"])
@pytest.mark.parametrize("shape", [(7, 3584), (33, 3, 24), (0, 8)], ids=str)
def test_glu(device, dtype, shape, is_silu):
    x, gate, grad = (draw(device, dtype, *shape) for _ in range(3))
    gate[..., 0] = -200
    written = outputs(3, x)
    out, grad_x, grad_gate = (each.tensor for each in written)
    calls.glu(x, gate, out, is_silu=is_silu)
    calls.glu_backward(x, gate, grad, grad_x, grad_gate, is_silu=is_silu)
    expected = exact(lambda x, z: x * z.sigmoid() * (z if is_silu else 1), [x, gate], grad)
    assert_written(written, expected)
