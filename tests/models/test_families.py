"""Each family of decoders gives the stock results from the same blocks."""

import copy
import pickle
import warnings
from unittest import mock

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from transformers import AutoModelForSequenceClassification

import hopkern
from checks import assert_accurate
from hopkern.blocks.lazy_logits import LazyLogits
from hopkern.ops.attention.operators import attention
from models.compare import LargestTensor, assert_as_close_as_stock, pooled
from models.tiny_decoders import FAMILIES, all_fused, decoder
from models.tiny_qwen import assert_same, packing, padded_batch, patched_copy, step, tokens

pytestmark = [pytest.mark.usefixtures("plain_pytorch_rule"), pytest.mark.no_cpu_kernel]


@pytest.fixture
def _no_fallback():
    with warnings.catch_warnings(), hopkern.backend("reference"):
        warnings.simplefilter("error", hopkern.FallbackWarning)
        yield


@pytest.mark.usefixtures("_fuse_fp32", "_no_fallback")
@pytest.mark.parametrize("family", [*FAMILIES, "multimodal"])
def test_all_weights_train_as_in_stock(fused, family):
    model, inputs = decoder(family), padded_batch(20)
    if family == "multimodal":
        model.model.visual.requires_grad_(False)
        inputs["input_ids"].clamp_(max=90)
    ours, expected = pickle.loads(pickle.dumps(patched_copy(model))), step(model, **inputs)
    assert_same(step(ours, **inputs), expected)
    assert all_fused(model, fused)
    result = ours(**inputs)
    assert isinstance(dict(result.items())["logits"], LazyLogits)
    assert isinstance(result, type(model(**inputs)))
    ours.gradient_checkpointing_enable()
    assert_same(step(ours, **inputs), expected)


@pytest.mark.parametrize("family", ["llama", "qwen3", "qwen3_next"])
def test_16_bits_are_as_close_as_stock(device, fused, family):
    stock, ids = decoder(family, rms_norm_eps=1e-3).to(device, torch.bfloat16), tokens(2, 24)
    stock.gradient_checkpointing_enable()

    def gradients(model):
        return pooled(step(model, input_ids=ids.to(device), labels=ids.to(device))[1:])

    assert_as_close_as_stock((patched_copy(stock), copy.deepcopy(stock).float(), stock), gradients)
    assert all_fused(stock, fused)


@pytest.mark.usefixtures("_fuse_fp32")
@pytest.mark.parametrize("implementation", ["sdpa", "hopkern", "eager"])
@pytest.mark.parametrize("family", ["llama", "qwen3", "qwen3_next"])
def test_each_packed_document_gives_what_it_gives_alone(family, implementation):
    model = decoder(family, attn_implementation=implementation, output_router_logits=False)
    lengths, ids = [11, 2, 7], tokens(1, 20)
    documents = ids.split(lengths, dim=1)
    alone = [step(model, input_ids=x, labels=x, num_items_in_batch=17) for x in documents]
    labels = ids.where(packing("positions", lengths, 1)["position_ids"] > 0, -100)
    inputs = {"input_ids": ids, "labels": labels, **packing("offsets and a mask", lengths, 1)}
    assert_same(step(patched_copy(model), **inputs), map(sum, zip(*alone, strict=True)))


@pytest.mark.usefixtures("_fuse_fp32", "_no_fallback")
@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_layers_in_pytorchs_checkpoint_wrapper_take_our_attention(family):
    model, inputs = decoder(family), padded_batch(20)
    ours = patched_copy(model)
    for i, layer in enumerate(ours.model.layers):
        ours.model.layers[i] = checkpoint_wrapper(layer)
    with mock.patch.object(attention, "_entry", wraps=attention._entry) as entry:
        assert_same(step(ours, **inputs), step(model, **inputs))
    assert entry.called


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_padding_and_windows_need_no_square_mask(device, family):
    model = patched_copy(decoder(family).to(device, torch.bfloat16))
    inputs = {name: x.to(device) for name, x in padded_batch(400).items()}
    del inputs["labels"]
    with torch.no_grad(), LargestTensor() as largest:
        model.model(**inputs, use_cache=False)
    assert largest.elements < 2 * 400 * 400


@pytest.mark.usefixtures("_fuse_fp32")
@pytest.mark.parametrize("family", FAMILIES)
def test_a_cache_gives_the_stock_tokens(family):
    model, inputs = decoder(family, output_router_logits=False).eval(), padded_batch(16)
    prompt = {name: inputs[name][:, :9] for name in ("input_ids", "attention_mask")}
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    ours, stock = (x.generate(**prompt, **options) for x in (patched_copy(model), model))
    assert_same(ours.logits, stock.logits)


@pytest.mark.usefixtures("_fuse_fp32", "_no_fallback")
@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_sequence_classification(fused, family):
    model = decoder(family, AutoModelForSequenceClassification, pad_token_id=0)
    inputs = padded_batch(16) | {"labels": torch.tensor([0, 1])}
    assert_same(step(patched_copy(model), **inputs), step(model, **inputs))
    assert all_fused(model, fused)


@pytest.mark.usefixtures("_fuse_fp32", "_no_fallback")
@pytest.mark.parametrize("family", ["llama", "multimodal"])
def test_a_loop_that_passes_no_labels(fused, family):
    model, ids = decoder(family), tokens(2, 9).clamp(max=90)
    ours = patched_copy(model)
    result, expected = ours(ids), model(ids)
    assert_accurate(result.logits, expected.logits, floor=2e-4)
    assert all_fused(model, fused)
    assert list(result) == list(expected)
    with pytest.raises(AttributeError, match="use_cache=True"):
        ours(ids[:, :1], past_key_values=result[1])


def test_a_float32_norm_that_the_stock_model_cannot_run():
    model, ids = decoder("llama").bfloat16(), tokens(1, 4)
    model.model.layers[0].input_layernorm.float()
    for each in (model, patched_copy(model)):
        with pytest.raises(RuntimeError, match="dtype"):
            each(ids, labels=ids)


@pytest.mark.usefixtures("_fuse_fp32")
def test_attention_that_was_made_bidirectional():
    model, ids = decoder("qwen3", use_sliding_window=False), tokens(2, 9)
    ours = patched_copy(model)
    for layer in (*model.model.layers, *ours.model.layers):
        layer.self_attn.is_causal = False
    assert_same(*(step(each, input_ids=ids, labels=ids) for each in (ours, model)))


@pytest.mark.usefixtures("_fuse_fp32")
def test_packed_documents_in_a_layer_that_was_swapped():
    model, ids = decoder("llama"), tokens(1, 12)
    ours, inputs = patched_copy(model), {"input_ids": ids, **packing("positions", [5, 7], 1)}
    ours.model.layers[1] = model.model.layers[1]
    assert_same(*(each(**inputs, use_cache=False).logits for each in (ours, model)))


def test_checkpoints_under_the_compiler():
    model = decoder("qwen3_5_text", num_hidden_layers=1, layer_types=["full_attention"])
    ids = tokens(1, 8)
    model.gradient_checkpointing_enable()
    ours = patched_copy(model)
    compiled = torch.compile(ours, backend="eager", fullgraph=True)
    inputs = {"input_ids": ids, "labels": ids, "use_cache": False}
    assert_same(step(compiled, **inputs), step(model, **inputs))
    hopkern.unpatch(ours)
    assert vars(ours.model.layers[0]).keys() == vars(model.model.layers[0]).keys()
