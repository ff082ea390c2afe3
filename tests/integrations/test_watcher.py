import importlib
import subprocess
import sys

from hopkern.integrations._watcher import after_import


def test_each_action_runs_once_the_module_is_loaded(tmp_path, monkeypatch):
    (tmp_path / "watched.py").write_text("VALUE = 3")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    seen = []
    for _ in range(2):
        after_import("watched", lambda: seen.append(sys.modules["watched"].VALUE))
    assert seen == []
    importlib.import_module("watched")
    assert seen == [3, 3]
    after_import("watched", lambda: seen.append("at once"))
    assert seen == [3, 3, "at once"]
    del sys.modules["watched"]


def test_registers_without_importing_transformers_itself():
    program = (
        "import sys, hopkern; assert 'transformers' not in sys.modules;"
        "from transformers import AttentionInterface; assert 'hopkern' in AttentionInterface()"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
