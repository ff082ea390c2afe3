"""DyT and Derf as modules, with the state-dict keys of their authors' checkpoints."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from hopkern.ops.dyt import derf, dyt


def _as_shape(normalized_shape: int | Sequence[int], channels_last: bool) -> tuple[int, ...]:
    sizes = normalized_shape if isinstance(normalized_shape, Sequence) else [normalized_shape]
    if not all(hasattr(size, "__index__") for size in sizes):
        raise TypeError(f"normalized_shape must be an int or ints, got {normalized_shape!r}")
    if not sizes or min(sizes) < 0:
        raise ValueError(f"normalized_shape must hold sizes of 0 or more, got {normalized_shape!r}")
    if len(sizes) > 1 and not channels_last:
        raise ValueError(f"normalized_shape must be one size if channels come first, got {sizes!r}")
    return tuple(map(int, sizes))


def _as_number(name: str, value: float) -> float:
    if not hasattr(value, "__float__"):
        raise TypeError(f"{name} must be a number, got {value!r}")
    return float(value)


class _Squash(nn.Module):
    """weight * f(x) + bias, for an elementwise f with a learned slope `alpha`."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        channels_last: bool = True,
        alpha_init_value: float = 0.5,
        bias: bool = True,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(channels_last, bool):
            raise TypeError(f"channels_last must be a bool, got {channels_last!r}")
        self.normalized_shape = _as_shape(normalized_shape, channels_last)
        self.channels_last = channels_last
        self.alpha_init_value = _as_number("alpha_init_value", alpha_init_value)
        self.alpha = nn.Parameter(torch.empty(1, device=device, dtype=dtype))
        self.weight = nn.Parameter(self.alpha.new_empty(self.normalized_shape))
        self.bias = nn.Parameter(torch.empty_like(self.weight)) if bias else None
        _Squash.reset_parameters(self)

    def reset_parameters(self) -> None:
        nn.init.constant_(self.alpha, self.alpha_init_value)
        nn.init.ones_(self.weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def _squash(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        # Some 16-bit models, such as Mamba and T5, hand their norms an fp32 residual stream.
        is_wider = x.dtype is torch.float32 and self.weight.element_size() == 2
        if is_wider and not torch.is_autocast_enabled("cuda" if x.is_cuda else "cpu"):
            x = x.to(self.weight.dtype)
        rank = len(self.normalized_shape)
        if rank == 1:
            return self._squash(x, self.weight, self.bias)
        if x.shape[-rank:] != self.normalized_shape:
            sizes = ", ".join(map(str, self.normalized_shape))
            raise ValueError(f"x must have shape [..., {sizes}], got {list(x.shape)}")
        bias = None if self.bias is None else self.bias.flatten()
        return self._squash(x.flatten(-rank), self.weight.flatten(), bias).view(x.shape)

    def extra_repr(self) -> str:
        return (
            f"{self.normalized_shape}, channels_last={self.channels_last}, "
            f"alpha_init_value={self.alpha_init_value}, bias={self.bias is not None}"
        )


class DyT(_Squash):
    """Dynamic Tanh, weight * tanh(alpha * x) + bias, in place of a LayerNorm or an RMSNorm.

    Args:
        normalized_shape: The shape of `weight` and `bias`, and of x's last dimensions.
        channels_last: If False, x is [N, C, ...] and `normalized_shape` is C.
        alpha_init_value: What `alpha` starts at. `weight` starts at 1 and `bias` at 0.
        bias: Whether there is one.
    """

    def _squash(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return dyt(x, self.alpha, weight, bias, channels_last=self.channels_last)


class Derf(_Squash):
    """weight * erf(alpha * x + shift) + bias, with `DyT`'s arguments and a start for `shift`."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        channels_last: bool = True,
        alpha_init_value: float = 0.5,
        shift_init_value: float = 0.0,
        bias: bool = True,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(
            normalized_shape, channels_last, alpha_init_value, bias, device=device, dtype=dtype
        )
        self.shift_init_value = _as_number("shift_init_value", shift_init_value)
        self.shift = nn.Parameter(self.alpha.new_full((1,), self.shift_init_value))

    def reset_parameters(self) -> None:
        super().reset_parameters()
        nn.init.constant_(self.shift, self.shift_init_value)

    def _squash(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return derf(x, self.alpha, self.shift, weight, bias, channels_last=self.channels_last)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, shift_init_value={self.shift_init_value}"
