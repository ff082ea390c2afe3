"""Offsets past 2^31 elements. Every sequence is the same, so the last must match the first."""

import pytest
import torch

from hopkern.ops.norm import Norm
from hopkern.ops.rope import HeadNorm
from ops import layer_calls as calls

pytestmark = [pytest.mark.gpu, pytest.mark.alone]
TOKENS, WIDTH = 16, 4096
SEQUENCES = 2**31 // (TOKENS * WIDTH) + 1


def rms_norm(x, out):
    norm = Norm(x.new_ones(WIDTH), 0.0, 1e-6)
    yield calls.rms_norm(x, norm, out)
    yield calls.rms_norm_backward(x, norm, x.flip(1), out)


def glu(x, out):
    yield calls.glu(x, x, out, is_silu=True)
    yield calls.glu_backward(x, x, x, out, torch.empty_like(x), is_silu=True)


def causal_conv(x, out):
    weight = x.new_ones(WIDTH, 4)
    yield calls.causal_conv(x, weight, TOKENS, None, out)
    yield calls.causal_conv_backward(x, weight, TOKENS, None, x, out)
    yield calls.causal_conv_step(x, weight, x.new_ones(*x.shape, 4), out)


def cross_entropy(x, out):
    labels = torch.zeros(len(x), dtype=torch.int64, device=x.device)
    yield calls.cross_entropy(out.copy_(x), labels, -100, labels.float())


def qk_norm_rope(x, out):
    heads, norm = x.view(-1, TOKENS, WIDTH // 64, 64), HeadNorm(1e-5)
    yield out.copy_(calls.qk_norm_rope(heads, heads, norm, norm, None, 100.0)[1].view_as(x))


@pytest.mark.parametrize("passes", [rms_norm, glu, causal_conv, cross_entropy, qk_norm_rope])
def test_past_2_to_the_31_elements(device, passes):
    x = torch.randn(TOKENS, WIDTH).to(device, torch.bfloat16).repeat(SEQUENCES, 1)
    out = torch.full_like(x, torch.nan)
    for _ in passes(x, out):
        assert torch.equal(out[-TOKENS:], out[:TOKENS])
        out.fill_(torch.nan)
