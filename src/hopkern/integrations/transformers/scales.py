"""Keeps those scales of an FP8 checkpoint that transformers loses as it loads them.

It drops them if it dequantizes, as on a CPU, and rounds compressed-tensors' to the model's dtype.
`patch` and `quantize` need them. transformers has no hook that sees both the files and the model.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.core_model_loading import WeightRenaming
from transformers.modeling_utils import PreTrainedModel, load_state_dict
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

from hopkern.integrations._watcher import after_import
from hopkern.integrations.transformers.loading import FineGrainedFP8Config, by_module
from hopkern.nn._fp8_formats import FLOATS
from hopkern.nn._fp8_linear import INPUT_SCALE_KEYS, WEIGHT_SCALE_KEYS
from hopkern.ops.linear.reference import FP8


def register() -> None:
    models: Any = PreTrainedModel
    quantizers: Any = FineGrainedFP8HfQuantizer
    stock_load, stock_validate = models._load_pretrained_model, quantizers.validate_environment

    @functools.wraps(stock_validate)
    def validate(self: Any, *args: Any, **kwargs: Any) -> Any:
        self.was_asked = self.quantization_config.dequantize  # Without a GPU, it is set next.
        return stock_validate(self, *args, **kwargs)

    @functools.wraps(stock_load)
    def load(model: Any, *args: Any, **kwargs: Any) -> Any:
        result = stock_load(model, *args, **kwargs)
        if getattr(model, "_hf_peft_config_loaded", False):  # These files are an adapter's.
            return result
        given = dict(zip(("state_dict", "checkpoint_files", "load_config"), args, strict=False))
        _keep_scales(model, **(given | kwargs))
        _mark_missing_scales(model, result[0].missing_keys)
        return result

    quantizers.validate_environment, models._load_pretrained_model = validate, staticmethod(load)
    after_import("transformers.integrations.finegrained_fp8", _allow_partial_blocks)


def _keep_scales(model: Any, checkpoint_files: Any, load_config: Any, **others: Any) -> None:
    quantizer = load_config.hf_quantizer
    config: Any = getattr(quantizer, "quantization_config", None)
    if config is None or isinstance(config, FineGrainedFP8Config):
        return
    dequantizes = config.quant_method in ("fp8", "mxfp8") and config.dequantize
    if not dequantizes and config.quant_method != "compressed-tensors":
        return
    groups = getattr(getattr(config, "quantization_config", None), "config_groups", {}).values()
    renamings = [x for x in load_config.weight_mapping or () if isinstance(x, WeightRenaming)]
    tensors: dict[str, Tensor] = {}
    for file in checkpoint_files or ():
        tensors |= load_state_dict(file)  # mapped, not read
    for name, saved in by_module(model, tensors, renamings).items():
        layer, scale = model.get_submodule(name), _copy(saved, WEIGHT_SCALE_KEYS)
        is_fp8 = "weight" in saved and saved["weight"].dtype == FP8 and scale is not None
        if is_fp8 and type(layer) is nn.Linear:
            # Plain values, so that the model's pickle loads without hopkern.
            vars(layer)["saved_scales"] = {
                "weight_scale": scale,
                "input_scale": _copy(saved, INPUT_SCALE_KEYS),
                "blocks": getattr(config, "weight_block_size", None),
                "is_weight_only": any(group.input_activations is None for group in groups),
                "was_dequantized": config.dequantize,
                "was_asked": getattr(quantizer, "was_asked", config.dequantize),
            }


def _mark_missing_scales(model: nn.Module, missing_keys: set[str]) -> None:
    """transformers leaves whatever the memory held in their place."""
    for name, _, part in (key.rpartition(".") for key in missing_keys):
        if part in (*WEIGHT_SCALE_KEYS, *INPUT_SCALE_KEYS):
            vars(model.get_submodule(name))["missing_scale"] = f"{name}.{part}"


def _copy(saved: dict[str, Tensor], parts: tuple[str, ...]) -> Tensor | None:
    scale = next((saved[part] for part in parts if part in saved), None)
    if scale is not None and scale.dtype == torch.uint8:  # ue8m0, as bytes
        scale = scale.view(torch.float8_e8m0fnu)
    return None if scale is None else scale.to(torch.float32, copy=True)


def _allow_partial_blocks() -> None:
    """transformers would divide 192 rows evenly between two scales, and refuse 576 among five."""
    from transformers.integrations import finegrained_fp8

    operation: Any = getattr(finegrained_fp8, "Fp8Dequantize", None)
    if not (stock := getattr(operation, "_dequantize_one", None)):
        return

    @functools.wraps(stock)
    def dequantize(self: Any, codes: Tensor, scales: Tensor, *args: Any, **kwargs: Any) -> Any:
        block = getattr(self.hf_quantizer.quantization_config, "weight_block_size", None)
        if not block or codes.dtype not in (FP8, *FLOATS) or scales.ndim < 2:
            return stock(self, codes, scales, *args, **kwargs)
        rows, columns = codes.shape[-2:]
        below, right = scales.shape[-2] * block[0] - rows, scales.shape[-1] * block[1] - columns
        if 0 <= below < block[0] and 0 <= right < block[1] and below + right:
            codes = functional.pad(codes.float(), (0, right, 0, below))
        return stock(self, codes, scales, *args, **kwargs)[..., :rows, :columns].contiguous()

    operation._dequantize_one = dequantize
