import copy
import pickle
from unittest import mock

import pytest
import torch
from transformers import (
    AutoModelForCausalLM,
    DataCollatorWithFlattening,
    Qwen3_5Config,
    Qwen3_5ForConditionalGeneration,
)

import hopkern
from hopkern.ops import decoder
from models.compare import assert_as_close_as_stock, variants
from models.tiny_qwen import CONFIG, packing, qwen, tokens, weaken_gates, with_lora

pytestmark = pytest.mark.usefixtures("plain_pytorch_rule")


def assert_close(ours, expected):
    torch.testing.assert_close(ours, expected, rtol=1e-3, atol=1e-4)


def test_report():
    assert str(hopkern.patch(qwen())).splitlines() == [
        "fused loss: 1 module",
        "packed documents: 1 module",
        "fused LoRA layer: 3 modules",
        "gated delta rule: 2 modules",
    ]


@pytest.mark.parametrize("kind", ["lora", "full"])
@pytest.mark.no_cpu_kernel
def test_training_step(device, kind):
    model = qwen().train()
    model.gradient_checkpointing_enable()
    models = variants(with_lora(model) if kind == "lora" else model, device, torch.bfloat16)
    ids = tokens(2, 150, device=device)

    def step(model):
        result = model(ids, labels=ids, output_hidden_states=True)
        result.loss.backward()
        gradients = {name: p.grad for name, p in model.named_parameters() if p.requires_grad}
        # A gate's gradient has two elements, too few for a ratio of errors to be steady.
        small = [gradient.flatten() for gradient in gradients.values() if gradient.numel() < 64]
        large = [gradient for gradient in gradients.values() if gradient.numel() >= 64]
        return [result.hidden_states[-1], *large, *([torch.cat(small)] if small else [])]

    assert_as_close_as_stock(models, step)


def test_patching_before_peft_is_the_same_as_after():
    before, ids = qwen(), tokens(1, 20)
    after = copy.deepcopy(before)
    hopkern.patch(before)
    before, after = with_lora(before), with_lora(after)
    after.load_state_dict(before.state_dict())
    expected = after(ids).logits
    hopkern.patch(after)
    assert torch.equal(before(ids).logits, after(ids).logits)
    assert_close(after(ids).logits, expected)
    assert_close(after.merge_and_unload()(ids).logits, expected)


@torch.no_grad()
def test_prefill_continuation_and_decoding(device):
    models, ids = variants(qwen(), device, torch.bfloat16), tokens(2, 90, device=device)

    def steps(model):
        cache, logits = None, []
        for part in ids.split([70, 17, 1, 1, 1], dim=1):
            result = model(part, past_key_values=cache, use_cache=True)
            cache = result.past_key_values
            logits.append(result.logits)
        return [logits[0], logits[1], torch.cat(logits[2:])]

    assert_as_close_as_stock(models, steps)


@pytest.mark.hopper
@torch.no_grad()
def test_decoding_takes_the_convolutions_step(device):
    model, ids = qwen().to(device, torch.bfloat16), tokens(2, 5, device=device)
    hopkern.patch(model)
    cache = model(ids[:, :4], use_cache=True).past_key_values
    with mock.patch.object(decoder, "causal_conv_step", wraps=decoder.causal_conv_step) as step:
        model(ids[:, 4:], past_key_values=cache)
    assert step.call_count == 2


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"use_cache": False}], ids=str)
def test_generate_with_left_padding(options):
    model, ids = qwen(), tokens(2, 9)
    ids[0, :4] = 0
    options = {"attention_mask": ids != 0, "max_new_tokens": 6, "pad_token_id": 0, **options}
    expected = model.generate(ids, **options)
    hopkern.patch(model)
    assert torch.equal(model.generate(ids, **options), expected)


@pytest.mark.parametrize("implementation", ["sdpa", "eager", "hopkern"])
@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("kind", ["positions", "offsets", "both", "offsets and a mask"])
def test_each_packed_document_gives_what_it_gives_alone(kind, batch, implementation):
    model, lengths = qwen(attn_implementation=implementation), [70, 1, 9, 2, 78]
    ids, weight = tokens(1, 160), model.model.layers[0].linear_attn.conv1d.weight
    alone = torch.cat([model(document).logits for document in ids.split(lengths, dim=1)], dim=1)
    hopkern.patch(model)
    packed = model(ids.view(batch, -1), **packing(kind, lengths, batch)).logits.view(alone.shape)
    assert_close(packed, alone)
    assert_close(*(torch.autograd.grad(x.square().mean(), weight) for x in (packed, alone)))


@torch.no_grad()
def test_no_bit_of_a_document_depends_on_the_one_before(device):
    model, ids = qwen().to(device, torch.bfloat16), tokens(2, 100, device=device)
    hopkern.patch(model)
    ids[1, 30:] = ids[0, 30:]
    positions = packing("positions", [30, 70], 1)["position_ids"].to(device)
    first, second = (model(row[None], position_ids=positions).logits[0] for row in ids)
    assert torch.equal(first[30:], second[30:])


@pytest.mark.parametrize("implementation", ["sdpa", "hopkern"])
@torch.no_grad()
def test_tokens_past_the_last_offset_are_padding(device, implementation):
    model, ids = qwen(attn_implementation=implementation), tokens(1, 40, device=device)
    hopkern.patch(model.to(device, torch.bfloat16))
    padded, whole = (
        model(ids, cu_seq_lens_q=torch.tensor(offsets, device=device)).logits
        for offsets in ([0, 9, 30], [0, 9, 30, 40])
    )
    assert padded.isfinite().all()
    torch.testing.assert_close(padded[:, :30], whole[:, :30], rtol=0.02, atol=0.02)


def test_batches_from_the_flattening_collator():
    model, documents = qwen().train(), [tokens(n) for n in (12, 5, 20)]
    losses = [model(ids[None], labels=ids[None]).loss * (len(ids) - 1) for ids in documents]
    model.gradient_checkpointing_enable()
    hopkern.patch(model)
    collate = DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    loss = model(**collate([{"input_ids": ids.tolist()} for ids in documents])).loss
    loss.backward()
    assert_close(loss, sum(losses) / 34)


def test_packed_documents_cannot_share_a_cache():
    model, ids = qwen(), tokens(1, 8)
    hopkern.patch(model)
    cache = model(ids).past_key_values
    with pytest.raises(ValueError, match="past_key_values must be None with cu_seq_lens_q"):
        model(ids, past_key_values=cache, **packing("offsets", [3, 5], 1))


def test_save_reload_pickle_and_unpatch(tmp_path):
    model, ids = qwen(), tokens(1, 20)
    expected = model(ids).logits
    hopkern.patch(model)
    model.save_pretrained(tmp_path)
    assert model.config.architectures == ["Qwen3_5ForCausalLM"]
    assert torch.equal(AutoModelForCausalLM.from_pretrained(tmp_path)(ids).logits, expected)
    assert torch.equal(pickle.loads(pickle.dumps(model))(ids).logits, model(ids).logits)
    hopkern.unpatch(model)
    assert torch.equal(model(ids).logits, expected)


def test_the_multimodal_model():
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1}
    config = Qwen3_5Config(text_config=CONFIG, vision_config={**vision, "out_hidden_size": 64})
    model, ids = weaken_gates(Qwen3_5ForConditionalGeneration(config)), tokens(1, 9)
    expected = model.generate(ids, max_new_tokens=4)
    assert len(hopkern.patch(model).changes) == 6
    assert torch.equal(model.generate(ids, max_new_tokens=4), expected)


def test_compiles_whole():
    model, ids = qwen(use_cache=False), tokens(1, 20)
    hopkern.patch(model)
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_close(compiled(ids).logits, model(ids).logits)
