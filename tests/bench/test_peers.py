import os
import sys
import types

import pytest
import torch

from hopkern.bench import peers
from hopkern.bench.case import MissingError


def test_a_hidden_package_comes_back():
    with peers.hidden("json", "a_package_that_nobody_has"), pytest.raises(ImportError):
        import json  # noqa: F401
    assert sys.modules["json"].loads("1") == 1
    assert "a_package_that_nobody_has" not in sys.modules


def test_a_peer_that_is_installed_but_broken_says_so(tmp_path, monkeypatch):
    (tmp_path / "broken_peer.py").write_text("raise OSError('undefined symbol')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(MissingError, match="does not import: undefined symbol"):
        peers.load("broken_peer")
    assert peers.load("broken_peer", "json").__name__ == "json"


def test_torch_compile_cannot_change_tritons_cache_keys(monkeypatch):
    pytest.importorskip("triton")
    from torch._inductor.runtime.compile_tasks import _set_triton_ptxas_path

    monkeypatch.setattr(os, "environ", {})
    peers.configure_compilers()
    before = dict(os.environ)
    _set_triton_ptxas_path()
    assert os.environ == before
    assert "TRITON_CACHE_DIR" in before


@pytest.mark.parametrize(
    ("triton", "major", "tilelang", "refuses"),
    [
        ("3.6.0", 9, False, True),
        ("3.7.0+git1234", 9, False, True),
        ("3.7.1", 9, False, False),
        ("3.3.1", 9, False, False),
        ("3.6.0", 8, False, False),
        ("3.6.0", 9, True, False),
    ],
)
def test_flas_backward_is_skipped_only_where_it_refuses(
    monkeypatch, triton, major, tilelang, refuses
):
    monkeypatch.setattr(peers, "installed", lambda name: name != "tilelang" or tilelang)
    monkeypatch.setattr(peers, "load", lambda name: types.SimpleNamespace(__version__=triton))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (major, 0))
    assert bool(peers.fla_backward_obstacle(torch.device("cuda"))) == refuses
