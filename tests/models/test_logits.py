"""The fused loss, and logits that are computed only if they are read."""

import copy
import dataclasses
import pickle

import pytest
import torch
from accelerate.utils import convert_to_fp32

from checks import assert_accurate
from hopkern.blocks import linear_cross_entropy
from hopkern.blocks.head import Head
from models.compare import LargestTensor
from models.tiny_qwen import assert_same, padded_batch, patched_copy, qwen, tokens, trainable

pytestmark = pytest.mark.usefixtures("plain_pytorch_rule")


def gradients(model):
    found = [p.grad for p in model.parameters() if p.grad is not None]
    model.zero_grad()
    return found


def in_place(out):
    out.logits[..., :3] = 0
    out.logits /= 2
    return out.logits.square().mean() + out.loss


def first_without_gradients(out):
    with torch.inference_mode():
        out.logits.argmax()
    return out.logits.square().mean()


def hooked(out):
    out.logits.register_hook(lambda gradient: 3 * gradient.roll(1, -1))
    return out.loss


@torch.compile(fullgraph=True, backend="aot_eager")
def compiled_loss(logits):
    return logits.float().logsumexp(-1).mean()


USES = {
    "beside the loss": lambda out: out.loss + out.logits.logsumexp(-1).square().mean(),
    "alone": lambda out: out["logits"][:, :-1].sin().mean(),
    "by place": lambda out: out[1].sin().mean() + out[0],
    "through the values": lambda out: sum(x.sin().mean() for x in out.values()),
    "in place": in_place,
    "first without gradients": first_without_gradients,
    "hooked": hooked,
    "compiled": lambda out: compiled_loss(out.logits),
}


@pytest.mark.usefixtures("_fuse_fp32")
@pytest.mark.parametrize("use", USES)
def test_logits_have_gradients(use):
    model, ids = qwen(tie_word_embeddings=True).train(), tokens(2, 9)
    ours = patched_copy(model)
    for each in (ours, model):
        USES[use](each(ids, labels=ids, use_cache=False)).backward()
    assert_same(gradients(ours), gradients(model))


@pytest.mark.usefixtures("_fuse_fp32")
def test_the_gradient_at_the_logits():
    model, inputs = trainable(), padded_batch(16)
    results = patched_copy(model)(**inputs), model(**inputs)
    for result in results:
        result.logits.retain_grad()
        result.loss.backward()
    assert_accurate(*(result.logits.grad for result in results), floor=2e-4)


def like_fsdp(out):
    return dataclasses.replace(out, logits=out.logits.to(torch.bfloat16))


@pytest.mark.parametrize(
    "wrap",
    [lambda out: out, convert_to_fp32, lambda out: like_fsdp(convert_to_fp32(out))],
    ids=["plain", "mixed precision", "cast back"],
)
def test_unread_logits_cost_nothing(monkeypatch, wrap):
    monkeypatch.setattr(linear_cross_entropy, "_CHUNK_ROWS", 16)
    model, ids = patched_copy(trainable(torch.bfloat16, {"vocab_size": 4096})), tokens(2, 64)
    with LargestTensor() as largest:
        out = wrap(model(ids, labels=ids))
        (out[0] + out["loss"]).backward()
    assert largest.elements < ids.numel() * 4096


@pytest.mark.parametrize(
    "keep",
    [
        lambda out: out.logits,
        lambda out: out.logits.float(),
        lambda out: out.logits.detach(),
        lambda out: out.get("logits").clone(),
        lambda out: out.to_tuple()[1],
        lambda out: convert_to_fp32(out).logits.to(torch.bfloat16),
        lambda out: pickle.loads(pickle.dumps(out)).logits,
        lambda out: copy.deepcopy(out.logits),
        lambda out: torch.tensor(out.logits.tolist()),
    ],
)
def test_logits_that_were_taken_outlive_the_step(keep):
    model, ids = patched_copy(qwen().bfloat16().train()), tokens(1, 8)
    expected = model(ids, labels=ids, return_logits=True).logits
    out = model(ids, labels=ids)
    kept = keep(out)
    out.loss.backward()
    model.lm_head.weight.data.zero_()
    assert torch.equal(kept.float(), expected.float())


def test_a_first_read_that_comes_too_late():
    model, ids = patched_copy(qwen().bfloat16().train()), tokens(1, 8)
    first, second = model(ids, labels=ids), model(ids, labels=ids)
    first.loss.backward()
    with pytest.raises(RuntimeError, match=r"backward pass has started.*return_logits=True"):
        first.logits.sum()
    with torch.no_grad():
        model.lm_head.weight *= 2
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        second.logits.sum()


def test_the_other_outputs_and_ways_to_ask(fused):
    model, inputs = patched_copy(trainable(torch.bfloat16)), padded_batch(16)
    result = model(**inputs, output_hidden_states=True, use_cache=True)
    with_logits = model(**inputs, return_logits=True)
    assert len(result) == len(result.hidden_states) == 4
    assert type(with_logits.logits) is torch.Tensor
    assert "tensor(" in repr(result.logits)
    torch.testing.assert_close(with_logits.loss, model(**inputs).loss)
    assert torch.equal(model(**inputs).logits, with_logits.logits)
    assert torch.equal(model(**inputs, return_dict=False)[1], with_logits.logits)
    assert model.eval()(**inputs).logits.shape == with_logits.logits.shape


@pytest.mark.parametrize(
    "labels",
    [torch.ones(1, 8), torch.ones(1, 8).int(), torch.ones(1, 7).long(), torch.full((1, 8), 97)],
    ids=["float", "int32", "too few", "past the vocabulary"],
)
def test_labels_that_the_stock_model_refuses(labels):
    model = qwen().bfloat16().train()
    for each in (model, patched_copy(model)):
        with pytest.raises((RuntimeError, ValueError, IndexError)):
            each(tokens(1, 8), labels=labels)


@pytest.mark.no_cpu_kernel
def test_an_fp16_loss_keeps_small_probabilities(device):
    """Each is 2e-8, which fp16 rounds to 0 unless it is scaled first."""
    x, weight = torch.eye(16, device=device)[:4], torch.zeros(2048, 16, device=device)
    weight[:4] = 17.75 * x
    labels, weights = torch.arange(4, device=device), (weight.half(), weight.double())
    for each in weights:
        each.requires_grad_()
    head = Head(x.half(), weights[0].detach(), weights[:1])
    (linear_cross_entropy.linear_cross_entropy(head, labels, -100) * 16384).backward()
    loss = torch.nn.functional.cross_entropy(x.double() @ weights[1].T, labels, reduction="sum")
    (loss * 16384).backward()
    assert_accurate(weights[0].grad[4:], weights[1].grad[4:], floor=2**-9)
