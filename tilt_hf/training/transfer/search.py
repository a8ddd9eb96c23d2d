"""This module fine-tunes a model at each of a run's `learning_rates`, and keeps the best one."""

import json
import shutil
from collections.abc import Callable
from pathlib import Path

from safetensors.torch import load_file, save_file
from transformers import PreTrainedModel

from tilt_hf.config.transfer import TransferConfig
from tilt_hf.measures import best_on_validation
from tilt_hf.runs import Checkpoints, RunFolder
from tilt_hf.storage import verify_manifest, write_json, write_manifest
from tilt_hf.training.bodies.lora import has_lora
from tilt_hf.training.engine.cycle import Diverged
from tilt_hf.training.engine.distributed import run_on_main_process
from tilt_hf.training.engine.launch import print_notes
from tilt_hf.training.transfer.run_trainer import Trial

_TRIAL_FILE = "trial.json"
_WEIGHTS_FILE = "model.safetensors"


def search_learning_rates(
    settings: TransferConfig,
    run: RunFolder,
    build: Callable[[], PreTrainedModel],
    train: Callable[[PreTrainedModel, float, Path], Trial],
) -> tuple[Trial, dict[str, float | None]]:
    """Train one model for each learning rate, and return the one with the best validation score.

    The choice is made by `best_on_validation`, which also chooses among separate runs of a
    hyperparameter sweep.

    Args:
        settings: The run's settings.
        run: The run's folder, in which each learning rate gets a subfolder.
        build: A function that returns a model with the same starting weights at each call.
        train: A function that trains a model, given the model, a learning rate and a folder.

    Returns:
        The best model as a `Trial`, and the validation score of each learning rate, or None where
        it diverged.

    Raises:
        Diverged: If training diverges at every learning rate.
    """
    rates = settings.learning_rates or ()
    scores: dict[str, list[float]] = {str(rate): [] for rate in rates}
    best = None
    seconds = 0.0
    for index, rate in enumerate(rates):
        folder = run.trial(index)
        try:
            trial = _load_finished_trial(folder, build)
            if trial is None:
                folder.mkdir(exist_ok=True)
                trial = train(build(), rate, folder)
                # A trial that is shorter than `save_steps` is not saved, so a resumed run repeats
                # it.
                if trial.summary["compute"]["steps"] > settings.save_steps:
                    _save_trial(trial, folder)
        except Diverged:
            if best is None and index == len(rates) - 1:
                raise
            print_notes(
                [
                    f"Training diverged at the learning rate {rate}, so the best of the other "
                    "learning_rates is used."
                ]
            )
            continue
        scores[str(rate)] = [trial.summary["score"]]
        seconds += trial.summary["compute"]["seconds"]
        if best_on_validation(scores, settings.selection_metric) == str(rate):
            best = trial
    assert best is not None
    best.summary["compute"]["seconds_at_all_rates"] = round(seconds, 1)
    return best, {rate: next(iter(values), None) for rate, values in scores.items()}


def _load_finished_trial(folder: Path, build: Callable[[], PreTrainedModel]) -> Trial | None:
    """Return one learning rate's model and scores, if saved before an interruption, or None."""
    saved_folder = folder / "done"
    if not run_on_main_process(lambda: verify_manifest(saved_folder)):
        return None
    model = build()
    model.load_state_dict(load_file(saved_folder / _WEIGHTS_FILE), strict=False)
    return Trial(model, json.loads((saved_folder / _TRIAL_FILE).read_text(encoding="utf-8")))


def _save_trial(trial: Trial, folder: Path) -> None:
    """Save the model and scores of one learning rate, and delete its checkpoints.

    A resumed run can then skip that learning rate.
    """

    def write() -> None:
        saved_folder = folder / "done"
        shutil.rmtree(saved_folder, ignore_errors=True)
        saved_folder.mkdir()
        state = trial.model.state_dict()
        if has_lora(trial.model):
            state = {
                name: parameter.detach()
                for name, parameter in trial.model.named_parameters()
                if parameter.requires_grad
            }
        # The tensors are copied, because cuDNN makes an LSTM's weights views of one buffer.
        save_file(
            {name: tensor.to("cpu", copy=True) for name, tensor in state.items()},
            saved_folder / _WEIGHTS_FILE,
        )
        write_json(saved_folder / _TRIAL_FILE, trial.summary)
        write_manifest(saved_folder)
        Checkpoints(folder).clear()

    run_on_main_process(write)
