"""TRL's trainers with their defaults, on the fused layers."""

import copy
import warnings

import pytest
import torch
from peft import LoraConfig
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import hopkern
from models.tiny_decoders import decoder
from models.tiny_qwen import tokens, trainable

trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")

pytestmark = pytest.mark.usefixtures("plain_pytorch_rule", "_fresh_accelerator")

LENGTHS = (9, 12, 7, 12)


def texts(lengths=LENGTHS):
    return ["".join(f" {i}" for i in tokens(n).clamp(min=3).tolist()) for n in lengths]


@pytest.fixture
def train(tmp_path):
    """Two steps, and what they logged under `names`."""
    words = Tokenizer(models.WordLevel({str(i): i for i in range(97)}, unk_token="1"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token="2")

    def run(kind, model, data, names, patch=None, config=None, **options):
        settings = {"max_steps": 2, "logging_steps": 1, "optim": "sgd", "learning_rate": 0.3}
        settings |= {"use_cpu": True, "save_strategy": "no", **(config or {})}
        model = copy.deepcopy(model)
        if patch == "first":
            hopkern.patch(model)
        torch.manual_seed(0)
        trainer = getattr(trl, f"{kind}Trainer")(
            model=model,
            args=getattr(trl, f"{kind}Config")(str(tmp_path), **settings),
            train_dataset=datasets.Dataset.from_dict(data),
            processing_class=tokenizer,
            **options,
        )
        if patch == "last":
            hopkern.patch(trainer.model)
        with warnings.catch_warnings(), hopkern.backend("reference"):
            warnings.filterwarnings("error", ".* fused layer .*", hopkern.FallbackWarning)
            trainer.train()
        return torch.tensor([[x[name] for name in names] for x in trainer.state.log_history[:2]])

    return run


@pytest.mark.parametrize(
    ("patch", "padding_free"), [("first", False), ("last", False), ("last", True)]
)
def test_sft(train, fused, patch, padding_free):
    model, names = trainable(torch.bfloat16), ("loss", "entropy")
    data = {"input_ids": [tokens(n).tolist() for n in LENGTHS]}
    config = {"padding_free": True, "max_length": None} if padding_free else {}
    ours, expected = (
        train("SFT", model, data, names, patch, config),
        train("SFT", model, data, names),
    )
    torch.testing.assert_close(ours, expected, rtol=0.01, atol=0)
    assert expected[1, 0] < 0.97 * expected[0, 0]
    assert fused == ["Checkpoint"] * 6


def test_sft_that_adds_adapters_with_dropout_to_an_fp32_model(train, fused):
    model, data = decoder("llama"), {"text": texts()}
    lora = LoraConfig(r=8, lora_dropout=0.05, target_modules="all-linear")
    ours, expected = (
        train("SFT", model, data, ["loss"], x, peft_config=lora) for x in ("first", None)
    )
    torch.testing.assert_close(ours, expected, rtol=0.01, atol=0)
    assert fused == ["Checkpoint"] * 4


def test_dpo(train, fused):
    model, names = trainable(torch.bfloat16), ("loss", "logps/chosen", "logps/rejected")
    data = {"prompt": texts([4] * 4), "chosen": texts(), "rejected": texts()}
    ours, expected = (train("DPO", model, data, names, patch) for patch in ("first", None))
    torch.testing.assert_close(ours, expected, rtol=0.03, atol=0)
    assert expected[1, 0] < 0.9 * expected[0, 0]
    assert fused.count("Checkpoint") == 6


def test_grpo(train, fused):
    """The two runs may draw different samples, so only a mean over them is compared."""

    def reward(completions, **_):
        return [float(i % 2) for i in range(len(completions))]

    model, data = decoder("llama").bfloat16(), {"prompt": texts([5] * 4)}
    config = {"max_completion_length": 6, "learning_rate": 1e-3}
    found = train(
        "GRPO", model, data, ("grad_norm", "entropy"), "first", config, reward_funcs=reward
    )
    expected = train(
        "GRPO", model, data, ("grad_norm", "entropy"), None, config, reward_funcs=reward
    )
    assert (found[:, 0] > 0).all()
    torch.testing.assert_close(found[:, 1], expected[:, 1], rtol=0.05, atol=0)
    assert fused.count("Checkpoint") == 4
