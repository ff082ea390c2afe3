import os
import sys

import pytest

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


def test_a_module_that_its_package_lacks_is_not_installed():
    with pytest.raises(MissingError, match="not installed"):
        peers.load("json.cute")


def test_torch_compile_cannot_change_tritons_cache_keys(monkeypatch):
    pytest.importorskip("triton")
    from torch._inductor.runtime.compile_tasks import _set_triton_ptxas_path

    monkeypatch.setattr(os, "environ", {})
    peers.configure_compilers()
    before = dict(os.environ)
    _set_triton_ptxas_path()
    assert os.environ == before
    assert "TRITON_CACHE_DIR" in before


def test_plain_fla_never_hands_over_to_flashqla(monkeypatch):
    monkeypatch.setattr(os, "environ", {"FLA_FLASH_QLA": "1"})
    peers.configure_compilers()
    assert os.environ["FLA_FLASH_QLA"] == "0"
