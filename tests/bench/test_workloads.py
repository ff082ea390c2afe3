"""Each kind of shape passes its check, and fails it once our operator is slightly broken."""

import functools

import pytest
import torch

import hopkern
from bench.fakes import measured
from hopkern.bench import machine, timer
from hopkern.bench.plan import plan
from hopkern.bench.workloads import delta, step, vision
from hopkern.bench.workloads.step_model import HIDDEN
from hopkern.blocks.decoding import layers
from hopkern.compat import fla, flashrt, sglang
from hopkern.models import _vision, _vision_runs
from hopkern.models._family import Family

SHAPES = [
    ("vit", "tokens=70,heads=2"),
    ("vit", "batch=3,tokens=33,heads=4,kv_heads=2,dim=128,causal"),
    ("vit", "module,batch=2,tokens=40,heads=2,qk_norm=no/yes"),
    ("extend", "batch=2,new=1-40,heads=2,causal=no/yes"),
    ("extend", "batch=3,cached=0-90,new=1-20,heads=4,kv_heads=2,causal,window=16,sinks"),
    ("extend", "batch=2,cached=30,new=9,heads=2,qk=576,v=512,own_v=no/yes"),
    ("extend", "batch=2,cached=30,new=9,heads=2,tree,window=0/8"),
    ("extend", "batch=2,cached=30,new=9,heads=2,causal,cap=2,temperature=16"),
    ("extend", "batch=2,cached=30,new=9,heads=2,causal,fp8_cache"),
    ("serving", "batch=2,cached=30,heads=4,kv_heads=2,dim=16,page=7"),
    ("serving", "scattered,cached=30,new=1,heads=2,fp8_cache=no/yes"),
    ("serving", "invariant-linear,m=3,k=32,n=16"),
    ("backward", "batch=2,tokens=70,heads=4,kv_heads=2,causal=no/yes"),
    ("backward", "tokens=1100,keys=9,heads=1"),
    ("backward", "packed,batch=3,tokens=1-40,heads=2,dim=192,value_dim=128,causal"),
    ("delta", "batch=2,tokens=70,heads=1,value_heads=2,passes=forward/both"),
    ("delta", "tokens=100,heads=1,packed=3"),
    ("delta", "decode,batch=2,heads=1,value_heads=2"),
    ("linear", "m=5,k=128,n=64,activation=none/gelu/gelu_tanh/silu/swiglu,residual=no/yes"),
    ("fp8", "m=5,k=256,n=256,input=fp8/16bit,scales=tensor/channel/block"),
    ("fp8", "m=5,k=128,n=64,activation=gelu/gelu_tanh/silu,weights=hot,dtype=fp16"),
    ("fp8", "m=5,k=128,n=128,input=16bit,chain=3"),
    ("generate", "model=tiny,batch=2,prompt=5,new=3,top_p"),
    ("dyt", "rows=80,hidden=64,bias=no/yes,passes=forward/backward/both"),
]


@pytest.fixture(autouse=True)
def _brief(monkeypatch):
    monkeypatch.setattr(machine, "_cache_bytes", lambda device: 1)
    monkeypatch.setitem(timer._SAMPLE, "cpu", 0)


def shapes(workload, text):
    return [entry.shape for entry in plan([workload], on_gpu=True, own_shapes=[text])]


@pytest.mark.parametrize(("workload", "text"), SHAPES)
def test_we_and_plain_pytorch_pass(workload, text):
    for shape in shapes(workload, text):
        row, cells = measured(shape, [p for p in shape.providers if "compiled" not in p])
        assert cells["hopkern"].status == "ok", cells["hopkern"]
        assert cells["hopkern"].errors
        assert cells["hopkern"].backend == "cpu"
        for cell in cells.values():
            declines = cell.note.startswith(("has no", "ignores"))
            assert cell.status in ("ok", "missing") or declines, cell
        assert row.bytes_moved > 0


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("workload", "text"),
    [
        ("vit", "tokens=200,heads=2"),
        ("backward", "packed,batch=3,tokens=1-300,heads=2,causal"),
        ("extend", "batch=2,cached=90/1-90,new=9,causal,window=16,sinks"),
    ],
)
def test_flash_attention_4_computes_the_same(workload, text):
    pytest.importorskip("flash_attn.cute")
    for shape in shapes(workload, text):
        with torch.cuda.stream(torch.cuda.Stream()):
            _, cells = measured(shape, ["flash-attn-4"], torch.device("cuda"))
        assert cells["flash-attn-4"].status == "ok", cells


@pytest.mark.gpu
def test_cublaslt_is_given_its_own_layout_of_block_scales():
    for shape in shapes("fp8", "m=8,k=384/512/1152,n=256,scales=block"):
        with torch.cuda.stream(torch.cuda.Stream()):
            _, cells = measured(shape, ["cublaslt"], torch.device("cuda"))
        assert cells["cublaslt"].status == "ok", cells["cublaslt"]


def scaled(function, out_index=None):
    """`function`, with its result 2% too large."""

    @functools.wraps(function)
    def broken(*arguments, **options):
        result = function(*arguments, **options)
        if out_index is not None:
            return arguments[out_index].mul_(1.02)
        return (result[0] * 1.02, *result[1:]) if isinstance(result, tuple) else result * 1.02

    return broken


@pytest.mark.parametrize(
    ("workload", "text", "owner", "name", "out_index"),
    [
        ("vit", "tokens=70,heads=2", hopkern, "attention", None),
        ("vit", "module,tokens=70,heads=2", hopkern.nn.Attention, "forward", None),
        ("extend", "new=9,heads=2", sglang, "context_attention_fwd", 3),
        ("extend", "cached=9,new=9,heads=2", sglang, "extend_attention_fwd", 3),
        ("backward", "tokens=70,heads=2", hopkern, "attention", None),
        ("backward", "packed,tokens=70,heads=2", hopkern, "varlen_attention", None),
        ("delta", "tokens=70,heads=1", fla, "chunk_gated_delta_rule", None),
        ("delta", "decode,heads=1", fla, "fused_recurrent_gated_delta_rule", None),
        ("linear", "m=5,k=64,n=64,residual", hopkern, "linear", None),
        ("fp8", "m=5,k=64,n=64", flashrt, "fp8_linear_bias_bf16", None),
        ("dyt", "rows=8,hidden=64,passes=backward", hopkern, "dyt", None),
    ],
)
def test_a_small_mistake_is_caught(monkeypatch, workload, text, owner, name, out_index):
    monkeypatch.setattr(owner, name, scaled(getattr(owner, name), out_index))
    row, cells = measured(*shapes(workload, text), ["hopkern"])
    assert (cells["hopkern"].status, cells["hopkern"].eager_us) == ("wrong", None)
    assert row.failed


def test_a_mistake_in_generation_is_caught(monkeypatch):
    def skipped(x, weights, settled=None, real=layers.mlp):
        return real(x, weights) if x.dtype == torch.float32 else x  # `patch` tries it in fp32.

    monkeypatch.setattr(layers, "mlp", skipped)
    _, cells = measured(*shapes("generate", "model=tiny,prompt=5,new=3"), ["hopkern"])
    assert cells["hopkern"].status == "wrong"


def test_a_vision_model_is_checked_and_must_be_fused(monkeypatch):
    monkeypatch.setitem(vision._SIZES, "small", vision._Size(64, 2))
    plain, fp8 = shapes("vision", "size=small,images=2,side=28,fp8=no/yes")
    for shape in (plain, fp8):
        _, cells = measured(shape)
        assert [cell.status for cell in cells.values()] == ["ok", "missing", "ok"], cells
    real = _vision_runs.vision_block
    for broken, status in (
        (lambda args: real(args).roll(1, -1), "wrong"),
        (lambda _: "?", "failed"),
    ):
        for module in (_vision, _vision_runs):
            monkeypatch.setattr(module, "vision_block", broken)
        monkeypatch.setattr(Family, "misfit", lambda *_: None)
        assert measured(plain, ["hopkern"])[1]["hopkern"].status == status


def test_an_unwritten_row_is_caught_even_if_it_is_not_sampled(monkeypatch):
    def skips_a_row(q, k, v, out, *rest, real=sglang.context_attention_fwd):
        kept = out[777].clone()
        real(q, k, v, out, *rest)
        out[777] = kept

    monkeypatch.setattr(sglang, "context_attention_fwd", skips_a_row)
    _, cells = measured(*shapes("extend", "new=1500,heads=1,qk=8,v=8"), ["hopkern"])
    assert cells["hopkern"].status == "wrong"


def test_a_deterministic_mode_is_timed_but_is_never_the_best_peer():
    row, cells = measured(*shapes("backward", "tokens=8,heads=1"), ["hopkern", "sdpa-flash-det"])
    assert row.speedup(cells["sdpa-flash-det"], "eager")
    assert row.best_peer("eager") is None
    assert not torch.are_deterministic_algorithms_enabled()


def test_only_visible_keys_count_as_work():
    row, _ = measured(
        *shapes("extend", "cached=10,new=3,heads=2,qk=8,v=8,causal,window=4"), ["hopkern"]
    )
    assert row.flops == 3 * 5 * 2 * 2 * 16
    assert row.bytes_moved == 2 * (4 * 16 + 3 * (16 + 2 * 16))


def test_the_chunked_float64_rule_is_the_recurrence():
    tokens = 300  # more than a chunk
    q, k = torch.randn(2, tokens, 1, 8, dtype=torch.float64)
    v, state = torch.randn(tokens, 2, 4).double(), torch.randn(2, 8, 4).double()
    g, beta = torch.rand(2, tokens, 2, dtype=torch.float64)
    g = -g * torch.tensor([1e-4, 30])
    out, final = delta.exact_rule(q, k, v, g, beta, state)
    q, k = (x[:, 0] / (x[:, 0].square().sum(-1, True) + 1e-6).sqrt() for x in (q, k))
    for t in range(tokens):
        state = state * g[t].exp()[:, None, None]
        state = state + k[t][:, None] * (beta[t][:, None] * (v[t] - k[t] @ state))[:, None]
        torch.testing.assert_close(out[t], q[t] @ state / 8**0.5, rtol=1e-9, atol=1e-11)
    torch.testing.assert_close(final, state, rtol=1e-9, atol=1e-11)


def test_the_step_check_sees_a_small_adapter_go_wrong():
    big, small = (f"layers.0.attn.{name}.lora_B.default.weight" for name in ("out", "in_proj_a"))
    fp32 = {HIDDEN: torch.ones(9), big: torch.ones(9), small: torch.full((9,), 1e-4)}
    stock = {key: 1.01 * value for key, value in fp32.items()}
    hidden, gradients, worst = step.compare(
        {**stock, small: 0 * fp32[small]}, stock, fp32, factor=2
    )
    assert (hidden.passes, gradients.passes, worst.passes) == (True, True, False)
    assert (hidden.baseline, hidden.limit) == pytest.approx((0.01, 0.02), rel=1e-4)
    assert (worst.name, worst.value) == ("worst adapter (in_proj_a.lora_B)", 1.0)
