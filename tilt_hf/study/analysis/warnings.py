"""What a reader must know before trusting a target's scores."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from tilt_hf.notes import listed
from tilt_hf.runs import Results
from tilt_hf.study.analysis.scores import Scores
from tilt_hf.study.plan import Arm


def _source(run: Results) -> Any:
    source = (run["pretraining"] or {}).get("source", {})
    return source.get("sha256") if source.get("kind") == "corpus" else source.get("helpers_sha256")


# What all the runs of an arm must share.
_SHARED: dict[str, Callable[[Results], Any]] = {
    "target data": lambda run: run["data"].get("sha256"),
    "sources": _source,
    "ways to treat the embeddings": lambda run: run.get("embeddings"),
}


def warnings_of(scores: Scores, target: str, arms: list[Arm]) -> Iterator[str]:
    if scores.plan.targets[target].members:
        return
    runs = {arm: scores.results(arm) for arm in arms}
    for what, read in _SHARED.items():
        mixed = [a for a in arms if len({str(v) for v in map(read, runs[a]) if v is not None}) > 1]
        if mixed:
            yield (
                f"Warning: the runs of {_names(mixed)} had different {what}, so their mean is not "
                "of one experiment. Run the study again in a new folder."
            )
    by_embeddings = defaultdict(list)
    for arm in arms:
        if not arm.is_control and not arm.is_one_checkpoint:
            by_embeddings[runs[arm][0].get("embeddings")].append(arm)
    if any(a.encoder == b.encoder for a in by_embeddings["kept"] for b in by_embeddings["new"]):
        yield (
            f"Warning: {_names(by_embeddings['kept'])} kept the source's embeddings, and the other "
            "sources got new ones. Set fresh_embeddings to compare the bodies alone."
        )
    said = defaultdict(list)
    for arm in arms:
        for run in runs[arm]:
            for warning in run.get("warnings", []):
                said[warning].append(arm)
    for warning, where in said.items():
        counts = Counter(where)
        shares = (f"{_names([arm])} ({n} of {len(runs[arm])})" for arm, n in counts.items())
        is_all = len(where) == sum(map(len, runs.values()))
        yield f"Warning, in {'every run' if is_all else 'runs of ' + listed(shares)}: {warning}"


def _names(arms: list[Arm]) -> str:
    return listed(dict.fromkeys(f"{arm.source} on {arm.encoder}" for arm in arms))
