"""Builds the config of a new model, with the sizes that a run's settings ask for."""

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
# The smallest feed-forward size, as a share of the width. Rather than go below it,
# `match_parameters` makes the model narrower.
_NARROWEST_FEED_FORWARD = 0.25
_WIDEST_MATCH = 8  # `match_parameters` tries up to this many times the Transformer's width


def encoder_adapter(settings: RunConfig, **values: Any) -> ModelAdapter:
    """Return the `ModelAdapter` that builds one of tilt_hf's own encoders, sized by `settings`.

    `values` are added to the encoder's config.
    """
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
    """Return the `ModelAdapter` that builds models from `config`, resized as `settings` ask."""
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
    """Return the sizes that give a model as many parameters as tilt_hf's Transformer of `shape`.

    Embeddings and heads are not counted. The feed-forward blocks are sized to make up the
    difference. If that would make them too small, the hidden size is reduced.
    """
    budget = _transformer_parameters(shape)
    step = math.lcm(8, shape["num_attention_heads"])
    widths = [shape["hidden_size"], *range((shape["hidden_size"] - 1) // step * step, 0, -step)]
    for width in widths:
        sizes = {"hidden_size": width, "intermediate_size": 1, "bidirectional": is_bidirectional}
        remaining = budget - _body_parameters(_config(shape | sizes))
        inner = 1 + round(remaining / (shape["num_hidden_layers"] * (2 * width + 1)))
        if inner >= _NARROWEST_FEED_FORWARD * width:
            return {"hidden_size": width, "intermediate_size": inner}
    raise TiltError(
        "match_parameters cannot be met: at every width, a model with this layer has more than "
        f"the Transformer's {budget:,} parameters. Raise hidden_size, or turn match_parameters "
        "off."
    )


def _matched_width(adapter: ModelAdapter, reference: Values, options: Values) -> Values:
    """Return the sizes that bring a model's parameter count closest to that of a baseline.

    The baseline is tilt_hf's Transformer with the sizes in `reference`. Embeddings and heads are
    not counted.
    """
    budget = _transformer_parameters(reference)
    names = ("num_hidden_layers", "num_attention_heads")
    shape = {name: reference[name] for name in names if hasattr(adapter.config, name)}
    step = 2 * shape.get("num_attention_heads", 1)  # rotary positions need heads of an even width
    widths = range(step, _WIDEST_MATCH * reference["hidden_size"], step)

    def parameters(width: int) -> int:
        return _body_parameters(adapter.reshape(shape | options | {"hidden_size": width}))

    above = bisect.bisect(widths, budget, key=parameters)
    width = min(widths[max(0, above - 1) : above + 1], key=lambda w: abs(parameters(w) - budget))
    return shape | {"hidden_size": width}
