"""A linear layer that holds its weight in FP8."""

import math
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from hopkern.ops.fp8_linear import fp8_linear
from hopkern.reference.fp8_linear import FP8, count_blocks, quantize_weight, weight_scheme

SCHEMES = ("tensor", "channel", "block")
# The names that checkpoints use for each scale, with ours first.
_WEIGHT_SCALE_KEYS = ("weight_scale", "weight_scale_inv")
_INPUT_SCALE_KEYS = ("input_scale", "activation_scale")


def check_scheme(scheme: str) -> None:
    if scheme not in SCHEMES:
        raise ValueError(f"scheme must be one of {SCHEMES}, got {scheme!r}")


class FP8Linear(nn.Module):
    """`nn.Linear` for inference, with FP8 weights and activations.

    A new layer holds no values yet: load a checkpoint into it, or use `from_linear`. It takes its
    scale scheme from the checkpoint. `dtype` is the bias's.
    """

    weight: Tensor
    weight_scale: Tensor | None
    weight_scale_inv: Tensor | None  # block scales, which are multipliers despite their name
    input_scale: Tensor | None
    bias: nn.Parameter | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.in_features = in_features
        self.out_features = out_features
        weight = torch.empty(out_features, in_features, dtype=FP8, device=device)
        self.register_buffer("weight", weight)
        # NaN, so that a layer that was never loaded cannot give a plausible result.
        self._set_scales(weight.new_full((), math.nan, dtype=torch.float32), None)
        self.register_parameter("bias", None)
        if bias:
            values = torch.zeros(out_features, device=device, dtype=dtype)
            self.bias = nn.Parameter(values, requires_grad=False)

    @classmethod
    def from_linear(
        cls,
        linear: nn.Linear,
        *,
        scheme: str = "channel",
        input_scale: Tensor | float | None = None,
    ) -> Self:
        """Quantizes `linear`'s weight per "tensor", per "channel" or in 128x128 "block"s.

        `input_scale` is one number for all input. Without it, each call finds its input's scales.
        """
        if not isinstance(linear, nn.Linear):
            raise TypeError(f"linear must be an nn.Linear, got {type(linear).__name__}")
        if not linear.weight.is_floating_point() or linear.weight.element_size() == 1:
            raise TypeError(f"linear's weight must not be quantized, got {linear.weight.dtype}")
        check_scheme(scheme)
        device = linear.weight.device
        if input_scale is not None:
            given = torch.as_tensor(input_scale, dtype=torch.float32, device="cpu").detach()
            if given.numel() != 1 or not 0 < given.item() < math.inf:
                raise ValueError(f"input_scale must be one positive number, got {input_scale}")
            input_scale = given.reshape(()).to(device, copy=True)

        layer = cls(linear.in_features, linear.out_features, bias=False, device="meta")
        layer.weight, weight_scale = quantize_weight(linear.weight.detach(), scheme)
        layer._set_scales(weight_scale, input_scale)
        if linear.bias is not None:
            layer.bias = nn.Parameter(linear.bias.detach().clone(), requires_grad=False)
        return layer.train(linear.training)

    def forward(self, input: Tensor) -> Tensor:
        if input.dtype == FP8:
            raise TypeError(
                f"input must be bfloat16, float16 or float32, got {FP8}. "
                "If the model casts it to the weight's dtype, leave this layer unquantized"
            )
        return fp8_linear(
            input, self.weight, self._weight_scale(), input_scale=self.input_scale, bias=self.bias
        )

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, scheme={self._scheme(self._weight_scale())}, "
            f"input_scale={'dynamic' if self.input_scale is None else 'static'}"
        )

    def _weight_scale(self) -> Tensor:
        scale = self.weight_scale
        return self.get_buffer("weight_scale_inv") if scale is None else scale

    def _scheme(self, weight_scale: Tensor) -> str | None:
        return weight_scheme(self.out_features, self.in_features, weight_scale.shape)

    def _set_scales(self, weight_scale: Tensor, input_scale: Tensor | None) -> None:
        in_blocks = self._scheme(weight_scale) == "block"
        self.register_buffer("weight_scale", None if in_blocks else weight_scale)
        self.register_buffer("weight_scale_inv", weight_scale if in_blocks else None)
        self.register_buffer("input_scale", input_scale)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Lets `to`, `half` and their kin move the weight and scales, but not convert them."""
        fixed = {id(buffer) for buffer in self.buffers(recurse=False)}

        def keeping_dtypes(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            converted = id(tensor) in fixed and result.dtype != tensor.dtype
            return tensor.to(result.device) if converted else result

        super()._apply(keeping_dtypes, recurse)  # type: ignore[no-untyped-call]
        return self

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        if any(prefix + key in state_dict for key in ("weight", *_WEIGHT_SCALE_KEYS)):
            try:
                self._adopt_layout(state_dict, prefix)
            except ValueError as error:
                error_msgs.append(str(error))
                return
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )

    def _adopt_layout(self, state_dict: dict[str, Any], prefix: str) -> None:
        """Shapes the scales as the checkpoint has them, and renames its keys to ours.

        `state_dict` is `load_state_dict`'s own copy. Nothing changes unless every check passes.
        """
        weight = state_dict.get(prefix + "weight")
        if weight is None or weight.dtype != FP8 or weight.shape != self.weight.shape:
            raise ValueError(
                f'"{prefix}weight" must be {_describe(self.weight)}, got {_describe(weight)}'
            )
        key, weight_scale = _find_scale(state_dict, prefix, _WEIGHT_SCALE_KEYS)
        if weight_scale is None:
            raise ValueError(f'"{key}" (or "{key}_inv") is missing from the checkpoint')
        scheme = self._scheme(weight_scale)
        if scheme is None:
            raise ValueError(
                f'"{key}" must have one element, shape [{self.out_features}, 1] or shape '
                f"[{count_blocks(self.out_features)}, {count_blocks(self.in_features)}], "
                f"got {_describe(weight_scale)}"
            )
        input_key, input_scale = _find_scale(state_dict, prefix, _INPUT_SCALE_KEYS)
        if input_scale is None and self.input_scale is not None:
            raise ValueError(f'"{input_key}" is missing, and this layer has a static input scale')
        if input_scale is not None and input_scale.numel() != 1:
            raise ValueError(f'"{input_key}" must have one element, got {_describe(input_scale)}')

        del state_dict[key]
        state_dict[prefix + _WEIGHT_SCALE_KEYS[scheme == "block"]] = weight_scale
        if input_scale is not None:
            del state_dict[input_key]
            state_dict[prefix + "input_scale"] = input_scale
            input_scale = self._storage_for(input_scale, self.input_scale)
        self._set_scales(self._storage_for(weight_scale, self._weight_scale()), input_scale)

    def _storage_for(self, scale: Tensor, current: Tensor | None) -> Tensor:
        """Keeps the buffer where it fits, since a captured graph holds its address."""
        if current is not None and current.shape == scale.shape:
            return current
        return self.weight.new_empty(scale.shape, dtype=torch.float32)


def _describe(tensor: Tensor | None) -> str:
    return "none" if tensor is None else f"{tensor.dtype} of shape {list(tensor.shape)}"


def _find_scale(
    state_dict: dict[str, Any], prefix: str, names: tuple[str, ...]
) -> tuple[str, Tensor | None]:
    keys = [prefix + name for name in names if prefix + name in state_dict]
    if not keys:
        return prefix + names[0], None
    if len(keys) > 1:
        raise ValueError(f'"{keys[0]}" and "{keys[1]}" name the same scale: keep one')
    scale = state_dict[keys[0]]
    if not scale.is_floating_point():
        raise ValueError(f'"{keys[0]}" must be floating point, got {_describe(scale)}')
    return keys[0], scale.float()
