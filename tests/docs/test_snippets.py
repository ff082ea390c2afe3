"""Runs the manual's code."""

import shlex
import shutil

import pytest
import torch
from transformers import AutoModel, AutoModelForCausalLM
from typer.testing import CliRunner

import manual
from examples.hub import download
from hopkern._runtime import library
from hopkern.bench.commands import app
from models.tiny_qwen import qwen
from programs import ROOT, build_with_hopkern, run

COMMANDS = [(page, words) for page in manual.PAGES for words in manual.commands(page)]
INSTALLING_PAGES = ("README.md", "docs/usage.md", "docs/cpp.md")  # see tests/install


def pages_with(language):
    return [page for page in manual.PAGES if manual.blocks(page, language)]


def calls_of(program):
    return sorted({shlex.join(words) for _, words in COMMANDS if words[0] == program})


@pytest.fixture
def small_models(monkeypatch):
    """A tiny Qwen3.5 stands in for the real one, and the CPU for a GPU that is not there."""

    def loader(real):
        def load(name, **options):
            if name.startswith("Qwen/"):
                return qwen().to(options.get("dtype"))
            return real(download(name), **options)

        return load

    for kind in (AutoModel, AutoModelForCausalLM):
        monkeypatch.setattr(kind, "from_pretrained", loader(kind.from_pretrained))
    if not torch.cuda.is_available():
        monkeypatch.setattr(torch.nn.Module, "cuda", lambda module: module)


@pytest.mark.parametrize("page", pages_with("python"))
@pytest.mark.usefixtures("small_models")
def test_python(page):
    names = {}  # a block may go on from those above it
    for block in manual.blocks(page, "python"):
        exec(compile(block, ROOT / page, "exec"), names)


@pytest.mark.parametrize("page", pages_with("cpp"))
def test_cpp(page, tmp_path):
    for block in manual.blocks(page, "cpp"):
        run(build_with_hopkern(block, tmp_path / "snippet"))


@pytest.fixture(scope="module")
def saved_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    arguments = ["bench", "vit", "--shape", "tokens=8", "--no-plots", "--out", str(folder)]
    assert CliRunner().invoke(app, arguments).exit_code == 0
    return folder


@pytest.mark.parametrize("command", calls_of("hopkern"))
def test_hopkern(command, saved_run, tmp_path, monkeypatch):
    arguments = shlex.split(command)[1:]
    if "--kernels" in arguments and library.hopper_obstacle(torch.device("cuda")):
        pytest.skip("needs a Hopper GPU")
    if arguments[0] == "bench":  # plans the rows. Timing them all would take an hour
        arguments.append("--list")
    for name in ("OLD", "NEW", "bench-results/RUN"):
        shutil.copytree(saved_run, tmp_path / name)
    monkeypatch.chdir(tmp_path)
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    assert result.output


@pytest.mark.parametrize("command", calls_of("make"))
def test_make(command):
    """A dry run, since these tests are themselves a target."""
    assert "/bin/" in run(*shlex.split(command), "--dry-run", cwd=ROOT)


def test_no_command_is_left_out():
    for page, words in COMMANDS:
        installs = page in INSTALLING_PAGES and words[0].startswith(("pip", "cmake", "build/"))
        assert installs or words[0] in ("hopkern", "make"), f"{page}: no test runs {words}"


@pytest.mark.parametrize("page", manual.PAGES)
def test_no_block_is_left_out(page):
    languages = {token.info for token in manual.tokens(page) if token.type == "fence"}
    assert languages <= {"python", "cpp", "sh", "text"}
