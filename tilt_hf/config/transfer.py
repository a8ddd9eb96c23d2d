"""This module declares the settings of a transfer run, which applies a model to a new task."""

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
    DERIVED_EMBEDDINGS,
    EMBEDDING_EPSILON,
    FALLBACKS,
    LAYER_SLOWDOWN,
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

FUTURE_ENCODER = "encoder"  # This is the placeholder model of a run that is only being planned.
BPE = "bpe"
COLUMNS = ("text_column", "label_column", "input_column", "text_pair_column")
# These settings say where to find the model, and where the text and labels are in the data.
LOCATION_SETTINGS = ("revision", "text_column", "label_column", "encoding")
# These settings say how to read the data when any run is scored on new data.
READING_SETTINGS = (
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
    """A `TransferConfig` holds all the settings for training or scoring a model on a new task.

    It checks the settings when it is created, and fills in the missing ones from the preset and the
    task. Settings that belong to other tasks keep their defaults. It cannot be changed afterwards,
    but `model_copy(update=...)` returns a changed copy.

    Args:
        model: The pretrained model, or `"random"` or `"scratch"` for a baseline.
        output_dir: The run folder. It is required.
        **settings: Any other setting that `transfer` takes. A value of None counts as not given.

    Raises:
        TiltError: If a setting is unknown, has an invalid value, belongs to another task, or
            conflicts with another setting.

    Examples:
        >>> from tilt_hf import TransferConfig
        >>> config = TransferConfig(model="random", output_dir="runs/random", task="lm")
        >>> config.data, config.freeze_encoder
        ('ptb', True)
    """

    group_title: ClassVar = "Model and target"
    kind: ClassVar = "transfer"

    # The model and the data enter a run's identity by their digests, not by their paths.
    model: str = setting(
        "The pretrained model to transfer, as a run folder or a Hub id. For a baseline without "
        "pretraining, give random (a frozen random body) or scratch (everything trains).",
        identity=False,
    )
    revision: str | None = setting(
        "The branch, tag or commit to load, when the model is on the Hub.", None, identity=False
    )
    control: str | None = setting(
        "Train this baseline instead of the pretrained body. `tilt-hf list` describes each "
        "control.",
        None,
        choices=CONTROLS,
    )
    objective: str | None = setting(
        "Whether the model random or scratch is causal (clm) or bidirectional (mlm). The default "
        "is what the task prefers.",
        None,
        choices=("clm", "mlm"),
        identity=False,
    )
    freeze_encoder: bool = setting(
        "Freeze the body, so that only the embeddings and the head train. The default is true, "
        "except for scratch, grow_into, and the tasks classify and regress."
    )
    trainable: tuple[str, ...] = setting(
        "The parts of a frozen body that still train, such as norms, final_norm or layers.0.", ()
    )
    parts: tuple[str, ...] | None = setting(
        "Keep the pretrained weights of only these parts of the body, such as attention, "
        "feed_forward or norms. The other parts get random weights.",
        None,
    )
    layers: tuple[Annotated[int, Field(ge=0)], ...] | None = setting(
        "Keep the pretrained weights of only these layers, counted from 0. The other layers get "
        "random weights.",
        None,
    )

    body_seed: int = setting(
        "The seed of the body's random or shuffled weights. The default is the value of seed.",
        ge=0,
        le=2**32 - 1,
    )
    task: str = setting(
        "The target task to train and score the model on. `tilt-hf list` describes each task.",
        LM.name,
        choices=TASKS,
    )
    data: str = setting(
        "The target data: a name from `tilt-hf list`, a file, a folder or a Hub dataset.",
        identity=False,
    )
    data_config: str | None = setting(
        "The config to load, when the data is a Hub dataset.", None, identity=False
    )
    text_column: str = setting(
        "The column that holds the text, in a table or a Hub dataset.", "text", identity=False
    )
    label_column: str = setting(
        "The column that holds the label, in a table or a Hub dataset.", "label", identity=False
    )
    encoding: str | None = setting(ENCODING_HELP, None, identity=False)
    embedding_init: str = setting(
        "How new embeddings are initialised. With source, each starts near one of the pretrained "
        "model's embeddings. With mixture, which is the default for grow_into, each is a random "
        "mixture of all of them.",
        "random",
        choices=("random", *DERIVED_EMBEDDINGS),
    )
    tie_embeddings: bool | None = setting(
        "Keep a separate output layer equal to the embeddings during training, without changing "
        "the model's config. By default this is done only if embedding_init is mixture and the "
        "pretrained model's two tables were tied.",
        None,
    )
    embedding_epsilon: float = setting(
        "If above 0, Adam's epsilon for tied embeddings is this fraction of the root mean square "
        "of their gradient. That protects the embeddings of rare tokens. The default is 0.25 if "
        "embedding_init is mixture and the optimizer is muon.",
        0.0,
        ge=0,
    )
    grow_into: str | None = setting(
        "A wider or deeper architecture of the same model type, as a Hub id or a folder. It is "
        "filled with copies of the model's weights, and trained in its place.",
        None,
        identity=False,
    )
    layer_slowdown: float = setting(
        "With grow_into, the pretrained layers are rescaled so that the matrices which read their "
        "input change this many times more slowly. The default is 3 if embedding_init is mixture.",
        1.0,
        ge=1,
    )
    vocab_size: int | None = setting(
        "The size of the target vocabulary: the number of most frequent words to keep, or the "
        "size of the new tokenizer when tokenizer is bpe.",
        None,
        ge=1,
    )

    learning_rates: tuple[Annotated[float, Field(ge=1e-12)], ...] | None = setting(
        "Train once with each of these learning rates, and keep the model with the best "
        "validation score.",
        None,
    )
    max_steps: int | None = setting(
        "The number of training steps. Give this or num_train_epochs.", None, ge=1
    )
    num_train_epochs: float | None = setting(
        "The number of passes over the training data.", None, ge=1e-6
    )
    eval_steps: int | None = setting(
        "The number of steps between validations. The default is one epoch.", None, ge=1
    )
    patience: int = setting(
        "Stop early after this many validations without improvement, not counting those during "
        "the warm-up. A value of 0 turns early stopping off.",
        3,
        ge=0,
    )

    compute_metrics: str | None = setting(
        "A function, given as FILE.py:FUNCTION, that computes extra metrics from an "
        "EvalPrediction, as in Trainer.",
        None,
        identity=False,
    )
    preprocess_logits_for_metrics: str | None = setting(
        "A function, given as FILE.py:FUNCTION, that reduces each batch's logits before they are "
        "collected for compute_metrics, as in Trainer.",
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
        """Return where the run's task and baseline (control) are defined, if a user wrote them."""
        specs = {"task": self.task_spec, "control": self.control_spec}
        return {kind: spec.code for kind, spec in specs.items() if spec and spec.code}

    @property
    def included_files(self) -> list[str]:
        files = [*self.include, *(code.file for code in self.user_code.values() if code.file)]
        return list(dict.fromkeys(str(Path(file).expanduser().resolve()) for file in files))

    @property
    def selection_metric(self) -> Metric:
        """Return the validation metric that selects the run's best weights and learning rate."""
        if self.metric_for_best_model:
            return METRICS[self.metric_for_best_model]
        return LOSS if self.task_spec.selects_on_loss else self.task_spec.metrics[0]

    @property
    def trainable_parts(self) -> tuple[str, ...]:
        """Return the names of the model's components that train although the rest is frozen.

        They come from the setting `trainable` and from the chosen baseline (control), if any.
        """
        return (*self.trainable, *(self.control_spec.trainable if self.control_spec else ()))

    @property
    def uses_checkpoint(self) -> bool:
        """Return whether the run loads pretrained weights, even if it then shuffles them."""
        return self.control_spec is None or self.control_spec.needs_checkpoint

    @classmethod
    def preview(cls, **given: object) -> Self:
        """Return the config that these settings resolve to, without an `output_dir` or `model`."""
        return super().preview(**{"model": FUTURE_ENCODER} | given)

    @classmethod
    def _as_declared(cls, given: Values, objects: Mapping[str, object]) -> Values:
        """Replace a class given as `data` by its import path, and resolve paths of data files.

        A model that is given as a config or a class has no pretrained weights, so the run becomes a
        baseline with random weights: `random` (frozen) or `scratch` (fully trained).
        """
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
        preset = PRESETS[self.preset]
        task = self.task_spec
        control = self.control_spec
        frozen_by_default = task.frozen and not self.grow_into
        choices = (self.freeze_encoder, control and control.frozen, frozen_by_default)
        frozen = next(choice for choice in choices if choice is not None)
        task_preset = task.presets.get(self.preset) or task.presets.get(
            FALLBACKS.get(self.preset, ""), {}
        )
        recipe = {
            name: value(self.train_size) if callable(value) else value
            for name, value in task_preset.items()
        }
        tuned = recipe.pop("tuned", {})
        if self.lora:  # A LoRA adapter needs about ten times the learning rate of fine-tuning.
            tuned = {"learning_rates": (2e-4, 1e-3)}
        if self.tokenizer not in (None, BPE):
            recipe.pop("vocab_size", None)
        layers = [preset["training"], recipe, {} if frozen else tuned]
        if task is PACKED_LM and not frozen:
            layers.append(self._warm_recipe())
        if control and self.model in BASELINES:
            layers += [preset["shape"], {"encoder": TRANSFORMER.name, "control": control.name}]
            layers.append({"objective": "mlm" if task.objectives[0] == "mlm" else "clm"})
        derived = {"freeze_encoder": frozen, "data": task.default_data, "body_seed": self.seed}
        return [*layers, derived]

    @property
    def derives_embeddings(self) -> bool:
        """Return whether the new embeddings are computed from the pretrained model's."""
        return self.embedding_init in DERIVED_EMBEDDINGS

    def _warm_recipe(self) -> Values:
        """Return the embedding and optimizer defaults that `warm_start` and `muon_optimizer` use.

        They apply when a pretrained model is enlarged (`grow_into`) or the new embeddings are
        derived from its own, and Muon's learning rate applies whenever the optimizer is Muon.
        `scaled_for_width` later lowers the learning rate and `embedding_std` for a wide model.
        """
        recipe: Values = {}
        if self.uses_checkpoint and (self.grow_into or self.derives_embeddings):
            recipe = {"embedding_init": "mixture", "embedding_std": NEW_EMBEDDING_STD}
            if self.grow_into and self.embedding_init != "source":
                recipe["layer_slowdown"] = LAYER_SLOWDOWN
        is_muon = self.optimizer == "muon" if "optimizer" in self.model_fields_set else recipe
        if recipe and is_muon and self.embedding_init != "source":
            recipe["embedding_epsilon"] = EMBEDDING_EPSILON
        return recipe | ({"optimizer": "muon", "learning_rate": MUON_RATE} if is_muon else {})

    def scaled_for_width(self, width: int, source_width: int) -> Self:
        """Return a copy in which Muon's default learning rate and `embedding_std` suit the model.

        The rate is lowered for a large `width` (hidden size), and `embedding_std` for a large
        `source_width` (the pretrained model's hidden size). These are the only values that cannot
        be resolved before the model has been loaded.
        """
        if self.task_spec is not PACKED_LM or self.freeze_encoder:
            return self
        given = self.model_fields_set
        lowered = {}
        if self.optimizer == "muon" and not given & {"learning_rate", "learning_rates"}:
            lowered["learning_rate"] = round(MUON_RATE * width_factor(width), 6)
        if self.derives_embeddings and "embedding_std" not in given:
            lowered["embedding_std"] = round(NEW_EMBEDDING_STD * width_factor(source_width), 6)
        return self.replaced(**lowered)

    def _check(self) -> None:
        super()._check()
        self._check_task(self.task_spec)
        if self.control_spec:
            self._check_control(self.control_spec)
        require(
            self.tokenizer in (None, BPE) or not self.vocab_size,
            "vocab_size cannot change the size of an existing tokenizer. Leave vocab_size out, "
            "or set tokenizer to bpe to train a new one.",
        )
        require(
            self.tokenizer != BPE or self.task_spec.trains,
            "This task scores a model without training it, so it needs the tokenizer that the "
            "model was trained with, not bpe. Leave tokenizer out.",
        )
        require(
            self.tokenizer != BPE or self.task_spec is PACKED_LM,
            "Setting tokenizer to bpe trains a new tokenizer, which only the task lm supports. "
            "Give a tokenizer's Hub id or folder instead.",
        )
        require(
            not self.compute_metrics or self.task_spec.trains,
            f"compute_metrics is for a task that trains, and the task {self.task} only scores a "
            "model. Leave compute_metrics out.",
        )
        require(
            self.compute_metrics or not self.preprocess_logits_for_metrics,
            "preprocess_logits_for_metrics does nothing without compute_metrics. Give both, or "
            "neither.",
        )
        require(
            not self.derives_embeddings or (self.uses_checkpoint and self.task_spec.trains),
            f"Setting embedding_init to {self.embedding_init} needs a pretrained model and a task "
            "that trains. Leave embedding_init out for this run.",
        )
        require(
            self.layer_slowdown == 1 or self.grow_into,
            "layer_slowdown applies only to a model that is grown. Give grow_into, or leave "
            "layer_slowdown out.",
        )
        require(
            not self.tie_embeddings or (self.task_spec in (LM, PACKED_LM) and not self.lora),
            "tie_embeddings is for the task lm, and cannot be combined with lora. Leave it out.",
        )
        require(
            not self.grow_into or (self.task_spec is PACKED_LM and self.model not in BASELINES),
            "grow_into is for the task lm with a tokenizer, and needs a pretrained decoder as "
            "the model. Give those, or leave grow_into out.",
        )
        changed = (self.control_spec, self.parts, self.layers, self.fresh_embeddings)
        require(
            not self.lora or not (any(changed) or self.freeze_encoder or self.derives_embeddings),
            "A LoRA adapter is trained on top of an unchanged checkpoint. With lora, leave out "
            "control, parts, layers, freeze_encoder, fresh_embeddings and embedding_init.",
        )
        require(
            bool(self.good_column) == bool(self.bad_column),
            "Give good_column and bad_column together, or neither of them.",
        )
        require(
            self.tokenization == "moses" or self.language == "en",
            "language selects the rules of the Moses tokenizer. Set tokenization to moses, or "
            "leave language out.",
        )
        require(
            self.freeze_encoder or not self.trainable,
            "trainable names parts of a frozen body, but this run freezes nothing. Leave it unset.",
        )

    def _check_task(self, task: TaskSpec) -> None:
        defaults = TaskOptions.defaults()
        for other in TASKS.values():
            for name in other.options.model_fields.keys() - task.options.model_fields.keys():
                require(
                    getattr(self, name) == defaults[name],
                    f"{name} is for the task {_task_label(other)}, but this run's task is "
                    f"{_task_label(task)}. Leave it out, or change the task.",
                )
        metrics = [
            metric.name
            for metric in task.metrics
            if metric is not AREA and not metric.name.startswith("long_")
        ]
        if self.metric_for_best_model not in (None, *metrics):
            raise unknown_name("metric_for_best_model", self.metric_for_best_model, metrics)
        require(
            task.code is None or task.code.sha256,
            f"The task {task.name} was defined by a user, and its code is not loaded. Pass the "
            "Python file that registers it in the setting include.",
        )
        require(
            task.data_format or self.data == task.default_data,
            f"The task {task.name} makes its own data, so it cannot use {self.data}. Leave out "
            "the data.",
        )
        require(
            task.trains or not (self.model in BASELINES or self.parts or self.layers),
            f"The task {task.name} scores a whole checkpoint without training it. Give a run "
            "folder or a Hub id as the model, and leave out parts and layers.",
        )
        for first, second in ALTERNATIVES:
            values = getattr(self, first), getattr(self, second)
            require(None in values, f"Give {first} or {second}, not both.")
            require(values[1] != (), f"{second} is empty. Give at least one value.")
            require(any(values) or not task.trains, f"Give {first} or {second}.")

    def _check_control(self, control: Control) -> None:
        require(
            control.code is None or control.code.sha256,
            f"The control {control.name} was defined by a user, and its code is not loaded. Pass "
            "the Python file that registers it in the setting include.",
        )
        require(
            control.needs_checkpoint or not (self.parts or self.layers),
            f"The control {control.name} keeps no pretrained weights, so leave out parts and "
            "layers, which choose the weights to keep.",
        )
        require(
            not (control.needs_checkpoint and self.model in BASELINES),
            f"The control {control.name} starts from a pretrained model, but model is "
            f"{self.model}. Give a run folder or a Hub id as the model.",
        )
        require(
            control.frozen in (None, self.freeze_encoder),
            f"freeze_encoder={self.freeze_encoder} contradicts the control {control.name} "
            f"({control.description}). Leave freeze_encoder unset.",
        )


def _task_label(task: TaskSpec) -> str:
    return "lm with a tokenizer" if task is PACKED_LM else task.name


def task_for_settings(settings: Values) -> TaskSpec:
    """Return the description of the task that these settings select.

    If `tokenizer` or `pack_length` is set, the task `lm` becomes `packed_lm`, which trains on
    documents that are joined and cut to a fixed length.
    """
    task = TASKS[settings["task"]]
    is_packed = task is LM and (settings.get("tokenizer") or settings.get("pack_length"))
    return PACKED_LM if is_packed else task
