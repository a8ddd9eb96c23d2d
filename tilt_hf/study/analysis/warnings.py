"""Finds what a reader must know before trusting a target's scores."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator

from tilt_hf.errors import join_names
from tilt_hf.runs import Results
from tilt_hf.study.analysis.scores import Scores
from tilt_hf.study.folder import Record
from tilt_hf.study.plan import Arm

_SWEPT_RATE = re.compile(r"(?<![.\w])learning_rate=([^,]+)")
_NEAR_CHANCE = 1.2  # times the chance level, for an accuracy that has no confidence interval


def _source_digest(run: Results) -> object:
    source = (run["pretraining"] or {}).get("source", {})
    return source.get("sha256") if source.get("kind") == "corpus" else source.get("helpers_sha256")


# What all the runs of an arm must share.
_SHARED: dict[str, Callable[[Results], object]] = {
    "target data": lambda run: run["data"].get("sha256"),
    "sources": _source_digest,
    "ways to treat the embeddings": lambda run: run.get("embeddings"),
}


def is_at_chance(scores: Scores, arm: Arm) -> bool:
    """Return whether no run was clearly above chance on validation, at the largest size.

    This concerns training on a target. For a score that trains nothing, chance is a result.
    """
    target = scores.plan.targets[arm.target]
    largest = arm._replace(size=target.points[-1])
    chance = scores.chance_level(largest, "validation")
    if chance is None or not target.spec.trains:
        return False
    return all(
        metrics["validation_accuracy_low"] <= chance
        if "validation_accuracy_low" in metrics
        else metrics.get("validation_accuracy", math.inf) < _NEAR_CHANCE * chance
        for metrics in (run["metrics"] for run in scores.results(largest))
    )


def has_learning_rate_at_edge(scores: Scores, arm: Arm) -> bool:
    """Return whether most of the arm's runs chose the lowest or highest learning rate tried."""
    at_edge = []
    for size in scores.plan.targets[arm.target].points:
        sized = arm._replace(size=size)
        matches = (_SWEPT_RATE.search(cell.variant) for cell in scores.cells.get(sized, []))
        swept = {float(match[1]) for match in matches if match}
        for run in scores.results(sized):
            rates = swept | set(map(float, run["learning_rate"].get("validation") or ()))
            if len(rates) > 1:
                at_edge.append(run["learning_rate"]["chosen"] in (min(rates), max(rates)))
    return 2 * sum(at_edge) > len(at_edge)


def _count_validations(record: Record) -> int:
    """Count a run's validations, from its curve if it has one and otherwise from its settings."""
    if record.get("curve"):
        return len(record["curve"])
    run = record["results"]
    settings = run["settings"]
    examples = settings["train_size"] or run["data"]["examples"]["train"]
    interval = settings["eval_steps"] or math.ceil(examples / settings["batch_size"])
    return math.ceil(run["compute"]["steps"] / interval)


def _ends_at_its_best(scores: Scores, arm: Arm) -> bool:
    computes = [run["compute"] for run in scores.results(arm)]
    return all("best_step" in one and one["best_step"] == one["steps"] for one in computes)


def is_still_improving(scores: Scores, arm: Arm) -> bool:
    """Return whether the last of several validations was the best, in every run of the arm."""
    if not _ends_at_its_best(scores, arm):
        return False
    return max(map(_count_validations, scores.records_of(arm))) > 1


def was_validated_once(scores: Scores, arm: Arm) -> bool:
    return _ends_at_its_best(scores, arm) and not is_still_improving(scores, arm)


# Each check of an arm, with what a report says about the arms that it flags.
FLAGS = {
    is_at_chance: "accuracy stayed at chance level, so the score says nothing about pretraining.",
    has_learning_rate_at_edge: "the best learning rate was the lowest or the highest of those "
    "tried, so a better one may lie outside that range.",
    is_still_improving: "the best validation score came at the last step, so longer training may "
    "do better.",
    was_validated_once: "the model was validated only at the end of training, so it is not known "
    "whether training had converged.",
}


def warnings_of(scores: Scores, target: str, arms: list[Arm]) -> Iterator[str]:
    """Yield a sentence or two for each problem with these arms, all of which have results."""
    if scores.plan.targets[target].members:
        return

    def names(some: list[Arm]) -> str:
        label = scores.plan.look.label
        return join_names(dict.fromkeys(f"{label(a.source)} on {label(a.encoder)}" for a in some))

    runs = {arm: scores.results(arm) for arm in arms}
    for what, read in _SHARED.items():
        mixed = [a for a in arms if len({str(v) for v in map(read, runs[a]) if v is not None}) > 1]
        if mixed:
            yield (
                f"Warning: the runs of {names(mixed)} had different {what}, so their mean is not "
                "of one experiment. Run the study again in a new folder."
            )

    by_embeddings = defaultdict(list)
    for arm in arms:
        if not arm.is_control and not arm.uses_published_weights:
            by_embeddings[runs[arm][0].get("embeddings")].append(arm)
    if any(a.encoder == b.encoder for a in by_embeddings["kept"] for b in by_embeddings["new"]):
        yield (
            f"Warning: {names(by_embeddings['kept'])} kept the source's embeddings, and the other "
            "sources got new ones. Set fresh_embeddings to compare the bodies alone."
        )

    for applies, problem in FLAGS.items():
        if flagged := [arm for arm in arms if applies(scores, arm)]:
            yield f"For {'every arm' if flagged == arms else names(flagged)}, {problem}"

    arms_by_warning = defaultdict(list)
    for arm in arms:
        for run in runs[arm]:
            for warning in run.get("warnings", []):
                arms_by_warning[warning].append(arm)
    for warning, warned in arms_by_warning.items():
        shares = (f"{names([arm])} ({n} of {len(runs[arm])})" for arm, n in Counter(warned).items())
        is_everywhere = len(warned) == sum(map(len, runs.values()))
        where = "every run" if is_everywhere else f"runs of {join_names(shares)}"
        yield f"Warning, in {where}: {warning}"
