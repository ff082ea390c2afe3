"""`from_pretrained` for the checkpoints that `saving` writes. Other "fp8" ones stay transformers'.

The tensors in the files say which modules were converted, so a checkpoint also loads into another
class of its family, or into one of its parts.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn
from transformers.core_model_loading import WeightRenaming
from transformers.modeling_utils import load_state_dict
from transformers.quantizers import auto
from transformers.quantizers.base import HfQuantizer
from transformers.utils import quantization_config

from hopkern.integrations.transformers import description
from hopkern.integrations.transformers.experts import with_scales
from hopkern.integrations.transformers.saving import convert_key
from hopkern.nn import Derf, DyT, FP8Linear
from hopkern.nn._convert_norms import become, find_form
from hopkern.nn._fp8_linear import INPUT_SCALE_KEYS, WEIGHT_SCALE_KEYS, become_fp8
from hopkern.nn._in_place import disable_fast_paths
from hopkern.nn._restore import ADDED
from hopkern.ops.linear.reference import FP8, weight_scheme

_StockConfig: Any = auto.AUTO_QUANTIZATION_CONFIG_MAPPING["fp8"]


def register() -> None:
    auto.AUTO_QUANTIZATION_CONFIG_MAPPING["fp8"] = FineGrainedFP8Config
    auto.AUTO_QUANTIZER_MAPPING["hopkern"] = Loader


class FineGrainedFP8Config(quantization_config.FineGrainedFP8Config):
    """Has the name of transformers' class, so that one with `dequantize=True` may be passed."""

    def __init__(self, saved: dict[str, Any]) -> None:
        self.saved, self.dequantize = saved, False

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        if "hopkern" not in config_dict:
            return _StockConfig.from_dict(config_dict, *args, **kwargs)
        if config_dict["hopkern"]["format"] > description.FORMAT:
            raise ValueError("this checkpoint was saved by a newer hopkern: upgrade to load it")
        return cls(config_dict)

    @classmethod
    def from_tensors(cls) -> "FineGrainedFP8Config":
        """For a checkpoint of which only the tensors tell what was converted."""
        mark: dict[str, Any] = {"format": 0, "model": None, "modules": {}}
        scheme = description.NEEDS_HOPKERN
        return cls({"quant_method": "fp8", "activation_scheme": scheme, "hopkern": mark})

    def get_loading_attributes(self) -> dict[str, Any]:
        """transformers prefers a checkpoint's own "fp8" config, and sets these on it."""
        return {"quant_method": "hopkern", "saved": self.saved}

    @property
    def quant_method(self) -> Any:  # type: ignore[override]
        if not self.dequantize:
            return "hopkern"
        if self.saved["activation_scheme"] == description.NEEDS_HOPKERN:
            raise ValueError("transformers cannot dequantize this checkpoint: load it as it is")
        vars(self).update(vars(_StockConfig.from_dict(dict(self.saved))))
        return "fp8"

    def to_dict(self) -> dict[str, Any]:
        return dict(self.saved)


class Loader(HfQuantizer):
    """Makes room for the saved tensors, and leaves a model that knows of no quantizer."""

    quantization_config: Any

    def __init__(self, quantization_config: Any, **kwargs: Any) -> None:
        # So each tensor gets the dtype of its place in the model, as in a plain load.
        super().__init__(quantization_config, pre_quantized=False)
        self.dtypes: dict[nn.Linear, torch.dtype] = {}
        self.has_dequantized = False

    def preprocess_model(self, model: Any, dtype: Any = None, **kwargs: Any) -> None:
        if not kwargs["checkpoint_files"]:
            raise ValueError("a model that hopkern saved must be loaded from its files")
        self.model, self.files = model, kwargs["checkpoint_files"]

    def update_weight_conversions(self, weight_conversions: list[Any], *args: Any) -> list[Any]:
        """The first moment at which we can tell each saved key's place in the model."""
        model = self.model
        tensors: dict[str, Tensor] = {}
        for file in self.files:
            tensors |= load_state_dict(file, map_location="meta")
        codes = [key for key, tensor in tensors.items() if tensor.dtype == FP8]
        joined = [key for key in codes if convert_key(key, weight_conversions)[1]]
        if joined and self.quantization_config.saved["hopkern"]["format"] == 0:
            if not all("experts" in key and f"{key}_scale" in tensors for key in joined):
                raise ValueError(
                    f"cannot load {joined[0]}: transformers would join or split its FP8 values "
                    "apart from their scales. Quantize the original model, and save it again"
                )
            weight_conversions = [with_scales(each) for each in weight_conversions]
            tensors = {
                key: x
                for key, x in tensors.items()
                if "experts" not in key or not convert_key(key, weight_conversions)[1]
            }
            self.has_dequantized = True
        elif joined:
            # Codes that a converter would take are saved only with the model's own layout.
            weight_conversions = [x for x in weight_conversions if isinstance(x, WeightRenaming)]
        for name, saved in by_module(model, tensors, weight_conversions).items():
            module = model.get_submodule(name)
            _check_dtypes(name, saved)
            if "weight" in saved and saved["weight"].dtype == FP8:
                self._expect_fp8(name, module, saved)
            elif "alpha" in saved and not hasattr(module, "alpha"):
                _expect_dyt(model, name, module, saved)
        self.shapes = {key: tensor.shape for key, tensor in model.state_dict().items()}
        return weight_conversions

    def _expect_fp8(self, name: str, layer: nn.Module, saved: dict[str, Tensor]) -> None:
        if layer in self.dtypes:
            return
        scale = next((saved[part] for part in WEIGHT_SCALE_KEYS if part in saved), None)
        if not isinstance(layer, nn.Linear) or scale is None:
            raise ValueError(f"cannot load {name}: an FP8 weight needs an nn.Linear and a scale")
        if weight_scheme(*saved["weight"].shape, scale.shape) is None:  # type: ignore[call-arg]
            raise ValueError(f"cannot load {name}: its scales of {list(scale.shape)} do not fit it")
        if isinstance(layer, FP8Linear):
            layer._become_linear()
        self.dtypes[layer] = layer.weight.dtype
        layer.weight = nn.Parameter(torch.empty_like(layer.weight, dtype=FP8))
        for part in saved.keys() & {*WEIGHT_SCALE_KEYS, *INPUT_SCALE_KEYS}:
            layer.register_buffer(part, saved[part].float())
        self.model.all_tied_weights_keys.pop(f"{name}.weight", None)

    def postprocess_model(self, model: Any, **kwargs: Any) -> Any:
        # Beside a quantizer, transformers 5.17 takes a tensor of any shape.
        for key, tensor in model.state_dict().items():
            if tensor.shape != self.shapes.get(key, tensor.shape):
                shapes = f"{list(tensor.shape)}, where the model has {list(self.shapes[key])}"
                raise ValueError(f"cannot load {key}: it is {shapes}. Resize it after loading")
        for layer, dtype in self.dtypes.items():
            _finish_fp8(layer, dtype)
        for norm in model.modules():
            if isinstance(norm, DyT | Derf) and "weight" in norm._buffers:
                nn.init.ones_(norm.weight)
        disable_fast_paths(model)

        saved = self.quantization_config.saved
        wanted, found = saved["hopkern"]["modules"], description.count_converted(model)
        if saved["hopkern"]["model"] == type(model).__name__ and found != wanted:
            raise ValueError(f"the checkpoint's model had {wanted}, but loading gave {found}")
        del model.config.quantization_config
        description.describe(model, saved if found else None)
        del model.hf_quantizer
        if self.has_dequantized:  # Saving would try to reverse that.
            del model._weight_conversions
        return model

    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return False


def by_module(
    model: Any, tensors: dict[str, Tensor], conversions: list[Any]
) -> dict[str, dict[str, Tensor]]:
    """The saved tensors, under the names that they have in `model`."""
    names = [name for name, _ in model.named_modules(remove_duplicate=False)]
    places = dict.fromkeys([*model.state_dict(), *(f"{n}.{p}" for n in names for p in ADDED)], True)
    places |= {f"{name}.{part}": True for name in names for part in ("weight", "bias")}
    found: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in tensors.items():
        place, _ = convert_key(key, conversions, model.base_model_prefix, places)
        if place in places or key in places:
            name, _, part = (place if place in places else key).rpartition(".")
            found[name][part] = tensor
    return found


def _check_dtypes(name: str, saved: dict[str, Tensor]) -> None:
    """transformers would cast these values to the model's dtype, without their scales."""
    for part, tensor in saved.items():
        is_scaled = part == "weight" and saved.keys() & WEIGHT_SCALE_KEYS
        if tensor.dtype == FP8 and part != "weight":
            raise ValueError(f"cannot load {name}.{part}: it is FP8, and not an nn.Linear's weight")
        if is_scaled and tensor.itemsize == 1 and tensor.dtype != FP8:
            raise ValueError(f"cannot load {name}: its weight is quantized to {tensor.dtype}")


def _expect_dyt(model: Any, name: str, norm: nn.Module, saved: dict[str, Tensor]) -> None:
    form = find_form(norm)
    if form is None:
        raise ValueError(f"cannot load {name}: it was DyT or Derf, and is not a plain norm here")
    tied = model.all_tied_weights_keys
    has = {part: part in saved or f"{name}.{part}" in tied for part in ("weight", "bias")}
    dtype = next(norm.parameters(), model).dtype
    into = Derf if "shift" in saved else DyT
    new = into(form.shape, form.channels_last, bias=has["bias"], device="meta", dtype=dtype)
    if not has["weight"]:
        new.weight = nn.Buffer(new._parameters.pop("weight").data, persistent=False)  # type: ignore
    become(norm, new)


def _finish_fp8(layer: Any, dtype: torch.dtype) -> None:
    def take(parts: tuple[str, ...]) -> Any:
        return next((layer._buffers.pop(part) for part in parts if part in layer._buffers), None)

    codes, scale, input_scale = layer.weight.data, take(WEIGHT_SCALE_KEYS), take(INPUT_SCALE_KEYS)
    if codes.is_meta and getattr(getattr(layer, "_hf_hook", None), "offload", False):
        raise ValueError(
            "FP8 layers cannot be offloaded: give the model more memory, or load it with "
            "quantization_config=FineGrainedFP8Config(dequantize=True)"
        )
    # A layer that the model keeps in fp32 gets its codes widened, which is exact.
    dtype = dtype if codes.dtype == FP8 else codes.dtype
    become_fp8(layer, codes.to(FP8), scale, input_scale, dtype)
    layer.from_checkpoint = True
