"""The settings of a transfer run."""

from os import PathLike
from typing import TYPE_CHECKING, Annotated, ClassVar, Self, Unpack

from pydantic import Field

from tilt_hf.config.controls import BASELINES, CONTROLS, Control
from tilt_hf.config.fields import setting
from tilt_hf.config.keywords import TransferKeywords
from tilt_hf.config.presets import (
    ALTERNATIVES,
    FALLBACKS,
    MUON_RATE,
    NEW_EMBEDDING_STD,
    PRESETS,
    Values,
    width_factor,
)
from tilt_hf.config.run import ENCODING_HELP, RunConfig
from tilt_hf.config.task_options import SOURCE_SETTINGS, TaskOptions
from tilt_hf.config.tasks import LM, PACKED_LM, TASKS, TaskSpec, task_of
from tilt_hf.errors import require
from tilt_hf.models.encoders import TRANSFORMER
from tilt_hf.own_code import import_path

FUTURE_ENCODER = "encoder"  # the model of a run that is only being planned
BPE = "bpe"
COLUMNS = ("text_column", "label_column", "input_column")
WHERE_SETTINGS = ("revision", "text_column", "label_column", "encoding")  # of the model and data
READING_SETTINGS = ("sample_by", "data_config", "classes")  # of other data, for any run
SCORE_SETTINGS = (
    *("tokenizer", "pack_length", "shots", "num_examples", "num_documents", "held_out", "seed"),
    *("good_column", "bad_column", "paradigm_column", "pair_order", "known_words_only"),
    *READING_SETTINGS,
    *SOURCE_SETTINGS,
    "vocab_size",
)


class TransferConfig(TaskOptions, RunConfig):
    """A transfer run. It takes the keywords of `transfer`, and fills in the rest at once.

    The options of other tasks than its own keep their defaults.
    """

    group_title: ClassVar = "Encoder and target"
    kind: ClassVar = "transfer"

    # The model and the data enter a run's identity by their digests, not by their paths.
    model: str = setting("a run folder, a Hub id, random or scratch", identity=False)
    revision: str | None = setting("branch, tag or commit of a Hub model", None, identity=False)
    control: str | None = setting("train this control of the model instead", None, choices=CONTROLS)
    objective: str | None = setting(
        "make random or scratch causal or bidirectional (default: what the task wants)",
        None,
        choices=("clm", "mlm"),
        identity=False,
    )
    freeze_encoder: bool = setting(
        "freeze the body (default: yes, but not for scratch or to classify)"
    )
    trainable: tuple[str, ...] = setting(
        "parts of a frozen body that still train, such as norms, final_norm or layers.0", ()
    )
    parts: tuple[str, ...] | None = setting(
        "carry only these over, such as attention, feed_forward or norms; the rest is random", None
    )
    layers: tuple[Annotated[int, Field(ge=0)], ...] | None = setting(
        "carry only these layers over, from 0", None
    )

    body_seed: int = setting(
        "seed of what is random in the body (default: the run's seed)", ge=0, le=2**32 - 1
    )
    task: str = setting("the target", LM.name, choices=TASKS)
    data: str = setting(
        "a name from `tilt-hf list`, a file, a folder or a Hub dataset", identity=False
    )
    data_config: str | None = setting("config of a Hub dataset", None, identity=False)
    text_column: str = setting("the column that holds the text", "text", identity=False)
    label_column: str = setting("the column that holds the label", "label", identity=False)
    encoding: str | None = setting(ENCODING_HELP, None, identity=False)
    embedding_init: str = setting(
        "source starts each new embedding near one of the model's own",
        "random",
        choices=("random", "source"),
    )
    grow_into: str | None = setting(
        "a wider or deeper architecture of the same family, to fill with copies of the model",
        None,
        identity=False,
    )
    vocab_size: int | None = setting(
        "keep only the commonest words, or the size of a BPE", None, ge=1
    )

    learning_rates: tuple[Annotated[float, Field(ge=1e-12)], ...] | None = setting(
        "train at each of these, and keep the best on validation", None
    )
    max_steps: int | None = setting("updates to make, instead of num_train_epochs", None, ge=1)
    num_train_epochs: float | None = setting("passes over the training data", None, ge=1e-6)
    eval_steps: int | None = setting("steps between validations (default: an epoch)", None, ge=1)
    patience: int = setting(
        "stop after this many validations past the warm-up with no gain; 0 never stops", 3, ge=0
    )

    if TYPE_CHECKING:

        def __init__(
            self,
            *,
            model: str | PathLike[str],
            output_dir: str | PathLike[str] | None = None,
            **settings: Unpack[TransferKeywords],
        ) -> None: ...

    @property
    def task_spec(self) -> TaskSpec:
        return task_of(vars(self))

    @property
    def control_spec(self) -> Control | None:
        return CONTROLS.get(self.control or (self.model if self.model in BASELINES else ""))

    @property
    def uses_checkpoint(self) -> bool:
        """Whether the run starts from pretrained weights, changed by a control or not."""
        return self.control_spec is None or self.control_spec.needs_checkpoint

    @classmethod
    def preview(cls, **given: object) -> Self:
        """The encoder need not exist yet either."""
        return super().preview(**{"model": FUTURE_ENCODER} | given)

    @classmethod
    def _as_declared(cls, given: Values) -> Values:
        return given | {"data": import_path(given.get("data"))}

    def _preset_layers(self) -> list[Values]:
        preset, task, control = PRESETS[self.preset], self.task_spec, self.control_spec
        usually = task.frozen and not self.grow_into
        choices = (self.freeze_encoder, control and control.frozen, usually)
        frozen = next(choice for choice in choices if choice is not None)
        own = task.presets.get(self.preset) or task.presets.get(FALLBACKS.get(self.preset, ""), {})
        recipe = {
            name: value(self.train_size) if callable(value) else value
            for name, value in own.items()
        }
        tuned = recipe.pop("tuned", {})
        if self.lora:  # an adapter needs about ten times the rate of full tuning
            tuned = {"learning_rates": (2e-4, 1e-3)}
        if self.tokenizer not in (None, BPE):
            recipe.pop("vocab_size", None)
        layers = [preset["training"], recipe, {} if frozen else tuned]
        if task is PACKED_LM and not frozen:
            layers.append(self._warm_recipe())
        if control and self.model in BASELINES:
            layers += [preset["shape"], {"encoder": TRANSFORMER.name, "control": control.name}]
            layers.append({"objective": "mlm" if task.objectives[0] == "mlm" else "clm"})
        rest = {"freeze_encoder": frozen, "data": task.default_data, "body_seed": self.seed}
        return [*layers, rest]

    def _warm_recipe(self) -> Values:
        """What `warm_start` and `muon_optimizer` do. The run lowers it for a wide model."""
        recipe: Values = {}
        if self.uses_checkpoint and (self.grow_into or self.embedding_init == "source"):
            recipe = {"embedding_init": "source", "embedding_std": NEW_EMBEDDING_STD}
        is_muon = self.optimizer == "muon" if "optimizer" in self.model_fields_set else recipe
        return recipe | ({"optimizer": "muon", "learning_rate": MUON_RATE} if is_muon else {})

    def at_width(self, width: int, source_width: int) -> Self:
        """With what came from the warm start's recipe lowered for models of these widths."""
        if self.task_spec is not PACKED_LM or self.freeze_encoder:
            return self
        given, lowered = self.model_fields_set, {}
        if self.optimizer == "muon" and not given & {"learning_rate", "learning_rates"}:
            lowered["learning_rate"] = round(MUON_RATE * width_factor(width), 6)
        if self.embedding_init == "source" and "embedding_std" not in given:
            lowered["embedding_std"] = round(NEW_EMBEDDING_STD * width_factor(source_width), 6)
        return self.replaced(None, **lowered)

    def _check(self) -> None:
        super()._check()
        self._check_task(self.task_spec)
        if self.control_spec:
            self._check_control(self.control_spec)
        require(
            self.tokenizer in (None, BPE) or not self.vocab_size,
            "vocab_size cannot change another model's tokenizer.",
        )
        require(
            self.tokenizer != BPE or self.task_spec.trains,
            "A model that is only scored needs the tokenizer that it was trained with, not bpe.",
        )
        require(
            self.embedding_init != "source" or (self.uses_checkpoint and self.task_spec.trains),
            "embedding_init source needs a pretrained model, and a task that trains.",
        )
        require(
            not self.grow_into or (self.task_spec is PACKED_LM and self.model not in BASELINES),
            "grow_into is for the task lm with a tokenizer, and needs a decoder as the model.",
        )
        changed = (self.control_spec, self.parts, self.layers, self.fresh_embeddings)
        require(
            not self.lora
            or not (any(changed) or self.freeze_encoder or self.embedding_init == "source"),
            "A LoRA adapter goes on a checkpoint as it is. Leave out controls, parts, layers, "
            "freezing and new embeddings.",
        )
        require(
            bool(self.good_column) == bool(self.bad_column), "Give good_column with bad_column."
        )
        require(self.tokenization == "moses" or self.language == "en", "language is for moses.")
        require(
            self.freeze_encoder or not self.trainable,
            "trainable names parts of a frozen body, but this run freezes nothing. Leave it unset.",
        )

    def _check_task(self, task: TaskSpec) -> None:
        usual = TaskOptions.defaults()
        for other in TASKS.values():
            for name in other.options.model_fields.keys() - task.options.model_fields.keys():
                needs = "lm, with a tokenizer" if other is PACKED_LM else other.name
                require(getattr(self, name) == usual[name], f"{name} is for the task {needs}.")
        require(
            task.data_format or self.data == task.default_data,
            f"The task {task.name} makes its own data, so it cannot use {self.data}. Leave out "
            "the data.",
        )
        require(
            task.trains or not (self.model in BASELINES or self.parts or self.layers),
            f"The task {task.name} scores a whole checkpoint as it is. Give a run folder or a Hub "
            "id, and leave out parts and layers.",
        )
        for one, other_way in ALTERNATIVES:
            values = getattr(self, one), getattr(self, other_way)
            require(None in values, f"Give {one} or {other_way}, not both.")
            require(values[1] != (), f"{other_way} is empty.")
            require(any(values) or not task.trains, f"Give {one} or {other_way}.")

    def _check_control(self, control: Control) -> None:
        require(
            control.needs_checkpoint or not (self.parts or self.layers),
            f"The control {control.name} carries nothing over, so leave out parts and layers.",
        )
        require(
            not (control.needs_checkpoint and self.model in BASELINES),
            f"The control {control.name} starts from a pretrained encoder, but model is "
            f"{self.model}. Give a run folder or a Hub id.",
        )
        require(
            control.frozen in (None, self.freeze_encoder),
            f"The control {control.name} means {control.description}, which "
            f"freeze_encoder={self.freeze_encoder} contradicts. Leave freeze_encoder unset.",
        )
