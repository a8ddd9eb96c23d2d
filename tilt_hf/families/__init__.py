"""One adapter for each family of models: our encoders, ELMo, and those of `transformers`."""

from typing import Any

from tilt_hf.families.base import Family
from tilt_hf.families.ours import ElmoFamily, TiltFamily
from tilt_hf.families.stock import StockFamily

__all__ = ["Family", "family_of"]
_BY_MODEL_TYPE: dict[str, type[Family]] = {"tilt": TiltFamily, "tilt_elmo": ElmoFamily}


def family_of(config: Any) -> Family:
    return _BY_MODEL_TYPE.get(config.model_type, StockFamily)(config)
