import pytest
import torch

from hopkern.models import _fusable
from models.tiny_qwen import recording_blocks


@pytest.fixture
def fused():
    with recording_blocks() as names:
        yield names


@pytest.fixture
def _fuse_fp32():
    """Fuses on the reference, where rounding cannot hide a mistake."""
    token = _fusable.FUSED_DTYPES.set((torch.float32,))
    yield
    _fusable.FUSED_DTYPES.reset(token)


@pytest.fixture
def _fresh_accelerator():
    from accelerate.state import AcceleratorState

    yield
    AcceleratorState._reset_state(reset_partial_state=True)
