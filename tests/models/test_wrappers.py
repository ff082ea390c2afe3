"""`patch` before and after accelerate and Trainer have wrapped a model."""

import copy
import inspect
from types import MethodType

import pytest
import torch
from accelerate import Accelerator

import hopkern
from checks import assert_accurate
from models.tiny_qwen import assert_same, patched_copy, qwen, tokens, trainable

pytestmark = pytest.mark.usefixtures("plain_pytorch_rule", "_fresh_accelerator")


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
