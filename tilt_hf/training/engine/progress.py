"""What a run shows while it trains: a live bar on a terminal, plain lines anywhere else."""

import time
from datetime import timedelta
from typing import Self

from rich import progress
from rich.console import Console


class Progress:
    def __init__(self, title: str, steps: int, done: int, *, silent: bool) -> None:
        self.title, self.steps = title, steps
        self.console = Console(stderr=True, quiet=silent, markup=False, highlight=False)
        self._live = self.console.is_terminal and not silent
        self._bar = progress.Progress(
            progress.BarColumn(bar_width=16),
            progress.TextColumn("{task.description}", markup=False),
            console=self.console,
            transient=True,
            disable=not self._live,
        )
        self._task = self._bar.add_task("starting", total=steps, completed=done)
        self._first, self._tokens, self._began = done, 0, time.monotonic()

    def __enter__(self) -> Self:
        resumed = f", resumed after step {self._first:,}" if self._first else ""
        self.say(f"{self.title}: {self.steps:,} steps{resumed}")
        if self._live:
            self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._live:
            self._bar.stop()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began

    @property
    def tokens_per_second(self) -> float:
        return self._tokens / self.seconds

    def advance(self, step: int, tokens: int) -> None:
        self._tokens += tokens
        self._bar.update(self._task, completed=step)

    def report(self, step: int, loss: float) -> None:
        left = self.seconds / max(1, step - self._first) * (self.steps - step)
        status = (
            f"step {step:,}/{self.steps:,}  loss {loss:.3f}  "
            f"{self.tokens_per_second:,.0f} tokens/s  {timedelta(seconds=round(left))} left"
        )
        if self._live:
            self._bar.update(self._task, description=status)
        else:
            self.say(status)

    def say(self, message: str) -> None:
        self.console.print(message, soft_wrap=True, emoji=False)
