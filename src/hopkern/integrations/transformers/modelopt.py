"""`from_pretrained` for ModelOpt's FP8, whose scales transformers would drop.

Its tensors have the names that hopkern 0.1.0 gave them, so `loading` reads it.
"""

from typing import Any

from transformers.quantizers import auto

from hopkern.integrations.transformers.loading import FineGrainedFP8Config
from hopkern.nn._fp8_checkpoint import TAKEN


def register() -> None:
    auto.AUTO_QUANTIZATION_CONFIG_MAPPING.setdefault("modelopt", ModelOptConfig)


class ModelOptConfig:
    @staticmethod
    def from_dict(config: dict[str, Any]) -> FineGrainedFP8Config:
        details = config.get("quantization")  # as in hf_quant_config.json
        algorithm = (details if isinstance(details, dict) else config).get("quant_algo")
        if str(algorithm).upper() != "FP8":
            raise ValueError(
                f"cannot load ModelOpt's quant_algo {algorithm!r}, only 'FP8'. {TAKEN}"
            )
        return FineGrainedFP8Config.from_tensors()
