"""The settings that pretraining and transfer share, and the command that gives them again."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import PrivateAttr

from tilt_hf.config.data_options import DATA_FILES
from tilt_hf.config.fields import (
    FUNCTIONS,
    Options,
    object_label,
    objects_among,
    setting,
    setting_rules,
)
from tilt_hf.config.presets import ALTERNATIVES, MODEL_SIZES, PRESETS, Values
from tilt_hf.errors import require, unknown_name
from tilt_hf.models.encoders import ENCODER_OPTIONS, ENCODERS, USER_LAYER
from tilt_hf.user_code import import_path, is_import_path, load_file, public_address
from tilt_hf.user_code.model_classes import format_options, parse_options, register_layer

ELMO = "elmo"  # the one architecture that needs no checkpoint
ENCODING_HELP = "of your files, such as cp1254 (default: UTF-8, UTF-16 or Windows-1252, detected)"
SAMPLES = ("line", "paragraph", "document")
SAMPLE_BY_HELP = "what a document of a text file is (default: the file is running text)"
SWITCHES_HELP = "of word_order or a grammar file, as in 010110; the first digit is switch 1"
SHAPE = (
    "encoder",
    "hidden_size",
    "num_hidden_layers",
    "num_attention_heads",
    "intermediate_size",
    "lstm_hidden_size",
    *ENCODER_OPTIONS,
    "match_parameters",
)
_MODEL_CLASSES = ("encoder", "architecture", "model")  # which may name a user's class
_LEADING = (
    "source",
    "model",
    "control",
    "task",
    "data",
    "tokenizer",
    "preset",
    "seed",
    "freeze_encoder",
    "architecture",
    "trust_code",
    "train_size",
    "model_size",
    "lora",
)


def merge_settings(*layers: Values) -> Values:
    """Merge settings so that later layers win. One of two `ALTERNATIVES` replaces the other."""
    values: Values = {}
    for layer in layers:
        replaced = {name for pair in ALTERNATIVES if layer.keys() & set(pair) for name in pair}
        values = {name: value for name, value in values.items() if name not in replaced} | layer
    return values


class ShapeOptions(Options):
    """The encoder's shape"""

    model_size: str | None = setting(
        "a named shape, from 2 x 128 to 12 x 768", None, choices=MODEL_SIZES, identity=False
    )
    encoder: str | None = setting(
        f"the kind of body: {', '.join(ENCODERS)}, or your own layer as FILE.py:CLASS", None
    )
    hidden_size: int | None = setting("width of embeddings and outputs", None, ge=1)
    num_hidden_layers: int | None = setting("layers", None, ge=1)
    num_attention_heads: int | None = setting("heads in a Transformer layer", None, ge=1)
    intermediate_size: int | None = setting(
        "feed-forward width (default: twice the width)", None, ge=1
    )
    lstm_hidden_size: int | None = setting(
        "LSTM width in each direction (default: matched to the Transformer's parameters)",
        None,
        ge=1,
    )
    encoder_options: tuple[str, ...] | None = setting(
        "NAME=VALUE for the constructor of your own layer, or for an architecture's config", None
    )
    use_positions: bool | None = setting(
        "add sinusoidal positions (default: true, unless the layer's class says otherwise)", None
    )
    attention_every: int | None = setting(
        "make every Nth layer attention instead of your own layer", None, ge=2
    )
    match_parameters: bool | None = setting(
        "resize the body to as many parameters as the Transformer of this shape has", None
    )


class OptimizationOptions(Options):
    """Optimisation"""

    batch_size: int = setting("sentences in one update, over all processes", ge=1)
    learning_rate: float | None = setting("the peak of the schedule", None, ge=0)
    lr_scheduler_type: str = setting(
        "what follows the warm-up",
        "linear",
        choices=("linear", "cosine", "constant", "noam", "trapezoid"),
    )
    warmup_steps: float = setting("steps of warm-up, or below 1 their share of the run", 0.1, ge=0)
    optimizer: str = setting(
        "muon is for the body's matrices, with AdamW for the rest",
        "adamw",
        choices=("adamw", "muon"),
    )
    initializer_range: float | None = setting(
        "standard deviation of random matrices (default: the architecture's)", None, ge=1e-6
    )
    embedding_std: float | None = setting("the same for new embeddings", None, ge=1e-6)
    weight_decay: float = setting("AdamW's decay, on matrices only", 0.01, ge=0)
    adam_beta1: float = setting("AdamW's first beta", 0.9, ge=0, le=0.999_999)
    adam_beta2: float = setting("AdamW's second beta", 0.98, ge=0, le=0.999_999)
    adam_epsilon: float = setting("AdamW's epsilon", 1e-9, ge=1e-30)
    max_grad_norm: float = setting("clip the gradient to this norm; 0 for no clipping", 0.25, ge=0)
    dropout: float = setting("dropout rate, in a frozen body too", ge=0, le=0.99)


class ExecutionOptions(Options):
    """Execution (a run resumes under other values of these)"""

    mixed_precision: str = setting(
        "auto picks bf16 where it is faster",
        "auto",
        choices=("auto", "no", "bf16", "fp16"),
        identity=False,
    )
    gradient_accumulation_steps: int = setting(
        "compute each process's share of a batch in this many parts", 1, ge=1, identity=False
    )
    gradient_checkpointing: bool = setting(
        "save memory by computing each layer again in the backward pass", False, identity=False
    )
    use_cpu: bool = setting("train on the CPU even if there is a GPU", False, identity=False)
    torch_compile: bool = setting(
        "compile a Transformer's body and loss for training", False, identity=False
    )
    logging_steps: int = setting("steps between log entries", 50, ge=1, identity=False)
    save_steps: int = setting("steps between checkpoints", 500, ge=1, identity=False)
    report_to: tuple[str, ...] = setting(
        "trackers, such as tensorboard, wandb or mlflow", (), identity=False
    )
    project: str = setting("the trackers' project or experiment", "tilt_hf", identity=False)
    run_name: str | None = setting(
        "the run's name in the trackers (default: the folder's name)", None, identity=False
    )
    quiet: bool = setting("print no progress", False, identity=False)


class HubOptions(Options):
    """The Hub"""

    push_to_hub: bool = setting("publish the run when it ends", False, identity=False)
    hub_model_id: str | None = setting(
        "where to (default: the folder's name)", None, identity=False
    )
    hub_private_repo: bool = setting("create that repository private", False, identity=False)
    hub_revision: str | None = setting("branch to push to (default: main)", None, identity=False)
    hub_token: str | None = setting(
        "token to pull and push models with (default: HF_TOKEN, or that of `hf auth login`)",
        None,
        identity=False,
        exclude=True,
        repr=False,
    )


# The settings that say where and how a run is done, and change no result.
EXECUTION_SETTINGS = {*ExecutionOptions.model_fields, *HubOptions.model_fields, "output_dir"}


class RunConfig(HubOptions, ExecutionOptions, OptimizationOptions, ShapeOptions):
    """The run"""

    kind: ClassVar[str]  # the command that takes these settings
    _objects: dict[str, object] = PrivateAttr(default_factory=dict)

    output_dir: str = setting("the run folder", identity=False)
    preset: str = setting("where unset values come from", "small", choices=PRESETS, identity=False)
    seed: int = setting("seed of the weights, dropout and data order", 0, ge=0, le=2**32 - 1)
    include: tuple[str, ...] = setting(
        "Python files to run first, which register your own tasks or controls", (), identity=False
    )

    trust_code: bool = setting(
        "run the code of a layer or an architecture that is a user's own", False, identity=False
    )

    def __init__(self, **settings: object) -> None:
        """Check what was given, and fill in the rest from the preset. None means not given."""
        settings = _with_classes_as_paths(settings)
        objects = objects_among(settings)
        for file in self.checked({"include": settings.get("include")}).get("include", ()):
            load_file(file)
        settings |= {name: object_label(value) for name, value in objects.items()}
        given = self.checked(self._as_declared(settings, objects))
        sized = MODEL_SIZES.get(given.get("model_size", ""), {})
        values = merge_settings(*self.unchecked(given)._preset_layers(), sized, given)
        values = self.checked(values)
        for name, field in type(self).model_fields.items():
            require(name in values or not field.is_required(), f"Give {name}: {field.description}.")
        super().__init__(**values)
        self.model_fields_set.intersection_update(given)
        self._objects = objects
        self._check()

    @classmethod
    def preview(cls, **given: object) -> Self:
        """What a run would resolve to, before it has a folder."""
        return cls(output_dir="unused", **given)

    @classmethod
    def unchecked(cls, values: Values) -> Self:
        """Of values that need not be complete, such as those that a published run records."""
        known = {k: v for k, v in values.items() if k in cls.model_fields and v is not None}
        return cls.model_construct(set(known), **cls.defaults() | known)

    def model_copy(self, *, update: Mapping[str, object] | None = None, deep: bool = False) -> Self:
        """Resolved anew from what was given, so that what follows from `update` changes too."""
        given = {name: self.value_of(name) for name in self.model_fields_set}
        return type(self)(**merge_settings(given, {**(update or {})}))

    def replaced(self, **values: object) -> Self:
        """Return a copy in which only these values change. They are not checked."""
        objects = objects_among(values)
        copy = super().model_copy(update=values | {n: object_label(v) for n, v in objects.items()})
        copy._objects = {n: v for n, v in self._objects.items() if n not in values} | objects
        return copy

    def value_of(self, name: str) -> Any:
        """Return the object that was given for a setting, or else the setting's plain value."""
        return self._objects.get(name, getattr(self, name))

    @property
    def included_files(self) -> list[str]:
        """The Python files that another process must run before it can make this config."""
        return list(self.include)

    @property
    def object_settings(self) -> list[str]:
        """The names of the settings that were given as objects."""
        return list(self._objects)

    @classmethod
    def _as_declared(cls, given: Values, objects: Mapping[str, object]) -> Values:
        """Convert values that Python may give in several forms to the form that a flag has."""
        return given

    def _preset_layers(self) -> list[Values]:
        """For a config that has only what was given. The weakest comes first."""
        raise NotImplementedError

    def _check(self) -> None:
        require(
            self.push_to_hub
            or not (self.hub_model_id or self.hub_private_repo or self.hub_revision),
            "hub_model_id, hub_private_repo and hub_revision do nothing without push_to_hub.",
        )
        require(self.learning_rate != 0, "learning_rate must be above 0.")
        require(
            self.warmup_steps < 1 or self.warmup_steps.is_integer(),
            f"warmup_steps must be a whole number or a share below 1, not {self.warmup_steps}.",
        )
        for name in _MODEL_CLASSES:
            address = getattr(self, name, None) or ""
            require(
                self.trust_code or ":" not in address or not is_import_path(address),
                f"The {name} {address} is code. If you trust it, pass --trust_code.",
            )
        if self.encoder:
            self._check_encoder(self.encoder)

    def _check_encoder(self, name: str) -> None:
        if name not in ENCODERS and not is_import_path(name):
            require(not name.endswith(".py"), f"Name the layer's class too, as in {name}:MyLayer.")
            raise unknown_name("encoder", name, ENCODERS)
        kind = ENCODERS.get(name, USER_LAYER)
        for option in ENCODER_OPTIONS:
            is_taken = getattr(self, option) is None or option in kind.options
            require(is_taken, f"The encoder {name} does not take {option}.")
        if self.hidden_size and self.num_attention_heads:
            error = kind.shape_error(self.hidden_size, self.num_attention_heads)
            require(not error, str(error))

    @classmethod
    def identifying_names(cls) -> list[str]:
        """Return the settings in a run's identity. The shape counts as the body that it gives."""
        fields = cls.model_fields.items()
        sizes = set(SHAPE) - {"encoder_options"}  # an architecture's options are in no body
        return [
            name for name, field in fields if setting_rules(field).identity and name not in sizes
        ]

    def identifying_values(self) -> Values:
        values = {name: getattr(self, name) for name in self.identifying_names()}
        if values.get("perturb"):
            values["perturb"] = public_address(values["perturb"])
        return values

    def identity(self, **inputs: object) -> Values:
        """Return what a run folder is checked against. `inputs` describe its data and its model."""
        return {"kind": self.kind, **inputs, "settings": self.identifying_values()}

    def shape(self) -> Values:
        """Return the settings of the shape that are set, as a model's config has them."""
        values = {name: getattr(self, name) for name in SHAPE if getattr(self, name) is not None}
        if self.encoder_options is not None:
            values["encoder_options"] = parse_options(self.encoder_options)
        if self.encoder and self.encoder not in ENCODERS:
            values["encoder"] = register_layer(self.encoder)
        return values


def _with_classes_as_paths(given: Values) -> Values:
    """Name a layer's or a model's class by its import path. A class that is imported is trusted."""
    for name in _MODEL_CLASSES:
        if isinstance(given.get(name), type):
            given |= {name: import_path(given[name]), "trust_code": True}
    options = given.get("encoder_options")
    if isinstance(options, Mapping):
        options = format_options(options)
    if isinstance(options, list | tuple):
        given["encoder_options"] = sorted(options, key=str) or None
    return given


def command_for(settings: RunConfig, **public: object) -> list[str]:
    """The flags that differ from the preset. `public` replaces values that hold local paths."""
    values = settings.model_dump(exclude=EXECUTION_SETTINGS)
    for name in values.keys() & {"perturb", "encoder", *FUNCTIONS}:
        values[name] = values[name] and public_address(values[name])
    values |= public
    del values["include"]
    leading = {name: values[name] for name in _LEADING if values.get(name) is not None}
    leading = {name: v for name, v in leading.items() if v or name not in ("lora", "trust_code")}
    usual = type(settings).preview(**leading | dict.fromkeys(leading.keys() & {"freeze_encoder"}))
    if getattr(usual, "freeze_encoder", None) == leading.get("freeze_encoder"):
        leading.pop("freeze_encoder", None)
    preset = type(settings).preview(**leading)
    shown = leading | {
        name: v for name, v in values.items() if v not in (None, getattr(preset, name))
    }

    if included := settings.included_files:
        shown["include"] = tuple(f"./{Path(file).name}" for file in included)

    place = next(name for name in ("source", "data") if name in shown)
    if shown.keys() & set(DATA_FILES) and str(shown[place]).startswith("./"):  # name no folder
        del shown[place]
        for name in shown.keys() & set(DATA_FILES):
            shown[name] = tuple(f"./{Path(file).name}" for file in shown[name])

    words = ["tilt-hf", settings.kind]
    for name, value in shown.items():
        text = str(value).lower() if isinstance(value, bool) else str(value)
        words += [f"--{name}", *(map(str, value) if isinstance(value, tuple) else [text])]
    return words


def with_data_settings(given: Values, key: str) -> Values:
    """Return the settings with columns' numbers as text, and with named files found.

    If files are named, `key` becomes the folder that they are looked for in. That is the working
    directory, unless `key` is given. A run records that folder in full, so the same files are found
    again from anywhere.

    Args:
        given: Settings as a user gave them.
        key: `"data"` or `"source"`.
    """
    columns = (name for name in given if name.endswith("_column"))
    given = given | {name: str(given[name]) for name in columns if type(given[name]) is int}
    if not any(map(given.get, DATA_FILES)):
        return given
    place = given.get(key) or "."
    folder = Path(place).expanduser() if isinstance(place, str | os.PathLike) else None

    def locate(file: object) -> object:
        if not isinstance(file, str | os.PathLike):
            return file  # the setting's own check refuses it
        path = Path(file).expanduser()
        is_outside = folder and folder.is_dir() and path.exists() and not (folder / path).exists()
        return str(path.absolute() if is_outside else path)

    changes: Values = {key: place}
    for name in DATA_FILES:
        if files := given.get(name):
            changes[name] = list(map(locate, files if isinstance(files, list | tuple) else [files]))
    return given | changes
