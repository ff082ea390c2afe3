"""Packed documents see neither each other, nor do their offsets reach what is not their text."""

import pytest
import torch
from transformers import AutoConfig, AutoModel, AutoModelForImageTextToText
from transformers.masking_utils import create_causal_mask

from integrations.tiny import SIZES, assert_same, decoders, packing, pair, prompts

pytestmark = pytest.mark.usefixtures("no_gradients")
VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "image_size": 16}
VISION |= {"num_attention_heads": 2, "patch_size": 4}


@pytest.fixture
def no_gradients():
    with torch.no_grad():
        yield


def row():
    return prompts(0)["input_ids"][:1]


@pytest.mark.parametrize("hidden", [[], [0, 1], [19], [7, 8], [12]], ids=str)
@pytest.mark.parametrize("marks", ["offsets", "positions"])
@pytest.mark.parametrize("name", ["llama", "mistral", "doge"])  # Doge makes a mask from ours.
def test_beside_padding_and_windows(name, marks, hidden):
    config = AutoConfig.for_model(name, **SIZES, num_key_value_heads=1, sliding_window=6)
    (ours, eager), ids, keep = pair(config), row(), torch.ones(1, 20, dtype=torch.bool)
    keep[:, hidden] = False
    packed = packing(8, 12)
    if marks == "positions":
        counts = torch.cat([part.cumsum(1) for part in keep.split([8, 12], 1)], 1)
        packed = {"position_ids": (counts - 1).clamp(min=0)}
    found = ours(ids, attention_mask=keep if hidden else None, **packed).logits
    own = {"attention_mask": keep[:, 8:], "position_ids": packed["position_ids"][:, 8:]}
    assert_same(found[:, 8:][keep[:, 8:]], eager(ids[:, 8:], **own).logits[keep[:, 8:]])


@pytest.mark.parametrize("is_masked", [False, True])
@pytest.mark.parametrize("name", ["nemotron", "stablelm"])
def test_where_layers_pass_no_keywords_on(name, is_masked):
    config = AutoConfig.for_model(name, **SIZES, num_key_value_heads=1)
    (ours, eager), ids = pair(config, AutoModel), row()
    mask = torch.ones_like(ids) if is_masked else None
    found = ours(ids, mask, cu_seq_lens_q=torch.tensor([0, 8, 20]))[0]
    assert_same(found[:, 8:], eager(ids[:, 8:], position_ids=torch.arange(8, 20)[None])[0])


def test_a_gap_in_the_positions_cuts_where_stock_does():
    positions, ids = torch.cat([torch.arange(8), torch.arange(50, 62)])[None], row()
    for use_cache in (False, True):
        models = decoders("llama")
        assert_same(*(m(ids, position_ids=positions, use_cache=use_cache).logits for m in models))


@pytest.mark.parametrize("name", ["bert", "layoutlm"])  # LayoutLM makes its own mask.
def test_in_an_encoder(name):
    (ours, eager), ids = pair(AutoConfig.for_model(name, **SIZES), AutoModel), row()
    assert_same(ours(ids, **packing(8, 12))[0][:, 8:], eager(ids[:, 8:])[0])


def test_cross_attention_sees_all_of_its_context():
    config = AutoConfig.for_model("bert", **SIZES, is_decoder=True, add_cross_attention=True)
    (ours, eager), ids = pair(config), row()
    context = {"encoder_hidden_states": torch.randn(1, 20, 128)}  # As long as the text.
    found = ours(ids, **context, **packing(8, 12)).logits
    assert_same(found[:, 8:], eager(ids[:, 8:], **context).logits)


@pytest.mark.parametrize("name", ["llava", "gemma3"])  # Gemma's image tokens see each other.
def test_with_images(name):
    text = SIZES | {"num_key_value_heads": 1, "head_dim": 64, "sliding_window": 6}
    options = {"text_config": text, "vision_config": dict(VISION), "image_token_index": 1}
    config = AutoConfig.for_model(name, **options, mm_tokens_per_image=16)
    ours, eager = pair(config, AutoModelForImageTextToText)
    ids, images = torch.cat([row(), row()], 1), torch.randn(2, 3, 16, 16)
    ids[:, 2:18] = ids[:, 22:38] = 1

    def inputs(ids, images):
        kinds = {"token_type_ids": (ids == 1).long()} if name == "gemma3" else {}
        return {"input_ids": ids, "pixel_values": images, **kinds}

    found = ours(**inputs(ids, images), attention_mask=torch.ones_like(ids), **packing(20, 20))
    assert_same(found.logits[:, 20:], eager(**inputs(ids[:, 20:], images[1:])).logits)


def test_an_encoder_decoder_says_that_it_cannot():
    config = AutoConfig.for_model("t5", **SIZES)
    offsets, ids = packing(8, 12)["cu_seq_lens_q"], row()
    with pytest.raises(ValueError, match="encoder-decoder cannot keep packed documents apart"):
        pair(config, AutoModel)[0](ids, decoder_input_ids=ids, cu_seq_lens_q=offsets)


def test_they_cannot_continue_a_cache():
    model = decoders("llama")[0]
    cache = model(row()).past_key_values
    with pytest.raises(ValueError, match="cannot continue a cache"):
        model(row(), past_key_values=cache, **packing(8, 12))


@pytest.mark.parametrize("hidden", [[0], [1], [7, 8], [19]], ids=str)
def test_a_masked_token_at_position_0_starts_nothing_under_a_models_own_pattern(hidden):
    ids, keep = row(), torch.ones(1, 20, dtype=torch.bool)
    keep[:, hidden] = False
    positions = (keep.cumsum(1) - 1) * keep  # as `generate` numbers them

    def logits(model):
        like = torch.empty(1, 20, 0)
        mask = create_causal_mask(model.config, like, keep, None, and_mask_function=not_the_fourth)
        return model(ids, attention_mask=mask, position_ids=positions).logits[keep]

    def not_the_fourth(batch, head, query, key):
        return key != 3

    assert_same(*map(logits, decoders("llama")))


HYBRIDS = {
    "qwen3_5_text": {"layer_types": ["full_attention", "linear_attention"], "head_dim": 64}
    | {"linear_num_key_heads": 1, "linear_num_value_heads": 1},
    "lfm2": {"layer_types": ["full_attention", "conv"]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
}


@pytest.mark.parametrize("name", HYBRIDS)
def test_a_model_with_recurrent_layers_says_that_it_cannot(name):
    ours, eager = pair(AutoConfig.for_model(name, **SIZES, num_key_value_heads=1, **HYBRIDS[name]))
    ids, packed = row(), packing(8, 12)
    masked = {"attention_mask": torch.ones_like(ids)}
    refused = [{mark: packed[mark]} for mark in ("position_ids", "cu_seq_lens_q")]
    refused += [masked | packed]
    served = [prompts(7), packing(20)] if name == "lfm2" else [prompts(7)]
    if name != "recurrent_gemma":  # Its attention is not given the positions.
        refused += [masked | {"position_ids": packed["position_ids"]}]
        served += [{"position_ids": torch.cat([torch.arange(8), torch.arange(50, 62)])[None]}]
    for inputs in refused:
        with pytest.raises(ValueError, match=r"recurrent .* would join packed documents"):
            ours(ids, use_cache=False, **inputs)
    for inputs in served:
        inputs = {"input_ids": ids, "use_cache": False} | inputs
        assert_same(*(model(**inputs).logits[:, 7:] for model in (ours, eager)))
