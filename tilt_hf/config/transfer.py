"""The settings of a transfer run."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, ClassVar, Self, Unpack

from pydantic import Field

from tilt_hf.config.controls import BASELINES, CONTROLS, RANDOM, SCRATCH, Control
from tilt_hf.config.data_options import FORMAT_SETTINGS, SPLIT_SETTINGS, DataOptions
from tilt_hf.config.fields import is_instance, setting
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
from tilt_hf.config.run import ENCODING_HELP, RunConfig, with_data_settings
from tilt_hf.config.task_options import SOURCE_SETTINGS, TaskOptions
from tilt_hf.config.tasks import AREA, LM, LOSS, METRICS, PACKED_LM, TASKS, Metric, TaskSpec
from tilt_hf.errors import require, unknown_name
from tilt_hf.models.encoders import TRANSFORMER
from tilt_hf.user_code import UserCode, import_path, is_import_path

if TYPE_CHECKING:
    from tilt_hf.config.keywords import ModelLike

FUTURE_ENCODER = "encoder"  # the model of a run that is only being planned
BPE = "bpe"
COLUMNS = ("text_column", "label_column", "input_column", "text_pair_column")
LOCATION_SETTINGS = ("revision", "text_column", "label_column", "encoding")  # of the model and data
READING_SETTINGS = (  # of other data, for any run
    *("sample_by", "data_config", "classes", "text_pair_column"),
    *SPLIT_SETTINGS,
    *FORMAT_SETTINGS,
)
AUDIT_SETTINGS = (*COLUMNS, "encoding", *SPLIT_SETTINGS, "column_names", "delimiter", "skiprows")
SCORE_SETTINGS = (
    *("tokenizer", "pack_length", "shots", "num_examples", "num_documents", "held_out", "seed"),
    *("good_column", "bad_column", "paradigm_column", "pair_order", "known_words_only"),
    *READING_SETTINGS,
    *SOURCE_SETTINGS,
    "vocab_size",
)


class TransferConfig(DataOptions, TaskOptions, RunConfig):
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

    compute_metrics: str | None = setting(
        "FILE.py:FUNCTION that computes more metrics from an EvalPrediction, as for Trainer",
        None,
        identity=False,
    )
    preprocess_logits_for_metrics: str | None = setting(
        "FILE.py:FUNCTION that reduces each batch's logits for compute_metrics, as for Trainer",
        None,
        identity=False,
    )

    if TYPE_CHECKING:

        def __init__(
            self,
            *,
            model: str | PathLike[str] | ModelLike,
            output_dir: str | PathLike[str] | None = None,
            **settings: Unpack[TransferKeywords],
        ) -> None: ...

    @property
    def task_spec(self) -> TaskSpec:
        return task_for_settings(vars(self))

    @property
    def control_spec(self) -> Control | None:
        return CONTROLS.get(self.control or (self.model if self.model in BASELINES else ""))

    @property
    def user_code(self) -> dict[str, UserCode]:
        """The definitions of the task and of the control, where they are a user's own."""
        specs = {"task": self.task_spec, "control": self.control_spec}
        return {kind: spec.code for kind, spec in specs.items() if spec and spec.code}

    @property
    def included_files(self) -> list[str]:
        files = [*self.include, *(code.file for code in self.user_code.values() if code.file)]
        return list(dict.fromkeys(str(Path(file).expanduser().resolve()) for file in files))

    @property
    def selection_metric(self) -> Metric:
        """The validation metric that picks the run's best weights and learning rate."""
        if self.metric_for_best_model:
            return METRICS[self.metric_for_best_model]
        return LOSS if self.task_spec.selects_on_loss else self.task_spec.metrics[0]

    @property
    def trainable_parts(self) -> tuple[str, ...]:
        """The parts of a frozen body that train: those that the user or the control names."""
        return (*self.trainable, *(self.control_spec.trainable if self.control_spec else ()))

    @property
    def uses_checkpoint(self) -> bool:
        """Whether the run starts from pretrained weights, changed by a control or not."""
        return self.control_spec is None or self.control_spec.needs_checkpoint

    @classmethod
    def preview(cls, **given: object) -> Self:
        """The encoder need not exist yet either."""
        return super().preview(**{"model": FUTURE_ENCODER} | given)

    @classmethod
    def _as_declared(cls, given: Values, objects: Mapping[str, object]) -> Values:
        """A class stands for its import path. A model's config or class has random weights."""
        if isinstance(given.get("data"), type):
            given["data"] = import_path(given["data"])
        given = with_data_settings(given, "data")
        model = given.get("model")
        is_class = isinstance(model, str) and ":" in model and is_import_path(model)
        has_no_weights = is_class or is_instance(objects.get("model"), "PreTrainedConfig")
        if has_no_weights and not given.get("control"):
            given["control"] = RANDOM.name if given.get("freeze_encoder") else SCRATCH.name
        return given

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

    def scaled_for_width(self, width: int, source_width: int) -> Self:
        """Finish the config: lower what came from the warm start's recipe for these widths.

        This is the only value that cannot be resolved before the model has been opened.
        """
        if self.task_spec is not PACKED_LM or self.freeze_encoder:
            return self
        given, lowered = self.model_fields_set, {}
        if self.optimizer == "muon" and not given & {"learning_rate", "learning_rates"}:
            lowered["learning_rate"] = round(MUON_RATE * width_factor(width), 6)
        if self.embedding_init == "source" and "embedding_std" not in given:
            lowered["embedding_std"] = round(NEW_EMBEDDING_STD * width_factor(source_width), 6)
        return self.replaced(**lowered)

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
            self.tokenizer != BPE or self.task_spec is PACKED_LM,
            "tokenizer bpe is for the task lm. Give a tokenizer's Hub id or folder instead.",
        )
        require(
            not self.compute_metrics or self.task_spec.trains,
            f"compute_metrics is for a task that trains, and {self.task} does not.",
        )
        require(
            self.compute_metrics or not self.preprocess_logits_for_metrics,
            "preprocess_logits_for_metrics does nothing without compute_metrics.",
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
        metrics = [m.name for m in task.metrics if m is not AREA and not m.name.startswith("long_")]
        if self.metric_for_best_model not in (None, *metrics):
            raise unknown_name("metric_for_best_model", self.metric_for_best_model, metrics)
        require(
            task.code is None or task.code.sha256,
            f"The task {task.name} is a user's own. Give the file that registers it as include.",
        )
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
            control.code is None or control.code.sha256,
            f"The control {control.name} is a user's own. Give the file that registers it as "
            "include.",
        )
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


def task_for_settings(settings: Values) -> TaskSpec:
    """Return the task of these settings. With a tokenizer or a pack_length, `lm` is `packed_lm`."""
    task = TASKS[settings["task"]]
    is_packed = task is LM and (settings.get("tokenizer") or settings.get("pack_length"))
    return PACKED_LM if is_packed else task
