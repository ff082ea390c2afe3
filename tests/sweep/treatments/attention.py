"""`attn_implementation="hopkern"`: equal to "eager", or to "sdpa" where those two differ."""

import copy
from functools import cache, partial
from unittest import mock

import torch
from transformers import AttentionInterface

import hopkern  # noqa: F401 (it registers the name)
from sweep import cases
from sweep.subjects import run
from sweep.verdicts import Verdict, compare, error, refused

# One of each kind of mask, and of each reason to refuse.
ALWAYS = ("bloom", "deepseek_v32", "doge", "gemma3", "llama4_text", "modernbert", "t5", "whisper")
ALWAYS += ("lfm2", "mobilebert")


def check(subject):
    if subject.library != "transformers":
        return None
    try:
        model = subject.build("hopkern")
    except ValueError as refusal:
        if 'cannot use attn_implementation="hopkern"' not in str(refusal):
            raise
        return refused(refusal)

    @cache
    def on_sdpa():
        return subject.build("sdpa")

    def references(name):
        if name.startswith("packed"):
            yield from _packed_references(subject, name)
            return
        yield subject.expected[name]
        if subject.stock._supports_sdpa:
            yield run(subject.cases[name], on_sdpa())

    ours, calls = AttentionInterface()["hopkern"], []

    def counted(*args, **kwargs):
        calls.append(None)
        return ours(*args, **kwargs)

    if "packed" in subject.cases:  # Beside a mask, transformers itself ignores the positions.
        subject = copy.copy(subject)
        subject.cases = subject.cases | {"packed and masked": partial(_masked, subject.inputs)}
        if _refuses_packing(subject, model):
            subject.cases = {k: x for k, x in subject.cases.items() if not k.startswith("packed")}
    with mock.patch.dict(AttentionInterface._global_mapping, hopkern=counted):
        verdict = compare(subject, model, references=references)
    return verdict if calls else Verdict("wrong", "it accepts the name and never calls hopkern")


def _refuses_packing(subject, model):
    """In every packed case. Then the other cases decide."""
    for name in ("packed", "packed and masked"):
        try:
            run(subject.cases[name], model)
        except Exception as failure:
            if "would join packed documents" in str(failure):
                continue
        return False
    return True


def _masked(inputs, model):
    packed = cases.packed(inputs)
    return cases.outputs(model(**packed, attention_mask=torch.ones_like(packed["input_ids"])))[:1]


def _packed_references(subject, name):
    """Each document alone. If a place in the row counts too, stock with attention kept apart."""
    yield subject.documents_alone
    inputs = cases.packed(subject.inputs)
    documents = (inputs["position_ids"][0] == 0).cumsum(0)
    apart = torch.where(documents[:, None] == documents, 0, -1e30)
    lookup = AttentionInterface.get_interface

    def kept_apart(self, name, eager):
        def attention(module, query, key, value, attention_mask=None, **kwargs):
            extra = torch.nn.functional.pad(apart, (0, key.shape[2] - len(apart)))
            mask = extra if attention_mask is None else attention_mask + extra
            return lookup(self, name, eager)(module, query, key, value, mask, **kwargs)

        return attention

    with mock.patch.object(AttentionInterface, "get_interface", kept_apart):
        found = run(subject.cases[name], subject.stock)
        inputs["input_ids"][:, : cases.FIRST_DOCUMENT] = inputs["input_ids"][0, 0].item()
        with mock.patch.object(cases, "packed", return_value=inputs):  # Another first document.
            other = run(subject.cases[name], subject.stock)
    second = [[each[0][:, cases.FIRST_DOCUMENT :]] for each in (found, other)]
    is_pooled = found[0].shape[:2] != inputs["input_ids"].shape
    if is_pooled or error(*second) < 1e-5:  # Otherwise more than attention joins them.
        yield found
