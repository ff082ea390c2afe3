"""The switch under which a sequence's bits do not depend on the rest of its batch."""

from hopkern._runtime.library import binding


def set_batch_invariant(enabled: bool = True) -> None:
    """Makes a sequence's results the same bits in any batch, for the whole process.

    It holds for the forward passes of attention, the delta rule and the linear layers. Set it
    before capturing a CUDA graph, which keeps the kernels that it captured.
    """
    if not isinstance(enabled, bool):
        raise TypeError(f"enabled must be a bool, got {enabled!r}")
    binding.set_batch_invariant(enabled)


def is_batch_invariant() -> bool:
    """Whether `set_batch_invariant` is on."""
    return bool(binding.is_batch_invariant())
