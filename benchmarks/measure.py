"""Measures speed fairly on a noisy machine, and peak memory in a separate process."""

import multiprocessing
import resource
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch

Work = Callable[[int], int]  # does round i, and returns how many units that was


@dataclass(frozen=True)
class Options:
    rounds: int
    device: str = "cpu"
    share: float = 1

    def precisions(self) -> list[str]:
        """Return the precisions to time: fp32, and bf16 if the hardware supports it."""
        from tilt_hf.training.engine.hardware import cpu_has_bf16

        is_cpu = self.device == "cpu"
        has_bf16 = cpu_has_bf16() if is_cpu else torch.cuda.is_bf16_supported(False)
        return ["fp32", "bf16"][: 1 + has_bf16]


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
        figures = (f"{v:,.0f}" if v >= 100 else f"{v:.3g}" for v in (self.ours, self.theirs))
        return [self.work, self.against, *figures, self.unit, f"{ratio:.3g}", verdict]


def rates(rounds: int, **contenders: Work) -> dict[str, float]:
    """Return each contender's median units a second. They take turns, to share any slow spell."""
    measured: dict[str, list[float]] = {name: [] for name in contenders}
    for index in range(rounds + 1):
        for name, work in contenders.items():
            began = time.perf_counter()
            units = work(index)
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            measured[name].append(units / (time.perf_counter() - began))
    return {name: statistics.median(values[1:]) for name, values in measured.items()}  # 0 warms up


def rates_apart(rounds: int, **contenders: Callable[[], Work]) -> dict[str, tuple[float, float]]:
    """Return each contender's rate and peak megabytes, running each in its own new process."""
    with ExitStack() as stack:
        context = multiprocessing.get_context("forkserver")
        pools = {name: stack.enter_context(ProcessPoolExecutor(1, context)) for name in contenders}

        def remote(name: str) -> Work:
            return lambda index: pools[name].submit(_round, contenders[name], index).result()

        speed = rates(rounds, **{name: remote(name) for name in contenders})
        return {
            name: (speed[name], pools[name].submit(peak_megabytes).result()) for name in contenders
        }


_BUILT: list[Work] = []  # in a contender's process


def _round(build: Callable[[], Work], index: int) -> int:
    if not _BUILT:
        _BUILT.append(build())
    units = _BUILT[0](index)
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return units


def alone(build: Callable[..., Work], *arguments: Any, rounds: int = 2) -> tuple[float, float]:
    """Run the work in a new process, and return its last round's seconds and its peak megabytes.

    The memory is the GPU's if one was used, and otherwise all that was resident, imports included.
    """
    return in_new_process(_alone, build, arguments, rounds)


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a function in a process of its own, and return its result."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(function, *arguments).result()


def _alone(
    build: Callable[..., Work], arguments: tuple[Any, ...], rounds: int
) -> tuple[float, float]:
    work = build(*arguments)
    for index in range(rounds):
        began = time.perf_counter()
        work(index)
    return time.perf_counter() - began, peak_megabytes()


def peak_megabytes() -> float:
    if torch.cuda.is_initialized():
        return torch.cuda.max_memory_allocated() / 2**20
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / (2**20 if sys.platform == "darwin" else 2**10)
