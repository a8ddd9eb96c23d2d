"""Training a transfer once for each learning rate, and keeping the best on validation."""

import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import PreTrainedModel

from tilt_hf.config.tasks import LOSS
from tilt_hf.config.transfer import TransferConfig
from tilt_hf.families import Family
from tilt_hf.measures import best_on_validation
from tilt_hf.runs import Checkpoints, RunFolder
from tilt_hf.storage import Json, verify_manifest, write_json, write_manifest
from tilt_hf.tasks.task import Scored, Task
from tilt_hf.training.bodies.adapters import has_adapter
from tilt_hf.training.bodies.freezing import FrozenEncoderCallback
from tilt_hf.training.bodies.loading import as_saved
from tilt_hf.training.bodies.weights import parameter_counts
from tilt_hf.training.engine.cycle import Diverged, Progress, require_not_diverged
from tilt_hf.training.engine.launch import announce, on_main
from tilt_hf.training.transfer.trainer import (
    BestValidationCallback,
    TransferTrainer,
    finite_entries,
)

_FACTS, _WEIGHTS = "trial.json", "model.safetensors"


@dataclass(frozen=True)
class Trial:
    model: PreTrainedModel  # at its best validation
    facts: Json  # learning_rate, score, compute and history
    validation: Scored | None = None  # of this model, if training ended by scoring it


@dataclass(frozen=True)
class Trials:
    """`build` gives the same starting weights at each call."""

    settings: TransferConfig
    family: Family
    task: Task
    build: Callable[[], PreTrainedModel]
    freezer: FrozenEncoderCallback | None
    precision: str
    report_to: list[str]
    title: str

    def best(self, run: RunFolder) -> tuple[Trial, dict[str, float | None]]:
        """The winner, and each rate's validation score. A rate that diverges has none."""
        rates = self.settings.learning_rates
        if not self.settings.task_spec.trains:
            model = self.build()
            compute = {"steps": 0, "tokens": 0, **parameter_counts(model), "seconds": 0}
            return Trial(model, {"learning_rate": None, "compute": compute, "history": []}), {}
        if not rates:
            return self._train(self.settings.learning_rate, run.path), {}
        scores: dict[str, list[float]] = {str(rate): [] for rate in rates}
        best, seconds = None, 0.0
        for index, rate in enumerate(rates):
            try:
                trial = self._load_or_train(rate, run.trial(index))
            except Diverged:
                if best is None and index == len(rates) - 1:
                    raise
                announce([f"The learning rate {rate} diverged, so it is not a candidate."])
                continue
            scores[str(rate)] = [trial.facts["score"]]
            seconds += trial.facts["compute"]["seconds"]
            if best_on_validation(scores, self.settings.task_spec.selection_metric) == str(rate):
                best = trial
        assert best is not None
        best.facts["compute"]["seconds_at_all_rates"] = round(seconds, 1)
        return best, {rate: next(iter(own), None) for rate, own in scores.items()}

    def _load_or_train(self, rate: float, folder: Path) -> Trial:
        """A trial too short for a checkpoint is not saved either: a resumed run repeats it."""
        done = folder / "done"
        if on_main(lambda: verify_manifest(done)):
            model = self.build()
            model.load_state_dict(load_file(done / _WEIGHTS), strict=False)
            return Trial(model, json.loads((done / _FACTS).read_text(encoding="utf-8")))
        folder.mkdir(exist_ok=True)
        trial = self._train(rate, folder)

        def save() -> None:
            shutil.rmtree(done, ignore_errors=True)
            done.mkdir()
            # Copies, since cuDNN makes an LSTM's weights views of one buffer.
            state = trial.model.state_dict()
            if has_adapter(trial.model):
                state = {
                    n: p.detach() for n, p in trial.model.named_parameters() if p.requires_grad
                }
            tensors = {name: tensor.to("cpu", copy=True) for name, tensor in state.items()}
            save_file(tensors, done / _WEIGHTS)
            write_json(done / _FACTS, trial.facts)
            write_manifest(done)
            Checkpoints(folder).clear()

        if trial.facts["compute"]["steps"] > self.settings.save_steps:
            on_main(save)
        return trial

    def _untrained_loss(self, device: torch.device) -> float:
        return self.task.score(self.build().to(device), "validation")[0]["validation_loss"]

    def _train(self, rate: float | None, folder: Path) -> Trial:
        settings = self.settings.replaced(learning_rate=rate, output_dir=str(folder))
        model, checkpoints = self.build(), Checkpoints(folder)
        checkpoint = on_main(checkpoints.resume_point)
        model = as_saved(model, checkpoint)
        if self.freezer:
            self.freezer.freeze(model)
        trainer = TransferTrainer(
            model, self.family, self.task, settings, self.precision, self.report_to, checkpoint
        )
        title = f"{self.title} at learning rate {rate:g}" if settings.learning_rates else self.title
        with Progress(
            title, trainer.args.max_steps, trainer.done, quiet=settings.quiet
        ) as progress:
            validation = BestValidationCallback(trainer, checkpoints, progress)
            for callback in filter(None, (validation, self.freezer)):
                trainer.add_callback(callback)
            trainer.train()
        model = validation.best_model()
        trainer.distributed.end()
        if self.task.is_lm and settings.task_spec.selection_metric is LOSS:
            require_not_diverged(
                validation.state["best"],
                len(self.task.tokenizer),
                lambda: self._untrained_loss(model.device),
            )
        compute = {
            "steps": trainer.state.global_step,
            "best_step": validation.state["step"],
            "tokens": validation.state["tokens"],
            **parameter_counts(model),
            "trainable_parameters": model.num_parameters(only_trainable=True),
            "frozen_tensors_verified": len(self.freezer.verified) if self.freezer else 0,
            "seconds": round(validation.state["seconds"], 3),
        }
        facts = {"learning_rate": rate, "score": validation.state["best"], "compute": compute}
        facts["history"] = finite_entries(trainer.state.log_history)
        ends_at_best = compute["best_step"] == compute["steps"]
        return Trial(model, facts, trainer.last_validation if ends_at_best else None)
