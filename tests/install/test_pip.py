"""Each way of installing gives a `hopkern` command that works away from the checkout."""

import json
import os
import site
import sys
from pathlib import Path

import pytest

from programs import ROOT, run

ENVIRONMENT = {
    name: value
    for name, value in os.environ.items()
    if name != "PYTHONPATH" and not name.startswith("HOPKERN_")
}


def new_environment(folder):
    """Sees this one's PyTorch, but not its hopkern. Returns its folder of programs."""
    run(sys.executable, "-m", "venv", "--without-pip", folder)
    (packages,) = folder.glob("lib/python*/site-packages")
    (packages / "outer.pth").write_text("\n".join(site.getsitepackages()))
    return folder / "bin"


@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def test_the_benchmark_runs(kind, wheel, sdist, tmp_path):
    programs = new_environment(tmp_path / "venv")
    source = {"wheel": wheel, "sdist": sdist, "git": f"git+{ROOT.as_uri()}"}[kind]
    options = {"cwd": tmp_path, "env": ENVIRONMENT}
    # The wheel has shown that the Hopper kernels build. Here they would take minutes more.
    settings = ["--no-deps", "--ignore-installed", "-Ccmake.define.HOPKERN_CUDA=OFF"]
    run(programs / "python", "-m", "pip", "install", *settings, source, **options)

    query = "from hopkern._runtime import library; print(library.library_path())"
    assert Path(run(programs / "python", "-c", query, **options).strip()).is_relative_to(tmp_path)
    assert "CPU kernels" in run(programs / "hopkern", "info", **options)
    run(programs / "hopkern", "bench", "vit", "fp8", "dyt", "--out", "run", **options)
    assert json.loads((tmp_path / "run/results.json").read_text())["rows"]
