import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import hopkern
from ops.attention.cases import HEAD_SIZES, PADDED_HEAD_SIZES, Extend, sinks_for, size_id

FP8 = torch.float8_e4m3fn
# (cached, new): decode rows beside a prefill, a long extension and empty sequences.
MIXED = [(300, 1), (0, 70), (0, 0), (129, 40), (17, 0), (1, 1), (0, 1)]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
@pytest.mark.parametrize("sizes", HEAD_SIZES, ids=size_id)
def test_head_sizes(device, sizes, dtype):
    Extend(device, MIXED, sizes=sizes, dtype=dtype).check(causal=True)


@pytest.mark.parametrize("sizes", PADDED_HEAD_SIZES, ids=size_id)
def test_padded_head_sizes(device, sizes):
    Extend(device, [(150, 9), (3, 20)], heads=(4, 2), sizes=sizes).check(causal=True)


def test_not_causal(device):
    Extend(device, MIXED, index_dtype=torch.int64).check()


def test_without_lse(device):
    case = Extend(device, MIXED)
    case.assert_result(case.call(causal=True), causal=True)


@pytest.mark.parametrize("sizes", [(64, 64), (192, 128)], ids=size_id)
def test_cached_lengths_at_tile_edges(device, sizes):
    lengths = [(cached, 2) for cached in (63, 64, 65, 80, 95, 96, 97, 127, 128, 129, 176, 192)]
    Extend(device, lengths, sizes=sizes).check(causal=True)


@pytest.mark.parametrize("heads", [(16, 1), (16, 2), (6, 2), (5, 5), (130, 1)], ids=size_id)
def test_grouped_heads(device, heads):
    lengths = [(100, 1), (70, 200 // heads[0] + 2)]
    Extend(device, lengths, heads=heads, sizes=(192, 128)).check(causal=True)


@pytest.mark.usefixtures("few_multiprocessors")
@pytest.mark.parametrize("sizes", [(64, 64), (192, 128), (576, 512)], ids=size_id)
def test_more_tiles_than_multiprocessors(device, sizes):
    Extend(device, MIXED, heads=(6, 2), sizes=sizes).check(causal=True)


@pytest.mark.parametrize("sizes", HEAD_SIZES, ids=size_id)
def test_sink_counts_once_when_keys_are_split(device, sizes):
    case = Extend(device, [(1700, 1), (0, 1), (40, 2)], heads=(16, 1), sizes=sizes)
    case.check(causal=True, sinks=sinks_for(case.q))


@pytest.mark.parametrize("v_is_view", [True, False], ids=["view", "own"])
def test_absorbed_mla(device, v_is_view):
    lengths = [(400, 1), (130, 4), (0, 21), (64, 9)]
    case = Extend(device, lengths, heads=(16, 1), sizes=(576, 512), v_is_view=v_is_view)
    case.check(causal=True, scale=192**-0.5)


@pytest.mark.parametrize("viewed", ["cache", "new"])
def test_v_is_a_view_in_one_place_only(device, viewed):
    case = Extend(device, [(100, 5)], heads=(4, 1), sizes=(576, 512))
    if viewed == "cache":
        case.v_cache = case.k_cache[..., :512]
    else:
        case.v = case.k[..., :512]
    case.check(causal=True)


@pytest.mark.parametrize("sizes", [(192, 128), (576, 512)], ids=size_id)
def test_scores_in_the_hundreds(device, sizes):
    case = Extend(device, [(500, 1), (200, 30)], sizes=sizes)
    case.q *= 4
    case.check(causal=True, scale=1.0)


@pytest.mark.parametrize("window", [(128, None), (0, 0), (20, 5), (None, 3)], ids=str)
@pytest.mark.parametrize("sizes", [(64, 64), (192, 128), (576, 512)], ids=size_id)
def test_window_that_hides_whole_tiles(device, sizes, window):
    case = Extend(device, [(556, 1), (300, 150), (0, 9)], sizes=sizes)
    case.check(window=window, causal=window[1] is None, sinks=sinks_for(case.q))


@pytest.mark.parametrize("sizes", HEAD_SIZES, ids=size_id)
def test_softcap_temperature_and_mask(device, sizes):
    case = Extend(device, MIXED, sizes=sizes)
    case.check(softcap=4.0, scale=0.3, temperature_length=16, **case.random_masks(torch.uint8))


@pytest.mark.parametrize("length", [2, 140, 10_000])
def test_temperature(device, length):
    Extend(device, MIXED).check(causal=True, temperature_length=length)


def test_tree_mask(device):
    case = Extend(device, [(200, 7), (90, 7)], heads=(8, 1))
    tree = torch.eye(7, dtype=torch.bool, device=device)
    for node in range(1, 7):
        tree[node] |= tree[(node - 1) // 2]
    case.masks = [torch.cat([tree.new_ones(7, n), tree], dim=1) for n in case.cached_lengths]
    case.check(**case.mask_arguments())


def test_any_non_zero_byte_is_visible(device):
    case = Extend(device, [(50, 7)])
    arguments = case.random_masks(torch.uint8)
    arguments["mask"] *= 128
    case.check(**arguments)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
@pytest.mark.parametrize("sizes", [*HEAD_SIZES, (72, 72), (80, 80)], ids=size_id)
def test_fp8_cache(device, sizes, dtype):
    case = Extend(device, MIXED, sizes=sizes, dtype=dtype, cache_dtype=FP8)
    case.scales = (0.75, 1.7)
    case.check(causal=True, k_scale=0.75, v_scale=torch.tensor(1.7, device=device))


def test_fp8_cache_with_v_as_a_view(device):
    case = Extend(device, MIXED, sizes=(576, 512), cache_dtype=FP8, v_is_view=True)
    case.scales = (0.75, 1.7)
    case.check(causal=True, k_scale=0.75, v_scale=1.7)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
def test_fp8_cache_that_uses_its_whole_range(device, dtype):
    case = Extend(device, [(300, 1), (200, 20)], dtype=dtype, cache_dtype=FP8)
    case.k_cache, case.v_cache = (
        (x.float() * 100).clamp(-448, 448).to(FP8) for x in (case.k_cache, case.v_cache)
    )
    case.scales = (0.01, 1e-4)
    case.check(causal=True, k_scale=0.01, v_scale=1e-4)


@pytest.mark.parametrize("softcap", [None, 4.0])
def test_scales_of_a_16_bit_cache(device, softcap):
    case = Extend(device, MIXED)
    case.scales = (1.3, 0.4)
    k_scale = torch.tensor([1.3], device=device)
    case.check(causal=True, softcap=softcap, k_scale=k_scale, v_scale=0.4)


@pytest.mark.parametrize("page_size", [3, 16])
def test_paged_cache(device, page_size):
    case = Extend(device, MIXED, heads=(4, 2), page_size=page_size)
    # Pages of several layers interleave, so no one stride leads from slot to slot.
    case.k_cache = torch.stack([case.k_cache] * 2, dim=1)[:, 0]
    case.check(causal=True)


def test_shared_prefix(device):
    case = Extend(device, [(150, 3), (150, 1), (170, 20)])
    case.kv_indices[150:450] = case.kv_indices[:150].repeat(2)
    case.check(causal=True)


def test_unused_indices_may_hold_anything(device):
    case = Extend(device, [(70, 3), (9, 1)])
    junk = torch.tensor([-5, 2**31 - 1] * 100, device=device, dtype=torch.int32)
    case.kv_indices = torch.cat([case.kv_indices, junk])
    case.check(causal=True)


def test_empty_cache(device):
    case = Extend(device, [(0, 70), (0, 3)])
    case.k_cache, case.v_cache = case.k_cache[:0], case.v_cache[:0]
    case.check(causal=True)


def test_cached_keys_and_no_queries(device):
    case = Extend(device, [(20, 0)])
    out = case.new_output()
    case.call(out=out.tensor)
    out.assert_untouched()


@pytest.mark.parametrize("sizes", [(128, 128), (576, 512)], ids=size_id)
def test_new_tokens_already_in_the_cache(device, sizes):
    case = Extend(device, [(300, 1), (129, 4), (2, 5)], heads=(16, 1), sizes=sizes)
    out, lse = hopkern.extend_attention(
        case.q, None, None, *case.arguments()[3:], causal=True, return_lse=True
    )
    sequences = [s._replace(k=s.k[: -len(s.q)], v=s.v[: -len(s.q)]) for s in case.sequences()]
    case.sequences = lambda: sequences
    case.assert_result(out, lse, causal=True)


def test_inputs_are_only_read(device):
    case = Extend(device, MIXED)
    before = [x.clone() for x in case.arguments()]
    case.call(causal=True)
    for old, new in zip(before, case.arguments(), strict=True):
        assert torch.equal(old.nan_to_num(math.pi), new.nan_to_num(math.pi))


bounds = st.none() | st.integers(0, 200)


@given(
    lengths=st.lists(st.tuples(st.integers(0, 400), st.integers(0, 70)), min_size=1, max_size=3),
    heads=st.sampled_from([(1, 1), (3, 1), (4, 2)]),
    sizes=st.sampled_from([(64, 64), (96, 96), (192, 128)]),
    options=st.fixed_dictionaries(
        {"causal": st.booleans()},
        optional={
            "window": st.tuples(bounds, bounds),
            "softcap": st.just(6.0),
            "temperature_length": st.integers(2, 300),
        },
    ),
    with_sinks=st.booleans(),
    with_mask=st.booleans(),
)
def test_random_problems(device, lengths, heads, sizes, options, with_sinks, with_mask):
    torch.manual_seed(0)
    case = Extend(device, lengths, heads=heads, sizes=sizes)
    masks = case.random_masks() if with_mask else {}
    case.check(sinks=sinks_for(case.q) if with_sinks else None, **masks, **options)
