"""Groups a study's runs by seed, so that one seed can be finished and reported before the next."""

from collections.abc import Mapping

from tilt_hf.study.folder import DONE, FAILED
from tilt_hf.study.plan import Plan


def runs_by_seed(plan: Plan) -> list[list[str]]:
    """Return each seed's runs, in the order in which to start them.

    A run that several seeds share is listed under the first. Each pretraining run is followed by
    all the runs that use its weights. A study that is stopped therefore leaves few pretrained
    models whose weights are still needed.
    """
    groups_by_seed: dict[int, dict[str, list[str]]] = {seed: {} for seed in plan.seeds}
    seen: set[str] = set()
    for cell in plan.cells:
        chain = [cell.run]
        while needed := plan.needs[chain[0]]:
            chain.insert(0, needed)
        groups_by_seed[cell.seed].setdefault(chain[0], []).extend(
            run for run in chain if run not in seen
        )
        seen.update(chain)
    return [[run for runs in groups.values() for run in runs] for groups in groups_by_seed.values()]


def count_whole_seeds(plan: Plan, states: Mapping[str, str]) -> int:
    """Count the consecutive seeds, from the first one on, whose runs have all ended.

    A complete seed that comes after an incomplete one does not count. It may have ended sooner
    because its runs stopped improving, so counting it could bias the results.
    """
    unfinished_seeds = {cell.seed for cell in plan.cells if states[cell.run] not in (DONE, FAILED)}
    seeds = plan.seeds
    return next((count for count, seed in enumerate(seeds) if seed in unfinished_seeds), len(seeds))
