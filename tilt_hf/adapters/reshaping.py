"""A config of any architecture in another shape. Each has its own names for its widths."""

import math
import re
from itertools import cycle, islice

from transformers import PreTrainedConfig

from tilt_hf.config.presets import Values
from tilt_hf.errors import TiltError, one_line_message, require

CUSTOM_SHAPE_ADVICE = "Save a config of the shape that you want, and give its folder."
_WIDTH = re.compile(
    r"intermediate_size|ffn_(dim|hidden)|hidden_dim$|^[dn]_(inner|ffn?|embed)$|^d(im_)?ff$"
    r"|(pooler|attention|mlp|projection|true)_hidden_size|embed(ding)?_(proj_)?(dim|size)$"
    r"|feed_?forward_size|lora_rank$|lru_width|mamba_d_ssm|bottleneck_size|^d_inner|_ff_dim$"
)
_HEAD_WIDTH = re.compile(r"head_(dim|size)$|rotary_dim$|^d_(head|kv)$|^dim_head$|^kv_channels$")
_LAYER_NUMBERS = re.compile(r"_layers$|layer_(indices|ids)$|_idxs$")


def reshape_config(config: PreTrainedConfig, shape: Values) -> PreTrainedConfig:
    kind, values = config.model_type, config.to_dict()
    if not shape:
        return type(config).from_dict(values)
    try:
        for name in shape:
            require(hasattr(config, name), f"A {kind} model has no {name} to set.")
        values |= _widths(config, values, shape) | _heads(config, values, shape)
        if "num_hidden_layers" in shape:
            values |= _layers(values, config.num_hidden_layers, shape["num_hidden_layers"])
        values |= {config.attribute_map.get(name, name): value for name, value in shape.items()}
        return type(config).from_dict(values)
    except TiltError:
        raise
    except Exception as error:  # configs validate themselves with errors of many kinds
        raise TiltError(
            f"A {kind} model cannot have this shape: {one_line_message(error)} "
            f"{CUSTOM_SHAPE_ADVICE}"
        ) from error


def _whole_numbers(values: Values, names: re.Pattern[str]) -> Values:
    return {k: v for k, v in values.items() if names.search(k) and type(v) is int and v > 0}


def _widths(config: PreTrainedConfig, values: Values, shape: Values) -> Values:
    new, old = shape.get("hidden_size", config.hidden_size), config.hidden_size
    widths = {k: max(1, v * new // old) for k, v in _whole_numbers(values, _WIDTH).items()}
    # The grouped products of experts need rows that are a multiple of 16 bytes.
    experts = (name for name in widths if new != old and re.search("moe|expert", name))
    return widths | {name: 8 * math.ceil(widths[name] / 8) for name in experts}


def _heads(config: PreTrainedConfig, values: Values, shape: Values) -> Values:
    old = getattr(config, "num_attention_heads", None)
    if not (type(old) is int and shape.keys() & {"hidden_size", "num_attention_heads"}):
        return {}
    heads, width = (
        shape.get("num_attention_heads", old),
        shape.get("hidden_size", config.hidden_size),
    )
    require(
        width % heads == 0,
        f"A width of {width} cannot be divided among the {heads} heads of this "
        f"{config.model_type} model. Set hidden_size and num_attention_heads to fit each other.",
    )
    ratio = width / heads / (config.hidden_size / old)
    sizes = _whole_numbers(values, _HEAD_WIDTH)
    changes = {name: max(2, 2 * round(size * ratio / 2)) for name, size in sizes.items()}
    if "head_dim" in values and "qk_rope_head_dim" not in sizes:
        changes["head_dim"] = width // heads
    if "num_attention_heads" in shape:
        changes |= dict.fromkeys(values.keys() & {"num_key_value_heads", "num_kv_heads"}, heads)
    return changes


def _layers(values: Values, old: int, new: int) -> Values:
    """The lists that have an entry for each layer, or that name some layers by number."""
    changes: Values = {}
    for name, value in values.items():
        if (
            not isinstance(value, list | tuple)
            or name.endswith("token_id")
            or name == "architectures"
        ):
            continue
        if len(value) == old:
            changes[name] = _resized(list(value), new)
        elif _LAYER_NUMBERS.search(name) and all(type(number) is int for number in value):
            changes[name] = [number for number in value if number < new] or [new - 1][: len(value)]
    return changes


def _resized(kinds: list[object], count: int) -> list[object]:
    """The same pattern, with its last layers given to any kind that would otherwise be lost."""
    resized = list(islice(cycle(kinds), count))
    for kind in kinds:
        spare = [place for place, other in enumerate(resized) if resized.count(other) > 1]
        if kind not in resized and spare:
            resized[spare[-1]] = kind
    return resized
