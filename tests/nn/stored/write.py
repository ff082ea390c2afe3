"""Stores models as the installed hopkern does, for later versions to open: `write.py FILE`."""

import sys

import torch
from torch import nn
from torch.nn.utils import prune

import hopkern


def build(kind):
    model = nn.Sequential(
        nn.Linear(16, 136), nn.LayerNorm(136), nn.Linear(136, 8, bias=False), nn.RMSNorm(8)
    )
    if kind == "pruned":
        prune.l1_unstructured(model[0], "weight", 0.5)
    return model.to(torch.bfloat16).eval()


def convert(model, kind, **options):
    if kind in ("DyT", "Derf"):
        hopkern.nn.convert_norms(model, into=getattr(hopkern.nn, kind))
    else:
        hopkern.quantize(model, **options)
    return model


if __name__ == "__main__":
    torch.manual_seed(0)
    x = torch.randn(4, 16).bfloat16()
    stored = {}
    for kind in ("tensor", "channel", "block", "pruned", "DyT", "Derf"):
        scheme = kind if kind in ("tensor", "block") else "channel"
        calibration = [x] if kind == "tensor" else None
        model = convert(build(kind), kind, scheme=scheme, calibration=calibration)
        with torch.no_grad(), hopkern.backend("reference"):
            for parameter in model.parameters():
                parameter += torch.randn_like(parameter) / 8
            stored[kind] = {"model": model, "state": model.state_dict(), "x": x, "y": model(x)}
    torch.save(stored, sys.argv[1])
