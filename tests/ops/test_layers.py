"""What the small operators have in common."""

import pytest
import torch

from checks import assert_accurate
from hopkern.ops.norm import Norm
from hopkern.ops.pack import PackArgs, Weight, pack
from ops import layer_calls as calls
from ops.layer_calls import random

pytestmark = pytest.mark.no_cpu_kernel


@pytest.mark.gpu
def test_rows_past_two_to_the_31_elements(device):
    wide = torch.empty(9000, 248_320, device=device, dtype=torch.bfloat16).normal_()
    last, labels = wide[-9:].clone(), torch.arange(9000, device=device)
    x, gate, out = (wide[:, first : first + 64] for first in (0, 64, 128))
    norm, weight = Norm(random(device, 64), 1.0, 1e-6), random(device, 64, 4)
    losses = torch.empty(9000, device=device)
    for layer in (
        lambda x, gate, out: calls.rms_norm(x, norm, out, gate=gate),
        lambda x, gate, out: calls.glu(x, gate, out, is_silu=True),
        lambda x, gate, out: calls.causal_conv(x, weight, 9, None, out),
    ):
        layer(x, gate, out)
        layer(*last[:, :192].chunk(3, dim=1))
        assert torch.equal(wide[-9:], last)
    calls.cross_entropy(wide, labels, -100, losses)
    expected = torch.nn.functional.cross_entropy(last.double(), labels[-9:], reduction="none")
    assert_accurate(losses[-9:], expected)


def test_bad_arguments():
    x, out, labels = torch.ones(4, 16), torch.ones(4, 16), torch.tensor([0, 1, 16, 2])
    with pytest.raises(ValueError, match=r"weight must have shape \[16\]"):
        calls.rms_norm(x, Norm(torch.ones(8), 0.0, 1e-6), out)
    with pytest.raises(TypeError, match="gate must be float32, got float16"):
        calls.glu(x, x.half(), out, is_silu=True)
    with pytest.raises(ValueError, match="length must be positive, got 0"):
        calls.causal_conv(x, torch.ones(16, 4), 0, None, out)
    with pytest.raises(ValueError, match=r"history must have shape \[4, 16, 4\]"):
        calls.causal_conv_step(x, torch.ones(16, 4), torch.ones(4, 16, 3), out)
    with pytest.raises(ValueError, match="labels must be -100 or from 0 to 15, got 16"):
        calls.cross_entropy(out, labels, -100, torch.ones(4))
    with pytest.raises(ValueError, match=r"out must have shape \[4, 8\]"):
        pack(PackArgs(Weight(x[:, :8]), x.dtype), {"out": out})
    assert (out == 1).all()
