"""Lets the analysis treat a run that has no labelled test split like any other run.

Such a run picks its best checkpoint on a split called `holdout`, and has its final score on
`validation`. The analysis renames `holdout` to `validation`, and `validation` to `test`. Reports
show the original names.
"""

from tilt_hf.config.tasks import PROMPT
from tilt_hf.runs import Results
from tilt_hf.storage import Json
from tilt_hf.tokens import HOLDOUT

_ROLES = {HOLDOUT: "validation", "validation": "test"}
_ORIGINAL_NAMES = {role: name for name, role in _ROLES.items()}
_MARK = "is_in_roles"


def rename_splits_by_role(record: Json) -> Json:
    """Return a run's stored results, with its data splits renamed after what they were used for.

    The split that picked the best checkpoint becomes `validation`, and the split that gave the
    final score becomes `test`.
    """
    results = record.get("results", {})
    data = results.get("data", {})
    splits = data.get("examples", {})
    is_prompt = results.get("settings", {}).get("task") == PROMPT.name
    if HOLDOUT not in splits and not (is_prompt and "test" not in splits):
        return record
    by_split = {
        key: {
            _ROLES.get(split, split): value for split, value in data[key].items() if split != "test"
        }
        for key in ("sha256", "examples")
    }
    metrics = {_renamed(name, _ROLES): value for name, value in results["metrics"].items()}
    results = results | {"metrics": metrics, "data": data | by_split, _MARK: True}
    return record | {"results": results}


def original_name(results: Results, name: str) -> str:
    """Return the run's own name for a split or metric that `rename_splits_by_role` renamed."""
    return _renamed(name, _ORIGINAL_NAMES) if results.get(_MARK) else name


def rename_holdout_scores(history: list[Json]) -> list[Json]:
    """Return a run's history with each `holdout_*` score renamed to `validation_*`."""
    roles = {HOLDOUT: _ROLES[HOLDOUT]}
    return [{_renamed(name, roles): value for name, value in entry.items()} for entry in history]


def _renamed(name: str, names: dict[str, str]) -> str:
    split, separator, metric = name.partition("_")
    return names.get(split, split) + separator + metric
