"""Documents packed into the rows of a patched Qwen3.5."""

import pytest
import torch
from transformers import AttentionInterface, DataCollatorWithFlattening, DynamicCache

import hopkern
from models.compare import LargestTensor
from models.tiny_qwen import multimodal_qwen, packing, qwen, tokens, with_lora

pytestmark = pytest.mark.usefixtures("plain_pytorch_rule")


def assert_close(ours, expected):
    torch.testing.assert_close(ours, expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("implementation", ["sdpa", "eager", "hopkern"])
@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("kind", ["positions", "offsets", "numbers", "both", "offsets and a mask"])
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


@pytest.mark.parametrize("implementation", ["sdpa", "eager", "hopkern"])
@pytest.mark.parametrize("hidden", [[], [0, 1], [22, 23], [8, 9], [4, 15]], ids=str)
@torch.no_grad()
def test_positions_that_restart_beside_a_mask(implementation, hidden):
    model, ids = qwen(attn_implementation=implementation), tokens(1, 24)
    positions, mask = packing("positions", [10, 14], 1)["position_ids"], torch.ones_like(ids)
    mask[0, hidden] = positions[0, hidden] = 0
    apart = zip(*(x.split([10, 14], dim=1) for x in (ids, mask, positions)), strict=True)
    alone = torch.cat([model(*each).logits for each in apart], dim=1)
    hopkern.patch(model)
    assert_close(model(ids, mask, positions).logits[mask == 1], alone[mask == 1])


@pytest.mark.parametrize("implementation", ["sdpa", "eager", "hopkern"])
@pytest.mark.parametrize("use_cache", [False, True])
@torch.no_grad()
def test_a_gap_in_the_positions_starts_nothing(implementation, use_cache):
    model, ids = qwen(attn_implementation=implementation), tokens(1, 24)
    positions = torch.cat([torch.arange(10), torch.arange(100, 114)])[None]
    expected = model(ids, position_ids=positions, use_cache=True).logits
    hopkern.patch(model)
    result = model(ids, position_ids=positions, use_cache=use_cache)
    assert_close(result.logits, expected)
    assert len(result) == 1 + use_cache


@torch.no_grad()
def test_a_row_starts_a_document_whatever_the_offsets_say():
    model, ids = qwen(), tokens(2, 24)
    alone = [model(x[None]).logits[0] for x in ids.flatten().split([10, 14, 6, 18])]
    hopkern.patch(model)
    found = model(ids, cu_seq_lens_q=torch.tensor([0, 10, 30, 48])).logits
    assert_close(found.flatten(0, 1), torch.cat(alone))


@torch.no_grad()
def test_the_callers_own_mask_is_obeyed():
    """It lets attention cross from one document to the next, and the delta rule does not."""
    model, ids = qwen(num_hidden_layers=1, layer_types=["full_attention"]), tokens(1, 24)
    inputs = packing("both", [10, 14], 1)
    mask = (torch.rand(1, 1, 24, 24) < 0.5) | torch.eye(24, dtype=torch.bool)
    expected = model(ids, mask, inputs["position_ids"], use_cache=False).logits
    hopkern.patch(model)
    assert_close(model(ids, mask, **inputs).logits, expected)


@pytest.mark.parametrize("implementation", ["sdpa", "hopkern"])
@pytest.mark.parametrize("kind", ["three rows", "four rows", "offsets"])
@torch.no_grad()
def test_documents_with_images(kind, implementation):
    def document():
        ids = torch.cat([tokens(4) % 90, torch.tensor([93, *[95] * 16, 94]), tokens(5) % 90])[None]
        grid = torch.tensor([[1, 8, 8]])
        return {"input_ids": ids, "mm_token_type_ids": (ids == 95).int(), "image_grid_thw": grid}

    model, texts = multimodal_qwen(implementation), [document(), document()]
    pixels = torch.randn(2, 64, 96)
    alone = [model(**x, pixel_values=y).logits for x, y in zip(texts, pixels, strict=True)]
    row = {key: torch.cat([x[key] for x in texts], int("grid" not in key)) for key in texts[0]}
    positions = torch.cat([model.model.get_rope_index(**each)[0] for each in texts], dim=2)
    marks = packing("both", [27, 27], 1)
    counter = marks.pop("position_ids")
    row |= {
        "three rows": {"position_ids": positions},
        "four rows": {"position_ids": torch.cat([counter[None], positions])},
        "offsets": marks,
    }[kind]
    hopkern.patch(model)
    assert_close(model(**row, pixel_values=pixels.flatten(0, 1)).logits, torch.cat(alone, dim=1))


@pytest.mark.parametrize("implementation", ["sdpa", "hopkern"])
@pytest.mark.parametrize("fuses", [False, True])
def test_no_tokens_by_tokens_mask_is_built(implementation, fuses):
    sizes = {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
    model, ids = qwen(attn_implementation=implementation, **sizes), tokens(1, 1024)
    model = with_lora(model.bfloat16()) if fuses else model
    hopkern.patch(model)
    inputs = packing("positions", [128] * 8, 1) | {"attention_mask": torch.arange(1024)[None] > 2}
    with LargestTensor() as largest, torch.no_grad():
        model(ids, **inputs)
    assert largest.elements < 1024 * 1024 // 2


@torch.no_grad()
def test_flash_attention_gets_the_padding_as_documents(monkeypatch):
    def flash(module, q, k, v, mask, cu_seq_lens_q, cu_seq_lens_k, **_):
        assert mask is None
        q, k, v = (x.transpose(1, 2).flatten(0, 1) for x in (q, k, v))
        return hopkern.varlen_attention(q, k, v, cu_seq_lens_q, cu_seq_lens_k, causal=True), None

    model, ids, mask = qwen(), tokens(1, 24), torch.arange(24)[None] > 2
    inputs = packing("positions", [10, 14], 1)
    hopkern.patch(model)
    expected = model(ids, mask, **inputs).logits
    monkeypatch.setitem(AttentionInterface._global_mapping, "flash_attention_2", flash)
    model.config._attn_implementation = "flash_attention_2"
    assert_close(model(ids, mask, **inputs).logits[mask], expected[mask])


def test_packed_documents_compile():
    model, ids, inputs = qwen(), tokens(1, 24), packing("positions", [10, 14], 1)
    hopkern.patch(model)
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    assert_close(compiled(ids, **inputs).logits, model(ids, **inputs).logits)
    with pytest.raises(RuntimeError):  # They cannot share a cache.
        compiled(ids, **inputs, use_cache=True)
    assert len(compiled(ids, position_ids=torch.arange(24)[None], use_cache=True)) == 2


def test_bad_arguments():
    model, ids, inputs = qwen(), tokens(1, 8), packing("both", [3, 5], 1)
    hopkern.patch(model)
    with pytest.raises(ValueError, match="exactly one of input_ids or inputs_embeds"):
        model(ids, inputs_embeds=torch.zeros(1, 8, 64), **inputs)
    with pytest.raises(ValueError, match="cu_seq_lens_k must equal cu_seq_lens_q"):
        model(ids, **inputs | {"cu_seq_lens_k": torch.tensor([0, 4, 8])})
    with pytest.raises(ValueError, match="packed documents cannot share a cache"):
        model(ids, None, inputs["position_ids"], DynamicCache(config=model.config))
