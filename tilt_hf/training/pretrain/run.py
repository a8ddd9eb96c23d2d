"""`pretrain`: from settings to a finished run folder."""

import os
import shutil
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Literal, Unpack, overload

import numpy as np
from accelerate import Accelerator, DeepSpeedPlugin, PartialState
from transformers import PreTrainedModel

from tilt_hf.config.fields import showing
from tilt_hf.config.identity import identifying_settings, run_identity
from tilt_hf.config.keywords import PretrainKeywords
from tilt_hf.config.pretrain import PretrainConfig
from tilt_hf.config.run import command_for
from tilt_hf.data.overlap import load_fingerprints, save_fingerprints
from tilt_hf.measures import flop_per_token
from tilt_hf.notes import collecting_notes
from tilt_hf.runs import RESULTS, RunFolder, RunResult
from tilt_hf.storage import PARTIAL, Json, flush, write_json
from tilt_hf.synthetic.language import Language
from tilt_hf.training.bodies.loading import as_saved
from tilt_hf.training.bodies.weights import body_digest, parameter_counts, seeded
from tilt_hf.training.engine import zero
from tilt_hf.training.engine.cycle import require_not_diverged
from tilt_hf.training.engine.hardware import (
    check_fits,
    checked_precision,
    environment,
    explaining_limits,
    uses_cpu,
    uses_deepspeed,
    where,
)
from tilt_hf.training.engine.kernels import prepare_process
from tilt_hf.training.engine.launch import (
    announce,
    check_launch,
    finalize_run,
    lock_run,
    on_main,
    trackers,
)
from tilt_hf.training.pretrain.course import course_of
from tilt_hf.training.pretrain.loop import Loop
from tilt_hf.training.pretrain.setup import Setup, prepare
from tilt_hf.training.pretrain.validation import SourceValidation
from tilt_hf.training.preview import EXAMPLES, Preview

Source = str | os.PathLike[str] | PretrainConfig | None


@overload
def pretrain(
    source: Source = None,
    output_dir: str | os.PathLike[str] | None = None,
    *,
    dry_run: Literal[False] = False,
    **settings: Unpack[PretrainKeywords],
) -> RunResult: ...


@overload
def pretrain(
    source: Source = None,
    output_dir: str | os.PathLike[str] | None = None,
    *,
    dry_run: Literal[True],
    **settings: Unpack[PretrainKeywords],
) -> Preview: ...


@overload
def pretrain(
    source: type[Language],
    output_dir: str | os.PathLike[str] | None = None,
    *,
    dry_run: Literal[False] = False,
    **settings: object,
) -> RunResult: ...


@overload
def pretrain(
    source: type[Language],
    output_dir: str | os.PathLike[str] | None = None,
    *,
    dry_run: Literal[True],
    **settings: object,
) -> Preview: ...


@overload
def pretrain(source: PretrainConfig, *, dry_run: bool) -> RunResult | Preview: ...


@showing(PretrainConfig)  # type: ignore[misc]  # a class's own options pass through too
def pretrain(
    source: Source | type[Language] = None,
    output_dir: str | os.PathLike[str] | None = None,
    *,
    dry_run: bool = False,
    **settings: Unpack[PretrainKeywords],
) -> RunResult | Preview:
    """Pretrain an encoder on `source`, and save it in `output_dir`.

    `settings` are the flags of `tilt-hf pretrain`, such as `preset="tiny"` or `encoder="lstm"`.
    A class also takes the options that it declares. `source` may be a whole `PretrainConfig`.
    The same call again resumes an unfinished run, and only reads a finished one. With `dry_run` it
    trains nothing, and returns the settings, the splits and a few examples, to print.
    """
    if isinstance(source, PretrainConfig):
        config = source.model_copy(
            update={**settings, "output_dir": output_dir or source.output_dir}
        )
    else:
        output_dir = output_dir or ("unused" if dry_run else None)
        config = PretrainConfig(source=source, output_dir=output_dir, **settings)
    return _preview(config) if dry_run else run_pretraining(config)


def _preview(settings: PretrainConfig) -> Preview:
    with collecting_notes() as notes:
        setup = prepare(settings.replaced(RunFolder(settings.output_dir).rules))
    ids = {}
    for split, batch in (
        ("train", setup.data.batch(0)),
        ("validation", setup.data.validation()[-1][1]),
    ):
        rows = zip(batch["input_ids"][:EXAMPLES], batch["attention_mask"], strict=False)
        ids[split] = [row[mask.bool()].tolist() for row, mask in rows]
    return Preview.of(setup.settings, setup.data.source.notes + notes, setup.tokenizer, ids)


def run_pretraining(settings: PretrainConfig, check: Callable[[], None] | None = None) -> RunResult:
    """`check` is called once the inputs are read, and before anything is written."""
    with explaining_limits(settings.output_dir):
        return _pretrain(settings.replaced(RunFolder(settings.output_dir).rules), check)


def _pretrain(settings: PretrainConfig, check: Callable[[], None] | None) -> RunResult:
    log_with = trackers(settings)
    check_launch(settings)
    prepare_process()
    # Before the processes connect: they would time out while one of them builds a large corpus.
    with collecting_notes() as read:
        setup = prepare(settings)
        settings, source, family = setup.settings, setup.data.source, setup.family
        zero.check_deepspeed(settings, family)
        check_fits(settings, family.build_lm, float(source.validation.ids.lengths.mean()))
        longest = setup.data.longest + 2
        precision = checked_precision(settings, family, setup.build, longest, is_lm=True)
    source.notes[:] = dict.fromkeys(source.notes + read)
    validation = SourceValidation(setup.data)

    body = setup.family.describe_body()
    identity = run_identity(
        settings, source=source.identity, architecture=setup.architecture, body=body
    )
    identity |= {"checkpoint_sha256": setup.digest} if setup.digest else {}
    if check:
        check()
    with lock_run(settings, identity, {"source": source.identity["name"]}) as folder:
        if not on_main(lambda: folder.is_finished):
            _train(setup, folder, validation, precision, log_with)
        announce(folder.result().results.get("warnings", []))
        return folder.result()


def _train(
    setup: Setup,
    folder: RunFolder,
    validation: SourceValidation,
    precision: str,
    log_with: list[str],
) -> None:
    settings, tokenizer, data = setup.settings, setup.tokenizer, setup.data
    with seeded(settings.seed, "pretraining weights"):
        model = setup.build()
    checkpoint = on_main(folder.checkpoints.resume_point)
    model = as_saved(model, checkpoint)
    distributed = zero.distributed_class()(model, settings, PartialState().device, checkpoint)
    plugin = DeepSpeedPlugin() if uses_deepspeed() else None
    if plugin:
        zero.configure(plugin, settings, precision)
    accelerator = Accelerator(
        cpu=uses_cpu(settings) and not plugin,
        mixed_precision=precision,
        gradient_accumulation_steps=settings.gradient_accumulation_steps,
        deepspeed_plugin=plugin,
        log_with=log_with or None,
        project_dir=folder.path,
    )
    name, kind = data.source.identity["name"], setup.family.describe_body()["encoder"]
    title = f"Pretraining the {kind} on {name} ({settings.objective}), {where(settings, precision)}"
    loop = Loop(
        accelerator,
        folder.checkpoints,
        distributed,
        setup.family,
        tokenizer,
        course_of(settings, data),
        data.longest + 2,
        validation,
        title,
    )

    announce(data.source.notes)
    described = identifying_settings(settings)
    described = {k: v for k, v in described.items() if isinstance(v, str | int | float)}
    accelerator.init_trackers("tilt_hf", described | {"source": name})

    def untrained_loss() -> float:
        with seeded(settings.seed, "pretraining weights"):
            return validation(setup.build().to(accelerator.device))["validation_loss"]

    try:
        for metrics in loop.run():
            if loop.state["step"] == loop.course.steps:
                words = setup.family.config.vocab_size
                require_not_diverged(metrics["validation_loss"], words, untrained_loss)
            on_main(partial(_save_model, setup, folder, loop, distributed.gather(), metrics))
    finally:
        distributed.end()
        for tracker in accelerator.trackers:
            tracker.finish()


def _save_model(
    setup: Setup, folder: RunFolder, loop: Loop, model: PreTrainedModel, metrics: Json
) -> None:
    """Save the model as the finished run, or before the last step as a snapshot beside it."""
    step, outcome = loop.state["step"], _outcome(setup, loop, model, metrics)
    is_last = step == loop.course.steps
    place = folder.path if is_last else folder.path / f".step{PARTIAL}"
    setup.training_format.record_in(model.config)
    model.save_pretrained(place)
    earlier = load_fingerprints(setup.start)
    save_fingerprints(place, np.union1d(setup.data.source.fingerprints, earlier))
    if setup.own_dropout:  # the run's rate is a way to train, and no part of the architecture
        config = deepcopy(model.config)
        config.update(setup.own_dropout)
        config.save_pretrained(place)
    setup.tokenizer.save_pretrained(place)
    if is_last:
        finalize_run(folder, outcome, loop.state["history"])
        return
    for path in place.iterdir():
        flush(path)
    write_json(place / RESULTS, folder.results_of(outcome, place))
    shutil.rmtree(folder.snapshot(step), ignore_errors=True)  # a resumed run passes here again
    place.rename(folder.snapshot(step))


def _outcome(setup: Setup, loop: Loop, model: PreTrainedModel, metrics: Json) -> Json:
    settings, source, accelerator = setup.settings, setup.data.source, loop.accelerator
    state, counts = loop.state, parameter_counts(model)
    public = {"source": source.identity["name"], "mixed_precision": accelerator.mixed_precision}
    if setup.architecture:
        public |= {"architecture": setup.architecture["name"]}
    if settings.lengths_from:
        public |= dict.fromkeys(["lengths_from", *settings.corpus_choices()])
        public |= {"lengths": source.identity["lengths"]}
    return {
        "metrics": metrics,
        "compute": {
            "steps": state["step"],
            "tokens": state["tokens"],
            **counts,
            "flop": flop_per_token(counts) * state["tokens"],
            "seconds": round(state["seconds"], 3),
        },
        "environment": environment(
            accelerator.device, accelerator.mixed_precision, accelerator.num_processes
        ),
        "notes": source.notes,
        "corpus": source.statistics,
        "source_files_sha256": source.file_digests,
        "source_texts_sha256": source.text_digests,
        "encoder_sha256": body_digest(model),
        "command": command_for(settings, **public),
    } | loop.course.outcome(state["step"], model)
