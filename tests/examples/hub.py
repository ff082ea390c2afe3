"""Pretrained models, from the Hugging Face Hub."""

import pytest
from huggingface_hub import snapshot_download


def download(name):
    try:
        return snapshot_download(name, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    except OSError as error:
        pytest.skip(f"cannot download {name}: {error}")
