"""`from_pretrained` for a checkpoint whose config says nothing of its FP8 layers, DyT or Derf.

hopkern 0.1.0 and older ModelOpt saved such folders, and vLLM's "fp8" ones have scales of a name
that transformers does not read. Only the tensors that it has skipped tell of them, so they are
loaded a second time, by `loading`.
"""

import functools
from typing import Any

from transformers.modeling_utils import PreTrainedModel

from hopkern.integrations.transformers.loading import FineGrainedFP8Config, Loader
from hopkern.nn._restore import saved_as_converted


class _UnmarkedError(ValueError):
    pass


def register() -> None:
    models: Any = PreTrainedModel
    stock_load, stock_finalize = models.from_pretrained.__func__, models._finalize_model_loading

    @functools.wraps(stock_finalize)
    def finalize(model: Any, load_config: Any, loading_info: Any) -> Any:
        prefix, skipped = f"{model.base_model_prefix}.", loading_info.unexpected_keys
        keys = {x for key in skipped for x in (key, prefix + key, key.removeprefix(prefix))}
        quantizer = load_config.hf_quantizer
        is_described = quantizer and (quantizer.pre_quantized or isinstance(quantizer, Loader))
        if is_described and quantizer.quantization_config.quant_method == "fp8":
            is_described, keys = False, {key for key in keys if key.endswith(".weight_scale")}
        if keys and not is_described and (found := saved_as_converted(model, keys)):
            raise _UnmarkedError(
                f"the checkpoint has {min(found)} as an FP8 layer, DyT or Derf, and its config "
                "does not say so. Load its folder with no quantization_config, and save it again"
            )
        return stock_finalize(model, load_config, loading_info)

    @functools.wraps(stock_load)
    def from_pretrained(*args: Any, **kwargs: Any) -> Any:
        try:
            return stock_load(*args, **kwargs)
        except _UnmarkedError:
            if any(kwargs.get(x) is not None for x in ("quantization_config", "state_dict")):
                raise
        kwargs["quantization_config"] = FineGrainedFP8Config.from_tensors()
        return stock_load(*args, **kwargs)

    models.from_pretrained = classmethod(from_pretrained)
    models._finalize_model_loading = staticmethod(finalize)
