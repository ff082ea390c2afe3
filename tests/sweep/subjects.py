"""Tiny stock models: one for each of transformers' model types, and of timm's families."""

import copy
import re
from contextlib import suppress
from functools import cached_property, partial
from unittest import mock

import timm
import torch
import transformers
from transformers.models.auto import modeling_auto

from sweep import cases, inputs, tiny_config

_MOST_PARAMETERS = 40e6
_TOO_SLOW = {"vits"}  # With random weights, it speaks for minutes.
_HEADS = ("IMAGE_TEXT_TO_TEXT", "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "CAUSAL_LM")
_TIMM_SIZES = ("test_", "atto", "zepto", "femto", "pico", "nano", "xxs", "tiny", "_ti", "_xs", "_t")
_TIMM_SIZES += ("mini", "small", "_s", "0", "18", "base")


class Unbuildable(Exception):
    """The sweep cannot make a tiny stock model of this architecture that runs."""


class Subject:
    """An architecture's stock model, in fp32 and eval mode, with its inputs and results.

    Attributes:
        name: such as "llama" or "timm/eva".
        stock: never to be changed. transformers' models are on "eager".
        inputs: the keyword arguments of a plain call.
        cases: name -> function from a model to a list of outputs, for each case that stock runs.
        expected: name -> the stock model's outputs.
    """

    def __init__(self, name, stock, inputs, make=None):
        self.name, self.stock, self.inputs, self._make = name, stock, inputs, make
        self.library = "timm" if name.startswith("timm/") else "transformers"
        self.cases, self.expected = {}, {}
        for key, case in cases.cases_for(stock, inputs).items():
            try:
                found = run(case, stock)
                if not found or not all(x.isfinite().all() for x in found):
                    raise FloatingPointError("no finite output")
                self.cases[key], self.expected[key] = case, found
            except Exception:
                if key == "plain":
                    raise

    def copy(self):
        return copy.deepcopy(self.stock)

    def build(self, attention):
        """The same transformers model, built anew with this `attn_implementation`."""
        model = self._make(attention).eval()
        model.load_state_dict(self.stock.state_dict())
        for name, buffer in model.named_buffers():  # Some are random, and in no state dict.
            if buffer.shape == (theirs := self.stock.get_buffer(name)).shape:
                buffer.copy_(theirs)
        return model

    @cached_property
    def documents_alone(self):
        """What the "packed" case gives if no document sees another."""

        def case(model):
            found = []
            for ids in cases.documents(self.inputs):
                own = {"input_ids": ids, "position_ids": torch.arange(ids.shape[1])[None]}
                if "left" in self.cases:  # With no mask, Moshi's "eager" sees the future.
                    own["attention_mask"] = torch.ones_like(ids)
                found.append(model(**own))
            return [torch.cat([cases.outputs(each)[0] for each in found], 1)]

        return run(case, self.stock)


def run(case, model):
    torch.manual_seed(0)  # Some models draw numbers even in eval mode.
    with torch.no_grad():
        return case(model)


def names():
    tables = [_table(head) for head in _HEADS] + [modeling_auto.MODEL_MAPPING_NAMES]
    families = [f"timm/{family}" for family in timm.list_modules()]
    return sorted({name for table in tables for name in table} - _TOO_SLOW) + families


@mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True)  # Some defaults are downloads.
def load(name):
    """Raises `Unbuildable`, with the reason for which the first attempt failed."""
    reasons = []
    for attempt in _timm_attempts(name) if name.startswith("timm/") else _attempts(name):
        try:
            torch.manual_seed(0)
            return attempt()
        except Exception as error:
            reasons.append(f"{type(error).__name__}: {error}")
    raise Unbuildable(reasons[0] if reasons else "no model")


def _table(head):
    return getattr(modeling_auto, f"MODEL_FOR_{head}_MAPPING_NAMES")


def _attempts(name):
    tables = [_table(head) for head in _HEADS]
    is_encoder = name in _table("MASKED_LM") and name not in _table("SEQ_TO_SEQ_CAUSAL_LM")
    tables.insert(0 if is_encoder else len(tables), modeling_auto.MODEL_MAPPING_NAMES)
    classes = [table[name] for table in tables if name in table]
    classes = dict.fromkeys(each if isinstance(each, str) else each[0] for each in classes)
    return [partial(_load, name, each, narrow) for narrow in (True, False) for each in classes]


def _load(name, class_name, narrow):
    config = tiny_config.tiny_config(name, narrow)

    def make(attention):
        torch.manual_seed(0)  # Mask2Former has layers that no state dict holds.
        build = getattr(transformers, class_name)._from_config
        return build(copy.deepcopy(config), attn_implementation=attention, dtype=torch.float32)

    stock, failures = _stock(partial(make, "eager")), []
    with torch.no_grad():
        for guess in inputs.candidates(stock):
            try:
                return Subject(name, stock, guess, make)
            except Exception as error:
                failures.append(error)
    raise failures[0] if failures else Unbuildable("no inputs are known for it")


def _timm_attempts(name):
    def rank(model):
        return next((i for i, size in enumerate(_TIMM_SIZES) if size in model), 99), len(model)

    models = timm.list_models(module=name.removeprefix("timm/"))
    models = sorted((x for x in models if not re.search("384|448|512", x)), key=rank)[:2]
    shallow = [{"depth": 2}, {"depths": (1, 1, 2, 1)}, {"layers": (1, 1, 1, 1)}, {}]
    return [partial(_load_timm, name, model, options) for model in models for options in shallow]


def _load_timm(name, model, options):
    stock = _stock(partial(timm.create_model, model, num_classes=16, **options))
    with suppress(Exception):
        return Subject(name, stock, {"x": torch.randn(2, 3, 64, 64)})
    return Subject(name, stock, {"x": torch.randn(1, *stock.pretrained_cfg["input_size"])})


def _stock(make):
    """With weights under which every branch counts: many start as zeros, or nearly."""
    count = 0

    def limit(module, name, parameter):  # Before its memory is touched.
        nonlocal count
        if (count := count + parameter.numel()) > _MOST_PARAMETERS:
            raise Unbuildable(f"too large, at {type(module).__name__} {list(parameter.shape)}")

    with torch.nn.modules.module.register_module_parameter_registration_hook(limit):
        model = make().eval()
    for name, parameter in model.named_parameters():
        if not parameter.is_floating_point() or parameter.numel() == 0:
            continue
        if parameter.ndim > 1 and name.endswith("weight"):
            parameter.data.normal_(0, parameter[0].numel() ** -0.5)
        else:
            parameter.data.add_(torch.randn_like(parameter), alpha=0.1)
    return model
