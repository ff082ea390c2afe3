"""DDP and FSDP2 give the gradients of one process: on gloo, and on one or two GPUs."""

import pytest
import torch

from checks import assert_accurate
from models.distributed_cases import CASES
from models.tiny_qwen import ALL_BLOCKS, CHECKPOINTS
from programs import torchrun


def check(case, result):
    blocks = CHECKPOINTS if case.checkpoints == "transformers" else ALL_BLOCKS
    assert result["blocks"] == (blocks if case.units != "linears" else [])
    assert result["has_logits"] == case.reads_logits
    if case.units in ("ddp", "layers"):
        assert result["early read"] is None
    else:
        assert "FSDP has freed the last layer's weight" in result["early read"]
    for ours, expected in zip(result["ours"], result["expected"], strict=True):
        assert expected.any()
        assert_accurate(ours, expected, floor=2**-8)  # A mean may be rounded to bf16.


@pytest.mark.parametrize("kind", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_gradients_are_those_of_one_process(kind, tmp_path):
    """It is one test, so that one launch serves every case however the tests are shared out."""
    processes = 2 if kind == "cpu" else min(2, torch.cuda.device_count())
    torchrun(processes, "--module", "models.distributed_cases", kind, tmp_path)
    for rank in range(processes):
        results = torch.load(tmp_path / f"{rank}.pt")
        for name, case in CASES.items():
            try:
                check(case, results[name])
            except AssertionError as error:
                error.add_note(f"{name}, rank {rank}")
                raise
