"""Models of other architectures: any that `transformers` knows, and our ELMo."""

import copy
from typing import Any

import torch
import transformers

from tilt_hf.errors import TiltError, require
from tilt_hf.models import ElmoConfig, ElmoForBidirectionalLM


def objective_of(config: Any) -> str:
    """The one that cannot leak. An encoder such as BERT would see the next word under `clm`."""
    if isinstance(config, ElmoConfig):
        return "bilm"
    require(
        not config.is_encoder_decoder,
        f"{config.model_type} is neither an encoder nor a decoder, but both.",
    )
    return "mlm" if type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING else "clm"


def reshaped(config: Any, shape: dict[str, Any]) -> Any:
    """A copy of `config` in another shape. Its feed-forward blocks keep their proportion."""
    for name in shape:
        require(hasattr(config, name), f"A {config.model_type} model has no {name} to set.")
    values = config.to_dict()
    if "hidden_size" in shape:
        values.pop("filters", None)  # ELMo's follow its width
        for name in ("intermediate_size", "hidden_dim", "pooler_hidden_size"):
            if values.get(name):
                values[name] = values[name] * shape["hidden_size"] // config.hidden_size
    values |= {config.attribute_map.get(name, name): value for name, value in shape.items()}
    if "num_attention_heads" in shape and "num_key_value_heads" in values:
        values["num_key_value_heads"] = shape["num_attention_heads"]
    if shape:
        for derived in ("head_dim", "layer_types"):
            values.pop(derived, None)
    try:
        return type(config).from_dict(values)
    except Exception as error:  # configs validate themselves with errors of many kinds
        raise TiltError(f"A {config.model_type} model cannot have this shape: {error}") from error


def configured(config: Any, dropout: float | None, **values: Any) -> Any:
    """A copy of `config` with `values`, and with every dropout at one rate."""
    config = copy.deepcopy(config)
    for name, value in config.to_dict().items():
        is_rate = ("dropout" in name or name.endswith("pdrop")) and isinstance(value, int | float)
        if is_rate and dropout is not None:
            setattr(config, name, dropout)
    config.update(values)
    return config


def built(auto: Any, config: Any) -> Any:
    """A model with random weights, in fp32."""
    if type(config) not in auto._model_mapping:
        raise TiltError(f"transformers has no {auto.__name__} for a {config.model_type} model.")
    try:
        return auto.from_config(config, dtype=torch.float32, trust_remote_code=False)
    except ValueError as error:
        raise TiltError(f"Cannot build this {config.model_type} model: {error}") from error


def language_model(config: Any) -> Any:
    objective = objective_of(config)
    if objective == "bilm":
        return ElmoForBidirectionalLM(config)
    masked = objective == "mlm"
    return built(
        transformers.AutoModelForMaskedLM if masked else transformers.AutoModelForCausalLM, config
    )
