"""`transfer`: from settings to a finished run folder."""

import os
from typing import Any

from tilt_hf.errors import require
from tilt_hf.runs.checkpoints import step_of
from tilt_hf.runs.folder import RunFolder, RunResult
from tilt_hf.settings.command import command_for
from tilt_hf.settings.common import SHAPE
from tilt_hf.settings.transferring import TransferSettings
from tilt_hf.tasks.registry import TASK_CLASSES
from tilt_hf.tasks.task import Task
from tilt_hf.training.controls import Start, starting_point
from tilt_hf.training.encoders import body_of
from tilt_hf.training.freezing import FrozenEncoderCallback
from tilt_hf.training.hardware import choose_precision, environment
from tilt_hf.training.launch import announce, check_launch, claimed, on_main, trackers
from tilt_hf.training.progress import Progress
from tilt_hf.training.publishing import conclude
from tilt_hf.training.supervisor import Supervisor
from tilt_hf.training.trainer import TransferTrainer
from tilt_hf.training.transplanting import transplant


def transfer(
    model: str | os.PathLike[str] | RunResult,
    output_dir: str | os.PathLike[str] | None = None,
    **settings: Any,
) -> RunResult:
    """Train new embeddings and a head on a target, around the body of `model`, and score them.

    `model` is a run, its folder, a Hub id, `"random"` or `"scratch"`. `settings` are the flags of
    `tilt-hf transfer`, such as `data="ptb"` or `control="shuffled"`. The same call again resumes
    an unfinished run, and only reads a finished one.
    """
    origin = model.output_dir if isinstance(model, RunResult) else model
    resolved = TransferSettings.resolve(model=origin, output_dir=output_dir, **settings)
    task_class, report_to = TASK_CLASSES[resolved.task], trackers(resolved)
    check_launch(resolved)
    start = starting_point(resolved, bidirectional=task_class.wants_bidirectional)
    task = task_class.load(resolved, start.config)
    require(
        not task.held_out_files & set((start.pretraining or {}).get("source_files_sha256", [])),
        f"{resolved.model} was pretrained on the file that {resolved.data} is scored on. Divide it "
        "into a folder of train, valid and test files, and give that folder to both commands.",
    )
    precision = choose_precision(resolved, start.config.hidden_size)
    network = transplant(
        start.origin,
        task.tokenizer,
        task=resolved.task,
        weights=start.weights,
        seed=resolved.seed,
        dropout=resolved.dropout,
        **task.head_config(),
    )
    freezer = FrozenEncoderCallback(start.trainable) if resolved.freeze_encoder else None
    if freezer is not None:
        freezer.freeze(network)

    identity = {
        "kind": "transfer",
        "model": start.identity,
        "body": body_of(start.config),
        "data": task.identity,
        "settings": {name: v for name, v in resolved.identity().items() if name not in SHAPE},
    }
    with claimed(
        resolved, identity, {"model": start.name, "data": task.identity["name"]}
    ) as folder:
        if not on_main(lambda: folder.is_finished):
            trainer = TransferTrainer(network, task, resolved, precision, report_to)
            _train(resolved, folder, start, task, trainer, freezer)
        return folder.result()


def _train(
    settings: TransferSettings,
    folder: RunFolder,
    start: Start,
    task: Task,
    trainer: TransferTrainer,
    freezer: FrozenEncoderCallback | None,
) -> None:
    args, model = trainer.args, trainer.model
    notes = start.notes + task.notes
    announce(notes)

    checkpoint = on_main(folder.checkpoints.resume_point)
    arm = settings.control or "pretrained"
    title = f"Transferring the {arm} {start.config.encoder} to {task.identity['name']}"
    done, silent = (
        step_of(checkpoint) if checkpoint else 0,
        settings.quiet or args.process_index > 0,
    )
    with Progress(f"{title} ({settings.task})", args.max_steps, done, silent=silent) as progress:
        supervisor = Supervisor(trainer, settings, folder, progress, checkpoint)
        for callback in filter(None, (supervisor, freezer)):
            trainer.add_callback(callback)
        trainer.train(resume_from_checkpoint=str(checkpoint) if checkpoint else None)
    scores = {split: task.score(model, split) for split in ("validation", "test")}

    def finish() -> None:
        model.save_pretrained(folder.path)
        task.tokenizer.save_pretrained(folder.path)
        task.save_fingerprints(folder.path)
        metrics: dict[str, Any] = {}
        for split, (scored, records) in scores.items():
            task.save_predictions(folder.path, split, records)
            metrics |= scored
        compute = {
            "steps": trainer.state.global_step,
            "best_step": supervisor.state["step"],
            "tokens": supervisor.state["tokens"],
            "parameters": model.num_parameters(),
            "trainable_parameters": model.num_parameters(only_trainable=True),
            "frozen_tensors_verified": len(freezer.verified) if freezer else 0,
            "seconds": round(supervisor.state["seconds"], 1),
        }
        precision = trainer.accelerator.mixed_precision
        public = {"model": start.name, "data": task.identity["name"], "mixed_precision": precision}
        outcome = {
            "metrics": metrics | task.facts(),
            "compute": compute,
            "environment": environment(args.device, precision, args.world_size),
            "notes": notes,
            "text_column": settings.text_column,
            "pretraining": start.pretraining,
            "command": command_for("transfer", settings, **public),
        }
        conclude(folder, outcome, _history(trainer))

    on_main(finish)


def _history(trainer: TransferTrainer) -> list[dict[str, Any]]:
    """The log without `Trainer`'s closing summary and its "epoch", which here is the whole run."""
    return [
        {
            name: value
            for name, value in entry.items()
            if name != "epoch" and abs(value) < float("inf")
        }
        for entry in trainer.state.log_history
        if "train_runtime" not in entry
    ]
