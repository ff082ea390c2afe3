"""csrc/core/philox.h in PyTorch, for the references."""

from torch import Tensor

_WORD = 2**32 - 1


def philox(key: Tensor, *counter: Tensor | int) -> tuple[Tensor, ...]:
    """Four random 32-bit words, from an int64 key and four such words. All are held in int64."""
    low, high = key & _WORD, key >> 32 & _WORD
    x0, x1, x2, x3 = (word + 0 * low for word in counter)
    for _ in range(10):
        a, b = x0 * 0xD2511F53, x2 * 0xCD9E8D57  # An overflow leaves their bits right.
        x0, x1, x2, x3 = (
            b >> 32 & _WORD ^ x1 ^ low,
            b & _WORD,
            a >> 32 & _WORD ^ x3 ^ high,
            a & _WORD,
        )
        low, high = low + 0x9E3779B9 & _WORD, high + 0xBB67AE85 & _WORD
    return x0, x1, x2, x3
