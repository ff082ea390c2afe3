"""A linear layer that holds its weight in FP8."""

import math
import warnings
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from hopkern.nn._fp8_frozen import FrozenProduct
from hopkern.nn._fp8_traced import NO_WRITES, ExportedFP8Weight, TracedFP8Weight
from hopkern.nn._fp8_weight import FP8Weight, dequantize
from hopkern.nn._in_place import change_class
from hopkern.nn._reparametrized import current_tensors
from hopkern.ops.linear import fp8_linear
from hopkern.ops.linear.reference import FP8, count_blocks, quantize_weight, weight_scheme

SCHEMES = ("tensor", "channel", "block")
# The names that checkpoints use for each scale, with ours first.
WEIGHT_SCALE_KEYS = ("weight_scale", "weight_scale_inv")
INPUT_SCALE_KEYS = ("input_scale", "activation_scale")


def check_scheme(scheme: str) -> None:
    if scheme not in SCHEMES:
        raise ValueError(f"scheme must be one of {SCHEMES}, got {scheme!r}")


def become_fp8(
    layer: nn.Linear, codes: Tensor, scale: Tensor, input_scale: Tensor | None, dtype: torch.dtype
) -> None:
    """Makes `layer` itself an `FP8Linear` of these tensors, whose `weight` reads as `dtype`."""
    del layer.weight
    change_class(layer, FP8Linear)
    FP8Linear._hold(layer, codes, scale, input_scale, dtype)  # type: ignore[arg-type]
    layer.requires_grad_(False)


def dequantize_entry(layer: "FP8Linear", name: str, state: dict[str, Any]) -> None:
    """Makes the layer's part of a state dict that of an `nn.Linear`."""
    for key in ("input_scale", *WEIGHT_SCALE_KEYS):
        state.pop(f"{name}.{key}", None)
    if f"{name}.weight" in state:
        state[f"{name}.weight"] = layer.dequantize()


class FP8Linear(nn.Linear):
    """`nn.Linear` for inference, with FP8 weights and activations.

    A new layer holds no values yet: load a checkpoint into it, or use `from_linear`. It takes its
    scale scheme from the checkpoint. `dtype` is that of the bias, and of `weight`, which reads as
    the dequantized matrix. The FP8 values are `weight_codes`, and "weight" in the state dict.
    """

    weight_codes: Tensor
    weight_scale: Tensor | None
    weight_scale_inv: Tensor | None  # block scales, which are multipliers despite their name
    input_scale: Tensor | None
    # One unsaved element with `weight`'s dtype and device, for `next(model.parameters())` too.
    weight_like: nn.Parameter
    # The layer was in FP8 as it was loaded. It stays marked if it becomes an `nn.Linear`.
    from_checkpoint = False

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        nn.Module.__init__(self)
        self.register_parameter("bias", None)
        if bias:
            values = torch.zeros(out_features, device=device, dtype=dtype)
            self.bias = nn.Parameter(values, requires_grad=False)
        codes = torch.empty(out_features, in_features, dtype=FP8, device=device)
        # NaN, so that a layer that was never loaded cannot give a plausible result.
        self._hold(codes, codes.new_full((), math.nan, dtype=torch.float32), None, dtype)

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
        weight, bias = current_tensors(linear)
        stored = FP8 if isinstance(linear, FP8Linear) else weight.dtype
        if not stored.is_floating_point or stored.itemsize == 1:
            raise TypeError(f"linear's weight must not be quantized, got {stored}")
        check_scheme(scheme)
        if input_scale is not None:
            given = torch.as_tensor(input_scale, dtype=torch.float32, device="cpu").detach()
            if given.numel() != 1 or not 0 < given.item() < math.inf:
                raise ValueError(f"input_scale must be one positive number, got {input_scale}")
            input_scale = given.reshape(()).to(weight.device, copy=True)

        layer = cls(linear.in_features, linear.out_features, bias=False, device="meta")
        layer._hold(*quantize_weight(weight.detach(), scheme), input_scale, weight.dtype)
        if bias is not None:
            layer.bias = nn.Parameter(bias.detach().clone(), requires_grad=False)
        return layer.train(linear.training)

    def forward(self, input: Tensor) -> Tensor:
        if input.dtype == FP8:
            raise TypeError(
                f"input must be bfloat16, float16 or float32, got {FP8}. "
                "If the model casts it to FP8 itself, leave this layer unquantized"
            )
        held: Any = self._buffers  # Each read as an attribute would take a microsecond.
        codes, scale, input_scale = held["weight_codes"], self._scale(), held["input_scale"]
        may_train = self.from_checkpoint or self.training
        if may_train and torch.is_grad_enabled() and self._is_trained_through(input):
            return FrozenProduct.apply(input, codes, scale, input_scale, self.bias)  # type: ignore
        return fp8_linear(input, codes, scale, input_scale=input_scale, bias=self.bias)

    def _is_trained_through(self, input: Tensor) -> bool:
        wanted = input.requires_grad or (self.bias is not None and self.bias.requires_grad)
        return wanted and not self.weight_like.requires_grad

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        if not torch.compiler.is_compiling():
            return FP8Weight(self, self.weight_like)
        if not torch.compiler.is_dynamo_compiling():
            with torch.inference_mode(False):  # So that it counts writes.
                return ExportedFP8Weight(self.dequantize())
        return TracedFP8Weight(self.weight_codes, self._scale(), self.weight_like.dtype)

    def _scale(self) -> Tensor:
        """`weight_scale` or `weight_scale_inv`, whichever the layer has."""
        held: Any = self._buffers
        scale: Tensor | None = held["weight_scale"]
        return held["weight_scale_inv"] if scale is None else scale

    def dequantize(self) -> Tensor:
        """A new `[N, K]` tensor of the codes times their scales."""
        return dequantize(self.weight_codes, self._scale(), self.weight_like.dtype)

    def _become_linear(self) -> None:
        """Makes this layer an `nn.Linear` of its dequantized weight, which can then be changed."""
        warnings.warn(
            "an FP8 layer is an nn.Linear again, so that its weight can be changed. "
            "Call hopkern.quantize after such changes",
            stacklevel=1,
        )
        with torch.inference_mode(False):
            weight = nn.Parameter(self.dequantize(), self.weight_like.requires_grad)
        self.weight_like.successor = weight  # type: ignore[attr-defined]
        for name in ("weight_codes", "weight_like", "input_scale", *WEIGHT_SCALE_KEYS):
            delattr(self, name)
        change_class(self, nn.Linear)
        self.register_parameter("weight", weight)

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "weight":
            super().__setattr__(name, value)
        elif torch.compiler.is_exporting():
            raise RuntimeError(NO_WRITES)
        elif isinstance(value, nn.Parameter) and value.dtype != FP8:
            self._become_linear()
            self.register_parameter(name, value)
        else:
            raise TypeError(
                "weight must be an unquantized nn.Parameter. FP8 values are weight_codes"
            )

    def extra_repr(self) -> str:
        return (
            f"{super().extra_repr()}, scheme={self._scheme(self._scale())}, "
            f"input_scale={'dynamic' if self.input_scale is None else 'static'}"
        )

    def _hold(
        self, codes: Tensor, scale: Tensor, input_scale: Tensor | None, dtype: torch.dtype | None
    ) -> None:
        self.out_features, self.in_features = codes.shape
        self.register_buffer("weight_codes", codes)
        self._set_scales(scale, input_scale)
        like = torch.zeros(1, dtype=dtype, device=codes.device)
        self.weight_like = nn.Parameter(like, requires_grad=False)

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

    def __getstate__(self) -> dict[str, Any]:
        # Plain pickle cannot read FP8 tensors back.
        codes = self.weight_codes.view(torch.uint8)
        state = super().__getstate__()  # type: ignore[no-untyped-call]
        return {**state, "_buffers": {**self._buffers, "weight_codes": codes}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        codes = self._buffers.pop("weight", None)
        if codes is None:
            self.weight_codes = self.weight_codes.view(FP8)
        else:  # as version 0.1.0 stored it
            self._hold(codes, self._scale(), self.input_scale, getattr(self.bias, "dtype", None))

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + "weight"] = destination.pop(prefix + "weight_codes")
        del destination[prefix + "weight_like"]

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
        if any(prefix + key in state_dict for key in ("weight", *WEIGHT_SCALE_KEYS)):
            try:
                self._adopt_layout(state_dict, prefix)
            except ValueError as error:
                error_msgs.append(str(error))
                return
        missing: list[str] = []
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing, unexpected_keys, error_msgs
        )
        missing_keys += [k.removesuffix("_codes") for k in missing if k != prefix + "weight_like"]
        if self.weight_like.device != self.weight_codes.device:  # after `assign=True`
            self._hold(self.weight_codes, self._scale(), self.input_scale, self.weight_like.dtype)

    def _adopt_layout(self, state_dict: dict[str, Any], prefix: str) -> None:
        """Shapes the scales as the checkpoint has them, and renames its keys to ours.

        `state_dict` is `load_state_dict`'s own copy. Nothing changes unless every check passes.
        """
        weight = state_dict.get(prefix + "weight")
        if weight is None or weight.dtype != FP8 or weight.shape != self.weight_codes.shape:
            wanted = _describe(self.weight_codes)
            raise ValueError(f'"{prefix}weight" must be {wanted}, got {_describe(weight)}')
        key, weight_scale = _find_scale(state_dict, prefix, WEIGHT_SCALE_KEYS)
        if weight_scale is None:
            raise ValueError(f'"{key}" (or "{key}_inv") is missing from the checkpoint')
        scheme = self._scheme(weight_scale)
        if scheme is None:
            raise ValueError(
                f'"{key}" must have one element, shape [{self.out_features}, 1] or shape '
                f"[{count_blocks(self.out_features)}, {count_blocks(self.in_features)}], "
                f"got {_describe(weight_scale)}"
            )
        input_key, input_scale = _find_scale(state_dict, prefix, INPUT_SCALE_KEYS)
        if input_scale is None and self.input_scale is not None:
            raise ValueError(f'"{input_key}" is missing, and this layer has a static input scale')
        if input_scale is not None and input_scale.numel() != 1:
            raise ValueError(f'"{input_key}" must have one element, got {_describe(input_scale)}')

        del state_dict[key]
        state_dict[prefix + "weight_codes"] = state_dict.pop(prefix + "weight")
        state_dict[prefix + WEIGHT_SCALE_KEYS[scheme == "block"]] = weight_scale
        if input_scale is not None:
            del state_dict[input_key]
            state_dict[prefix + "input_scale"] = input_scale
            input_scale = self._storage_for(input_scale, self.input_scale)
        self._set_scales(self._storage_for(weight_scale, self._scale()), input_scale)

    def _storage_for(self, scale: Tensor, current: Tensor | None) -> Tensor:
        """Keeps the buffer where it fits, since a captured graph holds its address."""
        if current is not None and current.shape == scale.shape:
            return current
        return self.weight_codes.new_empty(scale.shape, dtype=torch.float32)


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
