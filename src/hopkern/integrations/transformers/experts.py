"""Dequantizes FP8 matrices that transformers joins as it loads them, as it does experts."""

from typing import Any

from transformers.core_model_loading import ConversionOps, WeightConverter


def with_scales(conversion: Any) -> Any:
    """`conversion`, on weights that have been multiplied by their `weight_scale`."""
    if not isinstance(conversion, WeightConverter):
        return conversion
    sources = conversion._original_source_patterns
    if not all(source.endswith(".weight") for source in sources):
        return conversion
    patterns = [source + end for end in ("$", "_scale$") for source in sources]
    operations = [_Dequantize(), *conversion.operations]
    result = WeightConverter(patterns, conversion._original_target_patterns, operations)
    result.scope_prefix = conversion.scope_prefix
    result.base_model_prefix = conversion.base_model_prefix
    return result


class _Dequantize(ConversionOps):
    def convert(self, input_dict: dict[str, Any], *args: Any, **kwargs: Any) -> dict[str, Any]:
        weights = {key: x for key, x in input_dict.items() if not key.endswith("_scale$")}
        for key, matrices in weights.items():
            if scales := input_dict.get(key.removesuffix("$") + "_scale$"):
                weights[key] = [x * s.reshape(-1, 1) for x, s in zip(matrices, scales, strict=True)]
        return weights
