"""The other runs whose scores belong on a run's card: its transfers, and their controls."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tilt_hf.errors import TiltError, require
from tilt_hf.runs.folder import RESULTS, Results, RunFolder


def transfers_near(run: Path, folders: Iterable[Path] = ()) -> list[Results]:
    """The finished transfers beside `run`, and at any depth in `folders`."""
    paths = set(run.resolve().parent.glob(f"*/{RESULTS}"))
    for folder in folders:
        require(folder.is_dir(), f"There is no folder {folder} to look for controls in.")
        paths |= set(folder.resolve().rglob(RESULTS))
    found = []
    for path in sorted(paths):
        try:
            results = RunFolder(path.parent).result().results
        except (TiltError, OSError):
            continue  # another tool's results.json
        if results.get("kind") == "transfer":
            found.append(results)
    return found


def comparisons(results: Results, candidates: list[Results]) -> list[list[Results]]:
    """For each target that the run's encoder was tried on, the arms that can be compared."""
    if results["kind"] == "transfer":
        encoder, leads = _encoder(results), [results]
    else:
        encoder = results["encoder_sha256"]
        leads = [run for run in candidates if _encoder(run) == encoder and not _control(run)]
    groups: list[list[Results]] = []
    for lead in leads:
        if not any(lead in group for group in groups):
            arms = [
                run
                for run in candidates
                if run != lead and _encoder(run) in (None, encoder) and _same_recipe(run, lead)
            ]
            groups.append(
                [lead, *sorted(arms, key=lambda run: (_control(run), run["settings"]["seed"]))]
            )
    return groups


def _encoder(results: Results) -> str | None:
    return (results["model"] or {}).get("sha256")


def _control(results: Results) -> str:
    return results["settings"]["control"] or ""


def _same_recipe(one: Results, other: Results) -> bool:
    free = {"control", "seed"}
    if "scratch" in (_control(one), _control(other)):
        free |= {"freeze_encoder", "trainable", "learning_rate"}

    def recipe(run: Results) -> Any:
        settings = {name: value for name, value in run["settings"].items() if name not in free}
        return settings, run["body"], run["data"].get("sha256")

    return bool(recipe(one) == recipe(other))
