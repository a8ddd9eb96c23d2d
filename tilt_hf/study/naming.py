"""Names each transfer run's folder after its experimental condition, followed by its hash."""

import re
from collections.abc import Iterable
from dataclasses import replace

from tilt_hf.study.plan import Arm, Job, Plan

_MAX_NAME_LENGTH = (
    64  # The most characters before the digest. This many fit in a file name in any script.
)
_TRANSFER = re.compile(r"(.*)/.*-([0-9a-f]{12})")


def named_after_arms(
    plan: Plan, jobs: dict[str, Job], existing: Iterable[str]
) -> tuple[Plan, dict[str, Job]]:
    """Return the plan and its jobs, with each transfer run's folder named after its condition.

    A run that is in `existing` keeps its folder, so renaming an experimental condition (arm) does
    not repeat any run. A run that several conditions share is named after the first of them.
    """
    known = {match.groups(): match[0] for match in map(_TRANSFER.fullmatch, existing) if match}
    names: dict[str | None, str] = {}
    for cell in plan.cells:
        if match := _TRANSFER.fullmatch(cell.run):
            new_name = f"{match[1]}/{_arm_slug(cell.arm)}-{match[2]}"
            names[cell.run] = known.setdefault(match.groups(), new_name)
    renamed = [
        job._replace(run=names.get(run, run), needs=names.get(job.needs, job.needs))
        for run, job in jobs.items()
    ]
    cells = [cell._replace(run=names[cell.run]) for cell in plan.cells]
    needs = {job.run: job.needs for job in renamed}
    return replace(plan, cells=cells, needs=needs), {job.run: job for job in renamed}


def _arm_slug(arm: Arm) -> str:
    parts = (arm.source, arm.encoder, arm.target, arm.size, arm.step and f"step{arm.step}")
    text = " ".join(str(part) for part in parts if part)
    return "-".join(re.findall(r"\w+", text))[:_MAX_NAME_LENGTH]
