"""Times the commands that train nothing, from the start of the process to its exit."""

import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.measure import Options, Ratio, Work, rates

COMMANDS = ("--help", "list", "sample zipf_nesting_dependency")


def process(*words: str | Path) -> Work:
    return lambda _: len([subprocess.run(words, check=True, capture_output=True)])


def run(options: Options) -> Iterator[Ratio]:
    ours = {c: process(Path(sys.executable).with_name("tilt-hf"), *c.split()) for c in COMMANDS}
    speed = rates(2 * options.rounds, numpy=process(sys.executable, "-c", "import numpy"), **ours)
    for command in COMMANDS:
        times = 1000 / speed[command], 1000 / speed["numpy"]
        yield Ratio(f"tilt-hf {command}", "import numpy", *times, "ms", 4, lower_is_better=True)
