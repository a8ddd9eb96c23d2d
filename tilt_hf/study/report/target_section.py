"""This module writes a report's section on each task: its data, warnings, figures and tables."""

from collections.abc import Iterator
from dataclasses import replace

from tilt_hf.config.tasks import DOCUMENTS, LANGUAGE
from tilt_hf.measures import describe_measure
from tilt_hf.study.analysis.groups import ScoreGroup, compares_architectures, distinct
from tilt_hf.study.analysis.scores import Scores
from tilt_hf.study.analysis.warnings import target_warnings
from tilt_hf.study.plan import Arm
from tilt_hf.study.report.findings import minor_overlap
from tilt_hf.study.report.formats import Block, Heading, Paragraph
from tilt_hf.study.report.target_figures import TargetFigures
from tilt_hf.study.report.target_tables import TargetTables
from tilt_hf.study.report.wording import (
    describe_free_readout,
    format_range,
    join_sentences,
    join_with_and,
)
from tilt_hf.study.roles import original_name


def target_sections(scores: Scores, groups: list[ScoreGroup]) -> Iterator[Block]:
    """Yield a section for each target, with separate tables for scores that are not comparable."""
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
        elif target.frees_readout_of and len(parts) == 1:
            descriptions = [
                f"This target has the same task and data as {label(target.frees_readout_of)}.",
                describe_free_readout(scores, parts),
            ]
        else:
            first_arms = (next(arm for arm in group.arms if arm in finished) for group in parts)
            descriptions = distinct(_describe_data(scores, arm) for arm in first_arms)
        yield Paragraph(join_sentences(*descriptions, minor_overlap(scores, name)))
        differences = scores.measurement_mismatch(finished, scores.headline(name))
        if len(parts) > 1 and differences and not (of_architectures and is_on_language):
            yield Paragraph(
                f"The arms were scored with different {differences}, so only those in the same "
                "table can be compared.",
                is_warning=not is_on_language,
            )
        for warning in target_warnings(scores, name, finished):
            yield Paragraph(warning, is_warning=True)

        figures = TargetFigures(scores, parts)
        # In a comparison of architectures, the report's first figure already shows these scores.
        if not of_architectures:
            yield from figures.score_pictures()
        yield from figures.curve_pictures()
        for group in parts:
            first, *others = TargetTables(scores, group).tables()
            yield replace(first, is_detail=of_architectures)  # it repeats the main table
            yield from others


def _describe_languages(scores: Scores, arms: list[Arm]) -> str:
    split = scores.plan.split
    datasets = [scores.results(arm)[0]["data"] for arm in arms]
    target = scores.plan.targets[arms[0].target]
    return (
        f"The task is {target.task}: {target.spec.description}. Models are scored on "
        f"{format_range(dataset['examples'][split] for dataset in datasets)} {split} examples of "
        f"{join_with_and(distinct(dataset['name'] for dataset in datasets))}. For a given seed, "
        "all arms that use a language are scored on the same examples, apart from any change "
        "that an arm makes to the word order."
    )


def _describe_data(scores: Scores, arm: Arm) -> str:
    """Describe the task and the data on which an experimental condition was scored."""
    label = scores.plan.look.label
    target = scores.plan.targets[arm.target]
    if target.members:
        members = join_with_and(list(map(label, target.members)))
        return f"This score is the mean of {members}, computed separately for each seed."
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
            "The dataset has no labelled test split, so scores are reported on its validation "
            "split. Each run's best weights and settings were chosen on a held-out part of the "
            "training split."
        )
    if target.of:
        parts.append(f"The models are those that were trained on {label(target.of)}.")
    if "vocabulary_size" in metrics:
        parts.append(
            f"The vocabulary has {metrics['vocabulary_size']:,} words, and "
            f"{metrics[f'{split}_unknown_rate']:.1%} of the {name} words are unknown. A "
            "perplexity can be compared only with others that use the same vocabulary."
        )
    return join_sentences(*parts)
