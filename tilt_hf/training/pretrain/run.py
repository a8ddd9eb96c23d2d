"""This module defines `pretrain`, which loads the data, and checks, trains and saves a model."""

import os
import shutil
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Literal, TypeAlias, Unpack, overload

import numpy as np
from accelerate import Accelerator
from transformers import PreTrainedModel

from tilt_hf.adapters import Capabilities, adapter_for
from tilt_hf.config.fields import with_config_signature
from tilt_hf.config.keywords import DatasetLike, PretrainKeywords
from tilt_hf.config.pretrain import PretrainConfig
from tilt_hf.config.run import command_for
from tilt_hf.config.tasks import LOSS
from tilt_hf.data.files.resolve import data_label
from tilt_hf.data.overlap import load_fingerprints, save_fingerprints
from tilt_hf.errors import collecting_notes, require
from tilt_hf.measures import flop_per_token
from tilt_hf.runs import RESULTS, RunFolder, RunResult
from tilt_hf.storage import PARTIAL, Json, sync_to_disk, write_json
from tilt_hf.synthetic.language import Language
from tilt_hf.training.bodies.loading import generation_tokenizer, model_to_resume
from tilt_hf.training.bodies.lora import save_model
from tilt_hf.training.bodies.weights import (
    body_digest,
    keeping_random_state,
    parameter_counts,
    seeded_rng,
)
from tilt_hf.training.engine.cycle import (
    build_distributed_model,
    open_trackers,
    require_not_diverged,
)
from tilt_hf.training.engine.distributed import run_on_main_process
from tilt_hf.training.engine.hardware import (
    check_fits,
    check_model,
    describe_environment,
    describe_hardware,
    explain_resource_errors,
    uses_cpu,
)
from tilt_hf.training.engine.kernels import prepare_process, set_gradient_checkpointing
from tilt_hf.training.engine.launch import (
    Callbacks,
    check_engine,
    check_launch,
    finalize_run,
    print_notes,
    run_once,
    training_arguments,
)
from tilt_hf.training.pretrain.loop import PretrainingLoop
from tilt_hf.training.pretrain.schedule import training_schedule
from tilt_hf.training.pretrain.setup import PretrainingSetup, prepare_pretraining
from tilt_hf.training.pretrain.validation import SourceValidation
from tilt_hf.training.preview import EXAMPLES, Preview

SourceLike: TypeAlias = str | os.PathLike[str] | DatasetLike | PretrainConfig | None


@overload
def pretrain(
    source: SourceLike = None,
    output_dir: str | os.PathLike[str] | None = None,
    *,
    callbacks: Callbacks = (),
    dry_run: Literal[False] = False,
    **settings: Unpack[PretrainKeywords],
) -> RunResult: ...


@overload
def pretrain(
    source: SourceLike = None,
    output_dir: str | os.PathLike[str] | None = None,
    *,
    callbacks: Callbacks = (),
    dry_run: Literal[True],
    **settings: Unpack[PretrainKeywords],
) -> Preview: ...


@overload
def pretrain(
    source: type[Language],
    output_dir: str | os.PathLike[str] | None = None,
    *,
    callbacks: Callbacks = (),
    dry_run: Literal[False] = False,
    **settings: object,
) -> RunResult: ...


@overload
def pretrain(
    source: type[Language],
    output_dir: str | os.PathLike[str] | None = None,
    *,
    callbacks: Callbacks = (),
    dry_run: Literal[True],
    **settings: object,
) -> Preview: ...


@overload
def pretrain(source: PretrainConfig, *, dry_run: bool) -> RunResult | Preview: ...


# The options of a user's language class are accepted too, which the type checker cannot see.
@with_config_signature(PretrainConfig)  # type: ignore[misc]
def pretrain(
    source: SourceLike | type[Language] = None,
    output_dir: str | os.PathLike[str] | None = None,
    *,
    callbacks: Callbacks = (),
    dry_run: bool = False,
    **settings: Unpack[PretrainKeywords],
) -> RunResult | Preview:
    """Pretrain a model on an artificial language or a corpus, and save it in `output_dir`.

    Repeating the call resumes an unfinished run, or returns the results of a finished one without
    training again. The objects that you pass are not modified.

    Args:
        source: The pretraining data. It is a language's name or class, a corpus's name or path, or
            a `Dataset` or `DatasetDict` (streamed or not) with text or `input_ids`. You may instead
            pass a `PretrainConfig` with all the settings.
        output_dir: The folder for the model, its results and its checkpoints.
        callbacks: A list of `TrainerCallback`s, as for `Trainer`. They see the whole run as one
            epoch.
        dry_run: If true, nothing is trained, and a printable preview of the settings, the splits
            and a few examples is returned.
        **settings: Any flag of `tilt-hf pretrain`, such as `preset="tiny"` or `encoder="lstm"`, and
            any option that the language's class declares. `architecture` may also be a
            `transformers` config or model, and `tokenizer` may be a tokenizer object.

    Returns:
        A `RunResult` with the validation scores in `metrics`, or the preview if `dry_run` is true.

    Raises:
        TiltError: If a setting, the source or the model is invalid, if `output_dir` holds a
            different run, or if training diverges.

    Examples:
        >>> from tilt_hf import pretrain
        >>> run = pretrain("dyck", "runs/dyck", preset="tiny", max_steps=20)
        >>> loss = run.metrics["validation_loss"]
    """
    if isinstance(source, PretrainConfig):
        config = source.model_copy(
            update={**settings, "output_dir": output_dir or source.output_dir}
        )
    else:
        output_dir = output_dir or ("unused" if dry_run else None)
        config = PretrainConfig(source=source, output_dir=output_dir, **settings)
    return _preview(config) if dry_run else run_pretraining(config, callbacks=callbacks or ())


def _preview(settings: PretrainConfig) -> Preview:
    """Return the settings, notes and first examples that a dry run shows."""
    with collecting_notes() as notes:
        setup = prepare_pretraining(settings, RunFolder(settings.output_dir), is_preview=True)
    ids = {}
    for split, batch in (
        ("train", setup.data.batch(0)),
        ("validation", setup.data.validation()[-1][1]),
    ):
        rows = zip(batch["input_ids"][:EXAMPLES], batch["attention_mask"], strict=False)
        ids[split] = [row[mask.bool()].tolist() for row, mask in rows]
    return Preview.of(setup.settings, setup.data.source.notes + notes, setup.tokenizer, ids)


def run_pretraining(
    settings: PretrainConfig, check: Callable[[], None] | None = None, callbacks: Callbacks = ()
) -> RunResult:
    """Run or resume the pretraining that `settings` describes, and return its results.

    If `check` is given, it is called after the inputs are read and before anything is written.
    """
    with explain_resource_errors(settings.output_dir), keeping_random_state():
        check_launch(settings, callbacks)
        prepare_process()
        # Load the data before the processes connect, or they would time out while one of them
        # builds a large corpus.
        with collecting_notes() as notes:
            setup = prepare_pretraining(settings, RunFolder(settings.output_dir))
            settings = setup.settings
            source = setup.data.source
            adapter = setup.adapter
            check_engine(settings, adapter)
            check_fits(settings, adapter.build_lm, float(source.validation.ids.lengths.mean()))
            longest = setup.data.longest + 2
            capabilities, precision = check_model(
                settings, adapter, setup.build, longest, is_lm=True
            )
        source.notes[:] = dict.fromkeys(source.notes + notes)
        validation = SourceValidation(setup.data)
        require(
            validation.has_answers or not settings.stop_accuracy,
            "stop_accuracy needs a source with right answers to score, such as mqar, but the "
            f"source {settings.source} has none. Remove stop_accuracy.",
        )
        identity = settings.identity(
            source=source.identity,
            architecture=setup.architecture,
            body=adapter.describe_body(),
        )
        digests = {"checkpoint_sha256": setup.digest, "model_code_sha256": adapter.code_digest()}
        identity |= {key: digest for key, digest in digests.items() if digest}
        if check:
            check()
        train = partial(_train, setup, capabilities, precision, validation, callbacks)
        return run_once(settings, identity, {"source": source.identity["name"]}, callbacks, train)


def _train(
    setup: PretrainingSetup,
    capabilities: Capabilities,
    precision: str,
    validation: SourceValidation,
    callbacks: Callbacks,
    folder: RunFolder,
    outcome: Json,
) -> None:
    """Train the model in its locked folder, and save it with `outcome` added to its results."""
    settings = setup.settings
    data = setup.data
    schedule = training_schedule(settings, data)
    args = training_arguments(
        settings, precision, schedule.steps, settings.eval_steps, LOSS, folder.path
    )

    def build_untrained() -> PreTrainedModel:
        with seeded_rng(settings.seed, "pretraining weights"):
            return setup.build()

    checkpoint = run_on_main_process(folder.checkpoints.resume_point)
    model = model_to_resume(build_untrained(), checkpoint)
    if settings.gradient_checkpointing:
        set_gradient_checkpointing(model, True)
    distributed = build_distributed_model(
        model, settings, args.device, checkpoint, settings.learning_rate
    )
    accelerator = Accelerator(
        cpu=uses_cpu(settings) and not args.deepspeed_plugin,
        mixed_precision=precision,
        gradient_accumulation_steps=settings.gradient_accumulation_steps,
        deepspeed_plugin=args.deepspeed_plugin,
    )
    name = data.source.identity["name"]
    encoder = setup.adapter.describe_body()["encoder"]
    encoder = encoder.partition("@")[0]
    hardware = describe_hardware(settings, precision)
    title = f"Pretraining the {encoder} on {name} ({settings.objective}), {hardware}"
    print_notes(data.source.notes)
    with open_trackers(settings) as trackers:
        loop = PretrainingLoop(
            accelerator,
            folder.checkpoints,
            distributed,
            adapter_for(model.config, capabilities),
            setup.tokenizer,
            schedule,
            data.longest + 2,
            validation,
            args,
            [*callbacks, *trackers],
            title,
        )

        def save(metrics: Json, *, is_last: bool = False) -> None:
            trained = distributed.gather()

            def write() -> None:
                results = _build_outcome(setup, loop, trained, metrics) | outcome
                _save_model(setup, folder, loop, trained, results, is_last)

            run_on_main_process(write)

        try:
            metrics = loop.run(save_snapshot=save)
            require_not_diverged(
                metrics["validation_loss"],
                setup.adapter.config.vocab_size,
                lambda: validation(build_untrained().to(accelerator.device))["validation_loss"],
            )
            if (step := loop.state["step"]) < schedule.steps and not loop.is_solved:
                stopped = f"A callback stopped the run after {step:,} of {schedule.steps:,} steps."
                outcome = outcome | {"warnings": [stopped]}
            save(metrics, is_last=True)
        finally:
            distributed.end()


def _save_model(
    setup: PretrainingSetup,
    folder: RunFolder,
    loop: PretrainingLoop,
    model: PreTrainedModel,
    outcome: Json,
    is_last: bool,
) -> None:
    """Save the model as the finished run, or as a snapshot in `step-N/` if `is_last` is false."""
    step = loop.state["step"]
    destination = folder.path if is_last else folder.path / f".step{PARTIAL}"
    setup.training_format.record_in(model.config)
    save_model(model, destination)
    earlier = load_fingerprints(setup.start.origin if setup.start else None)
    save_fingerprints(destination, np.union1d(setup.data.source.fingerprints, earlier))
    # The run's dropout is a training setting, so the saved config keeps the architecture's original
    # rates.
    if setup.original_dropout:
        config = deepcopy(model.config)
        config.update(setup.original_dropout)
        config.save_pretrained(destination)
    is_causal = not setup.adapter.is_bidirectional
    (generation_tokenizer(setup.tokenizer) if is_causal else setup.tokenizer).save_pretrained(
        destination
    )
    if is_last:
        finalize_run(folder, outcome, loop.state["history"])
        return
    for path in destination.rglob("*"):
        sync_to_disk(path)
    write_json(destination / RESULTS, folder.build_results(outcome, destination))
    # A resumed run may write the same snapshot again.
    shutil.rmtree(folder.snapshot(step), ignore_errors=True)
    destination.rename(folder.snapshot(step))


def _build_outcome(
    setup: PretrainingSetup, loop: PretrainingLoop, model: PreTrainedModel, metrics: Json
) -> Json:
    """Return the entries of `results.json` that describe the scores, the cost and the data."""
    settings = setup.settings
    source = setup.data.source
    accelerator = loop.accelerator
    state = loop.state
    counts = parameter_counts(model)
    command_values = {
        "source": source.identity["name"],
        "mixed_precision": accelerator.mixed_precision,
    }
    if setup.architecture:
        command_values |= {"architecture": setup.architecture["name"]}
    if settings.tokenizer and Path(settings.tokenizer).expanduser().exists():
        command_values["tokenizer"] = data_label(Path(settings.tokenizer).expanduser())
    if settings.lengths_from:
        command_values |= dict.fromkeys(["lengths_from", *settings.corpus_choices()])
        command_values |= {"lengths": source.identity["lengths"]}
    return {
        "metrics": metrics,
        "compute": {
            "steps": state["step"],
            "tokens": state["tokens"],
            **counts,
            "flop": flop_per_token(counts) * state["tokens"],
            "seconds": round(state["seconds"], 3),
        },
        "environment": describe_environment(
            accelerator.device, accelerator.mixed_precision, accelerator.num_processes
        ),
        "notes": source.notes,
        "corpus": source.statistics,
        "source_files_sha256": source.file_digests,
        "source_texts_sha256": source.text_digests,
        "encoder_sha256": body_digest(model),
        "command": command_for(settings, **command_values),
    } | loop.schedule.outcome(state["step"], model)
