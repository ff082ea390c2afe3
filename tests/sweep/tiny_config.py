"""Shrinks any transformers configuration, by the names that its sizes go by."""

import re

from transformers import CONFIG_MAPPING, PreTrainedConfig

WIDTH, HEADS, VOCABULARY, WINDOW = 64, 4, 256, 8

_DEPTH = re.compile(
    r"((num|n)_(\w+_)?(layers?|blocks)|(\w+_)?(en|de)coder_layers|\w*depth|\w+_num_(\w+_)?layers)"
)
# The first pattern that matches a name gives its size. A size never grows.
_SIZES = {
    r"\w*vocab_size\w*|\w*codebook_size": VOCABULARY,
    r"(mamba_n_groups|n_groups|n_group|topk_group)": 1,
    r"(mamba_n_heads|mamba_num_heads)": 2 * HEADS,
    r"\w*(key_value_heads|kv_heads|query_groups)|linear_num_key_heads": HEADS // 2,
    r"qk_head_dim": 2 * WIDTH // HEADS,
    r"\w*head_(dim|size)|\w*(d_kv|d_head|headdim|dim_head|kv_channels)|attention_dim": WIDTH
    // HEADS,
    r"(\w+_)?n?heads?|num_attention_heads_\w+": HEADS,
    r"rotary_dim": WIDTH // HEADS // 2,
    r"\w*(d_state|state_size|lora_rank|time_step_rank|dt_rank)": 16,
    r"\w*(experts_per_tok\w*|top_?k_experts)|moe_top_?k|moe_k|top_k": 2,
    r"\w*(num_\w*|n_routed_)experts?(_num)?|zero_expert_num": 4,
    r"\w*(sliding_window(_size)?|attention_chunk_size|attention_window\w*)": WINDOW,
    r"local_attention|(mamba_)?chunk_size|index_topk": WINDOW,
    r"num_queries|num_query_tokens": 8,
    r"max_source_positions": 24,
    r"max_position_embeddings|n_positions": 2048,
    r"mamba_d_ssm": 2 * WIDTH,
    r"\w*(hidden|intermediate|embed|embedding|ffn|mlp|projection|proj|ff|inner|output|feedforward)"
    r"_(size|dim)\w*|\w*(d_model|d_ff|d_inner|d_embed|n_embd|n_inner|_width)|dff|dim|emb_dim"
    r"|width|decoder_in_channels|base_channels"
    r"|conv_dim|tdnn_dim|cross_attention_dim|vision_dim|codebook_dim": WIDTH,
}


# What a configuration's defaults leave open.
_UNSET = {
    "head_dim": WIDTH // HEADS,
    "num_key_value_heads": HEADS,
    "num_experts_per_tok": 2,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "vocab_size": VOCABULARY,
}
_MULTIMODAL_ROPE = r"(qwen2.*_(vl|omni)|glm4v|glm_image|glm_ocr|paddleocr_vl|ernie4_5_vl).*_text"
# By model type: what the rules get wrong.
_EXCEPTIONS = {
    "bamba": {"attn_layer_indices": [1]},
    "blip-2": {"image_token_index": VOCABULARY - 1},
    "chameleon": {"vocabulary_map": {"<image>": VOCABULARY - 1}},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "kv_n_heads": 2, "clip_qkv": 8.0}},
    "emu3": {"vocabulary_map": {"<image>": VOCABULARY - 1}},
    "esm": {"pad_token_id": 1, "position_embedding_type": "rotary"},
    "gemma3": {"mm_tokens_per_image": 4},
    "glm5_next_text": {"index_kpool": 4},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
    "hrm_text": {"num_layers_per_stack": None, "H_cycles": 1, "L_cycles": 1},
    "instructblip": {"image_token_index": VOCABULARY - 1},
    "kosmos-2": {"latent_query_num": 4},
    "layoutlmv3": {"coordinate_size": 12, "shape_size": 8, "input_size": 64},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "lilt": {"hidden_size": 96},
    "mamba2": {"num_heads": 2 * HEADS},
    "mimi": {"upsample_groups": WIDTH},
    "mistral4": {"head_dim": 2 * WIDTH // HEADS},
    "owlv2_text_model": {"max_position_embeddings": 32},
    "owlvit_text_model": {"max_position_embeddings": 32},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "sam3_lite_text_text_model": {"num_hidden_layers": 3},  # The outer two have no attention.
    "step3p5": {"sliding_window": WINDOW},
    "t5": {"decoder_start_token_id": 0},
    "videoprism_vision_model": {"image_size": 36},
    "xmod": {"default_language": "en_XX"},
}
_PAIRS = {
    "encoder-decoder": {"encoder": "bert", "decoder": "gpt2"},
    "speech-encoder-decoder": {"encoder": "wav2vec2", "decoder": "gpt2"},
    "vision-encoder-decoder": {"encoder": "vit", "decoder": "gpt2"},
    "vision-text-dual-encoder": {"vision_config": "vit", "text_config": "bert"},
}


def tiny_config(model_type, narrow=True):
    """Few layers, with each kind among them, and unless `narrow` is off, a small width."""
    config_class = CONFIG_MAPPING[model_type]
    if model_type not in _PAIRS:
        return config_class(**_shrunk(config_class(), narrow, {}))
    parts = {key: tiny_config(name).to_dict() for key, name in _PAIRS[model_type].items()}
    parts.get("decoder", {}).update(is_decoder=True, add_cross_attention=True)
    return config_class(**parts, decoder_start_token_id=0, pad_token_id=0)


def _shrunk(config, narrow, special_tokens):
    fields = config.to_dict()
    for name in ("transformers_version", "_name_or_path", "output_attentions"):
        fields.pop(name, None)
    _fewer_layers(fields)
    if narrow:
        _narrower(fields)
    for name, value in fields.items():
        part = getattr(config, name, None) if isinstance(value, dict) else None
        if isinstance(part, PreTrainedConfig):
            fields[name] = _shrunk(part, narrow, special_tokens)
        elif narrow and re.search(r"token_(id|index)s?$|_(bos|eos|pad)_id$|_index$", name):
            fields[name] = _special_token(value, special_tokens)
    _smaller_image(fields)
    return fields | _EXCEPTIONS.get(config.model_type, {})


def _fewer_layers(fields):
    for name, old in list(fields.items()):
        if name in ("depths", "layers_per_block") and isinstance(old, list | tuple):
            fields[name] = [min(n, 2) if type(n) is int else n for n in old]
        if not (_DEPTH.fullmatch(name) and type(old) is int and old > 2) or "feat_extract" in name:
            continue
        if name == "num_layers" and "depths" in fields:  # It counts the stages.
            continue
        lists = {k: v for k, v in fields.items() if isinstance(v, list | tuple) and len(v) == old}
        lists = {
            k: v for k, v in lists.items() if re.search("layer|block|type|ratio|pattern|size", k)
        }
        kinds = [tuple(x[i] for x in lists.values() if isinstance(x[i], str)) for i in range(old)]
        kept = sorted({0, old - 1, *(kinds.index(kind) for kind in kinds)})
        fields |= {k: [v[i] for i in kept] for k, v in lists.items()} | {name: len(kept)}
    for name in ("first_k_dense_replace", "num_dense_layers", "attn_layer_offset"):
        if fields.get(name):
            fields[name] = 1
    for name in ("attn_layer_period", "full_attention_interval"):
        if fields.get(name):
            fields[name] = 2
    fields.pop("per_layer_config", None)  # It is derived from the layers' types.
    if fields.get("num_kv_shared_layers"):
        fields["num_kv_shared_layers"] = 0
    if "stage_names" in fields and "depths" not in fields:
        fields.pop("stage_names")
        count = len(fields.pop("out_features", None) or [0])
        if fields.pop("out_indices", None) and count > 1:
            fields |= {"num_hidden_layers": count, "out_indices": list(range(1, count + 1))}
    for name in ("deepstack_visual_indexes", "fullatt_block_indexes", "cross_attention_layers"):
        if fields.get(name):
            fields[name] = [1]


def _narrower(fields):
    if "depths" in fields and "window_size" in fields:  # Swin's widths follow from its heads.
        return
    fields |= {name: size for name, size in _UNSET.items() if fields.get(name, 0) is None}
    is_grouped = fields.get("num_key_value_heads") != fields.get("num_attention_heads")
    for name, old in fields.items():
        size = next((n for pattern, n in _SIZES.items() if re.fullmatch(pattern, name)), None)
        if size is not None and type(old) is int:
            fields[name] = size if "head" in name and old > 1 else min(old, size)
        elif size is not None and isinstance(old, list | tuple) and "depths" not in fields:
            fields[name] = [min(n, size) if type(n) is int else n for n in old]
    if fields.get("num_key_value_heads") and (not is_grouped or fields.get("kv_lora_rank")):
        fields["num_key_value_heads"] = fields.get("num_attention_heads")
    if fields.get("attn_logit_softcapping"):
        fields["attn_logit_softcapping"] = 2.0  # So that it matters.
    rope = fields.get("rope_parameters")
    if rope and (
        "mrope_section" in rope or re.match(_MULTIMODAL_ROPE, fields.get("model_type", ""))
    ):
        pairs = int(WIDTH // HEADS * rope.get("partial_rotary_factor", 1)) // 2
        section = [pairs // 3, pairs // 3, pairs - 2 * (pairs // 3)]
        fields["rope_parameters"] = rope | {"mrope_section": section}


def _smaller_image(fields):
    image, patch = fields.get("image_size"), fields.get("patch_size")
    if type(image) is int and type(patch) is int and "depths" not in fields:
        fields["image_size"] = min(image, 4 * patch)
    if type(fields.get("num_frames")) is int:
        fields["num_frames"] = min(fields["num_frames"], 4)


def _special_token(value, seen):
    """Ids beyond the tiny vocabulary move to its end, and stay distinct."""
    if isinstance(value, list):
        return [_special_token(each, seen) for each in value]
    if type(value) is int and value >= VOCABULARY // 2:
        return seen.setdefault(value, VOCABULARY - 1 - len(seen))
    return value
