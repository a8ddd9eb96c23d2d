"""The settings that pretraining and transfer share, and the command that gives them again."""

from collections.abc import Mapping
from typing import ClassVar, Self

from tilt_hf.config.fields import Options, setting
from tilt_hf.config.presets import MODEL_SIZES, PRESETS, Values, layered
from tilt_hf.errors import require
from tilt_hf.models.encoders import ENCODERS
from tilt_hf.own_code import public_address
from tilt_hf.reading import ReadingRules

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
)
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
    "train_size",
    "model_size",
    "lora",
)


class Shape(Options):
    """The encoder's shape"""

    model_size: str | None = setting(
        "a named shape, from 2 x 128 to 12 x 768", None, choices=MODEL_SIZES, identity=False
    )
    encoder: str | None = setting("the kind of body", None, choices=ENCODERS)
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


class Recipe(Options):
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


class Execution(Options):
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
    use_cpu: bool = setting("train on the CPU even if there is a GPU", False, identity=False)
    torch_compile: bool = setting(
        "compile a Transformer's body and loss for training", False, identity=False
    )
    logging_steps: int = setting("steps between log entries", 50, ge=1, identity=False)
    save_steps: int = setting("steps between checkpoints", 500, ge=1, identity=False)
    report_to: tuple[str, ...] = setting(
        "trackers, such as tensorboard, wandb or mlflow", (), identity=False
    )
    quiet: bool = setting("print no progress", False, identity=False)


class Publication(Options):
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
MACHINE = {*Execution.model_fields, *Publication.model_fields, "output_dir"}


class RunConfig(Publication, Execution, Recipe, Shape):
    """The run"""

    kind: ClassVar[str]  # the command that takes these settings
    _rules: ReadingRules = ReadingRules()

    output_dir: str = setting("the run folder", identity=False)
    preset: str = setting("where unset values come from", "small", choices=PRESETS, identity=False)
    seed: int = setting("seed of the weights, dropout and data order", 0, ge=0, le=2**32 - 1)

    def __init__(self, **settings: object) -> None:
        """Check what was given, and fill in the rest from the preset. None means not given."""
        given = self.checked(self._as_declared(settings))
        sized = MODEL_SIZES.get(given.get("model_size", ""), {})
        values = layered(*self.unchecked(given)._preset_layers(), sized, given)
        values = self.checked(values)
        for name, field in type(self).model_fields.items():
            require(name in values or not field.is_required(), f"Give {name}: {field.description}.")
        super().__init__(**values)
        self.model_fields_set.intersection_update(given)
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
        given = {name: getattr(self, name) for name in self.model_fields_set}
        return type(self)(**layered(given, {**(update or {})}))

    def replaced(self, rules: ReadingRules | None = None, **values: object) -> Self:
        """A copy in which nothing else changes. It is not checked."""
        copy = super().model_copy(update=values)
        copy._rules = rules or self._rules
        return copy

    @property
    def rules(self) -> ReadingRules:
        """By which the run reads its data."""
        return self._rules

    @classmethod
    def _as_declared(cls, given: Values) -> Values:
        """What Python may spell in more ways than a flag can, in the flag's way."""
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
        if self.encoder and self.hidden_size and self.num_attention_heads:
            error = ENCODERS[self.encoder].shape_error(self.hidden_size, self.num_attention_heads)
            require(not error, str(error))

    def shape(self) -> Values:
        """The arguments of `TiltConfig` that are set here."""
        return {name: getattr(self, name) for name in SHAPE if getattr(self, name) is not None}


def command_for(settings: RunConfig, **public: object) -> list[str]:
    """The flags that differ from the preset. `public` replaces values that hold local paths."""
    values = settings.model_dump(exclude=MACHINE)
    values |= public | {"perturb": values["perturb"] and public_address(values["perturb"])}
    leading = {name: values[name] for name in _LEADING if values.get(name) is not None}
    if not leading.get("lora"):
        leading.pop("lora", None)
    usual = type(settings).preview(**leading | dict.fromkeys(leading.keys() & {"freeze_encoder"}))
    if getattr(usual, "freeze_encoder", None) == leading.get("freeze_encoder"):
        leading.pop("freeze_encoder", None)
    preset = type(settings).preview(**leading)
    shown = leading | {
        name: v for name, v in values.items() if v not in (None, getattr(preset, name))
    }

    words = ["tilt-hf", settings.kind]
    for name, value in shown.items():
        text = str(value).lower() if isinstance(value, bool) else str(value)
        words += [f"--{name}", *(map(str, value) if isinstance(value, tuple) else [text])]
    return words
