"""Where documents start, and attention within them against a mask written out in full."""

import random

import pytest
import torch

import hopkern
from hopkern.blocks.boundaries import find_boundaries
from hopkern.blocks.bounded_attention import attend_within

CPU = torch.device("cpu")


def offsets_of(batch=1, tokens=6, **given):
    found = find_boundaries(batch, tokens, CPU, **{k: torch.tensor(x) for k, x in given.items()})
    return None if found.offsets is None else found.offsets.tolist()


def test_positions_start_a_document_where_they_do_not_rise():
    assert offsets_of(positions=[[0, 1, 2, 0, 1, 1]]) == [0, 3, 5, 6]
    assert offsets_of(positions=[[0, 1, 2, 50, 51, 52]]) is None
    assert offsets_of(batch=2, positions=[[0, 1, 2, 0, 1, 2]]) == [0, 3, 6, 9, 12]


def test_masked_positions_start_nothing():
    assert offsets_of(positions=[[1, 1, 0, 1, 2, 0]], mask=[[0, 0, 1, 1, 1, 0]]) is None
    assert offsets_of(positions=[[4, 5, 0, 2, 3, 4]], mask=[[1, 1, 0, 1, 1, 1]]) == [0, 3, 6]


def test_multimodal_positions():
    spatial = [[[0, 1, 1, 1, 0, 1]], [[0, 1, 1, 2, 0, 1]], [[0, 1, 2, 1, 0, 1]]]
    assert offsets_of(positions=spatial) == [0, 4, 6]
    assert offsets_of(positions=spatial, mask=[[0, 0, 0, 0, 1, 1]]) is None
    assert offsets_of(positions=[[[0, 1, 0, 1, 2, 3]], *spatial]) == [0, 2, 6]


def test_offsets_are_closed_and_stop_at_each_row():
    assert offsets_of(batch=2, offsets=[0, 2, 9]) == [0, 2, 6, 9, 12]
    assert offsets_of(batch=2, offsets=[0, 6, 6, 12]) is None
    found = find_boundaries(2, 3, CPU, offsets=torch.tensor([0, 2, 6]))
    assert found.documents().tolist() == [0, 0, 1, 2, 2, 2]
    assert found.places().tolist() == [0, 1, 0, 0, 1, 2]


@pytest.mark.parametrize("offsets", [[0, 4, 2, 6], [0, 7], [-1, 6], [[0, 6]]])
def test_bad_offsets(offsets):
    with pytest.raises(ValueError, match="cu_seq_lens_q must"):
        offsets_of(offsets=offsets)


def random_case(seed):
    """Keys in a cache's layout, with every kind of padding and of boundary."""
    rng, batch, keys = random.Random(seed), 3, 12
    keep, padding = torch.ones(batch, keys, dtype=torch.bool), rng.choice(["none", "ends", "holes"])
    for row in keep if padding != "none" else []:
        row[: rng.choice([0, 3, 9, keys])] = False
        row[rng.choice([5, 10, keys]) :] = False
        row[7] &= padding != "holes"
    offsets = rng.choice([None, None, torch.tensor([0, 4, 5, 20, 33])])
    queries = keys if offsets is not None else rng.choice([keys, 4, 1])
    options = {"causal": rng.random() < 0.6, "window": rng.choice([(None, None), (3, 2)])}
    q, (k, v) = torch.randn(batch, queries, 4, 64), torch.randn(2, batch, 2, keys, 64)
    return (q, k.transpose(1, 2), v.transpose(1, 2)), keep, offsets, options


def expected(inputs, keep, offsets, options):
    documents = find_boundaries(*keep.shape, keep.device, offsets=offsets).documents().view_as(keep)
    mask = (documents[:, -inputs[0].shape[1] :, None] == documents[:, None]) & keep[:, None]
    with hopkern.backend("reference"):
        return hopkern.attention(*(x.double() for x in inputs), mask=mask[:, None], **options)


@pytest.mark.parametrize("seed", range(24))
def test_attention(device, seed):
    inputs, keep, offsets, options = random_case(seed)
    inputs, keep = [x.to(device, torch.float16) for x in inputs], keep.to(device)
    boundaries = find_boundaries(*keep.shape, device, mask=keep, offsets=offsets)
    out, read = attend_within(*inputs, boundaries, **options), keep[:, -inputs[0].shape[1] :]
    assert out.isfinite().all()
    if boundaries.runs is not None and options["causal"]:
        assert not out[~read].any()  # Nothing stale, in rows that the kernel skips.
    right = expected(inputs, keep, offsets, options)
    torch.testing.assert_close(out[read].double(), right[read], atol=3e-3, rtol=3e-3)


@pytest.mark.parametrize("seed", range(24))
def test_gradients(seed):
    inputs, keep, offsets, options = random_case(seed)
    inputs = [x.double().requires_grad_() for x in inputs]
    boundaries = find_boundaries(*keep.shape, CPU, mask=keep, offsets=offsets)
    outs = attend_within(*inputs, boundaries, **options), expected(inputs, keep, offsets, options)
    read = keep[:, -inputs[0].shape[1] :]
    losses = (out[read].square().sum() for out in outs)
    torch.testing.assert_close(*(torch.autograd.grad(loss, inputs) for loss in losses))
