"""Puts a problem's tensors on a device, in any layout, and sees what a call has written."""

import math

import torch

from stress.problem import bits, poison


def packed(shape):
    """A layout: the strides, the first element's offset, and the elements around them all."""
    return [math.prod(max(n, 1) for n in shape[dim + 1 :]) for dim in range(len(shape))], 0, 0


def random_layout(rng, shape):
    """Packed, or a view with aligned rows, or one with any order, gaps and alignment."""
    kind = rng.choice(["packed", "packed", "aligned", "aligned", "any"])
    if kind == "packed":
        return packed(shape)
    order = list(range(len(shape)))
    if rng.random() < 0.5:
        shuffled = len(order) - (kind == "aligned" and bool(order))
        order[:shuffled] = rng.sample(order[:shuffled], shuffled)
    strides, stride = [0] * len(shape), 1 if kind == "aligned" else rng.choice([1, 1, 2])
    for dim in reversed(order):
        # Nothing may depend on the stride of a dimension of size 1.
        strides[dim] = rng.choice([stride, 1, 7]) if shape[dim] == 1 else stride
        gap = rng.choice([0, 0, 1, 3])
        stride *= max(shape[dim], 1)
        stride = (-(-stride // 16) + gap) * 16 if kind == "aligned" else stride + gap
    return strides, rng.choice([0, 16] if kind == "aligned" else [0, 1, 4, 8]), 64


def guarded(shape):
    return packed(shape)[0], 4096, 4096


def moved(memory, device):
    """Byte for byte: a copy of bools would turn 255 into 1."""
    return memory.view(torch.uint8).to(device, copy=True).view(memory.dtype)


class Placed:
    """`tensors` are views into memory whose other bytes are all set: NaN, or the index -1."""

    def __init__(self, problem, device, layout=packed):
        self.problem, self.tensors, self._memory = problem, {}, {}
        for name, x in problem.tensors.items():
            strides, offset, tail = layout(x.shape)
            last = sum((n - 1) * stride for n, stride in zip(x.shape, strides, strict=True))
            before = poison([offset + (last + 1 if x.numel() else 0) + tail], x.dtype)
            view = (x.shape, strides, offset)
            before.as_strided(*view).copy_(x)
            memory = moved(before, device)
            self.tensors[name] = memory.as_strided(*view)
            self._memory[name] = memory, before, view

    def run(self):
        return self.problem.run(self.tensors)

    def run_afresh(self):
        """Leaves `tensors` as they are, so that the next run gives the same."""
        written = self.tensors.keys() & self.problem.written
        return self.problem.run(
            self.tensors | {name: self.tensors[name].clone() for name in written}
        )

    def check(self, results):
        self.assert_only_written(self.problem.written)
        self.problem.check({name: x.cpu() for name, x in results.items()})

    def assert_only_written(self, names):
        for name, (memory, before, view) in self._memory.items():
            after = moved(memory, "cpu")
            if name in names:
                after.as_strided(*view).copy_(before.as_strided(*view))
            where = "memory around " if name in names else ""
            assert torch.equal(bits(after), bits(before)), f"{where}{name} was written"

    def __str__(self):
        views = {name: view for name, (_, _, view) in self._memory.items()}
        return "\n".join(f"{name}: shape, strides, offset = {view}" for name, view in views.items())
