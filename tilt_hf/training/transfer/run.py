"""This module defines `transfer`, which trains, scores and saves a model on a target task."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal, TypeAlias, Unpack, overload

import numpy as np
from accelerate import PartialState
from transformers import PreTrainedConfig, PreTrainedModel, TrainerControl, TrainerState

from tilt_hf.adapters import Capabilities, adapter_for
from tilt_hf.config.data_options import FORMAT_SETTINGS
from tilt_hf.config.extensions import describe_extensions
from tilt_hf.config.fields import with_config_signature
from tilt_hf.config.keywords import TransferKeywords
from tilt_hf.config.run import command_for
from tilt_hf.config.tasks import CLASSIFY, REGRESS
from tilt_hf.config.transfer import COLUMNS, TransferConfig
from tilt_hf.data.files.resolve import data_label
from tilt_hf.data.labels import LabelsAreScores
from tilt_hf.data.overlap import NO_FINGERPRINTS, save_fingerprints
from tilt_hf.errors import add_note, collecting_notes
from tilt_hf.runs import RunFolder, RunResult
from tilt_hf.storage import Json
from tilt_hf.tasks.task import Scored, Task
from tilt_hf.tasks.user_metrics import UserMetrics
from tilt_hf.training.bodies.freezing import FrozenEncoderCallback
from tilt_hf.training.bodies.loading import generation_tokenizer
from tilt_hf.training.bodies.lora import save_model
from tilt_hf.training.bodies.weights import copy_of, keeping_random_state, parameter_counts
from tilt_hf.training.engine.cycle import (
    callback_states,
    open_trackers,
    require_not_diverged,
    restore_callbacks,
    to_trainer_metrics,
)
from tilt_hf.training.engine.distributed import run_on_main_process
from tilt_hf.training.engine.hardware import (
    check_fits,
    check_model,
    describe_environment,
    describe_hardware,
    explain_resource_errors,
)
from tilt_hf.training.engine.kernels import fast_kernels, prepare_process
from tilt_hf.training.engine.launch import (
    Callbacks,
    check_engine,
    check_launch,
    finalize_run,
    print_notes,
    run_once,
    training_arguments,
)
from tilt_hf.training.preview import Preview
from tilt_hf.training.transfer.run_trainer import RunTrainer, Trial
from tilt_hf.training.transfer.search import search_learning_rates
from tilt_hf.training.transfer.start import (
    StartingPoint,
    build_model,
    load_task,
    open_starting_point,
)

Model: TypeAlias = str | os.PathLike[str] | PreTrainedModel | PreTrainedConfig | TransferConfig


@overload
def transfer(
    model: Model,
    output_dir: str | os.PathLike[str] | None = None,
    *,
    callbacks: Callbacks = (),
    dry_run: Literal[False] = False,
    **settings: Unpack[TransferKeywords],
) -> RunResult: ...


@overload
def transfer(
    model: Model,
    output_dir: str | os.PathLike[str] | None = None,
    *,
    callbacks: Callbacks = (),
    dry_run: Literal[True],
    **settings: Unpack[TransferKeywords],
) -> Preview: ...


@overload
def transfer(model: TransferConfig, *, dry_run: bool) -> RunResult | Preview: ...


@with_config_signature(TransferConfig)
def transfer(
    model: Model,
    output_dir: str | os.PathLike[str] | None = None,
    *,
    callbacks: Callbacks = (),
    dry_run: bool = False,
    **settings: Unpack[TransferKeywords],
) -> RunResult | Preview:
    """Give a pretrained model new embeddings and a new head, and train and score it on a task.

    The model's body, which is everything but its embeddings and head, is kept. For language
    modelling, parsing and probing it is frozen by default. Repeating the call resumes an unfinished
    run, or returns the results of a finished one. The objects that you pass are not modified.

    Args:
        model: The pretrained model, as a `RunResult`, a folder, a Hub id or a `transformers` model.
            `"random"`, `"scratch"` or a `transformers` config starts from random weights. You may
            instead pass a `TransferConfig` with all the settings.
        output_dir: The folder for the model, its results and its checkpoints.
        callbacks: A list of `TrainerCallback`s, as for `Trainer`.
        dry_run: If true, nothing is trained, and a printable preview of the settings, the splits
            and a few examples is returned.
        **settings: Any flag of `tilt-hf transfer`, such as `control="shuffled"`. `data` may also be
            a `Dataset` or a `DatasetDict` (streamed or not) with text or `input_ids`. `tokenizer`
            may be a tokenizer object, and `compute_metrics` may be a function.

    Returns:
        A `RunResult` with the validation and test scores in `metrics`, or the preview if `dry_run`
        is true.

    Raises:
        TiltError: If a setting, the data or the model is invalid, if `output_dir` holds a different
            run, or if training diverges.

    Examples:
        >>> from tilt_hf import load_artlang, pretrain, transfer
        >>> model = pretrain("dyck", "runs/dyck", preset="tiny", max_steps=20)
        >>> data = load_artlang("markov", vocab_size=50, num_sentences=500, num_held_out=50)
        >>> run = transfer(model, "runs/markov", data=data, preset="tiny", max_steps=20)
        >>> perplexity = run.metrics["test_perplexity"]
    """
    if isinstance(model, TransferConfig):
        config = model.model_copy(update={**settings, "output_dir": output_dir or model.output_dir})
    else:
        output_dir = output_dir or ("unused" if dry_run else None)
        config = TransferConfig(model=model, output_dir=output_dir, **settings)
    execute = _preview if dry_run else partial(run_transfer, callbacks=callbacks or ())
    try:
        return execute(config)
    except LabelsAreScores:  # Nothing has been written yet, so the run can start again.
        if config.task_spec is not CLASSIFY:
            raise
    add_note(f"The labels are scores rather than classes, so the task is {REGRESS.name}.")
    return execute(config.model_copy(update={"task": REGRESS.name}))


def _preview(config: TransferConfig) -> Preview:
    """Return the settings, notes and first examples that a dry run shows."""
    with collecting_notes() as notes:
        start = open_starting_point(config)
        config = config.scaled_for_width(start.adapter.config.hidden_size, start.source_width)
        task = load_task(config, start, RunFolder(config.output_dir), is_preview=True)
    return Preview.of_task(config, notes, task)


def run_transfer(
    settings: TransferConfig, check: Callable[[], None] | None = None, callbacks: Callbacks = ()
) -> RunResult:
    """Run or resume the transfer that `settings` describes, and return its results.

    If `check` is given, it is called after the inputs are read and before anything is written.
    """
    with explain_resource_errors(settings.output_dir), keeping_random_state():
        check_launch(settings, callbacks)
        prepare_process()
        folder = RunFolder(settings.output_dir)
        with collecting_notes() as notes:
            start = open_starting_point(settings)
            settings = settings.scaled_for_width(
                start.adapter.config.hidden_size, start.source_width
            )
            check_engine(settings, start.adapter)
            task = load_task(settings, start, folder)
            prepared = None if folder.is_finished else _prepare(settings, start, task)
        identity = _identity(settings, start, task)
        if check:
            check()

        def train(locked: RunFolder, outcome: Json) -> None:
            assert prepared is not None
            print_notes(notes)
            prepared.run(locked, callbacks, outcome | {"notes": notes})

        names = {"model": start.name, "data": task.identity["name"]}
        return run_once(settings, identity, names, callbacks, train)


def _identity(settings: TransferConfig, start: StartingPoint, task: Task) -> Json:
    """Return the settings and the digests of the model, data and code that decide the result."""
    body = start.adapter.describe_body()
    identity = settings.identity(model=start.identity, body=body, data=task.identity)
    code = {kind: definition.sha256 for kind, definition in settings.user_code.items()}
    if settings.compute_metrics:
        code["compute_metrics"] = UserMetrics.of(settings).sha256
    optional = {
        "checkpoint_sha256": start.digest,
        "model_code_sha256": start.adapter.code_digest(),
        "code": code,
    }
    return identity | {key: value for key, value in optional.items() if value}


def _prepare(settings: TransferConfig, start: StartingPoint, task: Task) -> "_PreparedTransfer":
    """Build the model that will be trained, and check that it fits in memory and can run."""
    if settings.task_spec.trains:
        skeleton = partial(build_model, settings, start, task, random=True)
        check_fits(settings, skeleton, float(task.lengths["train"].mean()))
    model = build_model(settings, start, task)
    if settings.trainable_parts:
        # This raises an error if `trainable` names a part that the model does not have.
        FrozenEncoderCallback(settings.trainable_parts).frozen_parameters(model)
    capabilities, precision = check_model(
        settings, start.adapter, partial(copy_of, model), task.longest, is_lm=task.is_lm
    )
    task.tokenizer = adapter_for(model.config).tokenizer_to_save(task.tokenizer)
    return _PreparedTransfer(settings, start, task, model, capabilities, precision)


@dataclass(frozen=True)
class _PreparedTransfer:
    """This class holds a transfer that has passed its checks and is ready to train."""

    settings: TransferConfig
    start: StartingPoint
    task: Task
    model: PreTrainedModel
    capabilities: Capabilities
    precision: str

    def run(self, folder: RunFolder, callbacks: Callbacks, outcome: Json) -> None:
        """Train the model, score the held-out splits, and save the run.

        The entries of `outcome` are added to the run's results.
        """
        settings = self.settings
        scores_by_rate: dict[str, float | None] = {}
        if settings.learning_rates and settings.task_spec.trains:
            train = partial(self._train_one_of_several, callbacks)
            trial, scores_by_rate = search_learning_rates(
                settings, folder, partial(copy_of, self.model), train
            )
        with open_trackers(settings) as trackers:
            listeners = [*callbacks, *trackers]
            if not settings.task_spec.trains:
                compute = {"steps": 0, "tokens": 0, **parameter_counts(self.model), "seconds": 0}
                trial = Trial(
                    self.model, {"learning_rate": None, "compute": compute, "history": []}
                )
            elif not settings.learning_rates:
                trial = self._train(self.model, settings.learning_rate, folder.path, listeners)
            scores = self._score(trial)
            if listeners:
                self._log_test_scores(trial, scores, listeners, folder.path)
        outcome = outcome | {
            "learning_rate": {
                "chosen": trial.summary["learning_rate"],
                "validation": scores_by_rate,
            }
        }
        run_on_main_process(partial(self._save, folder, trial, scores, outcome))

    def _train_one_of_several(
        self, callbacks: Callbacks, model: PreTrainedModel, rate: float, folder: Path
    ) -> Trial:
        """Train at one learning rate of a search, as a separate run in the experiment trackers.

        The callbacks are reset afterwards, so that state such as an early-stopping counter does not
        carry over to the next learning rate.
        """
        states = callback_states(callbacks)
        try:
            with open_trackers(self.settings, f"-{rate:g}") as trackers:
                return self._train(model, rate, folder, [*callbacks, *trackers])
        finally:
            restore_callbacks(callbacks, states)

    def _train(
        self, model: PreTrainedModel, rate: float | None, folder: Path, callbacks: Callbacks
    ) -> Trial:
        """Train a model at one learning rate, and check that it has not diverged."""
        settings = self.settings
        task = self.task
        assert rate is not None
        arm = f"{settings.control or 'pretrained'} {self.start.adapter.describe_body()['encoder']}"
        title = f"Transferring the {arm} to {task.identity['name']} ({settings.task})"
        title += f", {describe_hardware(settings, self.precision)}"
        title += f" at learning rate {rate:g}" if settings.learning_rates else ""
        trainer = RunTrainer(
            model,
            task,
            settings,
            capabilities=self.capabilities,
            precision=self.precision,
            learning_rate=rate,
            folder=folder,
            title=title,
            callbacks=callbacks,
        )
        trial = trainer.run()

        def untrained_loss() -> float:
            untrained = build_model(settings, self.start, task).to(trial.model.device)
            return task.score(untrained, task.selection_split)[0][f"{task.selection_split}_loss"]

        if task.is_lm and settings.task_spec.selects_on_loss:
            require_not_diverged(trial.summary["score"], len(task.tokenizer), untrained_loss)
        return trial

    def _score(self, trial: Trial) -> dict[str, Scored]:
        """Return the scores and predictions of the model in `trial`, for each held-out split."""
        model = trial.model.to(PartialState().device)
        known = {self.task.selection_split: trial.validation}
        with fast_kernels(model):
            splits = [split for split in self.task.lengths if split != "train"]
            return {split: known.get(split) or self.task.score(model, split) for split in splits}

    def _log_test_scores(
        self, trial: Trial, scores: dict[str, Scored], listeners: Callbacks, folder: Path
    ) -> None:
        """Send the test scores to the callbacks and trackers, as a final `on_log` event."""
        step = trial.summary["compute"]["steps"]
        metric = self.settings.selection_metric
        args = training_arguments(
            self.settings, self.precision, step or 1, step or 1, metric, folder
        )
        args.learning_rate = trial.summary["learning_rate"] or 0.0
        state = TrainerState(global_step=step, max_steps=step)
        state.is_world_process_zero = args.process_index == 0
        state.is_local_process_zero = args.local_process_index == 0
        logs: dict[str, float] = {}
        for split in scores.keys() - {self.task.selection_split}:
            logs |= to_trainer_metrics(scores[split][0], self.task.selection_split)
        keywords = {"model": trial.model, "processing_class": self.task.tokenizer, "logs": logs}
        for listener in listeners:
            callback = listener() if isinstance(listener, type) else listener
            callback.on_log(args, state, TrainerControl(), **keywords)

    def _save(
        self, folder: RunFolder, trial: Trial, scores: dict[str, Scored], outcome: Json
    ) -> None:
        """Write the model, the tokenizer, the predictions and the results to the run's folder."""
        settings = self.settings
        start = self.start
        task = self.task
        model = trial.model
        if training_format := task.training_format:
            training_format.record_in(model.config)
        save_model(model, folder.path)
        is_causal = task.is_lm and not start.adapter.is_bidirectional
        (generation_tokenizer(task.tokenizer) if is_causal else task.tokenizer).save_pretrained(
            folder.path
        )
        trained_on = task.trained_on if settings.task_spec.trains else NO_FINGERPRINTS
        save_fingerprints(folder.path, np.union1d(trained_on, start.trained_on))
        metrics: Json = {}
        for split, (split_metrics, records) in scores.items():
            task.save_predictions(folder.path, split, records)
            metrics |= split_metrics

        command_values = {"model": start.name, "data": task.identity["name"]}
        for name in ("tokenizer", "grow_into"):
            if (path := getattr(settings, name)) and Path(path).expanduser().exists():
                command_values[name] = data_label(Path(path).expanduser())
        compute = trial.summary["compute"]
        state = PartialState()
        pretraining = start.pretraining
        outcome = outcome | {
            "metrics": metrics | task.facts(),
            "compute": compute | (task.token_counts(compute["tokens"]) if compute["steps"] else {}),
            "environment": describe_environment(state.device, self.precision, state.num_processes),
            "warnings": (pretraining or {}).get("warnings", []) + task.warnings(metrics),
            "embeddings": "kept" if task.keeps_embeddings else "new",
            "columns": {name: getattr(settings, name) for name in (*COLUMNS, *FORMAT_SETTINGS)},
            "pretraining": pretraining,
            "command": command_for(settings, **command_values, mixed_precision=self.precision),
        }
        if extensions := describe_extensions([settings.task_spec], [settings.control_spec]):
            outcome["extensions"] = extensions
        if settings.compute_metrics:
            outcome["custom_metrics"] = sorted(task.more_metric_names)
        finalize_run(folder, outcome, trial.summary["history"])
