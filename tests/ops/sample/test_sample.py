"""tests/stress shows that every kernel draws the reference's tokens."""

import math

import pytest
import torch
import transformers

from hopkern.ops.sample import ENDED, FAILED, RUNNING, SampleArgs, Settings, sample

PROCESSORS = {
    "penalty": transformers.RepetitionPenaltyLogitsProcessor,
    "temperature": transformers.TemperatureLogitsWarper,
    "top_k": transformers.TopKLogitsWarper,
    "top_p": transformers.TopPLogitsWarper,
    "min_p": transformers.MinPLogitsWarper,
}
ALL = {"penalty": 1.5, "temperature": 1.7, "top_k": 12, "top_p": 0.9, "min_p": 0.1}


def choose(logits, steps=0, seed=None, seen=None, end_tokens=None, status=None, **settings):
    device, rows = logits.device, len(logits)
    steps = torch.as_tensor(steps, device=device).expand(rows)
    status = torch.tensor(status or [RUNNING] * rows, device=device)
    seed, end_tokens = (x and torch.tensor(x, device=device) for x in (seed, end_tokens))
    args = SampleArgs(logits, steps, status, Settings(**settings), seed, seen, end_tokens)
    return sample(args)["tokens"].tolist(), status.tolist()


@pytest.mark.cpu
@pytest.mark.parametrize("settings", [{}, *({k: x} for k, x in ALL.items()), ALL], ids=str)
def test_the_distribution_is_that_of_transformers_processors(device, settings):
    draws, logits, prompt = 40_000, 1.5 * torch.randn(1, 24), torch.arange(0, 24, 3)[None]
    scores = logits
    for name, value in settings.items():
        scores = PROCESSORS[name](value)(prompt, scores)
    expected = draws * scores.softmax(1)[0].double()

    seen = (torch.arange(24) % 3 == 0).expand(draws, -1)
    tokens, _ = choose(logits.expand(draws, -1), seed=[5], seen=seen, **settings)
    counts, is_kept = torch.tensor(tokens).bincount(minlength=24), expected > 0
    assert counts[~is_kept].sum() == 0
    chi_square, freedom = ((counts - expected) ** 2 / expected)[is_kept].sum(), is_kept.sum() - 1
    assert chi_square < freedom + 5 * math.sqrt(2 * freedom)


def test_ties_are_cut_as_transformers_cuts_them(device):
    logits = torch.tensor([[1.0, 1.0, -0.0, 1.0, 0.0, 1.0]], device=device).expand(24, -1)
    assert set(choose(logits[:1])[0]) == {0}
    assert set(choose(logits, seed=[1], top_k=1)[0]) == {0, 1, 3, 5}
    assert set(choose(logits, seed=[1], top_p=0.3)[0]) == {3, 5}


def test_the_seed_the_row_and_the_step_each_change_the_draw(device):
    logits = torch.zeros(2, 2000, device=device)
    draws = [choose(logits, step, [seed])[0] for seed, step in [(1, 0), (1, 1), (2**40 + 1, 0)]]
    assert len({token for pair in draws for token in pair}) == 6
    assert choose(logits, 0, [1])[0] == draws[0]


def test_rows_end_and_are_then_padded(device):
    logits = torch.tensor([[0.0, 2.0, 3.0, 1.0]], device=device).expand(3, -1)
    options = {"end_tokens": [1, 2], "min_steps": 2, "pad_token": 9}
    result = choose(logits, [1, 2, 2], status=[RUNNING, RUNNING, ENDED], **options)
    assert result == ([3, 2, 9], [RUNNING, ENDED, ENDED])


def test_a_row_with_no_distribution_fails_alone(device):
    rows = [[0, math.nan], [math.inf, 0], [-math.inf, -math.inf], [-math.inf, 0]]
    logits = torch.tensor(rows, device=device)
    assert choose(logits, seed=[1], top_p=0.5, pad_token=9) == (
        [9, 9, 9, 1],
        [FAILED] * 3 + [RUNNING],
    )
    assert choose(logits)[0] == logits.argmax(1).tolist()


@pytest.mark.parametrize(
    "settings",
    [{"temperature": 0.0}, {"penalty": -1.0}, {"top_k": -1}, {"top_p": 1.5}, {"min_p": math.nan}],
)
def test_a_bad_setting_is_named(settings):
    with pytest.raises(ValueError, match=f"^{next(iter(settings))} must be"):
        choose(torch.zeros(1, 4), **settings)
