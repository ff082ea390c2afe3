import re

import torch

from programs import ROOT, torchrun


def test_two_ranks_give_the_results_and_gradients_of_one():
    output = torchrun(2, ROOT / "examples/ring_attention.py")
    errors = [float(error) for error in re.findall(r"differs from one call's by (\S+)", output)]
    assert len(errors) == 8
    assert all(error < (1e-2 if torch.cuda.device_count() >= 2 else 2e-6) for error in errors)
    assert "FallbackWarning" not in output
