"""The whole method in miniature, with no download: three languages against four controls."""

import csv
from collections.abc import Callable
from dataclasses import astuple, dataclass, fields
from pathlib import Path
from typing import Any

from tilt_hf.data.docstrings import documentation_sentences
from tilt_hf.errors import TiltError, require
from tilt_hf.runs.files import atomic
from tilt_hf.runs.folder import RunResult
from tilt_hf.settings.transferring import CONTROLS
from tilt_hf.training.pretraining import pretrain
from tilt_hf.training.transferring import transfer

LANGUAGES = NESTING, _, _ = "zipf_nesting_dependency", "zipf_flat_dependency", "zipf"
PRETRAINING_STEPS, TRANSFER_STEPS = 600, 400
CORPUS = "python_docs.txt"


@dataclass(frozen=True)
class Row:
    arm: str
    body: str
    validation_perplexity: float
    test_perplexity: float

    @property
    def is_control(self) -> bool:
        return self.arm in CONTROLS


def run_quickstart(
    folder: Path, seed: int, max_steps: int | None, announce: Callable[[str], None]
) -> tuple[list[Row], RunResult]:
    """Every arm's scores, and one of the runs, for the facts that they all share."""
    corpus = _write_corpus(folder)
    shared: dict[str, Any] = {"preset": "tiny", "seed": seed, "quiet": True}
    source = shared | {"vocab_size": 200, "max_steps": max_steps or PRETRAINING_STEPS}
    target = shared | {"vocab_size": 1000, "max_steps": max_steps or TRANSFER_STEPS, "data": corpus}

    encoders = {}
    for language in LANGUAGES:
        announce(f"Pretraining on {language}")
        encoders[language] = pretrain(language, folder / "pretrain" / language, **source)
    rows = []
    for arm in (*LANGUAGES, "shuffled", "random", "random_norm", "scratch"):
        announce(f"Transferring to English: {arm}")
        control = arm if arm in CONTROLS else None
        encoder = encoders[NESTING if control else arm]
        run = transfer(encoder, folder / "transfer" / arm, control=control, **target)
        body = CONTROLS[arm].replace("pretrained", "nesting") if control else "pretrained, frozen"
        rows.append(
            Row(arm, body, run.metrics["validation_perplexity"], run.metrics["test_perplexity"])
        )

    with atomic(folder / "quickstart.csv") as path, path.open("w", newline="") as file:
        csv.writer(file).writerows([[field.name for field in fields(Row)], *map(astuple, rows)])
    return rows, run


def _write_corpus(folder: Path) -> Path:
    corpus = folder / CORPUS
    if corpus.is_file():
        return corpus
    try:
        folder.mkdir(parents=True, exist_ok=True)
        require(
            all(path.name.startswith(".") for path in folder.iterdir()),
            f"{folder} is not empty and is not a quickstart's. Use a new or empty output_dir.",
        )
        with atomic(corpus) as path:
            path.write_text("\n".join(documentation_sentences()) + "\n", encoding="utf-8")
    except OSError as error:
        raise TiltError(f"Cannot write to {folder}: {error.strerror}.") from error
    return corpus


def closing_words(rows: list[Row]) -> str:
    """What the table shows, and no more. The language is chosen on validation."""
    best = min(
        (row for row in rows if not row.is_control), key=lambda row: row.validation_perplexity
    )
    frozen = [row for row in rows if row.is_control and row.arm != "scratch"]
    score = round(best.test_perplexity, 1)
    beaten = [row for row in frozen if round(row.test_perplexity, 1) > score]
    unbeaten = [row for row in frozen if row not in beaten]

    def listed(controls: list[Row]) -> str:
        return ", ".join(f"{row.arm} ({row.test_perplexity:.1f})" for row in controls)

    words = [f"{best.arm} did best of the languages on validation, and scored {score} on test."]
    if beaten:
        words.append(f"That is lower than {listed(beaten)}.")
    if unbeaten:
        words.append(
            f"It is not lower than {listed(unbeaten)}, so this table does not show that the "
            "language's structure is what helped."
        )
    words.append("This is one seed of a tiny model: another seed can reorder close scores.")
    return " ".join(words)
