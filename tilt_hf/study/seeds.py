"""Divides a study's runs by seed, so that whole seeds can be run and reported first."""

from collections.abc import Mapping

from tilt_hf.study.folder import DONE, FAILED
from tilt_hf.study.plan import Plan


def runs_by_seed(plan: Plan) -> list[list[str]]:
    """Return the runs that each seed needs and no earlier seed does, in the order to start them.

    An encoder is followed by all the runs that use it. So a study that is stopped leaves few
    encoders whose weights are still needed.
    """
    families: dict[int, dict[str, list[str]]] = {seed: {} for seed in plan.seeds}
    seen: set[str] = set()
    for cell in plan.cells:
        chain = [cell.run]
        while needed := plan.needs[chain[0]]:
            chain.insert(0, needed)
        families[cell.seed].setdefault(chain[0], []).extend(run for run in chain if run not in seen)
        seen.update(chain)
    return [[run for runs in family.values() for run in runs] for family in families.values()]


def count_whole_seeds(plan: Plan, states: Mapping[str, str]) -> int:
    """Count the seeds, from the first one on, whose transfers have all ended.

    A later seed that happens to be whole does not count. It may have ended sooner because of its
    scores, since a run that stops improving stops early.
    """
    open_seeds = {cell.seed for cell in plan.cells if states[cell.run] not in (DONE, FAILED)}
    seeds = plan.seeds
    return next((count for count, seed in enumerate(seeds) if seed in open_seeds), len(seeds))
