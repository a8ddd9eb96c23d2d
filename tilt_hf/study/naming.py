"""The folder of each transfer: its arm's name, and the digest that identifies the run."""

import re
from collections.abc import Iterable
from dataclasses import replace

from tilt_hf.study.plan import Arm, Job, Plan

_LONGEST = 64  # characters before the digest, which fit a file name in any script
_TRANSFER = re.compile(r"(.*)/.*-([0-9a-f]{12})")


def named_after_arms(
    plan: Plan, jobs: dict[str, Job], existing: Iterable[str]
) -> tuple[Plan, dict[str, Job]]:
    """A run among `existing` keeps its folder, so renaming an arm runs nothing again.

    A run that several arms share is named after the first.
    """
    known = {found.groups(): found[0] for found in map(_TRANSFER.fullmatch, existing) if found}
    names: dict[str | None, str] = {}
    for cell in plan.cells:
        if found := _TRANSFER.fullmatch(cell.run):
            new = f"{found[1]}/{_words(cell.arm)}-{found[2]}"
            names[cell.run] = known.setdefault(found.groups(), new)
    renamed = [
        job._replace(run=names.get(run, run), needs=names.get(job.needs, job.needs))
        for run, job in jobs.items()
    ]
    cells = [cell._replace(run=names[cell.run]) for cell in plan.cells]
    needs = {job.run: job.needs for job in renamed}
    return replace(plan, cells=cells, needs=needs), {job.run: job for job in renamed}


def _words(arm: Arm) -> str:
    parts = (arm.source, arm.encoder, arm.target, arm.size, arm.step and f"step{arm.step}")
    text = " ".join(str(part) for part in parts if part)
    return "-".join(re.findall(r"\w+", text))[:_LONGEST]
