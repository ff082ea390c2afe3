"""The ways to call a model. A case takes a model, and returns the outputs that are promised."""

import inspect
from collections.abc import Mapping

import torch

PADDING, FIRST_DOCUMENT, NEW_TOKENS = 7, 10, 3


def cases_for(model, inputs):
    """Every case that might suit these inputs. Those on which the stock model fails are dropped."""
    names = inspect.signature(model.forward).parameters
    cases = {"plain": lambda model: outputs(model(**given(model, inputs)))}
    if "attention_mask" in names and (main := _sequence(inputs)) is not None:
        cases |= {side: _padded(inputs, main, side) for side in ("left", "right")}
    if "position_ids" in names and "input_ids" in inputs and "decoder_input_ids" not in inputs:
        cases["packed"] = lambda model: outputs(model(**packed(inputs), use_cache=False))[:1]
    if getattr(model, "can_generate", bool)():
        cases |= {"cache": _generated(inputs, None), "static cache": _generated(inputs, "static")}
    return cases


def given(model, inputs):
    """Copies, since some models write to their inputs, and in the model's dtype."""
    dtype = next(p.dtype for p in model.parameters() if p.dtype.itemsize > 1)
    return {
        k: x.to(dtype, copy=True) if x.is_floating_point() else x.clone() for k, x in inputs.items()
    }


def outputs(result):
    if torch.is_tensor(result):
        return [result] if result.is_floating_point() and result.numel() else []
    values = result.values() if isinstance(result, Mapping) else result
    return [x for value in values if torch.is_tensor(value) for x in outputs(value)] or [
        x for value in values if isinstance(value, list | tuple) for x in outputs(value)
    ]


def packed(inputs):
    """Two documents in one row of text, as transformers' flattening collator marks them."""
    ids = torch.cat(documents(inputs), 1)
    lengths = [x.shape[1] for x in documents(inputs)]
    offsets = torch.tensor([0, *lengths]).cumsum(0).int()
    return {
        "input_ids": ids,
        "position_ids": torch.cat([torch.arange(n) for n in lengths])[None],
        **dict.fromkeys(["cu_seq_lens_q", "cu_seq_lens_k"], offsets),
        **dict.fromkeys(["max_length_q", "max_length_k"], max(lengths)),
    }


def documents(inputs):
    ids = inputs["input_ids"]  # Any placeholders lie between these.
    return ids[:1, :FIRST_DOCUMENT], torch.cat([ids[1:, :4], ids[1:, -FIRST_DOCUMENT:]], 1)


def _sequence(inputs):
    found = [inputs[k] for k in ("input_ids", "input_values", "input_features") if k in inputs]
    return found[0] if found else None


def _mask(sequence, side):
    """The first row is whole."""
    mask = torch.ones(sequence.shape[:2], dtype=torch.long)
    count = mask.shape[1] // 4 if sequence.is_floating_point() else PADDING
    mask[1, slice(count) if side == "left" else slice(-count, None)] = 0
    return mask


def _padded(inputs, sequence, side):
    masks = {"attention_mask": _mask(sequence, side)}
    if "decoder_input_ids" in inputs:
        masks["decoder_attention_mask"] = _mask(inputs["decoder_input_ids"], side)
    keep = list(masks.values())[-1].bool()

    def case(model):
        found = outputs(model(**given(model, inputs | masks)))
        if not all(x.isfinite().all() for x in found):
            raise FloatingPointError("an output is not finite")
        if by_token := [x[keep] for x in found if x.shape[:2] == keep.shape]:
            return by_token
        first = found[0]
        if first.ndim < 3:
            return [first]
        # Frames of sound: of the padded row, the half that lies away from the padding.
        return [first[0], first[1].chunk(2)[-1 if side == "left" else 0]]

    return case


def _generated(inputs, cache):
    prompt = {k: x for k, x in inputs.items() if k != "decoder_input_ids"}
    if "input_ids" in prompt:
        prompt["attention_mask"] = _mask(prompt["input_ids"], "left")

    def case(model):
        result = model.generate(
            **given(model, prompt),
            max_new_tokens=NEW_TOKENS,
            do_sample=False,
            num_beams=1,
            use_cache=True,
            cache_implementation=cache,
            # The same tokens, whatever the logits.
            prefix_allowed_tokens_fn=lambda row, ids: [10 + (row + len(ids)) % 18],
            output_logits=True,
            return_dict_in_generate=True,
        )
        return [torch.stack(result.logits)]

    return case
