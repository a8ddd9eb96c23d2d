"""This module finds problems with a study's runs that its report should warn about."""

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
# An accuracy without a confidence interval counts as chance below this multiple of chance level.
_NEAR_CHANCE = 1.2


def _source_digest(run: Results) -> object:
    source = (run["pretraining"] or {}).get("source", {})
    return source.get("sha256") if source.get("kind") == "corpus" else source.get("helpers_sha256")


# The runs of an arm can be averaged only if they agree on each of these properties.
_SHARED: dict[str, Callable[[Results], object]] = {
    "target data": lambda run: run["data"].get("sha256"),
    "pretraining data": _source_digest,
    "settings for the embeddings": lambda run: run.get("embeddings"),
}


def is_at_chance(scores: Scores, arm: Arm) -> bool:
    """Return whether every run of an experimental condition stayed at chance on validation data.

    Only the largest training set is checked. For a task that involves no training the answer is
    always False, because a score at chance is then a result and not a sign that training failed.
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
    """Return whether the best learning rate was the lowest or highest tried, in most runs.

    Only the runs of the experimental condition `arm` count.
    """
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
    """Return how many times a run was validated.

    The count comes from the run's recorded curve if there is one, and otherwise from its settings.
    """
    if record.get("curve"):
        return len(record["curve"])
    run = record["results"]
    settings = run["settings"]
    examples = settings["train_size"] or run["data"]["examples"]["train"]
    interval = settings["eval_steps"] or math.ceil(examples / settings["batch_size"])
    return math.ceil(run["compute"]["steps"] / interval)


def _ends_at_its_best(scores: Scores, arm: Arm) -> bool:
    computes = [run["compute"] for run in scores.results(arm)]
    return all(
        "best_step" in compute and compute["best_step"] == compute["steps"] for compute in computes
    )


def is_still_improving(scores: Scores, arm: Arm) -> bool:
    """Return whether every run of an experimental condition validated best at its last step.

    Runs that were validated only once do not count as still improving.
    """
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


def target_warnings(scores: Scores, target: str, arms: list[Arm]) -> Iterator[str]:
    """Yield a warning for each problem with the runs on a target task, such as scores at chance.

    `arms` are the experimental conditions to check. Each must have at least one finished run.
    """
    if scores.plan.targets[target].members:
        return

    def names(named_arms: list[Arm]) -> str:
        label = scores.plan.look.label
        return join_names(
            dict.fromkeys(f"{label(a.source)} ({label(a.encoder)})" for a in named_arms)
        )

    runs = {arm: scores.results(arm) for arm in arms}
    for property_name, read in _SHARED.items():
        mixed = [a for a in arms if len({str(v) for v in map(read, runs[a]) if v is not None}) > 1]
        if mixed:
            yield (
                f"Warning: the runs of {names(mixed)} used different {property_name}, so their "
                "mean mixes different experiments. Run the study again in a new folder."
            )

    by_embeddings = defaultdict(list)
    for arm in arms:
        if not arm.is_control and not arm.uses_published_weights:
            by_embeddings[runs[arm][0].get("embeddings")].append(arm)
    if any(a.encoder == b.encoder for a in by_embeddings["kept"] for b in by_embeddings["new"]):
        yield (
            f"Warning: {names(by_embeddings['kept'])} kept the embeddings from pretraining, but "
            "the other sources got new embeddings. To compare only the pretrained bodies, set "
            "fresh_embeddings to true."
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
        counts = (
            f"{n} of {len(runs[arm])} runs of {names([arm])}" for arm, n in Counter(warned).items()
        )
        is_everywhere = len(warned) == sum(map(len, runs.values()))
        where = "every run" if is_everywhere else join_names(counts)
        yield f"Warning from {where}: {warning}"
