"""`pretrain`: from settings to a finished run folder."""

import os
import shutil
from functools import partial
from typing import Any

from accelerate import Accelerator, DeepSpeedPlugin, PartialState

from tilt_hf.runs.folder import RESULTS, RunFolder, RunResult
from tilt_hf.settings.command import command_for
from tilt_hf.settings.pretraining import PretrainSettings
from tilt_hf.storage.files import PARTIAL, flush, write_json
from tilt_hf.synthetic.language import Language
from tilt_hf.synthetic.own_code import address_of
from tilt_hf.training.bodies.identity import body_digest, body_of, multiplied_parameters
from tilt_hf.training.bodies.seeds import seeded
from tilt_hf.training.engine import zero
from tilt_hf.training.engine.capacity import check_fits, explaining_limits
from tilt_hf.training.engine.hardware import choose_precision, environment, uses_cpu, uses_deepspeed
from tilt_hf.training.engine.launch import check_launch, claimed, trackers
from tilt_hf.training.engine.processes import announce, on_main
from tilt_hf.training.engine.publishing import conclude
from tilt_hf.training.pretrain.blueprint import Blueprint, plan
from tilt_hf.training.pretrain.loop import Loop
from tilt_hf.training.pretrain.validation import SourceValidation


def pretrain(
    source: str | os.PathLike[str] | type[Language] | None = None,
    output_dir: str | os.PathLike[str] | None = None,
    **settings: Any,
) -> RunResult:
    """Pretrain an encoder on `source`, and save it in `output_dir`.

    `settings` are the flags of `tilt-hf pretrain`, such as `preset="tiny"` or `encoder="lstm"`.
    The same call again resumes an unfinished run, and only reads a finished one.
    """
    resolved = PretrainSettings.resolve(
        source=address_of(source), output_dir=output_dir, **settings
    )
    with explaining_limits(resolved.output_dir):
        return _pretrain(resolved)


def _pretrain(settings: PretrainSettings) -> RunResult:
    log_with = trackers(settings)
    check_launch(settings)
    # Before the processes connect: they would time out while one of them builds a large corpus.
    blueprint = plan(settings)
    settings, source = blueprint.settings, blueprint.data.source
    precision = choose_precision(settings, blueprint.config)
    zero.check_deepspeed(settings, blueprint.config)
    check_fits(settings, blueprint.untrained, float(source.validation.ids.lengths.mean()))
    validation = SourceValidation(blueprint.data)

    identity = {
        "kind": "pretrain",
        "source": source.identity,
        "architecture": blueprint.architecture,
        "body": body_of(blueprint.config),
        "settings": settings.identity(),
    }
    with claimed(settings, identity, {"source": source.identity["name"]}) as folder:
        if not on_main(lambda: folder.is_finished):
            _train(blueprint, folder, validation, precision, log_with)
        return folder.result()


def _train(
    blueprint: Blueprint,
    folder: RunFolder,
    validation: SourceValidation,
    precision: str,
    log_with: list[str],
) -> None:
    settings, tokenizer, data = blueprint.settings, blueprint.tokenizer, blueprint.data
    with seeded(settings.seed, "pretraining weights"):
        model = blueprint.build()
    checkpoint = on_main(folder.checkpoints.resume_point)
    replica = zero.replica_class()(model, settings, PartialState().device, checkpoint)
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
    loop = Loop(
        settings, accelerator, folder.checkpoints, replica, tokenizer, data.batch, validation
    )

    announce(data.source.notes)
    name, kind = data.source.identity["name"], body_of(model.config)["encoder"]
    described = {k: v for k, v in settings.identity().items() if isinstance(v, str | int | float)}
    accelerator.init_trackers("tilt_hf", described | {"source": name})
    try:
        for metrics in loop.run(f"Pretraining the {kind} on {name} ({settings.objective})"):
            on_main(partial(_keep, blueprint, folder, loop, replica.whole(), metrics))
    finally:
        for tracker in accelerator.trackers:
            tracker.finish()


def _keep(
    blueprint: Blueprint, folder: RunFolder, loop: Loop, model: Any, metrics: dict[str, Any]
) -> None:
    """Save the model as the finished run, or before the last step as a snapshot beside it."""
    step, outcome = loop.state.step, _outcome(blueprint, loop, model, metrics)
    is_last = step == blueprint.settings.max_steps
    place = folder.path if is_last else folder.path / f".step{PARTIAL}"
    model.save_pretrained(place)
    blueprint.tokenizer.save_pretrained(place)
    if is_last:
        conclude(folder, outcome, loop.state.history)
        return
    for path in place.iterdir():
        flush(path)
    write_json(place / RESULTS, folder.results_of(outcome))
    shutil.rmtree(folder.snapshot(step), ignore_errors=True)  # a resumed run passes here again
    place.rename(folder.snapshot(step))


def _outcome(
    blueprint: Blueprint, loop: Loop, model: Any, metrics: dict[str, Any]
) -> dict[str, Any]:
    settings, source, accelerator = blueprint.settings, blueprint.data.source, loop.accelerator
    state, parameters = loop.state, model.num_parameters()
    public = {"source": source.identity["name"], "mixed_precision": accelerator.mixed_precision}
    if blueprint.architecture:
        public |= {"architecture": blueprint.architecture["name"]}
    if settings.lengths_from:
        public |= dict.fromkeys(["lengths_from", *settings.corpus_choices()])
        public |= {"lengths": source.identity["lengths"]}
    return {
        "metrics": metrics,
        "compute": {
            "steps": state.step,
            "tokens": state.tokens,
            "parameters": parameters,
            "multiplied_parameters": multiplied_parameters(model),
            "flop": 6 * parameters * state.tokens,
            "seconds": round(state.seconds, 1),
        },
        "environment": environment(
            accelerator.device, accelerator.mixed_precision, accelerator.num_processes
        ),
        "notes": source.notes,
        "corpus": source.statistics,
        "source_files_sha256": source.file_digests,
        "encoder_sha256": body_digest(model),
        "command": command_for("pretrain", settings, **public),
    }
