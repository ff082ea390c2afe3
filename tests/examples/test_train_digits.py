import runpy
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "train_digits.py"


def test_loss_falls_as_the_plain_formulas_does(device):
    history = runpy.run_path(EXAMPLE)["train"](epochs=3, device=device)
    assert history[-1][0] < history[0][0] / 3
    for ours, plain in history:
        assert ours == pytest.approx(plain, rel=0.02)
