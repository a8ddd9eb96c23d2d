"""Runs the built-in study `gains` on local texts, for the time that is left."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.gpu.runner import ROOT, Outcome, Runner

_FILE = ROOT / "tilt_hf/study/builtin/gains.yaml"
_TARGET = "ptb"
# For each natural source: the data that it names, and the extra that tokenizes its raw text.
_CORPORA = {
    "english": ("wikipedia_en", "text"),
    "spanish": ("wikipedia_es", "text"),
    "japanese": ("wikipedia_ja", "japanese"),
}
TOKENIZED = ".txt.gz"
_SPARE_SECONDS = 5  # for the study's process to start and to exit


@dataclass(frozen=True)
class StudyInputs:
    """Holds the names for the study's `--only`, its local data, and what that data needs."""

    only: list[str]
    data: dict[str, Path]
    extras: list[str]
    left_out: list[str]


def find_inputs(folder: Path, only: Sequence[str]) -> StudyInputs:
    """Look for the study's texts. A natural source that has none is left out, unless it is named.

    Raises:
        FileNotFoundError: If the folder lacks the target, or a source that `only` names.
    """
    import yaml

    if not (folder / _TARGET).is_dir():
        raise FileNotFoundError(f"{folder} has no folder {_TARGET} with the Penn Treebank's files.")
    sources = list(yaml.safe_load(_FILE.read_bytes())["sources"])
    named = [source for source in sources if source in only]
    data = {_TARGET: folder / _TARGET}
    extras = []
    left_out = []
    for source in named or sources:
        if source not in _CORPORA:
            continue
        name, extra = _CORPORA[source]
        if (folder / f"{name}{TOKENIZED}").is_file():
            data[name] = folder / f"{name}{TOKENIZED}"
        elif (folder / name).is_dir():
            data[name] = folder / name
            extras.append(extra)
        elif named:
            raise FileNotFoundError(f"{folder} has neither {name}{TOKENIZED} nor a folder {name}.")
        else:
            left_out.append(source)
    kept = [] if named else [source for source in sources if source not in left_out]
    return StudyInputs([*only, *kept], data, extras, left_out)


def run_study(
    runner: Runner, inputs: StudyInputs, workers: int | None, seeds: int | None
) -> Outcome:
    """Run or resume the study. Stopping for time is no failure, but a failed run is."""
    log = "study.log"
    flags = [f"--output_dir={runner.archive.study}", "--only", *inputs.only]
    flags += [f"--data={name}={path}" for name, path in inputs.data.items()]
    flags += [f"--minutes={max(0, runner.seconds_left - _SPARE_SECONDS) / 60:.3f}"]
    flags += [f"--workers={workers}"] if workers else []
    flags += [f"--seeds={seeds}"] if seeds else []
    flags += ["--preset=tiny", "--max_steps=2"] if runner.is_rehearsal else []
    earlier = runner.path(log).stat().st_size if runner.path(log).exists() else 0
    status = runner.run(log, "-m", "tilt_hf", "run", _FILE.stem, *flags)

    printed = runner.path(log).read_bytes()[earlier:].decode(errors="replace").splitlines()
    last_run = max((n for n, line in enumerate(printed) if line.startswith("[")), default=0)
    lines = [
        f"{source} is left out, since --data has no text for it." for source in inputs.left_out
    ]
    lines += printed[last_run + 1 :][-80:]
    if status != 0:
        lines.append(runner.why_it_failed(log, status))
    return Outcome(status == 0, lines)
