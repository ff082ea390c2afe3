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


def philox(key, counter):
    """Philox4x32-10, on Python's integers."""
    (x0, x1, x2, x3), low, high = counter, key % 2**32, key // 2**32 % 2**32
    for _ in range(10):
        (a_high, a_low), (b_high, b_low) = (
            divmod(x0 * 0xD2511F53, 2**32),
            divmod(x2 * 0xCD9E8D57, 2**32),
        )
        x0, x1, x2, x3 = b_high ^ x1 ^ low, b_low, a_high ^ x3 ^ high, a_low
        low, high = (low + 0x9E3779B9) % 2**32, (high + 0xBB67AE85) % 2**32
    return x0, x1, x2, x3


def kept(rows, size, seed, stream, probability):
    """Dropout's mask."""
    counters = ((row, lane, stream, 0) for row in range(rows) for lane in range(size // 8))
    words = (word for counter in counters for word in philox(seed, counter))
    bits = [half for word in words for half in (word % 2**16, word // 2**16)]
    return torch.tensor(bits, dtype=torch.float64).view(rows, size) >= probability * 2**16
