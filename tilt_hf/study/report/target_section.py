"""The part of a report on each target: its data, its warnings, its figures and its tables."""

from collections.abc import Iterator
from dataclasses import replace

from tilt_hf.config.tasks import DOCUMENTS, LANGUAGE
from tilt_hf.measures import describe_measure
from tilt_hf.study.analysis.groups import ScoreGroup, compares_architectures, distinct
from tilt_hf.study.analysis.scores import Scores
from tilt_hf.study.analysis.warnings import warnings_of
from tilt_hf.study.plan import Arm
from tilt_hf.study.report.findings import minor_overlap
from tilt_hf.study.report.formats import Block, Heading, Paragraph
from tilt_hf.study.report.target_figures import TargetFigures
from tilt_hf.study.report.target_tables import TargetTables
from tilt_hf.study.report.wording import joined, sentences, span
from tilt_hf.study.roles import original_name


def target_sections(scores: Scores, groups: list[ScoreGroup]) -> Iterator[Block]:
    """Yield a section for each target. Arms whose scores do not compare get separate tables."""
    label = scores.plan.look.label
    of_architectures = compares_architectures(scores)
    for name, target in scores.plan.targets.items():
        parts = [group for group in groups if group.target == name]
        if not parts:
            continue
        yield Heading(label(name), 3)
        finished = [arm for arm in scores.arms(name) if scores.results(arm)]
        if not finished:
            yield Paragraph("No run has finished.")
            continue
        parts = [group for group in parts if any(arm in finished for arm in group.arms)]
        is_on_language = target.spec.data_format is LANGUAGE
        if is_on_language:
            descriptions = [_describe_languages(scores, finished)]
        else:
            firsts = (next(arm for arm in group.arms if arm in finished) for group in parts)
            descriptions = distinct(_describe_data(scores, arm) for arm in firsts)
        yield Paragraph(sentences(*descriptions, minor_overlap(scores, name)))
        differences = scores.unlike(finished, scores.headline(name))
        if len(parts) > 1 and differences and not (of_architectures and is_on_language):
            yield Paragraph(
                f"The arms were scored with different {differences}, so only those in the same "
                "table can be compared.",
                is_warning=not is_on_language,
            )
        for warning in warnings_of(scores, name, finished):
            yield Paragraph(warning, is_warning=True)

        figures = TargetFigures(scores, parts)
        if not of_architectures:  # whose first figure has these scores
            yield from figures.score_pictures()
        yield from figures.curve_pictures()
        for group in parts:
            first, *others = TargetTables(scores, group).tables()
            yield replace(first, is_detail=of_architectures)  # the main table has its scores
            yield from others


def _describe_languages(scores: Scores, arms: list[Arm]) -> str:
    split = scores.plan.split
    data = [scores.results(arm)[0]["data"] for arm in arms]
    target = scores.plan.targets[arms[0].target]
    return (
        f"The task is {target.task}: {target.spec.description}. Models are scored on "
        f"{span(one['examples'][split] for one in data)} {split} examples of "
        f"{joined(distinct(one['name'] for one in data))}. Under one seed, all arms of a language "
        "get the same examples, each in its own word order."
    )


def _describe_data(scores: Scores, arm: Arm) -> str:
    """Describe the task and the data on which the arm, and those like it, were scored."""
    label = scores.plan.look.label
    target = scores.plan.targets[arm.target]
    if target.members:
        members = joined(list(map(label, target.members)))
        return f"This is the mean of {members}, taken for each seed."
    run = scores.results(arm)[0]
    split = scores.plan.split
    sizes = run["data"]["examples"]
    metrics = run["metrics"]
    task = f"The task is {target.task} on {run['data']['name']}"
    if split not in sizes:
        return f"{task}, which has no {split} split, so this report shows no score for it."

    count = sizes[split]
    if "context_length" in metrics:
        count = min(count, run["settings"].get("num_examples") or count)
    is_text = target.spec.data_format is DOCUMENTS and describe_measure(metrics, split)
    name = original_name(run, split)
    scored_on = f"its {name} text" if is_text else f"{count:,} {name} examples"
    true_metrics = {original_name(run, metric): value for metric, value in metrics.items()}
    parts = [f"{task}, scored on {scored_on}.", describe_measure(true_metrics, name)]
    if name != split and target.spec.trains:
        parts.append(
            "It has no labelled test split, so a part of training, the holdout split, chose each "
            "run's weights and settings in place of validation."
        )
    if target.of:
        parts.append(f"The models are those that were trained on {label(target.of)}.")
    if "vocabulary_size" in metrics:
        parts.append(
            f"The vocabulary has {metrics['vocabulary_size']:,} words, and "
            f"{metrics[f'{split}_unknown_rate']:.1%} of the {name} words are unknown. A "
            "perplexity can be compared only with others under the same vocabulary."
        )
    return sentences(*parts)
