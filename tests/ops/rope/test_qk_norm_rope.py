import pytest
import torch

from checks import assert_accurate
from hopkern.ops.rope import HeadNorm
from ops.layer_calls import qk_norm_rope
from ops.layer_oracle import normalized, turned


def heads(device, shape=(2, 37, 3, 64), dtype=torch.float16):
    qkv = torch.randn(*shape[:2], 3, *shape[2:], device=device) + 2
    return qkv.to(dtype).unbind(2)[:2]


def norm(x, dtype=torch.float32):
    return HeadNorm(1e-5, *torch.randn(2, x.shape[-1], device=x.device).to(dtype))


def grid(x, dtype=torch.int64):
    return torch.randint(75, (*x.shape[:2], 2), device=x.device, dtype=dtype)


def check(q, k, q_norm, k_norm, positions, base=100.0):
    outs = qk_norm_rope(q, k, q_norm, k_norm, positions, base)
    for out, x, (eps, weight, bias) in zip(outs, (q, k), (q_norm, k_norm), strict=True):
        exact = x.double() if eps is None else normalized(x.double(), weight, bias, eps)
        assert out.dtype == x.dtype
        assert_accurate(out, exact if positions is None else turned(exact, positions, base))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=["fp16", "bf16"])
@pytest.mark.parametrize("size", [32, 64, 128, 256])
def test_norm_and_rotation(device, size, dtype):
    q, k = heads(device, (2, 37, 3, size), dtype)
    check(q, k, norm(q), norm(k, dtype), grid(q))


def test_each_part_alone(device):
    q, k = heads(device)
    check(q, k, HeadNorm(0.5), norm(k)._replace(bias=None), None)
    check(q, k, HeadNorm(), HeadNorm(), grid(q, torch.int32), base=10_000.0)
    check(q, k, HeadNorm(), norm(k), -grid(q) * 20)


def test_strided_and_shared_inputs(device):
    q, k = heads(device, (2, 9, 3, 130))
    q, k = q[..., :128:2], k[..., 1:65]
    weight, bias = torch.randn(64, 2, device=device).t()
    positions = torch.randint(75, (2, 9, 1), device=device).permute(2, 1, 0)
    check(q, k, HeadNorm(1e-5, weight, bias), norm(k), positions)


@pytest.mark.parametrize("shape", [(0, 5, 2, 64), (2, 0, 2, 64), (1, 1, 1, 64)], ids=str)
def test_few_rows(device, shape):
    q, k = heads(device, shape)
    check(q, k, norm(q), norm(k), grid(q))


@pytest.mark.gpu
def test_eight_views(device):
    q, k = heads(device, (1, 10_960, 16, 64))
    check(q, k, norm(q), norm(k), grid(q))


@pytest.mark.parametrize(
    ("positions", "error", "message"),
    [
        (torch.zeros(2, 37, 2), TypeError, "pos must be int32 or int64, got float32"),
        (torch.zeros(2, 36, 2).long(), ValueError, r"pos must have shape \[2, 37, 2\]"),
    ],
)
def test_bad_positions(positions, error, message):
    with pytest.raises(error, match=message):
        qk_norm_rope(*heads("cpu"), HeadNorm(), HeadNorm(), positions, 100.0)
