"""Bad arguments are refused by name, before anything is written."""

import inspect
import math

import pytest
import torch

import hopkern
from checks import Guarded
from ops.attention.cases import Extend, Ragged, dense


def bf16(*shape):
    return torch.zeros(shape, dtype=torch.bfloat16)


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def assert_refused(function, arguments, out, change, error, message):
    given = inspect.signature(function).bind(*arguments, out=out.tensor).arguments
    with pytest.raises(error, match="^" + message.replace("[", r"\[").replace("*", r"\*")):
        function(**{**given, **change})
    out.assert_untouched()


DENSE = [
    ({"q": None}, TypeError, "q must be a tensor, got None"),
    ({"q": bf16(5, 4, 64)}, ValueError, "q must have shape [batch, tokens, heads, head size]"),
    ({"q": bf16(2, 5, 4, 64).int()}, TypeError, "q must be bfloat16 or .+, got int32"),
    ({"q": bf16(2, 5, 4, 0)}, ValueError, "q must have a head size of at least 1"),
    ({"k": None, "v": None}, ValueError, "k must be given"),
    ({"v": None}, ValueError, "v must be given"),
    ({"v": 3}, TypeError, "v must be a tensor, got int"),
    ({"k": bf16(2, 7, 2, 64).half()}, TypeError, "k must be bfloat16, got float16"),
    ({"k": bf16(1, 7, 2, 64)}, ValueError, "k must have shape [2, *, *, *], got [1, 7, 2, 64]"),
    ({"k": bf16(2, 7, 3, 64)}, ValueError, "k must have a number of heads that divides the 4"),
    ({"k": bf16(2, 7, 2, 32)}, ValueError, "k must have the queries' head size, 64, got 32"),
    ({"v": bf16(2, 8, 2, 64)}, ValueError, "v must have shape [2, 7, 2, *], got [2, 8, 2, 64]"),
    ({"scale": math.nan}, ValueError, "scale must be finite in float32, got nan"),
    ({"scale": "big"}, TypeError, "scale must be a number, got str"),
    ({"causal": "yes"}, TypeError, "causal must be a bool, got str"),
    ({"softcap": 0.0}, ValueError, "softcap must be positive, got 0"),
    ({"window": 5}, TypeError, "window must be a pair"),
    ({"window": (-1, 0)}, ValueError, "window must have no negative bound, got -1"),
    ({"window": (1.5, 0)}, TypeError, "window must be an int, got float"),
    ({"sinks": torch.ones(2)}, ValueError, "sinks must have shape [4], got [2]"),
    ({"sinks": torch.ones(4).half()}, TypeError, "sinks must be float32 or bfloat16, got float16"),
    ({"mask": torch.ones(5, 7)}, TypeError, "mask must be bool, got float32"),
    ({"mask": torch.ones(2, 5, 7) > 0}, ValueError, "mask must broadcast to [2, 4, 5, 7], got"),
    ({"out": bf16(2, 5, 4, 32)}, ValueError, "out must have shape [2, 5, 4, 64], got"),
    ({"out": bf16(2, 5, 4, 64).float()}, TypeError, "out must be bfloat16, got float32"),
    ({"out": bf16(64).expand(2, 5, 4, 64)}, ValueError, "out must have memory for each element"),
]


@pytest.mark.parametrize("needs_gradient", [False, True], ids=["inference", "training"])
@pytest.mark.parametrize(("change", "error", "message"), DENSE, ids=[row[2] for row in DENSE])
def test_dense(change, error, message, needs_gradient):
    q, k, v = dense("cpu", 5, 7, batch=2, heads=(4, 2))
    out = Guarded(q.shape, q.dtype, "cpu")
    arguments = (q.requires_grad_(needs_gradient), k, v)
    assert_refused(hopkern.attention, arguments, out, change, error, message)


@pytest.mark.parametrize(("change", "error", "message"), DENSE[:-3], ids=range(len(DENSE) - 3))
def test_dense_without_out(change, error, message):
    q, k, v = dense("cpu", 5, 7, batch=2, heads=(4, 2))
    out = Guarded(q.shape, q.dtype, "cpu")
    assert_refused(hopkern.attention, (q, k, v), out, {**change, "out": None}, error, message)


@pytest.mark.gpu
def test_tensors_on_different_devices(device):
    q, k, v = dense(device, 5, 5)
    with pytest.raises(ValueError, match="v must be on cuda:0, got cpu"):
        hopkern.attention(q, k, v.cpu())


VARLEN = [
    ({"cu_seqlens_q": None}, TypeError, "cu_seqlens_q must be a tensor, got None"),
    ({"cu_seqlens_q": [0, 2, 5]}, TypeError, "cu_seqlens_q must be a tensor, got list"),
    ({"cu_seqlens_q": torch.zeros(3)}, TypeError, "cu_seqlens_q must be int32 or int64, got float"),
    ({"cu_seqlens_q": ints()}, ValueError, "cu_seqlens_q must have at least one entry"),
    ({"cu_seqlens_k": ints(0, 4)}, ValueError, "cu_seqlens_k must have shape [3], got [2]"),
    ({"cu_seqlens_q": ints(-1, 2, 5)}, ValueError, "cu_seqlens_q must be between 0 and 8 at index"),
    (
        {"cu_seqlens_q": ints(0, 3, 2)},
        ValueError,
        "cu_seqlens_q must be between 3 and 8 at index 2",
    ),
    (
        {"cu_seqlens_k": ints(0, 4, 14)},
        ValueError,
        "cu_seqlens_k must be between 4 and 13 at index",
    ),
    ({"q": bf16(1, 8, 2, 64)}, ValueError, "q must have shape [tokens, heads, head size]"),
    ({"mask": torch.ones(26) > 0}, ValueError, "mask_indptr must be given"),
    (
        {"mask": torch.ones(25) > 0, "mask_indptr": ints(0, 8, 26)},
        ValueError,
        "mask must hold 3 rows of 6 for sequence 1 from element 8, got 25 elements",
    ),
]


@pytest.mark.parametrize(("change", "error", "message"), VARLEN, ids=[row[2] for row in VARLEN])
def test_varlen(change, error, message):
    case = Ragged("cpu", [(2, 4), (3, 6)])
    out = case.new_output()
    assert_refused(hopkern.varlen_attention, case.arguments(), out, change, error, message)


EXTEND = [
    ({"k_cache": None}, TypeError, "k_cache must be a tensor, got None"),
    ({"k_cache": bf16(8, 1, 64).half()}, TypeError, "k_cache must be bfloat16 or float8_e4m3fn"),
    ({"k_cache": bf16(8, 64)}, ValueError, "k_cache must have shape [slots, heads, head size] or"),
    ({"k_cache": bf16(8, 2, 64)}, ValueError, "k_cache must have the 1 heads of the new keys"),
    ({"v_cache": bf16(8, 1, 32)}, ValueError, "v_cache must have shape [8, 1, 64], got [8, 1, 32]"),
    ({"kv_indptr": ints(0, 3)}, ValueError, "kv_indptr must have shape [3], got [2]"),
    ({"kv_indptr": ints(0, 2, 4)}, ValueError, "kv_indptr must be between 2 and 3 at index 2"),
    ({"kv_indices": ints(1, 8, 2)}, ValueError, "kv_indices must be between 0 and 7 at index 1"),
    ({"kv_indices": ints(1, 2, 3)[None]}, ValueError, "kv_indices must have 1 dimension"),
    ({"qo_indptr": ints(0, 4, 99)}, ValueError, "qo_indptr must be between 4 and 13 at index 2"),
    ({"k_scale": torch.ones(2)}, ValueError, "k_scale must have one element, got shape [2]"),
    ({"v_scale": math.inf}, ValueError, "v_scale must be finite"),
    ({"temperature_length": 1}, ValueError, "temperature_length must be at least 2, got 1"),
    (
        {"sinks": torch.ones(2, requires_grad=True)},
        RuntimeError,
        "attention over a cache is for inference, but sinks requires a gradient",
    ),
]


@pytest.mark.parametrize(("change", "error", "message"), EXTEND, ids=[row[2] for row in EXTEND])
def test_extend(change, error, message):
    case = Extend("cpu", [(2, 4), (1, 6)])
    out = case.new_output()
    assert_refused(hopkern.extend_attention, case.arguments(), out, change, error, message)
