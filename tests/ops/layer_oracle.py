"""The small layers, from their definitions."""

import torch


def normalized(x, weight, bias, eps=1e-5):
    centred = x - x.mean(dim=-1, keepdim=True)
    y = centred / (centred.square().mean(dim=-1, keepdim=True) + eps).sqrt()
    y = y if weight is None else y * weight.to(x.dtype)
    return y if bias is None else y + bias.to(x.dtype)


def turned(x, positions, base=100.0):
    """`x` is [B, N, H, D], and `positions` is [B, N, 2]."""
    halves = []
    for axis, half in enumerate(x.chunk(2, dim=-1)):
        size = half.shape[-1]
        exponents = torch.arange(0, size, 2, device=x.device).double().repeat(2) / size
        angles = positions[..., axis, None, None] / base**exponents
        low, high = half.chunk(2, dim=-1)
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        halves.append(half * cos + torch.cat([-high, low], dim=-1) * sin)
    return torch.cat(halves, dim=-1)


def exact(formula, inputs, grad_out):
    """The output and the inputs' gradients, in float64."""
    leaves = [x.detach().double().requires_grad_() for x in inputs]
    out = formula(*leaves)
    return [out, *torch.autograd.grad(out, leaves, grad_out.double())]


def normed(x, norm):
    length = (x.square().mean(-1, keepdim=True) + norm.eps).sqrt()
    return x / length * (norm.weight.double() + norm.offset)


def rotated(x, cos, sin):
    """`x` is [rows, heads, D], and the others are [rows, pairs]."""
    pairs, turn = cos.shape[1], torch.complex(cos.double(), sin.double())
    z = torch.complex(x[..., :pairs], x[..., pairs : 2 * pairs]) * turn[:, None]
    return torch.cat([z.real, z.imag, x[..., 2 * pairs :]], dim=-1)


def convolved(x, weight, lengths):
    start = x.new_zeros(3, x.shape[1])
    windows = [torch.cat([start, part]).unfold(0, 4, 1) for part in x.split(lengths)]
    y = (torch.cat(windows) * weight.double()).sum(-1)
    return y * y.sigmoid()
