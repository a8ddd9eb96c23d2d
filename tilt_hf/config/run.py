"""This module declares the settings that pretraining and transfer share.

It also builds the command line that reproduces a run.
"""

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

ELMO = "elmo"  # This is the only architecture that is built without a checkpoint.
ENCODING_HELP = (
    "The text encoding of your files, such as cp1254. By default UTF-8, UTF-16 and Windows-1252 "
    "are detected."
)
SAMPLES = ("line", "paragraph", "document")
SAMPLE_BY_HELP = (
    "Treat each line, each paragraph or each whole file (document) as one document. By default a "
    "text file is read as running text."
)
SWITCHES_HELP = (
    "The word-order switches of the language word_order or of a grammar file, with one digit for "
    "each switch. For example, 010110 turns on switches 2, 4 and 5."
)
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
_MODEL_CLASSES = ("encoder", "architecture", "model")  # These may name a user's class.
# A reproduction command lists these first, because the defaults of other settings depend on them.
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
    """Merge dictionaries of settings, with later ones taking priority.

    Some settings exclude each other, such as `max_steps` and `num_train_epochs` (see
    `ALTERNATIVES`). A dictionary that gives one of them also removes any earlier value of the
    other.
    """
    values: Values = {}
    for layer in layers:
        replaced = {name for pair in ALTERNATIVES if layer.keys() & set(pair) for name in pair}
        values = {name: value for name, value in values.items() if name not in replaced} | layer
    return values


class ShapeOptions(Options):
    """These settings choose the model's architecture and size."""

    group_title: ClassVar = "The shape of the model"

    model_size: str | None = setting(
        "A named model size, from tiny (2 layers of width 128) to base (12 layers of width 768).",
        None,
        choices=MODEL_SIZES,
        identity=False,
    )
    encoder: str | None = setting(
        f"The kind of body to build: {', '.join(ENCODERS)}, or a stack of your own layer, given "
        "as FILE.py:CLASS.",
        None,
    )
    hidden_size: int | None = setting(
        "The width of the embeddings and of the body's outputs.", None, ge=1
    )
    num_hidden_layers: int | None = setting("The number of layers.", None, ge=1)
    num_attention_heads: int | None = setting(
        "The number of attention heads in each Transformer layer.", None, ge=1
    )
    intermediate_size: int | None = setting(
        "The width of the feed-forward layers. The default for a built-in encoder is twice "
        "hidden_size.",
        None,
        ge=1,
    )
    lstm_hidden_size: int | None = setting(
        "The width of an LSTM in each direction. By default it is chosen so that the LSTM has "
        "about as many parameters as the Transformer.",
        None,
        ge=1,
    )
    encoder_options: tuple[str, ...] | None = setting(
        "Options for the constructor of your own layer, or for the config of an architecture, "
        "each as NAME=VALUE.",
        None,
    )
    use_positions: bool | None = setting(
        "Whether to add sinusoidal position encodings to the embeddings. The default is true, "
        "unless your layer's class sets use_positions itself.",
        None,
    )
    attention_every: int | None = setting(
        "In a stack of your own layer, use an attention layer as every Nth layer instead.",
        None,
        ge=2,
    )
    match_parameters: bool | None = setting(
        "Resize the body so that it has as many parameters as a Transformer of the same shape.",
        None,
    )


class OptimizationOptions(Options):
    """These settings configure the optimizer, its schedule and the initialisation."""

    group_title: ClassVar = "Optimisation"

    batch_size: int = setting(
        "The number of examples in each training step, summed over all processes.", ge=1
    )
    learning_rate: float | None = setting("The peak learning rate of the schedule.", None, ge=0)
    lr_scheduler_type: str = setting(
        "The learning rate schedule after the warm-up. trapezoid holds the peak rate, and then "
        "lowers it over the last 40% of the run.",
        "linear",
        choices=("linear", "cosine", "constant", "noam", "trapezoid"),
    )
    warmup_steps: float = setting(
        "The number of steps of learning rate warm-up. A value below 1 is a fraction of all the "
        "steps.",
        0.1,
        ge=0,
    )
    optimizer: str = setting(
        "The optimizer. With muon, Muon updates the body's weight matrices and AdamW updates all "
        "other parameters.",
        "adamw",
        choices=("adamw", "muon"),
    )
    initializer_range: float | None = setting(
        "The standard deviation of randomly initialised weight matrices. The default is the "
        "architecture's own value.",
        None,
        ge=1e-6,
    )
    embedding_std: float | None = setting(
        "The standard deviation of newly initialised embeddings.", None, ge=1e-6
    )
    weight_decay: float = setting(
        "The weight decay of AdamW. It applies only to matrices.", 0.01, ge=0
    )
    adam_beta1: float = setting(
        "The beta1 of AdamW, which is the decay rate of its average of the gradients.",
        0.9,
        ge=0,
        le=0.999_999,
    )
    adam_beta2: float = setting(
        "The beta2 of AdamW, which is the decay rate of its average of the squared gradients.",
        0.98,
        ge=0,
        le=0.999_999,
    )
    adam_epsilon: float = setting("The epsilon that AdamW adds to its denominator.", 1e-9, ge=1e-30)
    max_grad_norm: float = setting(
        "Clip the gradient to this norm. A value of 0 turns clipping off.", 0.25, ge=0
    )
    dropout: float = setting(
        "The dropout probability. It also applies inside a frozen body.", ge=0, le=0.99
    )


class ExecutionOptions(Options):
    """These settings say how a run is executed and logged. They may change when it is resumed."""

    group_title: ClassVar = "Execution (you can change these when you resume a run)"

    mixed_precision: str = setting(
        "The precision to train in. auto chooses bf16 on hardware where that is faster, and no "
        "means fp32.",
        "auto",
        choices=("auto", "no", "bf16", "fp16"),
        identity=False,
    )
    gradient_accumulation_steps: int = setting(
        "Split each process's part of a batch into this many pieces, to save memory. Unlike in "
        "Trainer, this does not enlarge the batch.",
        1,
        ge=1,
        identity=False,
    )
    gradient_checkpointing: bool = setting(
        "Save memory by recomputing each layer in the backward pass.", False, identity=False
    )
    use_cpu: bool = setting("Train on the CPU even if there is a GPU.", False, identity=False)
    torch_compile: bool = setting(
        "Compile a Transformer's body and loss with torch.compile for training.",
        False,
        identity=False,
    )
    logging_steps: int = setting(
        "The number of steps between log entries.", 50, ge=1, identity=False
    )
    save_steps: int = setting("The number of steps between checkpoints.", 500, ge=1, identity=False)
    report_to: tuple[str, ...] = setting(
        "The experiment trackers to log to, such as tensorboard, wandb or mlflow.",
        (),
        identity=False,
    )
    project: str = setting(
        "The name of the project or experiment in the experiment trackers.",
        "tilt_hf",
        identity=False,
    )
    run_name: str | None = setting(
        "The run's name in the experiment trackers. The default is the name of the run folder.",
        None,
        identity=False,
    )
    quiet: bool = setting("Do not print progress.", False, identity=False)


class HubOptions(Options):
    """These settings publish a finished run on the Hugging Face Hub."""

    group_title: ClassVar = "Publishing on the Hub"

    push_to_hub: bool = setting(
        "Publish the run on the Hugging Face Hub when it finishes.", False, identity=False
    )
    hub_model_id: str | None = setting(
        "The Hub repository to push to, as OWNER/NAME. The default is the name of the run folder.",
        None,
        identity=False,
    )
    hub_private_repo: bool = setting(
        "Create the Hub repository as a private one.", False, identity=False
    )
    hub_revision: str | None = setting(
        "The branch of the Hub repository to push to. The default is main.", None, identity=False
    )
    hub_token: str | None = setting(
        "The token for downloading and pushing models. The default is HF_TOKEN, or the token "
        "that `hf auth login` stored.",
        None,
        identity=False,
        exclude=True,
        repr=False,
    )


# These settings say where and how a run is executed, and are not part of its identity.
EXECUTION_SETTINGS = {*ExecutionOptions.model_fields, *HubOptions.model_fields, "output_dir"}


class RunConfig(HubOptions, ExecutionOptions, OptimizationOptions, ShapeOptions):
    """This is the base class of `PretrainConfig` and `TransferConfig`."""

    group_title: ClassVar = "The run"
    kind: ClassVar[str]  # This is the name of the command that takes these settings.
    _objects: dict[str, object] = PrivateAttr(default_factory=dict)

    output_dir: str = setting(
        "The run folder, which receives the model, its results and its checkpoints.", identity=False
    )
    preset: str = setting(
        "The named set of model sizes and training settings that supplies every value you do not "
        "give.",
        "small",
        choices=PRESETS,
        identity=False,
    )
    seed: int = setting(
        "The seed of the initial weights, the dropout and the order of the data.",
        0,
        ge=0,
        le=2**32 - 1,
    )
    include: tuple[str, ...] = setting(
        "Python files to run first, so that they can register your own tasks or controls.",
        (),
        identity=False,
    )

    trust_code: bool = setting(
        "Allow the run to execute the Python code of a user-defined layer or architecture.",
        False,
        identity=False,
    )

    def __init__(self, **settings: object) -> None:
        """Check the given settings, and fill in missing or None values from the preset."""
        settings = _with_classes_as_paths(settings)
        objects = objects_among(settings)
        for file in self.checked({"include": settings.get("include")}).get("include", ()):
            load_file(file)
        settings |= {name: object_label(value) for name, value in objects.items()}
        given = self.checked(self._as_declared(settings, objects))
        named_size = MODEL_SIZES.get(given.get("model_size", ""), {})
        values = merge_settings(*self.unchecked(given)._preset_layers(), named_size, given)
        values = self.checked(values)
        for name, field in type(self).model_fields.items():
            require(
                name in values or not field.is_required(),
                f"Give {name}, which is required. {field.description}",
            )
        super().__init__(**values)
        self.model_fields_set.intersection_update(given)
        self._objects = objects
        self._check()

    @classmethod
    def preview(cls, **given: object) -> Self:
        """Return the config that these settings resolve to, without requiring an `output_dir`."""
        return cls(output_dir="unused", **given)

    @classmethod
    def unchecked(cls, values: Values) -> Self:
        """Build a config without validation, from values that may be incomplete.

        For example, a model on the Hub may record only some of the settings that trained it.
        """
        known = {k: v for k, v in values.items() if k in cls.model_fields and v is not None}
        return cls.model_construct(set(known), **cls.defaults() | known)

    def model_copy(self, *, update: Mapping[str, object] | None = None, deep: bool = False) -> Self:
        """Return a config built from the original arguments and `update`.

        Defaults that depend on an updated setting are worked out again. For example, a new `preset`
        changes every size that the user did not give.
        """
        given = {name: self.value_of(name) for name in self.model_fields_set}
        return type(self)(**merge_settings(given, {**(update or {})}))

    def replaced(self, **values: object) -> Self:
        """Return a copy in which only these values change. They are not checked."""
        objects = objects_among(values)
        copy = super().model_copy(update=values | {n: object_label(v) for n, v in objects.items()})
        copy._objects = {n: v for n, v in self._objects.items() if n not in values} | objects
        return copy

    def value_of(self, name: str) -> Any:
        """Return a setting's value as the caller passed it.

        For a dataset, model or tokenizer, that is the object itself. The attribute of the same name
        holds only a label such as `<DatasetDict>`.
        """
        return self._objects.get(name, getattr(self, name))

    @property
    def included_files(self) -> list[str]:
        """Return the Python files that another process must run to recreate this config."""
        return list(self.include)

    @property
    def object_settings(self) -> list[str]:
        """Return the names of the settings that were given as Python objects."""
        return list(self._objects)

    @classmethod
    def _as_declared(cls, given: Values, objects: Mapping[str, object]) -> Values:
        """Convert Python-only forms of values, such as classes, to the forms that flags take."""
        return given

    def _preset_layers(self) -> list[Values]:
        """Return the dictionaries of default values for this run, lowest priority first.

        It is called on a config that holds only the values that the user gave.
        """
        raise NotImplementedError

    def _check(self) -> None:
        require(
            self.push_to_hub
            or not (self.hub_model_id or self.hub_private_repo or self.hub_revision),
            "hub_model_id, hub_private_repo and hub_revision do nothing without push_to_hub. Set "
            "push_to_hub, or leave them out.",
        )
        require(self.learning_rate != 0, "learning_rate must be above 0.")
        require(
            self.warmup_steps < 1 or self.warmup_steps.is_integer(),
            f"warmup_steps must be an integer or a fraction below 1, not {self.warmup_steps}.",
        )
        for name in _MODEL_CLASSES:
            address = getattr(self, name, None) or ""
            require(
                self.trust_code or ":" not in address or not is_import_path(address),
                f"The {name} {address} is code that would run on this machine. If you trust it, "
                "pass --trust_code.",
            )
        if self.encoder:
            self._check_encoder(self.encoder)

    def _check_encoder(self, name: str) -> None:
        if name not in ENCODERS and not is_import_path(name):
            require(
                not name.endswith(".py"),
                f"The encoder {name} names only a file. Name the layer's class too, as in "
                f"{name}:MyLayer.",
            )
            raise unknown_name("encoder", name, ENCODERS)
        encoder = ENCODERS.get(name, USER_LAYER)
        for option in ENCODER_OPTIONS:
            is_allowed = getattr(self, option) is None or option in encoder.options
            require(
                is_allowed, f"The encoder {name} does not take {option}. Leave that setting out."
            )
        if self.hidden_size and self.num_attention_heads:
            error = encoder.shape_error(self.hidden_size, self.num_attention_heads)
            require(not error, str(error))

    @classmethod
    def identifying_names(cls) -> list[str]:
        """Return the names of the settings that decide whether two runs count as the same.

        Architecture settings such as `hidden_size` are left out, because the architecture of the
        model that was built is compared instead.
        """
        fields = cls.model_fields.items()
        sizes = set(SHAPE) - {"encoder_options"}  # The recorded body omits encoder_options.
        return [
            name for name, field in fields if setting_rules(field).identity and name not in sizes
        ]

    def identifying_values(self) -> Values:
        values = {name: getattr(self, name) for name in self.identifying_names()}
        if values.get("perturb"):
            values["perturb"] = public_address(values["perturb"])
        return values

    def identity(self, **inputs: object) -> Values:
        """Return the settings and inputs that must match for an output folder to be reused.

        `inputs` describe the run's data and model.
        """
        return {"kind": self.kind, **inputs, "settings": self.identifying_values()}

    def shape(self) -> Values:
        """Return the architecture settings that are set, as a model's config stores them."""
        values = {name: getattr(self, name) for name in SHAPE if getattr(self, name) is not None}
        if self.encoder_options is not None:
            values["encoder_options"] = parse_options(self.encoder_options)
        if self.encoder and self.encoder not in ENCODERS:
            values["encoder"] = register_layer(self.encoder)
        return values


def _with_classes_as_paths(given: Values) -> Values:
    """Replace layer and model classes by their import paths, and normalise `encoder_options`.

    A class that the user has already imported is trusted, so it also sets `trust_code`.
    """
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
    """Return the `tilt-hf` command that reproduces a run, as a list of arguments.

    The command has flags only for values that differ from the preset's defaults. Each keyword in
    `public` overrides a setting, so that a local path can be kept out of a published command.
    """
    values = settings.model_dump(exclude=EXECUTION_SETTINGS)
    for name in values.keys() & {"perturb", "encoder", *FUNCTIONS}:
        values[name] = values[name] and public_address(values[name])
    values |= public
    del values["include"]
    leading = {name: values[name] for name in _LEADING if values.get(name) is not None}
    leading = {name: v for name, v in leading.items() if v or name not in ("lora", "trust_code")}
    by_default = type(settings).preview(
        **leading | dict.fromkeys(leading.keys() & {"freeze_encoder"})
    )
    if getattr(by_default, "freeze_encoder", None) == leading.get("freeze_encoder"):
        leading.pop("freeze_encoder", None)
    preset = type(settings).preview(**leading)
    flags = leading | {
        name: v for name, v in values.items() if v not in (None, getattr(preset, name))
    }

    if included := settings.included_files:
        flags["include"] = tuple(f"./{Path(file).name}" for file in included)

    # A command that names local files gives their names alone, and not the folder that holds them.
    data_key = next(name for name in ("source", "data") if name in flags)
    if flags.keys() & set(DATA_FILES) and str(flags[data_key]).startswith("./"):
        del flags[data_key]
        for name in flags.keys() & set(DATA_FILES):
            flags[name] = tuple(f"./{Path(file).name}" for file in flags[name])

    command = ["tilt-hf", settings.kind]
    for name, value in flags.items():
        text = str(value).lower() if isinstance(value, bool) else str(value)
        command += [f"--{name}", *(map(str, value) if isinstance(value, tuple) else [text])]
    return command


def with_data_settings(given: Values, key: str) -> Values:
    """Return the settings with column numbers as strings, and with paths of data files resolved.

    If `train_file` or a similar setting names files, then the setting named by `key` holds the
    folder in which to look for them, which defaults to the working directory. A run records the
    folder's full path, so the same files are found again from any directory.

    Args:
        given: The settings as the user gave them.
        key: The setting that names the data, which is `"data"` or `"source"`.
    """
    columns = (name for name in given if name.endswith("_column"))
    given = given | {name: str(given[name]) for name in columns if type(given[name]) is int}
    if not any(map(given.get, DATA_FILES)):
        return given
    location = given.get(key) or "."
    folder = Path(location).expanduser() if isinstance(location, str | os.PathLike) else None

    def locate(file: object) -> object:
        if not isinstance(file, str | os.PathLike):
            return file  # The validation of the setting will refuse this value.
        path = Path(file).expanduser()
        is_outside = folder and folder.is_dir() and path.exists() and not (folder / path).exists()
        return str(path.absolute() if is_outside else path)

    changes: Values = {key: location}
    for name in DATA_FILES:
        if files := given.get(name):
            changes[name] = list(map(locate, files if isinstance(files, list | tuple) else [files]))
    return given | changes
