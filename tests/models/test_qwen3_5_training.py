"""The fused layers, and the cases that must stay unfused."""

import copy
import pickle

import pytest
import torch
from transformers import (
    AutoModelForCausalLM,
)

import hopkern
from checks import assert_accurate
from models.compare import assert_as_close_as_stock
from models.tiny_qwen import (
    ALL_BLOCKS,
    CHECKPOINTS,
    CONFIG,
    assert_same,
    multimodal_qwen,
    packing,
    padded_batch,
    patched_copy,
    qwen,
    step,
    tokens,
    trainable,
    with_lora,
)

pytestmark = [pytest.mark.usefixtures("plain_pytorch_rule"), pytest.mark.no_cpu_kernel]


@pytest.mark.parametrize(
    ("dtype", "kind"),
    [(torch.bfloat16, "plain"), (torch.bfloat16, "autocast"), (torch.float16, "padded")],
    ids=str,
)
def test_fp32_adapters_of_a_16_bit_model(device, fused, dtype, kind):
    # A first token's output is proportional to q . k. Where that is near zero, a small eps lets the
    # gated norm magnify one rounding into most of the error, in either model.
    config = {"linear_num_value_heads": 4, "vocab_size": 104, "rms_norm_eps": 1e-3}
    stock = trainable(dtype, config).to(device)
    stock.gradient_checkpointing_enable()
    ids = tokens(2, 70)
    inputs = padded_batch(70) if kind == "padded" else {"input_ids": ids, "labels": ids}
    inputs = {name: each.to(device) for name, each in inputs.items()}

    def gradients(model):
        casts = kind == "autocast" and model.dtype == dtype
        with torch.autocast(device.type, dtype, enabled=casts):
            loss = model(**inputs).loss
        (loss * 256).backward()
        found = [p.grad for p in model.parameters() if p.requires_grad]
        assert all(each.dtype == torch.float32 for each in found)
        # A gate's B is too small for a ratio of errors to be steady.
        small = torch.cat([each.flatten() for each in found if each.numel() < 64])
        return [small, *(each for each in found if each.numel() >= 64)]

    models = patched_copy(stock), copy.deepcopy(stock).float(), stock
    assert_as_close_as_stock(models, gradients)
    assert fused == CHECKPOINTS


@pytest.mark.usefixtures("_fuse_fp32")
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_padding_and_checkpoints(fused, reentrant):
    model, inputs = trainable(rank_pattern={"up_proj": 7}, use_rslora=True), padded_batch(20)
    ours, expected = patched_copy(model), step(model, **inputs)
    if reentrant is not None:
        ours.gradient_checkpointing_enable({"use_reentrant": reentrant})
    loss = ours(**inputs).loss
    assert fused == (CHECKPOINTS if reentrant is False else ALL_BLOCKS)
    loss.backward(retain_graph=True)
    loss.backward()
    assert_same([loss, *(p.grad / 2 for p in ours.parameters() if p.requires_grad)], expected)


def test_a_checkpoint_changes_no_bit(device, fused):
    model = patched_copy(trainable(torch.bfloat16, {"vocab_size": 104}).to(device))
    ids = tokens(1, 20, device=device)
    expected = step(model, input_ids=ids, labels=ids)
    model.gradient_checkpointing_enable()
    found = step(model, input_ids=ids, labels=ids)
    assert fused == ALL_BLOCKS + CHECKPOINTS
    assert all(torch.equal(*pair) for pair in zip(found, expected, strict=True))


@pytest.mark.usefixtures("_fuse_fp32")
def test_a_checkpoint_saves_only_its_input_and_an_adapters_ranks():
    model, saved = patched_copy(trainable()), []
    model.gradient_checkpointing_enable()
    layer = model.get_base_model().model.layers[0]
    x = torch.randn(1, 20, CONFIG["hidden_size"])
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        layer(x, position_embeddings=None)
    hidden, t = saved
    assert (hidden.data_ptr(), t.shape) == (x.data_ptr(), (20, 8))


@pytest.mark.usefixtures("_fuse_fp32")
@pytest.mark.parametrize("cause", ["option", "dropout"])
def test_pytorchs_checkpoint_stays_where_it_does_more(fused, cause):
    model = trainable(config={"attention_dropout": 0.3 if cause == "dropout" else 0.0})
    ours, inputs = patched_copy(model), padded_batch(20)
    options = {"preserve_rng_state": False} if cause == "option" else {}
    ours.gradient_checkpointing_enable({"use_reentrant": False, **options})
    assert_same(step(ours, **inputs), step(model, **inputs))
    assert fused.count("BeforeAttention") == 2


@pytest.mark.usefixtures("_fuse_fp32")
@pytest.mark.parametrize("fuses", [True, False])
def test_a_layers_hooks_run_around_its_checkpoint(fused, fuses):
    model, inputs, calls = trainable(), padded_batch(20), []
    ours = patched_copy(model)
    ours.gradient_checkpointing_enable()
    for each in (model, ours):
        layer = each.get_base_model().model.layers[1]
        layer.register_forward_hook(lambda module, inputs, out: 2 * out)
    if not fuses:
        layer.input_layernorm.register_forward_hook(lambda *_: calls.append(1))
    assert_same(step(ours, **inputs), step(model, **inputs))
    assert (fused, len(calls)) == ((CHECKPOINTS, 0) if fuses else (CHECKPOINTS[1:], 2))


@pytest.mark.usefixtures("_fuse_fp32")
@pytest.mark.parametrize("implementation", ["sdpa", "hopkern"])
@pytest.mark.parametrize(
    ("kind", "batch", "checkpoints"), [("positions", 1, False), ("offsets", 2, True)]
)
def test_each_packed_document_gives_what_it_gives_alone(
    fused, kind, batch, checkpoints, implementation
):
    model, lengths = trainable(config={"attn_implementation": implementation}), [11, 2, 7, 3, 17]
    ids = tokens(1, 40)
    documents = ids.split(lengths, dim=1)
    alone = [step(model, input_ids=x, labels=x, num_items_in_batch=35) for x in documents]
    labels = ids.where(packing("positions", lengths, 1)["position_ids"] > 0, -100)
    inputs = {"input_ids": ids.view(batch, -1), "labels": labels.view(batch, -1)}
    ours = patched_copy(model)
    if checkpoints:
        ours.gradient_checkpointing_enable()
    packed = step(ours, **inputs, **packing(kind, lengths, batch))
    assert fused == (CHECKPOINTS if checkpoints else ALL_BLOCKS)
    assert_same(packed, map(sum, zip(*alone, strict=True)))


def test_no_bit_of_a_document_depends_on_the_one_before(device, fused):
    model, ids = patched_copy(trainable(torch.bfloat16).to(device)), tokens(2, 50, device=device)
    positions = packing("positions", [21, 29], 1)["position_ids"].to(device)
    ids[1, 21:] = ids[0, 21:]
    labels = ids[:1].where(torch.arange(50, device=device) > 21, -100)
    runs = (step(model, input_ids=row[None], labels=labels, position_ids=positions) for row in ids)
    assert all(torch.equal(*pair) for pair in zip(*runs, strict=True))
    assert fused == 2 * ALL_BLOCKS


def test_tokens_past_the_last_offset_get_no_gradient(device):
    model = patched_copy(trainable(torch.bfloat16).to(device))
    embeddings = torch.randn(1, 40, 64, device=device, dtype=torch.bfloat16, requires_grad=True)
    labels, offsets = tokens(1, 40, device=device), torch.tensor([0, 9, 30], device=device)
    labels[:, 30:] = -100
    model(inputs_embeds=embeddings, labels=labels, cu_seq_lens_q=offsets).loss.backward()
    assert all(p.grad.isfinite().all() for p in model.parameters() if p.requires_grad)
    assert embeddings.grad[0, :29].any(dim=1).all()
    assert not embeddings.grad[0, 29:].any()


@pytest.mark.usefixtures("_fuse_fp32")
def test_disabled_and_merged_adapters(fused):
    model, inputs = trainable().eval(), {"input_ids": tokens(1, 16), "use_cache": False}
    ours = pickle.loads(pickle.dumps(patched_copy(model)))
    with model.disable_adapter(), ours.disable_adapter(), torch.inference_mode():
        assert_same(ours(**inputs).logits, model(**inputs).logits)
    assert fused == ALL_BLOCKS
    expected = model(**inputs).logits
    ours.merge_adapter()
    assert_same(ours(**inputs).logits, expected)
    ours.unmerge_adapter()
    assert_same(ours.merge_and_unload()(**inputs).logits, expected)


def test_a_batch_with_no_labels():
    model, ids = patched_copy(trainable(torch.bfloat16)), tokens(1, 8)
    loss, *gradients = step(model, input_ids=ids, labels=torch.full_like(ids, -100))
    assert loss.isnan()
    assert not any(each.any() for each in gradients)


def test_a_version_whose_mlp_does_more(monkeypatch):
    model = qwen()
    mlp = model.model.layers[0].mlp
    mlp.multiplier = 2
    stock = type(mlp).forward
    monkeypatch.setattr(type(mlp), "forward", lambda self, x: stock(self, x) * self.multiplier)
    with pytest.raises(RuntimeError, match="its result differs from hopkern's"):
        hopkern.patch(model)


def test_a_multimodal_checkpoint_through_auto_model_for_causal_lm(tmp_path, fused):
    multimodal_qwen().save_pretrained(tmp_path)
    model = with_lora(AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16)).train()
    inputs = padded_batch(16)
    result = patched_copy(model)(**inputs)
    assert fused == ALL_BLOCKS
    assert_accurate(result.loss, model(**inputs).loss, floor=2**-8)
