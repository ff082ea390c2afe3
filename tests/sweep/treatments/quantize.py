"""`hopkern.quantize`, then for transformers' models `save_pretrained` and `from_pretrained`.

Rounding the activations moves a tiny model's outputs by as much as a small fault does. So the
comparison runs with an exact product in the operator's place, against the stock model with rounded
weights, to 1e-4. One more call runs on the operator itself.
"""

import tempfile
import zlib
from unittest import mock

import torch
import transformers

import hopkern
from ops.linear.oracle import SCHEMES
from sweep.subjects import run
from sweep.verdicts import Verdict, compare, refused

ALWAYS = ("t5", "mamba", "wavlm", "rwkv", "nomic_bert", "t5gemma2", "mimi", "timm/eva")


def check(subject):
    model = subject.copy()
    scheme = SCHEMES[zlib.crc32(subject.name.encode()) % len(SCHEMES)]
    try:
        names = hopkern.quantize(model, scheme=scheme)
    except ValueError as error:
        return refused(error)
    rounded = subject.copy()
    for name in names:
        state = model.get_submodule(name).state_dict()
        scale = state.get("weight_scale", state.get("weight_scale_inv"))
        rounded.get_submodule(name).weight.data = dequantized(state["weight"], scale)

    with (
        mock.patch("hopkern.nn._fp8_linear.fp8_linear", exact_product),
        mock.patch("hopkern.nn._fp8_weight.fp8_linear", exact_product),
    ):
        verdict = compare(subject, model, references=lambda x: [run(subject.cases[x], rounded)])
    if verdict.kind == "wrong":
        return verdict
    if not all(x.isfinite().all() for x in run(subject.cases["plain"], model)):
        return Verdict("wrong", "an output is not finite")
    return saved(subject, model, rounded) if subject.library == "transformers" else verdict


def dequantized(codes, scale):
    if scale.ndim == 2 and scale.shape != (len(codes), 1):
        scale = torch.kron(scale, torch.ones(128, 128))[: codes.shape[0], : codes.shape[1]]
    return codes.float() * scale


def exact_product(x, codes, scale, *, input_scale=None, bias=None):
    return torch.nn.functional.linear(x, dequantized(codes, scale).to(x.dtype), bias)


def saved(subject, model, dequantized_model=None):
    """Right if the model comes back whole, and transformers' own reader gets it right or raises."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            model.save_pretrained(folder)
            fault = difference(type(model).from_pretrained(folder), model)
        except Exception as error:
            fault = f"{type(error).__name__}: {error}"
        note = ""
        if not fault and dequantized_model is not None:
            option = transformers.FineGrainedFP8Config(dequantize=True)
            try:
                plain = type(model).from_pretrained(folder, quantization_config=option)
            except (ValueError, RuntimeError) as error:
                note = f"needs hopkern to load: {error}"
            else:
                fault = difference(plain, dequantized_model, "transformers' reader: ")
    if fault and not survives_saving(subject.copy()):
        return Verdict("right", f"the stock model does not survive saving either: {fault}")
    return Verdict("wrong", fault) if fault else Verdict("right", note)


def difference(found, model, prefix=""):
    ours, theirs = found.state_dict(), model.state_dict()
    keys = ours.keys() ^ theirs.keys() or {
        key
        for key, x in ours.items()
        if x.dtype != theirs[key].dtype or not torch.equal(x.double(), theirs[key].double())
    }
    return f"{prefix}{len(keys)} tensors differ, such as {min(keys)}" if keys else ""


def survives_saving(model):
    with tempfile.TemporaryDirectory() as folder:
        try:
            model.save_pretrained(folder)
            return not difference(type(model).from_pretrained(folder), model)
        except Exception:
            return False
