"""This module converts the files of older run folders to the current format as they are read.

Format 1 of the run folder recorded less, and scored some tasks by different rules. Format 1 of the
checkpoint kept a transfer's optimizer state in the file that `Trainer` writes. Elsewhere,
`data/first_format` rebuilds the splits of such runs, and `study/migrations` converts older study
folders.
"""

from collections.abc import Iterable
from pathlib import Path
from pickle import UnpicklingError
from typing import TYPE_CHECKING

from tilt_hf.errors import TiltError
from tilt_hf.storage import Json

if TYPE_CHECKING:
    from torch import Tensor

# These tasks have since changed how they treat sentence ends, choose shots or read text.
_RESCORED_TASKS = ("pairs", "prompt", "lm_score")
_LESSONS = ("previous_word", "repeats", "phrases")  # These languages choose their own targets.
_USUAL_LENGTHS = {"min_length": 6, "max_length": 60}


def lift_record(record: Json) -> Json:
    """Upgrade a `run.json` from format version 1, so that it compares with current settings.

    The result has two more keys. `caveat` is a sentence that explains why the hash of the run's
    data may have changed. `cannot_resume` is true if this release would train or score the run
    differently from the one that started it.
    """
    identity = record["identity"]
    settings = identity["settings"]
    if identity["kind"] == "transfer" and settings.get("body_seed") is None:
        settings["body_seed"] = settings["seed"]
    source = identity.get("source", {})
    if source.get("kind") == "corpus":
        identity["source"] = {k: v for k, v in source.items() if v != _USUAL_LENGTHS.get(k)}
    # A checkpoint holds its shuffled body, but the remaining learning rates would now train on a
    # body that is shuffled differently.
    shuffles_again = settings.get("control") == "shuffled" and settings.get("learning_rates")
    return record | {
        "caveat": " An earlier release made the run, and may have read its data differently.",
        "cannot_resume": bool(
            settings.get("task") in (*_RESCORED_TASKS, "retrieval") or shuffles_again
        ),
    }


def lift_results(results: Json) -> Json:
    """Upgrade a `results.json` from format version 1, by adding the fields of later versions."""
    added: Json = {"fingerprints_cover_pretraining": False, "trained_on": _training_format(results)}
    if results["kind"] == "transfer":
        added["caveats"] = [
            "An earlier release made this run, and its scores have not been recomputed. They "
            "follow that release's splits and controls. See CHANGELOG.md for what changed, or "
            "run it again in a new output_dir."
        ]
    if results["settings"].get("task") in _RESCORED_TASKS:
        added["scoring_rules"] = "run folder 1"
    return results | added


def _training_format(results: Json) -> Json:
    """Return how the training text was formatted: its tokenization, end tokens and context length.

    This is worked out from the run's results, because older model configs do not record it.
    """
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
    """Read Adam's moment estimates, by parameter name, from a checkpoint in the oldest format.

    That format identifies the trainable parameters by number, with the matrices first.
    """
    import torch

    try:
        state = torch.load(checkpoint / "optimizer.pt", "cpu", weights_only=True)["state"]
    except UnpicklingError as error:
        raise TiltError(
            f"{checkpoint / 'optimizer.pt'} holds more than tensors, so it is not safe to load. "
            "Run again in a new output_dir."
        ) from error
    matrices_first = sorted(parameters, key=lambda item: item[1].ndim <= 1)
    names = [name for name, parameter in matrices_first if parameter.requires_grad]
    return {
        f"{names[index]}:{kind}": moment
        for index, moments in state.items()
        for kind, moment in moments.items()
    }
