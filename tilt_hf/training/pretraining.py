"""`pretrain`: from settings to a finished run folder."""

import os
from typing import Any

from accelerate import Accelerator

from tilt_hf.data.objectives import PretrainingData
from tilt_hf.data.sources import open_source
from tilt_hf.data.tokenizer import word_tokenizer
from tilt_hf.models import TiltConfig, TiltForCausalLM, TiltForMaskedLM
from tilt_hf.runs.folder import RunFolder, RunResult
from tilt_hf.settings.command import command_for
from tilt_hf.settings.common import SHAPE
from tilt_hf.settings.pretraining import PretrainSettings
from tilt_hf.training.encoders import body_of, build_config, seeded, tensor_digest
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
    masked = resolved.objective == "mlm"
    config = build_config(**resolved.shape(), dropout=resolved.dropout, bidirectional=masked)
    precision, log_with = choose_precision(resolved, config.hidden_size), trackers(resolved)
    check_launch(resolved)
    # Before the processes connect: they would time out while one of them builds a large corpus.
    data = PretrainingData(open_source(resolved), resolved)
    validation = SourceValidation(data)
    config.vocab_size = data.vocab_size

    recipe = {name: value for name, value in resolved.identity().items() if name not in SHAPE}
    identity = {
        "kind": "pretrain",
        "source": data.source.identity,
        "body": body_of(config),
        "settings": recipe,
    }
    with claimed(resolved, identity, {"source": data.source.identity["name"]}) as folder:
        if not on_main(lambda: folder.is_finished):
            accelerator = Accelerator(
                cpu=uses_cpu(resolved),
                mixed_precision=precision,
                gradient_accumulation_steps=resolved.gradient_accumulation_steps,
                log_with=log_with or None,
                project_dir=folder.path,
            )
            _train(resolved, accelerator, folder, config, data, validation)
        return folder.result()


def _train(
    settings: PretrainSettings,
    accelerator: Accelerator,
    folder: RunFolder,
    config: TiltConfig,
    data: PretrainingData,
    validation: SourceValidation,
) -> None:
    tokenizer = word_tokenizer(data.source.words, closed=config.bidirectional)
    with seeded(settings.seed, "pretraining weights"):
        model = (TiltForMaskedLM if config.bidirectional else TiltForCausalLM)(config)
    loop = Loop(
        settings, accelerator, folder, model, tokenizer, data.batch, lambda: validation(model)
    )

    announce(data.source.notes)
    name = data.source.identity["name"]
    described = {key: value for key, value in settings.identity().items() if value is not None}
    accelerator.init_trackers("tilt_hf", described | {"source": name})
    try:
        metrics = loop.run(f"Pretraining the {config.encoder} on {name} ({settings.objective})")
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
            "encoder_sha256": tensor_digest(model.base_model.encoder.state_dict()),
            "command": command_for("pretrain", settings, **public),
        }
        conclude(folder, outcome, state.history)

    on_main(finish)
