"""Under `set_batch_invariant`, a sequence gets the same bits alone and in any batch."""

import random
from itertools import accumulate

import pytest
import torch

import hopkern
from checks import batch_invariance
from hopkern.compat import flash_attn
from ops.attention.cases import Extend, offsets, randn, sinks_for

pytestmark = [pytest.mark.native, pytest.mark.usefixtures("few_multiprocessors")]


@pytest.fixture(autouse=True)
def _invariant():
    with batch_invariance():
        yield


@pytest.fixture
def draws(device):
    """Generators for as many random batches as the machine has time for."""
    return [random.Random(seed) for seed in range(12 if device.type == "cuda" else 1)]


def log_uniform(draw, most):
    return int((most + 1) ** draw.random())


def other_batches(draw, count):
    """Each sequence alone, and some of them in another order."""
    return [[b] for b in range(count)] + [draw.sample(range(count), k) for k in (2, count - 1)]


def assert_same_bits(run, batches, everyone):
    """run(sequences) gives tensors for each of them."""
    whole = run(everyone)
    for batch in batches:
        for b, found in zip(batch, run(batch), strict=True):
            for x, y in zip(found, whole[b], strict=True):
                assert torch.equal(
                    x.contiguous().view(torch.uint8), y.contiguous().view(torch.uint8)
                ), (b, batch)


def test_the_switch():
    assert hopkern.is_batch_invariant()
    hopkern.set_batch_invariant(False)
    assert not hopkern.is_batch_invariant()
    with pytest.raises(TypeError, match="enabled must be a bool"):
        hopkern.set_batch_invariant("no")


CACHES = {
    "64": {"heads": (8, 2)},
    "128-fp8": {"heads": (8, 4), "sizes": (128, 128), "cache_dtype": torch.float8_e4m3fn},
    "192": {"heads": (3, 1), "sizes": (192, 128), "dtype": torch.float16},
    "576": {"heads": (16, 1), "sizes": (576, 512), "v_is_view": True},
}


@pytest.mark.parametrize("shape", CACHES.values(), ids=CACHES)
def test_attention_over_a_cache(device, draws, shape):
    cached, new = (40_000, 700) if device.type == "cuda" else (200, 9)
    for draw in draws:
        lengths = [
            (log_uniform(draw, cached), draw.choice([1, 1, 2, log_uniform(draw, new)]))
            for _ in range(2 if len(draws) == 1 else 9)
        ]
        case = Extend(device, [*lengths, (cached, 1), (cached // 8, new), (0, 1)], **shape)
        options = {"causal": True, "sinks": sinks_for(case.q)}
        if draw.random() < 0.3:
            options["window"] = (cached // 10, None)
        rows = torch.arange(sum(case.query_lengths), device=device).split(case.query_lengths)
        slots = case.kv_indices.split(case.cached_lengths)

        def run(batch, case=case, rows=rows, slots=slots, options=options):
            own, counts = torch.cat([rows[b] for b in batch]), [len(rows[b]) for b in batch]
            results = hopkern.extend_attention(
                *(case.q[own], case.k[own], case.v[own], case.k_cache, case.v_cache),
                *(offsets(counts, device), offsets([len(slots[b]) for b in batch], device)),
                torch.cat([slots[b] for b in batch]),
                return_lse=True,
                **options,
            )
            return list(zip(*(x.split(counts) for x in results), strict=True))

        assert_same_bits(run, other_batches(draw, len(rows)), range(len(rows)))
    case.check(**options)


@pytest.mark.parametrize("is_paged", [False, True])
def test_flash_attns_decoding_step(device, draws, is_paged):
    room = 4096 if device.type == "cuda" else 320
    for draw in draws:
        lengths = torch.tensor([log_uniform(draw, room) for _ in range(3)] + [room], device=device)
        q = randn(4, 1, 4, 64, device=device)
        k, v = randn(2, 4, room, 2, 64, device=device)
        table = torch.randperm(room // 4, device=device).view(4, -1)

        def run(batch, q=q, k=k, v=v, lengths=lengths, table=table):
            batch = list(batch)
            caches = [x.view(-1, 16, 2, 64) if is_paged else x[batch] for x in (k, v)]
            pages = table[batch, : (lengths[batch].max() + 15) // 16] if is_paged else None
            out = flash_attn.flash_attn_with_kvcache(
                q[batch], *caches, cache_seqlens=lengths[batch], block_table=pages
            )
            return [(x,) for x in out]

        assert_same_bits(run, other_batches(draw, 4), range(4))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
def test_the_delta_rule(device, draws, dtype):
    is_large = device.type == "cuda"
    for draw in draws:
        longest, heads = (20_000, draw.choice([2, 16, 24])) if is_large else (1100, 1)
        if not is_large and dtype == torch.float16:
            longest = 70
        lengths = [log_uniform(draw, longest // 8), longest, 0, log_uniform(draw, longest // 8)]
        lengths += [log_uniform(draw, longest) for _ in range(4 * is_large)]
        size = 128 if is_large else 16
        q, k, v = randn(3, 1, sum(lengths), heads, size, device=device, dtype=dtype)
        g, beta = torch.rand(2, 1, sum(lengths), heads, device=device)
        tokens = [x.split(lengths, 1) for x in (q, k, v, g * -0.01, beta)]
        states = torch.randn(len(lengths), heads, size, size, device=device)

        def run(batch, tokens=tokens, states=states, lengths=lengths):
            counts = [lengths[b] for b in batch]
            out, final = hopkern.gated_delta_rule(
                *(torch.cat([x[b] for b in batch], 1) for x in tokens),
                initial_state=states[list(batch)],
                cu_seqlens=torch.tensor([0, *accumulate(counts)], device=device),
                normalize_qk=True,
                return_state=True,
            )
            return list(zip(out.split(counts, 1), final, strict=True))

        everyone = range(len(lengths))
        assert_same_bits(
            run, other_batches(draw, len(lengths))[: None if is_large else 4], everyone
        )
    found = run(everyone)
    tokens[2] = [x.clone().requires_grad_() for x in tokens[2]]  # A training call keeps states.
    trained = run(everyone)[1][0]
    assert torch.equal(trained, found[1][0])
    with hopkern.backend("reference"):
        expected = run(everyone)
    found, expected = (
        (*results[1], *torch.autograd.grad(out.sum(), tokens[2][1]))
        for results, out in ((found, trained), (expected, expected[1][0]))
    )
    for x, y in zip(found, expected, strict=True):
        assert (x.float() - y.float()).norm() < 0.01 * y.float().norm()


def products(x, weight):
    """By name, functions of some rows of x."""
    bias, residual = weight[:, 0].clone(), randn(len(x), len(weight), device=x.device)
    w8, one = hopkern.quantize_fp8(weight)
    channels = one * (1 + torch.rand(len(weight), device=x.device))
    blocks = one * (1 + torch.rand([-(-n // 128) for n in weight.shape], device=x.device))
    given = torch.tensor(0.02, device=x.device)
    linear, fp8 = hopkern.linear, hopkern.fp8_linear
    return {
        "plain": lambda i: linear(x[i], weight),
        "gelu": lambda i: linear(x[i], weight, bias, activation="gelu", residual=residual[i]),
        "swiglu": lambda i: linear(x[i], weight, bias, activation="swiglu"),
        "fp8 tensor": lambda i: fp8(x[i], w8, one, bias=bias),
        "fp8 given": lambda i: fp8(x[i], w8, one, input_scale=given, residual=residual[i]),
        "fp8 channel": lambda i: fp8(x[i], w8, channels, bias=bias, activation="swiglu"),
        "fp8 block": lambda i: fp8(x[i], w8, blocks, bias=bias, activation="gelu"),
        "fp8 to fp32": lambda i: fp8(x[i], w8, channels, out_dtype=torch.float32),
    }


@pytest.mark.parametrize(
    "name",
    [
        "plain",
        "gelu",
        "swiglu",
        *(f"fp8 {kind}" for kind in ("tensor", "given", "channel", "block", "to fp32")),
    ],
)
def test_linear_layers(device, draws, name):
    rows, depth, channels = (5000, 400, 32) if device.type == "cuda" else (150, 24, 1)
    for draw in draws:
        x = randn(rows, 16 * draw.randint(depth // 2, depth), device=device)
        weight = randn(256 * log_uniform(draw, channels), x.shape[1], device=device) / 16
        product = products(x, weight)[name]
        whole = product(slice(None))
        for count in [1, 7, *(log_uniform(draw, rows) for _ in range(len(draws)))]:
            some = draw.sample(range(rows), count)
            assert torch.equal(product(some), whole[some]), (count, *weight.shape)
