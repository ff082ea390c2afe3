"""DDP and FSDP2 give the gradients of one process: on gloo, and on one or two GPUs."""

import pytest
import torch

from checks import assert_accurate
from models.distributed_cases import CASES
from models.tiny_qwen import ALL_BLOCKS, CHECKPOINTS
from programs import torchrun


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def ranks(request, tmp_path_factory):
    """Each process's results. One launch serves every case."""
    folder = tmp_path_factory.mktemp("ranks")
    processes = 2 if request.param == "cpu" else min(2, torch.cuda.device_count())
    torchrun(processes, "--module", "models.distributed_cases", request.param, folder)
    return [torch.load(folder / f"{rank}.pt") for rank in range(processes)]


@pytest.mark.parametrize("name", CASES)
def test_gradients_are_those_of_one_process(ranks, name):
    case = CASES[name]
    blocks = CHECKPOINTS if case.checkpoints == "transformers" else ALL_BLOCKS
    for result in (rank[name] for rank in ranks):
        assert result["blocks"] == (blocks if case.units != "linears" else [])
        assert result["has_logits"] == case.reads_logits
        if case.units in ("ddp", "layers"):
            assert result["early read"] is None
        else:
            assert "FSDP has freed the last layer's weight" in result["early read"]
        for ours, expected in zip(result["ours"], result["expected"], strict=True):
            assert expected.any()
            assert_accurate(ours, expected, floor=2**-8)  # A mean may be rounded to bf16.
