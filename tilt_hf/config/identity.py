"""This module decides when two runs count as the same run.

A run's *identity* consists of the settings and the hashes of the inputs that decide its result.
tilt_hf reuses an output folder only if the identity stored there matches. An experiment of many
runs (a study) also puts a similar hash in each run's name.

Both use the settings that are declared with `identity=True`. Any other setting either changes no
result, or matters only through the data or model that it selects. For example, a path is ignored,
but the files at that path are hashed.
"""

import json
from collections.abc import Collection

from tilt_hf.config.data_options import FORMAT_SETTINGS, SPLIT_NAMES
from tilt_hf.config.presets import Values
from tilt_hf.config.pretrain import PretrainConfig
from tilt_hf.config.run import RunConfig
from tilt_hf.config.tasks import LM, PACKED_LM
from tilt_hf.config.transfer import TransferConfig
from tilt_hf.storage import value_digest
from tilt_hf.user_code import public_address

# A study writes these values into a run's name, so its digest leaves them out.
_SPELLED_OUT = ("seed", "data_seed", "body_seed", "keep_steps")
_SETS = ("trainable", "parts", "layers")  # The order of these lists does not matter.
# A study digests a target's files rather than the examples read from them, and a config rather
# than a model. So it must also digest these settings, which decide what comes from those inputs.
_SELECTING = {
    "pretrain": ("whole_corpus",),
    "transfer": (
        *("text_column", "label_column", "encoding", "objective", "data_config", "sample_by"),
        *("held_out", "classes", "known_words_only", "text_pair_column"),
        *SPLIT_NAMES,
        *FORMAT_SETTINGS,
    ),
}


def canonical_settings(settings: Values) -> Values:
    """Return the settings in one standard form, so that equivalent spellings compare equal."""
    standard: Values = {name: sorted(set(settings[name])) for name in _SETS if settings.get(name)}
    if settings.get("task") == PACKED_LM.name:  # Its pack_length distinguishes it from plain lm.
        standard["task"] = LM.name
    if len(rates := settings.get("learning_rates") or []) == 1:
        standard |= {"learning_rate": rates[0], "learning_rates": None}
    return settings | standard


def planned_settings(settings: RunConfig) -> Values:
    """Return the settings that are hashed to name a run within an experiment (a study).

    They can all be read without loading any data or model.
    """
    names = {*settings.identifying_values(), *_SELECTING.get(settings.kind, ())}
    if (
        settings.mixed_precision != "auto"
    ):  # A study that sets a precision may be comparing several.
        names.add("mixed_precision")
    values = {name: getattr(settings, name) for name in names.difference(_SPELLED_OUT)}
    values["perturb"] = values["perturb"] and public_address(values["perturb"])
    return values


def planned_digest(
    settings: RunConfig, values: Values, spelled: Collection[str], *inputs: object
) -> str:
    """Return the hash that goes into the name of a run within an experiment (a study).

    `values` come from `planned_settings`. Values at their defaults are left out, so that a new
    setting in a later release renames no run. The settings in `spelled` are included even when they
    are at their defaults.
    """
    defaults = settings.defaults() | dict.fromkeys(spelled)
    values = {name: value for name, value in values.items() if value not in (None, defaults[name])}
    return value_digest([values | planned_shape(settings, spelled), *inputs])


def planned_shape(settings: RunConfig, spelled: Collection[str]) -> Values:
    """Return the architecture settings that are hashed into a run's name.

    `intermediate_size` is left out if it has its default of twice `hidden_size`, unless it is
    listed in `spelled`.
    """
    shape = settings.shape()
    if settings.encoder and shape.get("intermediate_size") == 2 * shape["hidden_size"]:
        return {k: v for k, v in shape.items() if k != "intermediate_size" or k in spelled}
    return shape


def with_defaults(identity: Values) -> Values:
    """Fill in the default of each setting that a saved description of a run (`identity`) omits."""
    configs = {config.kind: config for config in (PretrainConfig, TransferConfig)}
    defaults = {}
    if config := configs.get(identity["kind"]):
        defaults = {name: config.defaults()[name] for name in config.identifying_names()}
    recorded = {name: value for name, value in identity["settings"].items() if value is not None}
    return identity | {"settings": canonical_settings(json.loads(json.dumps(defaults)) | recorded)}


def without_unrecorded_digests(current: Values, stored: Values) -> Values:
    """Return `current` without the `*_sha256` keys that `stored` does not have.

    Both describe a run's settings and inputs. An older release may have saved fewer hashes, and
    that should not count as a difference.
    """
    return {k: v for k, v in current.items() if k in stored or not k.endswith("_sha256")}


def identity_differences(stored: Values, current: Values, prefix: str = "") -> list[str]:
    """Return a phrase for each setting or input that differs between a saved run and a new one.

    If an input has both a `name` and a `sha256`, only the hash is compared, so renaming the input
    makes no difference.
    """
    if stored.get("kind") != current.get("kind"):
        return [
            f"{prefix}kind is {stored.get('kind')} in the stored run but {current.get('kind')} now"
        ]
    differences = []
    for key in stored | without_unrecorded_digests(current, stored):
        stored_value = stored.get(key)
        current_value = current.get(key)
        if isinstance(stored_value, dict) and isinstance(current_value, dict):
            differences += identity_differences(
                stored_value, current_value, prefix if key == "settings" else f"{prefix}{key}."
            )
        elif stored_value != current_value and not (key == "name" and "sha256" in current):
            differences.append(
                f"{prefix}{key} is {_abbreviate(stored_value)} in the stored run but "
                f"{_abbreviate(current_value)} now"
            )
    return differences


def _abbreviate(value: object) -> str:
    text = "unset" if value is None else str(value)
    return text if len(text) <= 40 else f"{text[:12]}…"
