"""Dropout's mask, against the generator's definition."""

import pytest
import torch

from ops import layer_calls as calls
from ops.layer_calls import assert_written, draw, each_dtype, outputs
from ops.layer_oracle import kept, philox

pytestmark = pytest.mark.no_cpu_kernel


def test_the_oracle_gives_the_published_words():
    """From the known-answer tests of Random123."""
    assert philox(0, [0] * 4) == (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)
    assert philox(2**64 - 1, [2**32 - 1] * 4) == (0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD)


@each_dtype
@pytest.mark.parametrize("probability", [0.0, 0.3, 1.0])
def test_dropout(device, dtype, probability):
    x, seed = draw(device, dtype, 9, 40), -(3**37)
    y = x.double() * kept(9, 40, seed, 5, probability).to(device) / (1 - probability or 1)
    (out,), seed = outputs(1, x), torch.tensor([seed], device=device)
    calls.dropout(x, seed, 5, probability, out.tensor)
    assert_written([out], [y])


def test_streams_and_seeds_are_independent(device):
    ones, masks = torch.ones(64, 256, device=device, dtype=torch.bfloat16), []
    for seed, stream in [(0, 0), (0, 1), (1, 0), (2**32, 0)]:
        masks.append(torch.empty_like(ones))
        calls.dropout(ones, torch.tensor([seed], device=device), stream, 0.25, masks[-1])
    masks = torch.stack(masks).flatten(1).bool().float().cpu()
    bound = 4 / ones.numel() ** 0.5  # standard errors
    assert (masks.mean(1) - 0.75).abs().max() < bound / 2
    assert (masks.corrcoef() - torch.eye(4)).abs().max() < bound


def test_bad_arguments():
    x, seed = torch.ones(2, 8), torch.tensor([1])
    with pytest.raises(ValueError, match=r"probability must be from 0 to 1, got 1\.5"):
        calls.dropout(x, seed, 0, 1.5, x.clone())
    with pytest.raises(TypeError, match="seed must be int64"):
        calls.dropout(x, seed.int(), 0, 0.5, x.clone())
