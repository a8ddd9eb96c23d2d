"""Lifts the files of an older run folder to today's form. `runs` calls this as it reads them.

Run folder 1 recorded less, and scored some tasks by other rules. Checkpoint 1 kept a transfer's
optimizer in `Trainer`'s own file. `data/first_format` rebuilds the splits of run folder 1, and
`study/migrations` lifts older study folders.
"""

from collections.abc import Iterable
from pathlib import Path
from pickle import UnpicklingError
from typing import TYPE_CHECKING

from tilt_hf.errors import TiltError
from tilt_hf.storage import Json

if TYPE_CHECKING:
    from torch import Tensor

_RESCORED_TASKS = ("pairs", "prompt", "lm_score")  # whose ends, shots and text have changed
_LESSONS = ("previous_word", "repeats", "phrases")  # which choose their own targets
_USUAL_LENGTHS = {"min_length": 6, "max_length": 60}


def lift_record(record: Json) -> Json:
    """Return a `run.json` of format 1 with the values that today's config would have resolved.

    It also gets `caveat`, which explains a change of its data's digest, and `cannot_resume`.
    """
    identity = record["identity"]
    settings = identity["settings"]
    if identity["kind"] == "transfer" and settings.get("body_seed") is None:
        settings["body_seed"] = settings["seed"]
    source = identity.get("source", {})
    if source.get("kind") == "corpus":
        identity["source"] = {k: v for k, v in source.items() if v != _USUAL_LENGTHS.get(k)}
    # A checkpoint holds its shuffled body, but a learning rate yet to be tried would get another.
    shuffles_again = settings.get("control") == "shuffled" and settings.get("learning_rates")
    return record | {
        "caveat": " An earlier release made the run, and may have read its data otherwise.",
        "cannot_resume": bool(
            settings.get("task") in (*_RESCORED_TASKS, "retrieval") or shuffles_again
        ),
    }


def lift_results(results: Json) -> Json:
    """Return a `results.json` of format 1 with what later results and configs say of themselves."""
    added: Json = {"fingerprints_cover_pretraining": False, "trained_on": _training_format(results)}
    if results["kind"] == "transfer":
        added["caveats"] = [
            "An earlier release made this run, and its scores stand as they were. They follow "
            "that release's splits and controls: see CHANGELOG.md, or run it again in a new "
            "output_dir."
        ]
    if results["settings"].get("task") in _RESCORED_TASKS:
        added["scoring_rules"] = "run folder 1"
    return results | added


def _training_format(results: Json) -> Json:
    """Return how the run's model was given its text, which its config does not record."""
    settings = results["settings"]
    if results["kind"] == "pretrain":
        source = results["source"]
        in_rows = source.get("pack_length") or "stages" in results or source["name"] in _LESSONS
        words = {key: source.get(key) for key in ("tokenization", "language")}
        return {"ends": not in_rows, "context": source.get("pack_length")} | words
    if settings["task"] == "lm" and not settings.get("pack_length"):
        return {"ends": True} | {key: settings.get(key) for key in ("tokenization", "language")}
    if settings["task"] in ("lm", "packed_lm"):
        return {"context": settings.get("pack_length")}
    return {}


def lift_moments(
    checkpoint: Path, parameters: Iterable[tuple[str, "Tensor"]]
) -> dict[str, "Tensor"]:
    """Read the optimizer's moments of checkpoint 1, by the names of their parameters.

    That format numbers the trainable parameters, with the matrices first.
    """
    import torch

    try:
        state = torch.load(checkpoint / "optimizer.pt", "cpu", weights_only=True)["state"]
    except UnpicklingError as error:
        raise TiltError(f"{checkpoint / 'optimizer.pt'} holds more than tensors.") from error
    names = [n for n, p in sorted(parameters, key=lambda one: one[1].ndim <= 1) if p.requires_grad]
    return {f"{names[i]}:{kind}": v for i, kinds in state.items() for kind, v in kinds.items()}
