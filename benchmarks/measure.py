"""Timing that is fair on a noisy machine, and peak memory in a process of its own."""

import multiprocessing
import resource
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any

Work = Callable[[int], int]  # does round i, and returns how many units that was


@dataclass(frozen=True)
class Ratio:
    work: str
    against: str
    ours: float
    theirs: float
    unit: str
    target: float | None = None
    lower_is_better: bool = False

    def cells(self) -> list[str]:
        ratio, verdict = self.ours / self.theirs, ""
        if self.target is not None:
            met = ratio <= self.target if self.lower_is_better else ratio >= self.target
            sign = "≤" if self.lower_is_better else "≥"
            verdict = f"{sign} {self.target:.3g}: {'met' if met else 'MISSED'}"
        figures = (f"{value:,.0f}" for value in (self.ours, self.theirs))
        return [self.work, self.against, *figures, self.unit, f"{ratio:.3g}", verdict]


def rates(rounds: int, **contenders: Work) -> dict[str, float]:
    """Median units a second. Contenders take turns, so a slow spell falls on all of them alike."""
    measured: dict[str, list[float]] = {name: [] for name in contenders}
    for index in range(rounds + 1):
        for name, work in contenders.items():
            began = time.perf_counter()
            units = work(index)
            measured[name].append(units / (time.perf_counter() - began))
    return {name: statistics.median(values[1:]) for name, values in measured.items()}  # 0 warms up


def peak_megabytes(build: Callable[..., Work], *arguments: Any) -> float:
    """The peak resident memory of a new process that does three rounds, imports included."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(_peak, build, arguments).result()


def _peak(build: Callable[..., Work], arguments: tuple[Any, ...]) -> float:
    work = build(*arguments)
    for index in range(3):
        work(index)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / (2**20 if sys.platform == "darwin" else 2**10)
