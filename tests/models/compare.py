"""Measures a patched model beside the stock one."""

import copy

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import hopkern
from checks import assert_accurate


def variants(model, device, dtype):
    """The model patched, in fp32, and stock. All three have the same rounded weights."""
    stock = model.to(device, dtype)
    patched = copy.deepcopy(stock)
    hopkern.patch(patched)
    return patched, copy.deepcopy(stock).float(), stock


def assert_as_close_as_stock(models, run):
    """`run(model)` gives tensors. Ours are at most twice as far from fp32's as stock's are."""
    for triple in zip(*map(run, models), strict=True):
        assert_accurate(*triple)


def pooled(tensors, least=256):
    """The small ones joined, since the ratio of two errors is steady only over many numbers."""
    small = [each.flatten() for each in tensors if each.numel() < least]
    return [each for each in tensors if each.numel() >= least] + (
        [torch.cat(small)] if small else []
    )


def sharpen(model, factor=4):
    """Freshly initialised attention is almost uniform, which would hide a wrong one."""
    for name, parameter in model.named_parameters():
        if parameter.ndim == 2 and any(word in name for word in ("att", "qkv")):
            parameter.data *= factor
    return model.eval()


class LargestTensor(TorchDispatchMode):
    """Finds the most elements that an operator's result has held."""

    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        out = function(*args, **kwargs or {})
        if torch.is_tensor(out):
            self.elements = max(self.elements, out.untyped_storage().nbytes() // out.element_size())
        return out
