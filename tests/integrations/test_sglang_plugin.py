"""The SGLang plug-in. Only the last test needs SGLang: the others stand in for its modules."""

import functools
import importlib.util
import os
import pkgutil
import sys
import tomllib
from types import ModuleType, SimpleNamespace

import pytest
import torch

import hopkern
from hopkern.integrations import sglang as plugin
from ops.attention.cases import Extend
from ops.delta_rule.pools import Batch
from programs import ROOT, environment, run


class Host:
    """Modules with SGLang's names, whose kernels only say that they were called."""

    def __init__(self, monkeypatch):
        self.monkeypatch, self.kernels, self.is_deterministic = monkeypatch, {}, False
        self.add("sglang")
        self.add(
            "sglang.srt.batch_invariant_ops",
            is_batch_invariant_mode_enabled=lambda: self.is_deterministic,
        )
        self.add(
            "sglang.srt.plugins.hook_registry",
            HookSource=lambda *names: names,
            HookType=SimpleNamespace(AROUND="around"),
            HookRegistry=SimpleNamespace(register=self.hook, apply_hooks=lambda: None),
        )
        self.backend = self.add(plugin._GDN_BACKEND, use_track_state_snapshot=lambda kernel: False)
        for route in plugin._ROUTES:
            kernel = functools.wraps(route.function)(lambda *args, **kwargs: "SGLang's")
            self.kernels[kernel.__name__] = self.add(route.module, **{kernel.__name__: kernel})

    def add(self, name, **members):
        module = ModuleType(name)
        vars(module).update(members)
        self.monkeypatch.setitem(sys.modules, name, module)
        return module

    def hook(self, target, around, kind, source):
        module, _, name = target.rpartition(".")
        members = vars(sys.modules[module])
        members[name] = functools.partial(around, members[name])

    def __getattr__(self, name):
        return getattr(self.kernels[name], name)


@pytest.fixture
def host(monkeypatch):
    monkeypatch.setattr(plugin, "warned", set())
    monkeypatch.setenv("SGLANG_PLUGINS", "other, hopkern")
    return Host(monkeypatch)


def extend(host, case, out=None, **options):
    q, k, v, *rest = case.arguments()
    out = torch.empty_like(q) if out is None else out
    return host.extend_attention_fwd(q, k, v, out, *rest, None, True, None, 9, 1.0, 1.0, **options)


def test_the_entry_point():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert pkgutil.resolve_name(project["entry-points"]["sglang.srt.plugins"]["hopkern"]) is (
        plugin.register
    )


@pytest.mark.parametrize("names", ["", "other", "not-hopkern"])
def test_it_does_nothing_unless_it_is_named(host, monkeypatch, names):
    monkeypatch.setenv("SGLANG_PLUGINS", names)
    plugin.register()
    assert extend(host, Extend("cpu", [(5, 2)])) == "SGLang's"


@pytest.mark.parametrize("stored", [torch.float8_e4m3fn, torch.float8_e5m2], ids=["e4m3", "e5m2"])
def test_attention_runs_on_our_kernels(host, device, stored):
    plugin.register()
    case = Extend(device, [(20, 9), (0, 3)], cache_dtype=stored)
    out = case.new_output()
    extend(host, case, out.tensor, bf16_dot=False)
    case.assert_written(out, causal=True)


@pytest.mark.parametrize(
    ("shape", "options", "reason"),
    [
        ({"cache_dtype": torch.float16}, {}, "no kernel reads a cache of torch.float16"),
        ({"dtype": torch.float32}, {}, "not in one 16-bit dtype"),
        ({"sizes": (20, 20)}, {}, "no kernel has head sizes 20 and 20"),
        ({"sizes": (8, 8), "cache_dtype": torch.float8_e4m3fn}, {}, "rows are not aligned"),
        ({}, {"score_mod": abs}, "it has a score_mod"),
        ({}, {"from_a_later_release": 1}, "an argument that hopkern does not know"),
    ],
)
def test_sglang_keeps_a_call_and_the_user_hears_why_once(host, shape, options, reason):
    plugin.register()
    case = Extend("cpu", [(5, 2)], **shape)
    with pytest.warns(hopkern.FallbackWarning, match=reason) as heard:
        assert [extend(host, case, **options) for _ in range(2)] == ["SGLang's"] * 2
    assert len(heard) == 1


def test_deterministic_inference_stays_on_sglangs_kernels(host):
    plugin.register()
    host.is_deterministic = True
    assert extend(host, Extend("cpu", [(5, 2)])) == "SGLang's"


def test_a_kernel_whose_arguments_have_changed_is_not_hooked(host):
    changed = host.kernels["extend_attention_fwd"].extend_attention_fwd = lambda k, q: None
    with pytest.warns(hopkern.FallbackWarning, match="its arguments are not those"):
        plugin.register()
    assert host.extend_attention_fwd is changed


@pytest.mark.parametrize("rows", [(0, 3, 0), (5, 3, 0)])
def test_row_0_is_padding_only_if_it_is_named_twice(host, device, rows):
    plugin.register()
    batch = Batch(device, [2, 70, 1])
    out, _, _ = host.chunk_gated_delta_rule(
        *batch.tokens, None, batch.pool, batch.ints(*rows), batch.offsets, False, True
    )
    assert out.isfinite().all()
    batch.assert_advanced(out, dict(enumerate(rows)) if rows[0] else {1: 3})


@pytest.mark.parametrize("pool_dtype", [torch.float32, torch.bfloat16])
def test_decoding_and_drafts_are_ours_but_kda_is_sglangs(host, device, pool_dtype):
    plugin.register()
    batch = Batch(device, [1, 1], fused_gates=True, pool_dtype=pool_dtype)
    q, k, v, a, b = batch.tokens

    def update(pool, **options):
        return host.fused_sigmoid_gating_delta_rule_update(
            batch.call["a_log"], a, batch.call["dt_bias"], 1.0, 20.0, q, k, v, b, pool,
            batch.ints(4, 1), None, True, batch.offsets, **options,
        )  # fmt: skip

    batch.assert_outputs(update(batch.pool, disable_state_update=True), {0: 4, 1: 1})
    batch.assert_pool({})
    assert update(batch.pool, cache_ring=True) == "SGLang's"
    assert update(batch.pool, is_kda=True) == "SGLang's"
    batch.assert_advanced(update(batch.pool), {0: 4, 1: 1})


def test_the_prefix_cache_asks_only_the_triton_kernel_for_a_snapshot(host):
    plugin.register()
    for name in ("TritonGDNKernel", "FlashInferGDNKernel"):
        kernel = type(name, (), {"supports_track_state_snapshot": True})()
        assert host.backend.use_track_state_snapshot(kernel) == (name == "TritonGDNKernel")


@pytest.mark.skipif(not importlib.util.find_spec("sglang"), reason="needs SGLang")
def test_with_sglang():
    interpreter = {} if torch.cuda.is_available() else {"TRITON_INTERPRET": "1"}
    tests = os.path.join(os.path.dirname(__file__), "with_sglang.py")
    variables = environment(SGLANG_PLUGINS="hopkern", **interpreter)
    run(sys.executable, "-m", "pytest", "-q", tests, env=variables, cwd=ROOT)
