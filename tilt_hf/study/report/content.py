"""This module puts the sections of a study's report in order, and writes its status and method."""

from collections.abc import Iterator

from tilt_hf.config.tasks import AREA
from tilt_hf.study.analysis.groups import ScoreGroup
from tilt_hf.study.analysis.scores import Scores
from tilt_hf.study.analysis.verdicts import Verdict
from tilt_hf.study.folder import DONE, FAILED, LEFT, RUNNING, count_states
from tilt_hf.study.plan import CONJUNCTION, HOLM
from tilt_hf.study.report.claim_section import claim_section
from tilt_hf.study.report.findings import findings
from tilt_hf.study.report.formats import Block, Heading, Paragraph, Table
from tilt_hf.study.report.learning import learning_against_transfer
from tilt_hf.study.report.overview import Overview
from tilt_hf.study.report.provenance import provenance
from tilt_hf.study.report.target_figures import learning_curves
from tilt_hf.study.report.target_section import target_sections
from tilt_hf.study.report.wording import (
    counted_noun,
    describe_controls,
    join_sentences,
    join_with_and,
)

_LISTED_FAILURES = 50
_RULES = {
    HOLM: ("The p-values of each claim's comparisons are corrected together by Holm's method."),
    CONJUNCTION: (
        "Each claim is judged by a partial conjunction test. If a claim needs r of its n "
        "comparisons to hold, a p-value is multiplied by n - r + 1 when it counts towards "
        "supporting the claim, and by r when it counts towards contradicting it."
    ),
}


def content(scores: Scores, verdicts: list[Verdict], groups: list[ScoreGroup]) -> Iterator[Block]:
    """Yield the headings, paragraphs, tables and figures of a study's report, in order."""
    yield Heading(scores.plan.title, 1)
    if scores.plan.question:
        yield Paragraph(scores.plan.question)
    yield from status_paragraphs(scores)
    overview = Overview(scores, groups)
    yield from _section("Results", [overview.table(), overview.picture()])
    yield from _section("Findings", [*findings(scores, verdicts, groups)])
    if verdicts:
        yield from claim_section(scores, verdicts)
    yield from _section("Learning curves", [*learning_curves(scores, groups)])
    yield from _section("Learning and transfer", [*learning_against_transfer(scores)])
    yield from _section("Targets", [*target_sections(scores, groups)])
    yield from _section("Experimental setup", [_failures(scores), *provenance(scores)])
    yield from _section("Method", list(map(Paragraph, _method(scores))))


def _section(title: str, blocks: list[Block | None]) -> list[Block]:
    """Return a heading followed by the given paragraphs, tables and figures, if there are any."""
    present = [block for block in blocks if block]
    return [Heading(title), *present] if present else []


def status_warnings(scores: Scores) -> list[str]:
    """Return the warnings that open a report, for a summary that is shown without the report."""
    return [paragraph.text for paragraph in status_paragraphs(scores) if paragraph.is_warning]


def status_paragraphs(scores: Scores) -> Iterator[Paragraph]:
    """Yield paragraphs on how many runs are done, and on caveats that affect every result."""
    plan = scores.plan
    counts = count_states(scores.states)
    text = f"{counts[DONE]:,} of {len(plan.needs):,} runs are done."
    text += f" The study uses the preset {plan.preset}."
    if unfinished := counts[LEFT] + counts[RUNNING]:
        text += f" With {counted_noun(unfinished, 'run')} unfinished, the scores may still change."
    if counts[FAILED]:
        text += f" {counted_noun(counts[FAILED], 'run')} failed, and each affected mean is marked."
    if plan.split != "test":
        text += " All scores are on validation data, not on test data."
    if plan.max_steps:
        text += f" This is only a trial, in which every run was set to {plan.max_steps:,} steps."
    yield Paragraph(text, is_warning=counts[DONE] < len(plan.needs) or bool(plan.max_steps))
    yield from (Paragraph(caveat, is_warning=True) for caveat in plan.caveats)
    if scores.later_seeds:
        yield Paragraph(_stop_for_time(scores), is_warning=True)

    changes = []
    if plan.pairing_changed:
        changes.append(
            "The setting for pairing scores by seed was changed after the study had started."
        )
    if plan.earlier_seeds:
        seeds = {*plan.seeds, *scores.later_seeds}
        sizes = " and then ".join(str(len(seed_list)) for seed_list in (*plan.earlier_seeds, seeds))
        changes.append(f"The seeds were changed after the study had started: it had {sizes} seeds.")
    earlier_stops = [count for count in plan.time_stops if 1 < count < len(plan.seeds)]
    if earlier_stops and not plan.seed_groups:
        seed_counts = join_with_and(list(map(str, earlier_stops)))
        changes.append(
            f"The claims were also judged after {seed_counts} seeds, when the study reached its "
            "time limit."
        )
    if changes and plan.claims:
        risk = "If anyone saw results before that, the chance of a false verdict is above 5%."
        yield Paragraph(join_sentences(*changes, risk), is_warning=True)


def _stop_for_time(scores: Scores) -> str:
    """Explain which seeds the report uses when the study has stopped at its time limit."""
    complete = scores.whole_seeds
    total = len({*scores.plan.seeds, *scores.later_seeds})
    return join_sentences(
        f"The study stopped at its time limit, with {complete:,} of its {total:,} seeds complete.",
        "The scores use only the complete seeds."
        if complete
        else "The scores use only the first seed.",
        "The finished runs of the other seeds are kept, and running the same command again "
        "continues the study.",
    )


def _failures(scores: Scores) -> Table | None:
    rows = [list(failure) for failure in scores.reasons.items()][:_LISTED_FAILURES]
    caption = f"Failed runs and their errors ({len(rows):,} of {len(scores.reasons):,} are shown)."
    return Table("failures", caption, ["run", "reason"], rows, 2, is_detail=True) if rows else None


def _method(scores: Scores) -> Iterator[str]:
    """Yield the paragraphs that define the terms and the statistics that a report uses."""
    plan = scores.plan
    yield join_sentences(
        "A source is the data that a model is pretrained on, and a target is the task that it is "
        "scored on. A control is a baseline without the benefit of pretraining. An arm is one "
        "source or control, with one architecture (the encoder), on one target.",
        describe_controls(scores.cells, plan.look.label),
    )
    test = "a t-test that pairs their scores by seed" if plan.paired else "Welch's t-test"
    has_published_weights = any(arm.uses_published_weights for arm in scores.cells)
    yield join_sentences(
        "Each seed gives one independent observation: a model is pretrained or initialised with "
        "that seed, and the scores of its transfers to a target are averaged.",
        f"Arms are compared by {test}.",
        "For a published checkpoint, the seed affects only the fine-tuning and the choice of "
        "training examples, and a paired t-test is used." * has_published_weights,
        "An arm is called the best only if it beats every other arm in a two-sided test at p < "
        "0.05. A comparison that has a failed or unfinished run is not tested.",
    )
    yield (
        "The number after ± is the half-width of a 95% confidence interval. The intervals "
        "use Student's t distribution and are not corrected for multiple comparisons. Figures "
        "clip them to the range of the metric. The file comparisons.csv also gives the test of "
        "Ri & Tsuruoka (2022), which treats every transfer as independent. That test overstates "
        "the evidence when a pretrained model has several transfers."
    )
    if plan.claims:
        totals = list(map(str, plan.seed_groups))
        yield join_sentences(
            _RULES[plan.rule],
            f"The claims were planned to be judged after {join_with_and(totals)} seeds, so each "
            f"p-value is also multiplied by {len(totals)}, and a claim's first decisive verdict "
            "is final." * bool(totals),
            "Each p-value tests the comparison as it was claimed, including any margin. "
            "Equivalence is tested with two one-sided tests, and a margin in percent is tested "
            "on the logarithms of the scores. The minimum detectable difference is the smallest "
            "true difference that the test would detect 80% of the time.",
        )
    if any(cell.variant for cell in plan.cells):
        yield (
            "Where the study tried several values of a setting, each arm uses the value with the "
            "best mean validation score."
        )
    targets = plan.targets.values()
    if any(AREA in target.spec.metrics and len(target.sizes) > 1 for target in targets):
        yield (
            "The area under the curve is the accuracy averaged over the logarithm of the number "
            "of training examples."
        )
