"""This module shrinks a decoder's config, but keeps the size of each attention head."""

from transformers import PreTrainedConfig

from tilt_hf.adapters.base import ModelAdapter
from tilt_hf.adapters.reshaping import reshape_config
from tilt_hf.adapters.training_format import KEY
from tilt_hf.config.presets import TUNED_WIDTH, Values

_FEED_FORWARD = ("intermediate_size", "n_inner", "ffn_dim")
_POSITIONS = 512  # This is longer than any row in the short training behind a warm start.
_NOT_THE_BODY = ("vocab_size", "architectures", "dtype", "transformers_version", "use_cache", KEY)


def key_value_heads(config: PreTrainedConfig) -> int:
    return getattr(config, "num_key_value_heads", None) or config.num_attention_heads


def head_size(config: PreTrainedConfig) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def body_values(config: PreTrainedConfig) -> Values:
    """Return a config's values, except those about its vocabulary, its files or its use.

    Two configs with the same result describe the same layers.
    """
    return {
        name: value
        for name, value in config.to_dict().items()
        if name not in ("_name_or_path", *_NOT_THE_BODY) and not name.endswith("_token_id")
    }


def scale_config(
    config: PreTrainedConfig, width: int, layers: int, heads: int | None = None
) -> PreTrainedConfig:
    """Return a config that is about `width` wide and has only the first `layers` layers.

    The attention heads keep their size. Under grouped-query attention, each key-value head serves
    as many query heads as it did before, or the largest smaller number that divides the new number
    of heads.
    """
    size = head_size(config)
    values = config.to_dict()
    heads = heads or max(1, round(width / size))
    width = width if values.get("head_dim") and width % heads == 0 else heads * size
    group = config.num_attention_heads // key_value_heads(config)
    group = max(n for n in range(1, group + 1) if heads % n == 0)
    shape = {"hidden_size": width, "num_attention_heads": 1, "num_hidden_layers": layers}
    overrides: Values = {"num_key_value_heads": heads // group, "head_dim": values.get("head_dim")}
    overrides |= {
        name: value[:layers] for name, value in values.items() if _is_per_layer_list(config, value)
    }
    overrides = {name: value for name, value in overrides.items() if name in values}
    overrides[config.attribute_map.get("num_attention_heads", "num_attention_heads")] = heads
    return type(config).from_dict(reshape_config(config, shape).to_dict() | overrides)


def _is_per_layer_list(config: PreTrainedConfig, value: object) -> bool:
    return isinstance(value, list) and 2 < len(value) == config.num_hidden_layers


def smallest_decoder(adapter: ModelAdapter) -> PreTrainedConfig:
    """Return the config of a small version of this model, for `warm_start` to pretrain.

    Its weights are later copied into the full-size model. Models that differ only in size get the
    same small config.
    """
    config = adapter.with_overrides(0.0)
    width = min(TUNED_WIDTH, config.hidden_size, config.num_attention_heads * head_size(config))
    values = scale_config(config, width, min(2, config.num_hidden_layers)).to_dict()
    width = values[config.attribute_map.get("hidden_size", "hidden_size")]
    defaults: Values = {"initializer_range": 0.02, "max_window_layers": 2}
    for name in _FEED_FORWARD:
        defaults[name] = min(2 * width, getattr(config, name, None) or 2 * width)
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "default":
        defaults["max_position_embeddings"] = min(_POSITIONS, config.max_position_embeddings)
    values |= {name: value for name, value in defaults.items() if name in values}
    return type(config).from_dict(values | {"tie_word_embeddings": True})
