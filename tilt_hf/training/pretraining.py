"""`pretrain`: from settings to a finished run folder."""

import os
from typing import Any

from accelerate import Accelerator

from tilt_hf.runs.folder import RunFolder, RunResult
from tilt_hf.settings.command import command_for
from tilt_hf.settings.common import SHAPE
from tilt_hf.settings.pretraining import PretrainSettings
from tilt_hf.training.blueprint import Blueprint, plan
from tilt_hf.training.encoders import body_digest, body_of, seeded
from tilt_hf.training.hardware import choose_precision, environment, uses_cpu
from tilt_hf.training.launch import announce, check_launch, claimed, on_main, trackers
from tilt_hf.training.loop import Loop
from tilt_hf.training.publishing import conclude
from tilt_hf.training.validation import SourceValidation


def pretrain(
    source: str | os.PathLike[str] | None = None,
    output_dir: str | os.PathLike[str] | None = None,
    **settings: Any,
) -> RunResult:
    """Pretrain an encoder on `source`, and save it in `output_dir`.

    `settings` are the flags of `tilt-hf pretrain`, such as `preset="tiny"` or `encoder="lstm"`.
    The same call again resumes an unfinished run, and only reads a finished one.
    """
    resolved = PretrainSettings.resolve(source=source, output_dir=output_dir, **settings)
    log_with = trackers(resolved)
    check_launch(resolved)
    # Before the processes connect: they would time out while one of them builds a large corpus.
    blueprint = plan(resolved)
    resolved, described = blueprint.settings, blueprint.data.source.identity
    precision = choose_precision(resolved, blueprint.config.hidden_size)
    validation = SourceValidation(blueprint.data)

    identity = {
        "kind": "pretrain",
        "source": described,
        "architecture": blueprint.architecture,
        "body": body_of(blueprint.config),
        "settings": {name: v for name, v in resolved.identity().items() if name not in SHAPE},
    }
    with claimed(resolved, identity, {"source": described["name"]}) as folder:
        if not on_main(lambda: folder.is_finished):
            accelerator = Accelerator(
                cpu=uses_cpu(resolved),
                mixed_precision=precision,
                gradient_accumulation_steps=resolved.gradient_accumulation_steps,
                log_with=log_with or None,
                project_dir=folder.path,
            )
            _train(blueprint, accelerator, folder, validation)
        return folder.result()


def _train(
    blueprint: Blueprint, accelerator: Accelerator, folder: RunFolder, validation: SourceValidation
) -> None:
    settings, tokenizer, data = blueprint.settings, blueprint.tokenizer, blueprint.data
    with seeded(settings.seed, "pretraining weights"):
        model = blueprint.build()
    loop = Loop(
        settings, accelerator, folder, model, tokenizer, data.batch, lambda: validation(model)
    )

    announce(data.source.notes)
    name, kind = data.source.identity["name"], body_of(model.config)["encoder"]
    described = {key: value for key, value in settings.identity().items() if value is not None}
    accelerator.init_trackers("tilt_hf", described | {"source": name})
    try:
        metrics = loop.run(f"Pretraining the {kind} on {name} ({settings.objective})")
    finally:
        for tracker in accelerator.trackers:
            tracker.finish()

    def finish() -> None:
        model.save_pretrained(folder.path)
        tokenizer.save_pretrained(folder.path)
        state, parameters = loop.state, model.num_parameters()
        compute = {
            "steps": state.step,
            "tokens": state.tokens,
            "parameters": parameters,
            "flop": 6 * parameters * state.tokens,
            "seconds": round(state.seconds, 1),
        }
        used = environment(
            accelerator.device, accelerator.mixed_precision, accelerator.num_processes
        )
        public = {"source": name, "mixed_precision": accelerator.mixed_precision}
        if blueprint.architecture:
            public |= {"architecture": blueprint.architecture["name"]}
        if settings.lengths_from:
            public |= dict.fromkeys(["lengths_from", *settings.corpus_choices()])
            public |= {"lengths": data.source.identity["lengths"]}
        outcome = {
            "metrics": metrics,
            "compute": compute,
            "environment": used,
            "notes": data.source.notes,
            "corpus": data.source.statistics,
            "source_files_sha256": data.source.file_digests,
            "encoder_sha256": body_digest(model),
            "command": command_for("pretrain", settings, **public),
        }
        conclude(folder, outcome, state.history)

    on_main(finish)
