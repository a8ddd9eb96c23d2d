"""Training a transfer once for each of its `learning_rates`, and keeping the best on validation."""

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

_TRIAL_FILE, _WEIGHTS_FILE = "trial.json", "model.safetensors"


def search_learning_rates(
    settings: TransferConfig,
    run: RunFolder,
    build: Callable[[], PreTrainedModel],
    train: Callable[[PreTrainedModel, float, Path], Trial],
) -> tuple[Trial, dict[str, float | None]]:
    """Return the best trial, and each rate's validation score. A rate that diverges has none.

    It chooses as a study's `sweep` does, by `best_on_validation`.

    Args:
        settings: The run's settings.
        run: The run's folder, in which each rate has a folder of its own.
        build: Returns a model with the same starting weights at each call.
        train: Trains a model at a learning rate in a folder.
    """
    rates = settings.learning_rates or ()
    scores: dict[str, list[float]] = {str(rate): [] for rate in rates}
    best, seconds = None, 0.0
    for index, rate in enumerate(rates):
        folder = run.trial(index)
        try:
            trial = _load_finished_trial(folder, build)
            if trial is None:
                folder.mkdir(exist_ok=True)
                trial = train(build(), rate, folder)
                # A trial too short for a checkpoint is not saved either: a resumed run repeats it.
                if trial.facts["compute"]["steps"] > settings.save_steps:
                    _save_trial(trial, folder)
        except Diverged:
            if best is None and index == len(rates) - 1:
                raise
            print_notes([f"The learning rate {rate} diverged, so it is not a candidate."])
            continue
        scores[str(rate)] = [trial.facts["score"]]
        seconds += trial.facts["compute"]["seconds"]
        if best_on_validation(scores, settings.selection_metric) == str(rate):
            best = trial
    assert best is not None
    best.facts["compute"]["seconds_at_all_rates"] = round(seconds, 1)
    return best, {rate: next(iter(values), None) for rate, values in scores.items()}


def _load_finished_trial(folder: Path, build: Callable[[], PreTrainedModel]) -> Trial | None:
    done = folder / "done"
    if not run_on_main_process(lambda: verify_manifest(done)):
        return None
    model = build()
    model.load_state_dict(load_file(done / _WEIGHTS_FILE), strict=False)
    return Trial(model, json.loads((done / _TRIAL_FILE).read_text(encoding="utf-8")))


def _save_trial(trial: Trial, folder: Path) -> None:
    def write() -> None:
        done = folder / "done"
        shutil.rmtree(done, ignore_errors=True)
        done.mkdir()
        state = trial.model.state_dict()
        if has_lora(trial.model):
            state = {n: p.detach() for n, p in trial.model.named_parameters() if p.requires_grad}
        # These are copies, since cuDNN makes an LSTM's weights views of one buffer.
        save_file(
            {n: tensor.to("cpu", copy=True) for n, tensor in state.items()}, done / _WEIGHTS_FILE
        )
        write_json(done / _TRIAL_FILE, trial.facts)
        write_manifest(done)
        Checkpoints(folder).clear()

    run_on_main_process(write)
