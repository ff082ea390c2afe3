"""The loss and its gradient, against PyTorch in float64."""

import pytest
import torch

from checks import Guarded, assert_accurate
from ops import layer_calls as calls
from ops.layer_calls import draw, each_dtype
from ops.layer_oracle import exact

pytestmark = pytest.mark.no_cpu_kernel


@each_dtype
@pytest.mark.parametrize("classes", [3, 97, 9000])
def test_cross_entropy(device, dtype, classes):
    logits = draw(device, dtype, 6, classes).mul_(5).add_(100)
    logits[0, 1] = -torch.inf
    labels = torch.tensor([0, classes - 1, -100, 1, classes // 2, 2], device=device)
    loss = torch.nn.CrossEntropyLoss(reduction="none")
    expected = exact(lambda x: loss(x, labels), [logits], torch.ones(6, device=device))
    losses = Guarded((6,), torch.float32, device)
    calls.cross_entropy(logits, labels, -100, losses.tensor)
    losses.assert_bands_intact()
    assert_accurate(losses.tensor, expected[0])
    assert_accurate(logits, expected[1])


def test_the_gradient_is_scaled_before_it_is_rounded(device):
    logits = torch.zeros(1, 64, device=device, dtype=torch.float16)
    logits[0, 0] = 18  # The other probabilities are below fp16's smallest number.
    expected = 4096 * logits.double().softmax(1)[:, 1:]
    labels = torch.zeros(1, dtype=torch.int64, device=device)
    calls.cross_entropy(logits, labels, -100, labels.float(), gradient_scale=4096.0)
    assert_accurate(logits[:, 1:], expected)
