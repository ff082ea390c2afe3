"""`save_pretrained` for a model with FP8 layers, DyT or Derf, in transformers' "fp8" format.

`save_pretrained` is wrapped, since nothing else tells a model that a layer inside was converted.
"""

import functools
import inspect
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    rename_source_key,
    revert_weight_conversion,
)
from transformers.modeling_utils import PreTrainedModel

from hopkern.integrations.transformers.description import (
    FORMAT,
    NEEDS_HOPKERN,
    count_converted,
    describe,
)
from hopkern.integrations.transformers.mixed import fit_their_config
from hopkern.nn import Derf, DyT, FP8Linear
from hopkern.nn._fp8_checkpoint import release
from hopkern.nn._fp8_linear import dequantize_entry
from hopkern.ops.linear.reference import BLOCK, FP8


def register() -> None:
    stock = PreTrainedModel.save_pretrained

    @functools.wraps(stock)
    def save_pretrained(*args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(stock).bind(*args, **kwargs)
        with ExitStack() as stack:
            _prepare(call.arguments["self"], call.arguments, stack)
            return stock(*call.args, **call.kwargs)

    PreTrainedModel.save_pretrained = save_pretrained  # type: ignore[method-assign]


def _prepare(model: Any, arguments: dict[str, Any], stack: ExitStack) -> None:
    """Changes the config and `arguments`, and has `stack` undo what else this save needs."""
    is_mixed = any("from_checkpoint" in vars(module) for module in model.modules())
    if is_mixed and getattr(model, "hf_quantizer", None) is not None:
        release(model)  # `patch` may have been given only a part of the model.
    in_their_format = fit_their_config(model) if is_mixed else {}
    counts = count_converted(model)
    if not counts:
        describe(model, None)
        return
    modules = dict(model.named_modules(remove_duplicate=False))
    layers = {name: module for name, module in modules.items() if isinstance(module, FP8Linear)}
    norms = [name for name, module in modules.items() if isinstance(module, DyT | Derf)]

    rewrite: Callable[[dict[str, Any]], None]
    if getattr(model, "_hf_peft_config_loaded", False):
        # Only the adapter is written, perhaps with the output layer, and no config.
        head = model.get_output_embeddings()
        rewrite = functools.partial(_dequantize, {k: x for k, x in layers.items() if x is head})
    elif getattr(model, "hf_quantizer", None) is not None and not norms:
        # A checkpoint has one format, and the rest of this model is in another library's.
        rewrite = functools.partial(_beside_theirs, layers, in_their_format)
        if model.hf_quantizer.quantization_config.quant_method == "torchao":
            arguments["save_original_format"] = False  # transformers cannot reverse its loading.
    else:
        rewrite = functools.partial(_rename, layers, norms)
        parts = ("weight", "weight_scale_inv", "activation_scale")
        keys = [f"{name}.{part}" for name in layers for part in parts]
        original = arguments.get("save_original_format", True)
        # The "fp8" reader takes a key "x.scale" for a weight's, unless the model has that very key.
        original = original and not any(key.endswith(".scale") for key in model.state_dict())
        original = original and _lead_back(model, _original_names(model, keys))
        arguments["save_original_format"] = original
        readable = not norms and all(map(_has_even_blocks, layers.values()))
        readable = readable and (original or _lead_back(model, {key: key for key in keys}))
        # transformers 5.27 takes such a layer's scale for its weight, and so drops it.
        readable = readable and not any("weight." in f"{name}." for name in layers)
        static = all(layer.input_scale is not None for layer in layers.values())
        blocks = all(layer.weight_scale is None for layer in layers.values())
        linears = [name for name, module in modules.items() if isinstance(module, nn.Linear)]
        description = {
            "quant_method": "fp8",
            "activation_scheme": "static" if static else "dynamic",
            "weight_block_size": [BLOCK, BLOCK] if blocks else None,
            "modules_to_not_convert": [name for name in linears if name not in layers],
            # transformers' own FP8 layers give bare codes to a parent that reads their weight.
            "dequantize": True,
            "hopkern": {"format": FORMAT, "model": type(model).__name__, "modules": counts},
        }
        describe(model, description | ({} if readable else {"activation_scheme": NEEDS_HOPKERN}))

    if arguments.get("state_dict") is not None:
        arguments["state_dict"] = dict(arguments["state_dict"])
        rewrite(arguments["state_dict"])
    stack.enter_context(model.register_state_dict_post_hook(lambda _, state, *rest: rewrite(state)))


def _rename(layers: dict[str, FP8Linear], norms: list[str], state: dict[str, Any]) -> None:
    """Copies each small tensor, since a module that is used twice may not have two keys to it."""
    for name, layer in layers.items():
        for ours, theirs in (
            ("weight_scale_inv", "weight_scale_inv"),
            ("weight_scale", "weight_scale_inv"),
            ("input_scale", "activation_scale"),
        ):
            if (scale := state.pop(f"{name}.{ours}", None)) is not None:
                is_column = scale.shape == (layer.out_features,)
                state[f"{name}.{theirs}"] = (scale[:, None] if is_column else scale).clone()
    for key in state.keys() & {f"{name}.{part}" for name in norms for part in ("alpha", "shift")}:
        state[key] = state[key].clone()


def _dequantize(layers: dict[str, FP8Linear], state: dict[str, Any]) -> None:
    for name, layer in layers.items():
        dequantize_entry(layer, name, state)


def _beside_theirs(
    layers: dict[str, FP8Linear], fitting: dict[str, FP8Linear], state: dict[str, Any]
) -> None:
    _rename(fitting, [], state)
    _dequantize({name: layer for name, layer in layers.items() if name not in fitting}, state)


def _has_even_blocks(layer: FP8Linear) -> bool:
    """transformers divides a weight evenly among its scales: 192 rows as 96 + 96, not 128 + 64."""
    sizes = layer.out_features, layer.in_features
    return layer.weight_scale is not None or all(n < BLOCK or n % BLOCK == 0 for n in sizes)


def _original_names(model: Any, keys: list[str]) -> dict[str, str] | None:
    """Each key's name in the model's first checkpoints. None if they join or split one of them."""
    marks = {key: torch.empty(0, dtype=FP8) for key in keys}
    try:
        names = {id(mark): name for name, mark in revert_weight_conversion(model, marks).items()}
        return {key: names[id(mark)] for key, mark in marks.items()}
    except Exception:  # A conversion took a mark for a matrix, and may fail in any way.
        return None


def _lead_back(model: Any, names: dict[str, str] | None) -> bool:
    """Whether transformers renames each saved name to its key. If not, it would drop the scales."""
    if names is None or any(x.split(".")[-1] != key.split(".")[-1] for key, x in names.items()):
        return False
    context = get_model_conversion_mapping(model), model.base_model_prefix, names
    return all(convert_key(name, *context) == (key, None) for key, name in names.items())


def convert_key(key: str, conversions: list[Any], *context: Any) -> tuple[str, str | None]:
    """A saved key's name in the model, and the pattern by which its tensor is reshaped, if any."""
    renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
    converters = [each for each in conversions if isinstance(each, WeightConverter)]
    return rename_source_key(key, renamings, converters, *context)
