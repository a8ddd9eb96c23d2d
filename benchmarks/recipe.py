"""Estimates the time that `swift` and `frugal` take to a validation perplexity of 175 on PTB.

The steps to that goal are read off the stored runs from nesting dependency, by a straight line
between validations. Each kind of step is timed here, with almost no held-out text to score.
"""

import math
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.measure import Options, Ratio
from tilt_hf import pretrain, transfer
from tilt_hf.data.files.named import PTB
from tilt_hf.reading import read_lines as numbered_lines
from tilt_hf.study.analysis.statistics import first_crossing
from tilt_hf.study.folder import StudyFolder

GOAL, STEPS = 175, 30
RESULTS = Path(__file__).parent.parent / "results/recipes"
PRESETS = ("swift", "frugal")


def tokens_to_goal(preset: str) -> tuple[float, float]:
    """Return the tokens of pretraining and of the transfer that the preset needs for the goal."""
    folder = StudyFolder(RESULTS / preset)
    [run] = [cell.run for cell in folder.plan().cells if cell.arm.source == "nesting_dependency"]
    record = folder.archive()[run]
    tokens, losses = zip(*record["curve"], strict=True)
    reached = first_crossing(tokens, [-loss for loss in losses], -math.log(GOAL))
    return record["results"]["pretraining"]["compute"]["tokens"], reached or math.inf


def seconds_to_goal(preset: str, data: Path, folder: Path) -> float:
    brief = {"preset": preset, "max_steps": STEPS, "use_cpu": True, "quiet": True}
    source = pretrain(
        "zipf_nesting_dependency", folder / "source", validation_sentences=10, **brief
    )
    costs = (
        run.results["compute"]
        for run in (source, transfer(source, folder / "target", data=data, **brief))
    )
    return sum(
        tokens * cost["seconds"] / cost["tokens"]
        for tokens, cost in zip(tokens_to_goal(preset), costs, strict=True)
    )


def run(options: Options) -> Iterator[Ratio]:
    seconds: dict[str, list[float]] = {preset: [] for preset in PRESETS}
    with tempfile.TemporaryDirectory() as name:
        data = Path(name, "data")
        data.mkdir()
        for split, (path,) in PTB.files().items():
            lines = [line for _, line in numbered_lines(path)][: None if split == "train" else 50]
            (data / f"{split}.txt").write_text("\n".join(lines))
        for index in range(options.rounds):
            for preset, times in seconds.items():
                times.append(seconds_to_goal(preset, data, Path(name, f"{preset}{index}")))
    medians = map(statistics.median, seconds.values())
    yield Ratio(f"swift, to a perplexity of {GOAL}", "frugal", *medians, "seconds", 0.5, True)
