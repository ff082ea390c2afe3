"""`patch` before and after accelerate, Trainer and TRL have wrapped a model."""

import copy
import inspect
from types import MethodType

import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState

import hopkern
from checks import assert_accurate
from models.tiny_qwen import assert_same, patched_copy, qwen, tokens, trainable

pytestmark = pytest.mark.usefixtures("plain_pytorch_rule")


@pytest.fixture(autouse=True)
def _fresh_accelerator():
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


def builds_the_logits(model):
    """Also checks that they come as fp32, as from any model in mixed precision."""
    ids = tokens(1, 8)
    result = model(ids, labels=ids)
    logits = dict(result.items())["logits"]
    assert logits.dtype == torch.float32
    return logits.untyped_storage().nbytes() > 0


@pytest.mark.parametrize("patches_first", [False, True])
def test_mixed_precision(patches_first):
    model, accelerator = qwen().bfloat16().train(), Accelerator(mixed_precision="bf16", cpu=True)
    ids, signature = tokens(1, 12), inspect.signature(model.forward)
    expected = model(ids, labels=ids)
    if patches_first:
        hopkern.patch(model)
    accelerator.prepare(model)
    twin = copy.deepcopy(model)
    hopkern.patch(model)
    assert inspect.signature(model.forward) == signature
    assert not builds_the_logits(model)
    assert builds_the_logits(twin) != patches_first
    assert_accurate(model(ids, labels=ids).logits, expected.logits, floor=0.03)

    hopkern.unpatch(model)
    assert builds_the_logits(model)
    hopkern.patch(model)
    assert not builds_the_logits(model)
    accelerator.unwrap_model(model, keep_fp32_wrapper=False)
    assert model(ids, labels=ids).logits.untyped_storage().nbytes() == 0


def test_a_loss_that_other_code_has_put_in_stays():
    model = qwen()
    model.forward = MethodType(lambda self, ids: self.model(ids)[0].sum(), model)
    report = hopkern.patch(model)
    assert report.fallbacks[""] == "other code has already replaced its forward pass"
    assert model(tokens(1, 4)).shape == ()


@pytest.mark.usefixtures("_fuse_fp32")
def test_trainer_with_gradient_accumulation(tmp_path, fused):
    from transformers import Trainer, TrainingArguments

    data = [{"input_ids": ids, "labels": ids.clone()} for ids in tokens(8, 12)]
    for i, each in enumerate(data):
        each["labels"][: i + 1] = -100
    arguments = TrainingArguments(
        tmp_path,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        gradient_checkpointing=True,
        max_steps=2,
        optim="sgd",
        learning_rate=1.0,
        save_strategy="no",
        use_cpu=True,
    )

    def train(model):
        loss = Trainer(model, arguments, train_dataset=data).train().training_loss
        return [torch.tensor(loss), *model.parameters()]

    model = trainable()
    assert_same(train(patched_copy(model)), train(model))
    assert fused


@pytest.mark.parametrize("patches_first", [False, True])
def test_trls_default_trainer(tmp_path, fused, patches_first):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({str(i): i for i in range(97)}, unk_token="1"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token="2")
    data = datasets.Dataset.from_dict({"input_ids": [tokens(n).tolist() for n in (9, 12, 7, 12)]})
    options = {"max_steps": 2, "logging_steps": 1, "optim": "sgd", "learning_rate": 0.3}
    arguments = trl.SFTConfig(str(tmp_path), use_cpu=True, save_strategy="no", **options)

    def losses(model, is_patched):
        if is_patched and patches_first:
            hopkern.patch(model)
        trainer = trl.SFTTrainer(model, arguments, train_dataset=data, processing_class=tokenizer)
        if is_patched:
            hopkern.patch(trainer.model)
        trainer.train()
        return torch.tensor([[x["loss"], x["entropy"]] for x in trainer.state.log_history[:2]])

    model = trainable(torch.bfloat16)
    ours, expected = losses(copy.deepcopy(model), True), losses(model, False)
    torch.testing.assert_close(ours, expected, rtol=0.01, atol=0)
    assert expected[1, 0] < 0.97 * expected[0, 0]
    assert fused
