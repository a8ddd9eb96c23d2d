"""This module resizes the config of any architecture, whatever names it uses for its widths."""

import math
import re
from itertools import cycle, islice

from transformers import PreTrainedConfig

from tilt_hf.config.presets import Values
from tilt_hf.errors import TiltError, one_line_message, require

CUSTOM_SHAPE_ADVICE = "Save a config with the sizes that you want, and pass its folder instead."
_WIDTH = re.compile(
    r"intermediate_size|ffn_(dim|hidden)|hidden_dim$|^[dn]_(inner|ffn?|embed)$|^d(im_)?ff$"
    r"|(pooler|attention|mlp|projection|true)_hidden_size|embed(ding)?_(proj_)?(dim|size)$"
    r"|feed_?forward_size|lora_rank$|lru_width|mamba_d_ssm|bottleneck_size|^d_inner|_ff_dim$"
)
_HEAD_WIDTH = re.compile(r"head_(dim|size)$|rotary_dim$|^d_(head|kv)$|^dim_head$|^kv_channels$")
_LAYER_NUMBERS = re.compile(r"_layers$|layer_(indices|ids)$|_idxs$")


def reshape_config(config: PreTrainedConfig, shape: Values) -> PreTrainedConfig:
    """Return a copy of `config` with the sizes in `shape`, such as `hidden_size`.

    Its other widths, such as that of the feed-forward block, change in proportion.
    """
    model_type = config.model_type
    values = config.to_dict()
    if not shape:
        return type(config).from_dict(values)
    try:
        for name in shape:
            require(
                hasattr(config, name),
                f"A {model_type} model has no {name} to set. Leave that setting out.",
            )
        values |= _scale_widths(config, values, shape) | _scale_heads(config, values, shape)
        if "num_hidden_layers" in shape:
            values |= _resize_layer_lists(
                values, config.num_hidden_layers, shape["num_hidden_layers"]
            )
        values |= {config.attribute_map.get(name, name): value for name, value in shape.items()}
        return type(config).from_dict(values)
    except TiltError:
        raise
    except Exception as error:  # configs validate themselves with errors of many kinds
        raise TiltError(
            f"A {model_type} model cannot be built with these sizes: {one_line_message(error)} "
            f"{CUSTOM_SHAPE_ADVICE}"
        ) from error


def _positive_integers(values: Values, names: re.Pattern[str]) -> Values:
    return {k: v for k, v in values.items() if names.search(k) and type(v) is int and v > 0}


def _scale_widths(config: PreTrainedConfig, values: Values, shape: Values) -> Values:
    new = shape.get("hidden_size", config.hidden_size)
    old = config.hidden_size
    widths = {k: max(1, v * new // old) for k, v in _positive_integers(values, _WIDTH).items()}
    # The grouped products of experts need rows that are a multiple of 16 bytes.
    experts = (name for name in widths if new != old and re.search("moe|expert", name))
    return widths | {name: 8 * math.ceil(widths[name] / 8) for name in experts}


def _scale_heads(config: PreTrainedConfig, values: Values, shape: Values) -> Values:
    old = getattr(config, "num_attention_heads", None)
    if not (type(old) is int and shape.keys() & {"hidden_size", "num_attention_heads"}):
        return {}
    heads = shape.get("num_attention_heads", old)
    width = shape.get("hidden_size", config.hidden_size)
    require(
        width % heads == 0,
        f"A width of {width} cannot be divided among the {heads} heads of this "
        f"{config.model_type} model. Set hidden_size to a multiple of num_attention_heads.",
    )
    ratio = width / heads / (config.hidden_size / old)
    sizes = _positive_integers(values, _HEAD_WIDTH)
    changes = {name: max(2, 2 * round(size * ratio / 2)) for name, size in sizes.items()}
    if "head_dim" in values and "qk_rope_head_dim" not in sizes:
        changes["head_dim"] = width // heads
    if "num_attention_heads" in shape:
        changes |= dict.fromkeys(values.keys() & {"num_key_value_heads", "num_kv_heads"}, heads)
    return changes


def _resize_layer_lists(values: Values, old: int, new: int) -> Values:
    """Return a config's per-layer lists, adjusted when the depth changes from `old` to `new`.

    These are the lists with one entry for each layer, such as `layer_types`, and the lists of layer
    indices.
    """
    changes: Values = {}
    for name, value in values.items():
        if (
            not isinstance(value, list | tuple)
            or name.endswith("token_id")
            or name == "architectures"
        ):
            continue
        if len(value) == old:
            changes[name] = _resize_pattern(list(value), new)
        elif _LAYER_NUMBERS.search(name) and all(type(number) is int for number in value):
            changes[name] = [number for number in value if number < new] or [new - 1][: len(value)]
    return changes


def _resize_pattern(kinds: list[object], count: int) -> list[object]:
    """Repeat or truncate a list of layer types to `count` entries, keeping every type if possible.

    If truncating would drop a type, that type replaces the last layer whose own type occurs more
    than once.
    """
    resized = list(islice(cycle(kinds), count))
    for kind in kinds:
        repeated = [index for index, other in enumerate(resized) if resized.count(other) > 1]
        if kind not in resized and repeated:
            resized[repeated[-1]] = kind
    return resized
