"""diffusers' `save_pretrained` and `from_pretrained` for a model with FP8 layers, DyT or Derf.

It skips the tensors that a model lacks, and so would load codes without their scales. But it
refuses a `quant_method` that it does not know, and prints it.
"""

import functools
import sys
from typing import Any

from hopkern.integrations._watcher import after_import
from hopkern.nn._restore import is_converted, restore, saved_as_converted

_KEY = "quantization_config"
_METHOD = "'import hopkern before loading this model'"


def register_on_import() -> None:
    after_import("diffusers.models.modeling_utils", _register)


def _register() -> None:
    modeling = sys.modules["diffusers.models.modeling_utils"]
    models, configs = modeling.ModelMixin, sys.modules["diffusers.configuration_utils"].ConfigMixin
    stock_save, stock_config = models.save_pretrained, configs.load_config.__func__
    stock_load = models._load_pretrained_model.__func__

    @functools.wraps(stock_save)
    def save(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not any(map(is_converted, self.modules())):
            return stock_save(self, *args, **kwargs)
        config, other = self._internal_dict, self.config.get(_KEY)
        other = other.to_dict() if hasattr(other, "to_dict") else other
        self.register_to_config(**{_KEY: {"quant_method": _METHOD, "beside": other}})
        try:
            return stock_save(self, *args, **kwargs)
        finally:
            self._internal_dict = config

    @functools.wraps(stock_config)
    def load_config(*args: Any, **kwargs: Any) -> Any:
        found = stock_config(*args, **kwargs)
        config = found[0] if isinstance(found, tuple) else found
        is_ours = isinstance(config.get(_KEY), dict) and config[_KEY].get("quant_method") == _METHOD
        if is_ours and (other := config.pop(_KEY)["beside"]):
            config[_KEY] = other
        return found

    @functools.wraps(stock_load)
    def load(cls: type, model: Any, state: Any, files: Any, *args: Any, **kwargs: Any) -> Any:
        found = stock_load(cls, model, state, files, *args, **kwargs)
        if saved_as_converted(model, set(found[2])):  # the keys that it skipped
            shards = [state] if state else map(modeling.load_state_dict, files)
            restore(model, {key: x for shard in shards for key, x in shard.items()})
        return found

    models.save_pretrained, models._load_pretrained_model = save, classmethod(load)
    configs.load_config = classmethod(load_config)
