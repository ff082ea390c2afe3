import pytest
import torch

from hopkern.models import _fusable, _vision, _vision_runs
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


@pytest.fixture
def _no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def calls(monkeypatch):
    """The arguments of each vision block that ran as one call. The trial's do not count."""
    found, real = [], _vision.vision_block

    def record(args):
        result = real(args)
        if torch.is_tensor(result) and args.x.shape[-1] > 32:
            found.append(args)
            found.extend(args._replace(**parts._asdict()) for parts in args.following)
        return result

    for module in (_vision, _vision_runs):
        monkeypatch.setattr(module, "vision_block", record)
    monkeypatch.setattr(_vision_runs.Memo, "is_due", lambda _: False)  # so that all are read
    return found
