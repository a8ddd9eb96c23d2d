"""The config of a model with random weights, in the shape that a run's settings ask for."""

import bisect
import math
from typing import Any

import torch
from transformers import PreTrainedConfig

from tilt_hf.adapters import ModelAdapter, adapter_for
from tilt_hf.config.presets import PRESETS, Values
from tilt_hf.config.run import RunConfig
from tilt_hf.errors import TiltError, require, unknown_name
from tilt_hf.models import TiltConfig
from tilt_hf.models.encoders import ENCODERS, get_encoder_spec
from tilt_hf.models.plain_layers import SUPPLIED_OPTIONS
from tilt_hf.models.user_classes import USER_CLASSES
from tilt_hf.training.bodies.weights import parameter_counts
from tilt_hf.user_code.model_classes import require_options_fit

_TRANSFORMER_SIZES = ("hidden_size", "num_hidden_layers", *ENCODERS["transformer"].sizes)
_NARROWEST_FEED_FORWARD = 0.25  # of the width. Below that, matching makes the model narrower
_WIDEST_MATCH = 8  # times the Transformer's width


def encoder_adapter(settings: RunConfig, **values: Any) -> ModelAdapter:
    """Return the adapter of one of our encoders. `values` go into its config."""
    shape = settings.shape()
    if (layer := USER_CLASSES.get(shape["encoder"])) is not None:
        require_options_fit(layer.definition, shape.get("encoder_options", {}), SUPPLIED_OPTIONS)
    if shape.pop("match_parameters", False):
        require(
            "lstm_hidden_size" not in shape,
            "match_parameters chooses lstm_hidden_size, so give only one of them.",
        )
        if "encoder_options" in get_encoder_spec(shape["encoder"]).options:
            shape |= _matched_sizes(shape, bool(values.get("bidirectional")))
    return adapter_for(_config(shape | values))


def architecture_adapter(settings: RunConfig, config: PreTrainedConfig) -> ModelAdapter:
    """Return the adapter of another architecture, with the sizes and options of `settings`."""
    shape = settings.shape()
    options = shape.pop("encoder_options", {})
    for name in options:
        if not hasattr(config, name):
            raise unknown_name(f"option of {config.model_type}", name, config.to_dict())
    adapter = adapter_for(config)
    if shape.pop("match_parameters", False):
        reference = PRESETS[settings.preset]["shape"] | shape
        shape = _matched_width(adapter, reference, options)
    return adapter_for(adapter.reshape(shape | options))


def _config(values: Values) -> TiltConfig:
    try:
        return TiltConfig(**values)
    except ValueError as error:
        raise TiltError(str(error)) from error


def _body_parameters(config: PreTrainedConfig) -> int:
    with torch.device("meta"), torch.random.fork_rng(devices=[]):
        return parameter_counts(adapter_for(config).build_lm())["body_parameters"]


def _transformer_parameters(shape: Values) -> int:
    return _body_parameters(_config({n: shape[n] for n in _TRANSFORMER_SIZES if n in shape}))


def _matched_sizes(shape: Values, is_bidirectional: bool) -> Values:
    """Give the feed-forward blocks what the layer leaves of the Transformer's parameters.

    If the layer leaves too little, the model is made narrower.
    """
    wanted, step = _transformer_parameters(shape), math.lcm(8, shape["num_attention_heads"])
    widths = [shape["hidden_size"], *range((shape["hidden_size"] - 1) // step * step, 0, -step)]
    for width in widths:
        sizes = {"hidden_size": width, "intermediate_size": 1, "bidirectional": is_bidirectional}
        left = wanted - _body_parameters(_config(shape | sizes))
        inner = 1 + round(left / (shape["num_hidden_layers"] * (2 * width + 1)))
        if inner >= _NARROWEST_FEED_FORWARD * width:
            return {"hidden_size": width, "intermediate_size": inner}
    raise TiltError(
        f"At any width this layer has more than the Transformer's {wanted:,} parameters. Raise "
        "hidden_size, or turn match_parameters off."
    )


def _matched_width(adapter: ModelAdapter, reference: Values, options: Values) -> Values:
    """Return the shape whose width brings the body closest to the Transformer's parameters."""
    wanted = _transformer_parameters(reference)
    names = ("num_hidden_layers", "num_attention_heads")
    shape = {name: reference[name] for name in names if hasattr(adapter.config, name)}
    step = 2 * shape.get("num_attention_heads", 1)  # rotary positions need heads of an even width
    widths = range(step, _WIDEST_MATCH * reference["hidden_size"], step)

    def parameters(width: int) -> int:
        return _body_parameters(adapter.reshape(shape | options | {"hidden_size": width}))

    above = bisect.bisect(widths, wanted, key=parameters)
    width = min(widths[max(0, above - 1) : above + 1], key=lambda w: abs(parameters(w) - wanted))
    return shape | {"hidden_size": width}
