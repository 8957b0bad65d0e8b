"""Registers every architecture with the Auto classes.

The shim in each saved folder imports `*` from here, and `auto_map` names these classes, so this
module's name and theirs are part of the saved format.
"""

from typing import Any

from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
)

from hf_state.models import configs, heads
from hf_state.models.pretrained import SHIM, SavedConfig
from hf_state.models.stack import StackModel
from hf_state.retrofit import heads as retrofit_heads
from hf_state.retrofit.config import RetrofitConfig
from hf_state.retrofit.model import RetrofitModel

__all__: list[str] = []


def _register(config: type[SavedConfig], models: dict[Any, type]) -> None:
    AutoConfig.register(config.model_type, config)
    for auto, model in models.items():
        auto.register(config, model)
    classes = {AutoConfig: config, **models}
    config.auto_map = {auto.__name__: f"{SHIM}.{cls.__name__}" for auto, cls in classes.items()}
    globals().update({cls.__name__: cls for cls in classes.values()})
    __all__.extend(cls.__name__ for cls in classes.values())


def _native_models(config: type[SavedConfig]) -> dict[Any, type]:
    """transformers wants a model class for each config class: `NFSMForCausalLM` and so on."""
    bases = {
        AutoModel: StackModel,
        AutoModelForCausalLM: heads.StackForCausalLM,
        AutoModelForSequenceClassification: heads.StackForSequenceClassification,
        AutoModelForTokenClassification: heads.StackForTokenClassification,
    }
    prefix = config.__name__.removesuffix("Config")
    members = {"config_class": config, "__module__": __name__}
    return {
        auto: type(base.__name__.replace("Stack", prefix), (base,), members)
        for auto, base in bases.items()
    }


for _config in (
    configs.StateConfig,
    configs.NFSMConfig,
    configs.DeltaProductConfig,
    configs.BlockRecurrentConfig,
    configs.FeedbackConfig,
):
    _register(_config, _native_models(_config))
_register(
    RetrofitConfig,
    {
        AutoModel: RetrofitModel,
        AutoModelForCausalLM: retrofit_heads.RetrofitForCausalLM,
        AutoModelForSequenceClassification: retrofit_heads.RetrofitForSequenceClassification,
        AutoModelForTokenClassification: retrofit_heads.RetrofitForTokenClassification,
    },
)
