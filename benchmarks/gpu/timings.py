"""The parts that measure speed. Their children run one at a time, with the GPU to themselves."""

import json
import shutil

from benchmarks.gpu.runner import Outcome, Runner

_ENCODERS = ("transformer", "lstm")
_SUITES = ("attention", "loss", "compiling", "pretraining", "decoders")


def time_steps(runner: Runner) -> Outcome:
    """Time a pretraining step of each encoder at the preset `paper`."""
    folder = runner.archive.results / "step"
    shutil.rmtree(folder, ignore_errors=True)
    lines = []
    passed = True
    for encoder in _ENCODERS:
        log = f"step/{encoder}.log"
        status = runner.run(log, "-m", "benchmarks.gpu.step", encoder, folder)
        if (path := folder / f"{encoder}.json").is_file():
            timing = json.loads(path.read_bytes())
            seconds, steps = timing["seconds_per_step"], timing["steps_of_a_run"]
            lines.append(
                f"{encoder}: {1000 * seconds:,.1f} ms a step on {timing['device']} in "
                f"{timing['precision']}, so {steps:,} steps take {seconds * steps / 60:,.0f} min."
            )
        if status != 0:
            passed = False
            lines.append(f"{encoder}: {runner.why_it_failed(log, status)}")
    return Outcome(passed, lines)


def run_benchmarks(runner: Runner) -> Outcome:
    """Run the benchmark suites that can use a GPU. A rehearsal runs only the quickest."""
    shutil.rmtree(runner.archive.results / "benchmarks", ignore_errors=True)
    lines = []
    passed = True
    for suite in ["loss"] if runner.is_rehearsal else _SUITES:
        log = f"benchmarks/{suite}.md"
        flag = "--rounds=1" if runner.is_rehearsal else "--gpu"
        status = runner.run(log, "-m", "benchmarks", suite, flag)
        passed &= status == 0
        said = f"The table is {log}." if status == 0 else runner.why_it_failed(log, status)
        lines.append(f"{suite}: {said}")
    return Outcome(passed, lines)
