"""Runs the child processes of each part, with their logs and within the time limit."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from benchmarks.gpu.archive import Archive

ROOT = Path(__file__).parents[2]
_ARCHIVE_SECONDS = 30  # between two archives while children run, in case this process is killed
_EXIT_SECONDS = 3  # that an interrupted child gets to save its results
_POLL_SECONDS = 0.1


class Outcome(NamedTuple):
    """Says whether a part passed, and what to tell the user about it."""

    passed: bool
    lines: list[str]


@dataclass(frozen=True)
class Runner:
    """Starts Python in the checkout. `deadline` is on the clock of `time.monotonic`."""

    archive: Archive
    deadline: float
    is_rehearsal: bool = False

    @property
    def seconds_left(self) -> float:
        """Return the time until the deadline, which is negative after it."""
        return self.deadline - time.monotonic()

    def path(self, name: str) -> Path:
        """Return where to write a file so that the archive has it under this name."""
        path = self.archive.results / name
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def run(self, log: str, *arguments: object) -> int | None:
        """Run Python, and return its exit status, or None if the time ran out."""
        return self.run_together({log: arguments})[0]

    def run_together(
        self, commands: Mapping[str, Sequence[object]], **variables: str
    ) -> list[int | None]:
        """Run several commands side by side, each appending to the log that is its key."""
        environment = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"} | variables
        environment["TILT_HF_REHEARSAL"] = "1" if self.is_rehearsal else ""
        if self.is_rehearsal:
            environment["CUDA_VISIBLE_DEVICES"] = ""
        with ExitStack() as stack:
            children = []
            for log, arguments in commands.items():
                child = subprocess.Popen(
                    [sys.executable, *map(str, arguments)],
                    cwd=ROOT,
                    env=environment,
                    stdin=subprocess.DEVNULL,
                    stdout=stack.enter_context(self.path(log).open("ab")),
                    stderr=subprocess.STDOUT,
                    preexec_fn=_heed_interrupts,
                )
                children.append(child)
            stack.callback(_end, children)
            self._wait(children)
            return [child.poll() for child in children]

    def _wait(self, children: list[subprocess.Popen[bytes]]) -> None:
        archived = time.monotonic()
        while self.seconds_left > 0 and any(child.poll() is None for child in children):
            time.sleep(_POLL_SECONDS)
            if time.monotonic() - archived > _ARCHIVE_SECONDS:
                self.archive.write()
                archived = time.monotonic()

    def last_lines(self, log: str, count: int = 1) -> list[str]:
        """Return the end of a log, without its empty lines."""
        text = self.path(log).read_text("utf-8", errors="replace")
        return [line for line in text.splitlines() if line.strip()][-count:]

    def why_it_failed(self, log: str, status: int | None) -> str:
        """Explain the exit status of the command that wrote this log."""
        if status is None:
            return f"The time ran out. The log is {log}."
        return " ".join([*self.last_lines(log), f"(Exit status {status}. The log is {log}.)"])


def _heed_interrupts() -> None:
    """Let a child be interrupted, although a background job inherits an order to ignore that."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def _end(children: list[subprocess.Popen[bytes]]) -> None:
    """Interrupt the children that still run, and kill those that do not exit soon after."""
    for child in children:
        child.send_signal(signal.SIGINT)
    until = time.monotonic() + _EXIT_SECONDS
    for child in children:
        with suppress(subprocess.TimeoutExpired):
            child.wait(max(0, until - time.monotonic()))
        child.kill()
        child.wait()
