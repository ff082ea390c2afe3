"""The convolution and its gradient, against their definitions in float64."""

import pytest
import torch

from checks import Guarded
from ops import layer_calls as calls
from ops.layer_calls import assert_written, draw, each_dtype, outputs, random
from ops.layer_oracle import convolved, exact

pytestmark = pytest.mark.no_cpu_kernel


def convolve(x, weight, grad, length, positions):
    out, grad_x = outputs(2, x)
    calls.causal_conv(x, weight, length, positions, out.tensor)
    calls.causal_conv_backward(x, weight, length, positions, grad, grad_x.tensor)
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
        calls.causal_conv_step(x[:, t], weight, history.tensor, out.tensor[:, t])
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
@pytest.mark.parametrize("lengths", [[0], [70, 1, 2, 66]], ids=str)
def test_the_weights_gradient(device, dtype, lengths):
    x, grad = (draw(device, dtype, sum(lengths), 24) for _ in range(2))
    weight, positions = random(device, 24, 4), torch.cat([*map(torch.arange, lengths)]).to(device)
    written = [*outputs(1, x), *outputs(1, weight)]
    calls.causal_conv_backward(x, weight, 1, positions, grad, *(each.tensor for each in written))
    if not sum(lengths):
        assert not written[1].tensor.any()
        return
    assert_written(
        written, exact(lambda *leaves: convolved(*leaves, lengths), [x, weight], grad)[1:]
    )
