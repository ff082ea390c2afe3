"""What earlier releases wrote still opens."""

from pathlib import Path

import pytest
import torch

import hopkern
from nn.stored.write import build, convert
from ops.linear.oracle import same_bits

FILES = sorted(Path(__file__).with_name("stored").glob("*.pt"))


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
@pytest.mark.parametrize("kind", ["tensor", "channel", "block", "pruned", "DyT", "Derf"])
@torch.no_grad()
def test_a_pickled_model_and_its_state_dict_load_whole(file, kind):
    stored = torch.load(file, weights_only=False)[kind]
    rebuilt = convert(build(kind), kind)
    rebuilt.load_state_dict(stored["state"])
    for model in (stored["model"], rebuilt):
        state = model.state_dict()
        assert state.keys() == stored["state"].keys()
        assert all(same_bits(state[key], stored["state"][key]) for key in state)
        assert model[0].weight.dtype == torch.bfloat16
        with hopkern.backend("reference"):
            torch.testing.assert_close(model(stored["x"]), stored["y"])
