"""Guesses at a transformers model's inputs, best first. The first that runs is used."""

import inspect
import itertools
from contextlib import suppress

import torch

from sweep.tiny_config import WIDTH

BATCH, TOKENS = 2, 24


def candidates(model):
    if (known := _known(model.config)) is not None:
        yield known
    names = set(inspect.signature(model.forward).parameters)
    text = [{"input_ids": tokens()}] if "input_ids" in names else []
    if hasattr(model.config, "num_codebooks"):
        text.append({"input_ids": tokens()[:, None].expand(-1, model.config.num_codebooks, -1)})
    decoder = {"decoder_input_ids": tokens()} if "decoder_input_ids" in names else {}
    for media in itertools.chain(
        _images(model, names), _sounds(model, names), _series(model, names)
    ):
        if text:
            with suppress(Exception):
                yield _with_placeholders(model, names, media) | decoder
        if (
            text
            and _placeholder(model.config) is None
            and _placeholder(model.config, "audio") is None
        ):
            yield text[0] | media | decoder
            yield text[0] | media | {"attention_mask": torch.ones_like(tokens())}
        if not text or decoder:
            yield media | decoder
    for each in text:
        yield each | decoder


def _known(config):
    """Inputs that no rule would guess."""
    ids, image = tokens(), torch.randn(BATCH, 3, 64, 64)
    boxes, ones = torch.randint(50, (BATCH, TOKENS, 4)).sort().values, torch.ones_like(ids)
    match config.model_type:
        case "bros":
            return {"input_ids": ids, "bbox": boxes / 50}
        case "udop":
            return {"input_ids": ids, "bbox": boxes / 50, "decoder_input_ids": tokens()}
        case "pix2struct":
            patches = torch.cat([boxes[..., :2], torch.randn(BATCH, TOKENS, WIDTH)], 2)
            return {"flattened_patches": patches, "decoder_input_ids": tokens()}
        case "blip_2_qformer":
            states = torch.randn(2, BATCH, TOKENS, WIDTH)
            return {"query_embeds": states[0], "encoder_hidden_states": states[1]}
        case "idefics":
            size = config.vision_config.image_size
            images = {"pixel_values": torch.randn(BATCH, 1, 3, size, size)}
            return {"input_ids": ids, "image_attention_mask": ones[..., None], **images}
        case "kosmos-2":
            places = (torch.arange(TOKENS) - 10).expand(BATCH, -1)
            places = (places >= 0) & (places < config.latent_query_num)
            image = torch.randn(BATCH, 3, *[config.vision_config.image_size] * 2)
            return {"input_ids": ids, "pixel_values": image, "image_embeds_position_mask": places}
        case "mllama":
            tiles, size = config.vision_config.max_num_tiles, config.vision_config.image_size
            return {
                "input_ids": ids,
                "pixel_values": torch.randn(BATCH, 1, tiles, 3, size, size),
                "aspect_ratio_ids": ones[:, :1],
                "aspect_ratio_mask": ones[:, None, :tiles],
                "cross_attention_mask": ones[:, :, None, None].repeat(1, 1, 1, tiles),
            }
        case "siglip2":
            patches = {
                "pixel_values": image.view(BATCH, 16, -1),
                "pixel_attention_mask": ones[:, :16],
            }
            return {"input_ids": ids, "spatial_shapes": 4 * ones[:, :2], **patches}
        case "dia":
            codes = torch.randint(10, 28, (BATCH, TOKENS, config.decoder_config.num_channels))
            return {"input_ids": ids, "decoder_input_ids": codes}
    return None


def tokens():
    """CLIP and its kin pool at the highest id, which must not be padding."""
    return torch.randint(10, 27, (BATCH, TOKENS)).index_fill(1, torch.tensor(TOKENS // 2), 27)


def _setting(config, *names, default=None):
    """The first of these that the vision or audio part has, or else the whole."""
    parts = [getattr(config, name, None) for name in config.sub_configs]
    parts.sort(key=lambda part: hasattr(part, "vocab_size"))
    found = (getattr(part, name, None) for part in [*parts, config] for name in names)
    return next((value for value in found if value), default)


def _images(model, names):
    config = model.config
    channels = _setting(config, "num_channels", "in_channels", default=3)
    size = _setting(config, "image_size", default=64)
    size = list(size) if isinstance(size, list | tuple) else [size, size]
    patch = _setting(config, "patch_size", default=16)
    if "image_grid_thw" in names or "grid_thw" in names:
        grid = {
            next(iter(names & {"image_grid_thw", "grid_thw"})): torch.tensor([[1, 4, 4]] * BATCH)
        }
        pixels = "pixel_values" if "pixel_values" in names else "hidden_states"
        frames = _setting(config, "temporal_patch_size", default=1)
        yield {pixels: torch.randn(16 * BATCH, channels * frames * patch * patch)} | grid
        yield {pixels: torch.randn(16 * BATCH, channels, patch, patch)} | grid
    for name in sorted(names & {"pixel_values", "pixel_values_videos"})[:1]:
        frames = _setting(config, "num_frames", default=2)
        for shape in ([64, 64], size) if max(size) > 256 else (size,):
            for leading in ([], [frames], [1]):
                image = {name: torch.randn(BATCH, *leading, channels, *shape)}
                if "image_sizes" in names:
                    yield image | {"image_sizes": torch.tensor([shape] * BATCH)}
                yield image


def _sounds(model, names):
    if "input_values" in names:
        yield {"input_values": torch.randn(BATCH, 4000)}
        yield {"input_values": torch.randn(BATCH, 1, 4000)}
    bins = ("num_mel_bins", "feature_projection_input_dim", "input_feat_per_channel", "input_dim")
    bins, frames = (
        _setting(model.config, *bins, default=80),
        getattr(model.config, "max_length", 48),
    )
    for name in sorted(names & {"input_features", "input_values"}):
        yield {name: torch.randn(BATCH, bins, 48)}
        if "input_features_mask" in names:
            yield {
                name: torch.randn(BATCH, bins, 48),
                "input_features_mask": torch.ones(BATCH, 48).long(),
            }
        yield {name: torch.randn(BATCH, frames or 48, bins)}


def _series(model, names):
    if "past_values" in names:
        length = _setting(model.config, "context_length", default=64)
        yield {"past_values": torch.randn(BATCH, length, 1)}
        yield {"past_values": torch.randn(BATCH, length)}


def _placeholder(config, kind="image"):
    return getattr(config, f"{kind}_token_id", getattr(config, f"{kind}_token_index", None))


def _with_placeholders(model, names, media):
    """Text with as many placeholder tokens as the image or sound has features."""
    kind = "image" if "pixel_values" in media else "audio"
    owner = model if hasattr(model, f"get_{kind}_features") else model.base_model
    count = getattr(model.config, "num_query_tokens", None)
    if count is None:
        features = getattr(owner, f"get_{kind}_features")(**media, return_dict=True).pooler_output
        features = features if torch.is_tensor(features) else torch.cat(list(features))
        count = features.numel() // features.shape[-1] // BATCH
    if "qformer_input_ids" in names:
        media = media | {"qformer_input_ids": tokens()}
    placeholders = torch.full((BATCH, count), _placeholder(model.config, kind))
    ids = torch.cat([tokens()[:, :10], placeholders, tokens()[:, :10]], 1)
    kinds = {"mm_token_type_ids", "token_type_ids"} & names
    return {"input_ids": ids} | media | dict.fromkeys(kinds, (ids == placeholders[0, 0]).long())
