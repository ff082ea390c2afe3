"""accelerate's offloading and loading, on a model with FP8 layers."""

import accelerate
import pytest
import safetensors.torch
import torch
from torch import nn

import hopkern

CPU = torch.device("cpu")


def quantized():
    inner = nn.Sequential(nn.Linear(32, 16, bias=False))
    hopkern.quantize(model := nn.Sequential(nn.Linear(16, 32), nn.LayerNorm(32), inner))
    return model


def taken_back(model, folder):
    accelerate.hooks.remove_hook_from_submodules(accelerate.cpu_offload(model, CPU))
    return model


def from_a_checkpoint(model, folder):
    safetensors.torch.save_model(model, file := str(folder / "model.safetensors"), {"format": "pt"})
    return accelerate.load_checkpoint_and_dispatch(model.to("meta"), file, device_map={"": "cpu"})


WAYS = {
    "cpu": lambda model, folder: accelerate.cpu_offload(model, CPU),
    "buffers": lambda model, folder: accelerate.cpu_offload(model, CPU, offload_buffers=True),
    "whole": lambda model, folder: accelerate.cpu_offload(
        model, CPU, preload_module_classes=["Sequential"]
    ),
    "disk": lambda model, folder: accelerate.disk_offload(model, folder, CPU),
    "dispatch": lambda model, folder: accelerate.dispatch_model(
        model, {"0": "disk", "1": "cpu", "2": "disk"}, offload_dir=folder
    ),
    "taken back": taken_back,
    "checkpoint": from_a_checkpoint,
}


@pytest.mark.parametrize("way", WAYS)
@torch.no_grad()
def test_the_results_stay(tmp_path, way):
    model, x = quantized(), torch.randn(4, 16)
    expected = model(x)
    model = WAYS[way](model, tmp_path)
    assert all(torch.equal(model(x), expected) for _ in range(2))
