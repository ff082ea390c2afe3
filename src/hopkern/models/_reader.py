"""Reads modules into the records of `blocks.weights`, through PEFT's and quantizers' layers.

It runs for each layer at each call, so it reads `_modules` and `_parameters` directly: as
attributes they would add milliseconds to a step.
"""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import _has_any_global_hook

from hopkern.blocks.weights import Adapter, Linear, NewRows
from hopkern.models._fusable import FUSED_DTYPES, UnfusableError, require, require_plain
from hopkern.nn._fp8_linear import FP8Linear
from hopkern.ops.pack import FourBits, Weight

_LORA = ("peft.tuners.lora.layer.Linear", "peft.tuners.lora.bnb.Linear4bit")
_DORA = "peft.tuners.lora.variants.DoraLinearVariant"
_SAVED = "peft.utils.other.ModulesToSaveWrapper"
_NEW_TOKENS = "peft.utils.other.TrainableTokensWrapper"
_FOUR_BITS = "bitsandbytes.nn.modules.Linear4bit"


def _name(thing: object) -> str:
    """Of its class. Naming one, unlike importing it, needs no library and loads none."""
    kind: Any = type(thing)
    return _class_name(kind)


@lru_cache(64)
def _class_name(kind: Any) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


class Reader:
    """Reads for one call on activations like `x`, and lists in `reads` what it has handed out.

    With `is_preview`, reads for a call to come, when the weights are gathered and on the device.
    """

    def __init__(self, x: Tensor, *, is_preview: bool = False) -> None:
        kind, self.device, self.is_preview = x.device.type, x.device, is_preview
        require(kind in ("cuda", "cpu"), "the model is on neither a GPU nor the CPU")
        self.is_autocast = torch.is_autocast_enabled(kind)
        #: That of the products. x may also be fp32, under autocast.
        self.dtype = torch.get_autocast_dtype(kind) if self.is_autocast else x.dtype
        self.reads: list[Tensor] = []
        self.has_fp8 = False
        #: Whether it has read what the references take far longer over than the modules do.
        self.needs_kernels = False
        if self.dtype not in FUSED_DTYPES.get():
            raise UnfusableError("the model is not bf16 or fp16, and autocast is off")
        require(x.dtype in (self.dtype, torch.float32), "autocast's dtype is not the model's")
        require(not _has_any_global_hook(), "a global module hook is registered")

    def parameter(self, module: nn.Module, name: str, *, may_be_fp32: bool = True) -> Tensor:
        """One that is neither sharded nor quantized, and that a kernel can read.

        Pass `may_be_fp32=False` where the stock code needs autocast for that.
        """
        value: Any = module._parameters.get(name)
        if type(value) is not nn.Parameter or value.device != self.device:
            is_to_come = self.is_preview and type(value).__name__ in ("Parameter", "DTensor")
            require(is_to_come, "has a weight that is quantized, sharded or elsewhere", module)
        if value.dtype is not self.dtype:
            fits = value.dtype is torch.float32 and (may_be_fp32 or self.is_autocast)
            require(fits, "has another dtype than its input", module)
        self.reads.append(value)
        return value  # type: ignore[no-any-return]

    def in_use(self, module: Any) -> Any:
        """`module`, or the copy of it that PEFT's `modules_to_save` would call."""
        if "modules_to_save" not in module._modules or _name(module) != _SAVED:
            return module
        require_plain(module, type(module))
        names, copies = module.active_adapters, module.modules_to_save
        is_off = module.disable_adapters or not names or any(x not in copies for x in names)
        return module.original_module if is_off else copies[names[0]]

    def linear(self, module: Any) -> Linear:
        if type(module) is nn.Linear:
            require_plain(module, nn.Linear)
            return self.own_weights(module)
        name = _name(module)
        if name in _LORA:
            require_plain(module, type(module))
            return self._adapted(module)
        if name == _SAVED:
            return self.linear(self.in_use(module))
        is_known = name in (_NEW_TOKENS, _FOUR_BITS) or type(module) is FP8Linear
        require_plain(module, type(module) if is_known else nn.Linear)
        if name == _NEW_TOKENS:
            return self._with_new_tokens(module.token_adapter)
        return self._four_bits(module) if name == _FOUR_BITS else self._fp8(module)

    def own_weights(self, module: nn.Module) -> Linear:
        """Those of an `nn.Linear`, whatever its class and hooks."""
        weight = self.parameter(module, "weight", may_be_fp32=False)
        if len(shape := weight.shape) != 2:
            raise UnfusableError("has a weight that is sharded", module)  # by DeepSpeed
        if shape[1] % 8:
            raise UnfusableError("has a width that is no multiple of 8", module)
        return Linear(Weight(weight), self._bias(module, may_be_fp32=False))

    def _bias(self, module: nn.Module, *, may_be_fp32: bool = True) -> Tensor | None:
        if module._parameters.get("bias") is None:
            return None
        return self.parameter(module, "bias", may_be_fp32=may_be_fp32)

    def _quantized(self, module: Any, weight: Weight) -> Linear:
        values, scale, _ = weight
        is_here = type(values) is Tensor and (self.is_preview or values.device == self.device)
        require(is_here and scale is not None, "has a weight that is sharded or elsewhere", module)
        require(module.in_features % 8 == 0, "has a width that is no multiple of 8", module)
        self.reads += weight[:2]  # type: ignore[arg-type]
        return Linear(weight, self._bias(module))

    def _fp8(self, module: FP8Linear) -> Linear:
        require(not module.weight_like.requires_grad, "is in FP8, and is to be trained", module)
        self.has_fp8 = True
        found = self._quantized(module, Weight(module.weight_codes, module._scale()))
        return found._replace(input_scale=module.input_scale)

    def _four_bits(self, module: Any) -> Linear:
        stored, shape = module._parameters["weight"], (module.out_features, module.in_features)
        state = getattr(stored, "quant_state", None)
        require(state is not None, "is not quantized yet, or is sharded", module)
        assert state is not None
        is_repacked = getattr(state, "packing_format_for_cpu", False)
        require(not is_repacked, "has been repacked for inference on a CPU", module)
        self.needs_kernels = True
        codes = stored.data.view(torch.uint8)
        require(2 * codes.numel() == shape[0] * shape[1], "has a weight that is sharded", module)
        form = FourBits(state.code.to(codes.device, torch.float32), state.blocksize)
        if state.nested:
            inner, offset = state.state2, state.offset.to(codes.device, torch.float32)
            form = FourBits(*form[:2], inner.code, inner.absmax, inner.blocksize, offset)
        return self._quantized(module, Weight(codes.view(shape[0], -1), state.absmax, form))

    def _adapted(self, module: Any) -> Linear:
        parts = module._modules
        base = self.linear(parts["base_layer"])
        if module.merged or module.disable_adapters:
            require(not module.merged or not module.disable_adapters, "is to be unmerged", module)
            return base
        adapters: tuple[Adapter, ...] = ()
        for name in module.active_adapters:
            if name in parts["lora_A"]._modules:
                adapters += (self._adapter(module, parts, name),)
        if module.lora_variant and any(x.magnitude is not None for x in adapters):
            is_alone = len(adapters) == 1 and not base.weight.values.requires_grad
            require(is_alone, "has DoRA beside another adapter or a trained weight", module)
        if base.adapters or base.new_rows is not None:
            raise UnfusableError("has adapters within adapters", module)
        return Linear(base.weight, base.bias, adapters, None, base.input_scale)

    def _adapter(self, module: Any, parts: dict[str, Any], name: str) -> Adapter:
        a, b = parts["lora_A"]._modules[name], parts["lora_B"]._modules[name]
        dropout, scale = parts["lora_dropout"]._modules[name], module.scaling[name]
        has_dropout = type(dropout) is nn.Dropout
        require_plain(dropout, nn.Dropout if has_dropout else nn.Identity)
        require_plain(a, nn.Linear)
        require_plain(b, nn.Linear)
        if a._parameters["bias"] is not None:
            raise UnfusableError("has a bias", a)
        if type(scale) is not float:
            require(not isinstance(scale, Tensor), "has a tensor for its LoRA scale", module)
        probability, magnitude = dropout.p if has_dropout and dropout.training else 0.0, None
        if (variant := module.lora_variant.get(name)) is not None:
            require(_name(variant) == _DORA, "has a variant of LoRA other than DoRA", module)
            require(b._parameters["bias"] is None, "has a bias beside DoRA", b)
            holder = parts["lora_magnitude_vector"]._modules[name]
            require_plain(holder, type(holder))
            magnitude, probability = self.parameter(holder, "weight"), probability * module.training
        if probability > 0:
            self.needs_kernels = True
        down, up = self.parameter(a, "weight"), self.parameter(b, "weight")
        return Adapter(down, up, float(scale), probability, self._bias(b), magnitude)

    def _with_new_tokens(self, layer: Any) -> Linear:
        require_plain(layer, type(layer))
        base, deltas = self.linear(layer.base_layer), layer.trainable_tokens_delta
        names = [name for name in layer.active_adapters if name in deltas]
        if layer.merged or layer.disable_adapters or not names:
            require(not layer.merged or not layer.disable_adapters, "is to be unmerged", layer)
            return base
        require(len(names) == 1 and not base.adapters, "has new tokens beside an adapter", layer)
        indices = torch.tensor(layer.token_indices[names[0]], device=self.device)
        return base._replace(new_rows=NewRows(indices, self.parameter(deltas, names[0])))
