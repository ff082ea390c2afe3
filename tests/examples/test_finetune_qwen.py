"""The fine-tuning example, on a small untrained model and the text of Python's manual."""

import re
import runpy
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import torch
from peft import PeftModel, load_peft_weights
from tokenizers.pre_tokenizers import ByteLevel
from transformers import AutoModelForCausalLM, Qwen2Tokenizer

from examples.hub import download
from models.tiny_qwen import qwen
from programs import torchrun

EXAMPLE = Path(__file__).parents[2] / "examples" / "finetune_qwen.py"
pytestmark = pytest.mark.usefixtures("plain_pytorch_rule")


@pytest.fixture
def finetune(tmp_path, monkeypatch, capsys):
    """Runs the example, and gives each step's loss."""
    vocabulary = {letter: i for i, letter in enumerate(sorted(ByteLevel.alphabet()))}
    Qwen2Tokenizer(vocab=vocabulary, merges=[]).save_pretrained(tmp_path / "model")
    heads = {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
    qwen(vocab_size=264, **heads).save_pretrained(tmp_path / "model")
    (tmp_path / "text").write_text(topics["specialnames"], encoding="utf-8")
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        monkeypatch.setattr("sys.argv", ["finetune", "text", "--model", "model", *arguments])
        runpy.run_path(str(EXAMPLE))["main"]()
        return torch.tensor([*map(float, re.findall(r"loss ([\d.]+)", capsys.readouterr().out))])

    return run


def test_the_loss_falls_as_stocks_does(finetune):
    options = ("--tokens", "128", "--learning-rate", "1e-3")
    ours, stock = finetune(*options, "--out", "adapters"), finetune(*options, "--stock")
    assert len(ours) == 100
    assert ours[-10:].mean() < ours[0] - 1  # in nats
    assert (ours / stock - 1).abs().max() < 0.02
    saved = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained("model"), "adapters")
    assert all(p.any() for name, p in saved.named_parameters() if "lora_B" in name)


@pytest.mark.usefixtures("finetune")
def test_ddp_and_fsdp2_save_the_same_adapters():
    processes = min(2, torch.cuda.device_count() or 2)
    options = ("text", "--model", "model", "--tokens", "32", "--steps", "2", "--out")
    saved = []
    for arguments in (["ddp"], ["fsdp", "--fsdp"]):
        assert torchrun(processes, EXAMPLE, *options, *arguments).count("step 2: loss") == 1
        saved.append(load_peft_weights(arguments[0], "cpu"))
    assert all(each.any() for each in saved[0].values())
    torch.testing.assert_close(*saved)


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (b"short", (), "--tokens must be from 2 to the text's 5"),
        (b"\xff\xfeh\x00", (), "text is not UTF-8"),
        (b"", ("--out", "model"), "--out must be a new folder"),
        (b"", ("--fsdp",), "--fsdp needs torchrun"),
    ],
)
def test_bad_input(finetune, capsys, content, options, message):
    Path("text").write_bytes(content)
    with pytest.raises(SystemExit):
        finetune(*options)
    assert message in capsys.readouterr().err


def test_a_pretrained_llama_follows_stock(finetune):
    options = ("--model", download("HuggingFaceTB/SmolLM2-135M-Instruct"), "--tokens", "48")
    options += ("--steps", "4", "--learning-rate", "2e-3")
    torch.testing.assert_close(finetune(*options), finetune(*options, "--stock"), rtol=0.03, atol=0)
