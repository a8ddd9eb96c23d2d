"""What makes two runs the same run: for a run folder, and for the name that a study gives it.

Both start from the settings that are declared with `identity=True`. The others either change no
result, or count through the digest of what they select, as a path does.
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

# These stand in a run's name, beside the digest.
_SPELLED_OUT = ("seed", "data_seed", "body_seed", "keep_steps")
_SETS = ("trainable", "parts", "layers")  # lists whose order means nothing
# A study digests a target's files and not its examples, and a config and not a model.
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
    """One spelling of what can be given in several ways."""
    same: Values = {name: sorted(set(settings[name])) for name in _SETS if settings.get(name)}
    if settings.get("task") == PACKED_LM.name:  # which its pack_length tells from plain lm
        same["task"] = LM.name
    if len(rates := settings.get("learning_rates") or []) == 1:
        same |= {"learning_rate": rates[0], "learning_rates": None}
    return settings | same


def planned_settings(settings: RunConfig) -> Values:
    """Return the settings that a study names a run after, before anything is loaded."""
    names = {*settings.identifying_values(), *_SELECTING.get(settings.kind, ())}
    if settings.mixed_precision != "auto":  # a study that asks for one may be comparing them
        names.add("mixed_precision")
    values = {name: getattr(settings, name) for name in names.difference(_SPELLED_OUT)}
    values["perturb"] = values["perturb"] and public_address(values["perturb"])
    return values


def planned_digest(
    settings: RunConfig, values: Values, spelled: Collection[str], *inputs: object
) -> str:
    """Return the digest in a study's name for a run, from `values` of its `planned_settings`.

    Values at their defaults are left out, so that a later release's new setting renames no run.
    `spelled` are the settings that count all the same.
    """
    usual = settings.defaults() | dict.fromkeys(spelled)
    values = {name: value for name, value in values.items() if value not in (None, usual[name])}
    return value_digest([values | planned_shape(settings, spelled), *inputs])


def planned_shape(settings: RunConfig, spelled: Collection[str]) -> Values:
    """Return the shape, without `intermediate_size` where that is the default."""
    shape = settings.shape()
    if settings.encoder and shape.get("intermediate_size") == 2 * shape["hidden_size"]:
        return {k: v for k, v in shape.items() if k != "intermediate_size" or k in spelled}
    return shape


def with_defaults(identity: Values) -> Values:
    """A stored run had the default of each setting that it does not name."""
    config = {one.kind: one for one in (PretrainConfig, TransferConfig)}.get(identity["kind"])
    usual = {name: config.defaults()[name] for name in config.identifying_names()} if config else {}
    named = {name: value for name, value in identity["settings"].items() if value is not None}
    return identity | {"settings": canonical_settings(json.loads(json.dumps(usual)) | named)}


def without_unrecorded_digests(wanted: Values, stored: Values) -> Values:
    """Return `wanted` without the digests that `stored` has no record of."""
    return {k: v for k, v in wanted.items() if k in stored or not k.endswith("_sha256")}


def identity_differences(stored: Values, wanted: Values, prefix: str = "") -> list[str]:
    """How two identities differ. A `name` with a digest beside it is only a label."""
    if stored.get("kind") != wanted.get("kind"):
        return [f"{prefix}kind is {stored.get('kind')} there and {wanted.get('kind')} here"]
    found = []
    for key in stored | without_unrecorded_digests(wanted, stored):
        there, here = stored.get(key), wanted.get(key)
        if isinstance(there, dict) and isinstance(here, dict):
            found += identity_differences(
                there, here, prefix if key == "settings" else f"{prefix}{key}."
            )
        elif there != here and not (key == "name" and "sha256" in wanted):
            found.append(f"{prefix}{key} is {_brief(there)} there and {_brief(here)} here")
    return found


def _brief(value: object) -> str:
    text = "unset" if value is None else str(value)
    return text if len(text) <= 40 else f"{text[:12]}…"
