"""What a report says, from top to bottom."""

from collections.abc import Iterator

from tilt_hf.config.controls import CONTROLS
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
from tilt_hf.study.report.wording import joined, sentences

_LISTED_FAILURES = 50
_RULES = {
    HOLM: "Claims are judged by Holm's rule: each p-value is corrected over its claim.",
    CONJUNCTION: "Claims are judged as partial conjunctions. To support a claim that needs r of n "
    "comparisons, each p-value is multiplied by n - r + 1, and to contradict it, by r.",
}


def content(scores: Scores, verdicts: list[Verdict], groups: list[ScoreGroup]) -> Iterator[Block]:
    """Yield all the blocks of the report."""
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
    yield from _section("What ran", [_failures(scores), *provenance(scores)])
    yield from _section("Method", list(map(Paragraph, _method(scores))))


def _section(title: str, blocks: list[Block | None]) -> list[Block]:
    """Return the blocks under a heading, or nothing if there are none."""
    kept = [block for block in blocks if block]
    return [Heading(title), *kept] if kept else []


def status_paragraphs(scores: Scores) -> Iterator[Paragraph]:
    """Say how much of the study has run, and warn of anything that affects all its results."""
    plan = scores.plan
    counts = count_states(scores.states)
    text = f"{counts[DONE]:,} of {len(plan.needs):,} runs are done, at the preset {plan.preset}."
    if unfinished := counts[LEFT] + counts[RUNNING]:
        text += f" With {unfinished:,} unfinished, the scores may change."
    if counts[FAILED]:
        text += f" {counts[FAILED]:,} failed, and each mean that lacks a run says so."
    if plan.split != "test":
        text += " Every score is on validation data."
    if plan.max_steps:
        text += f" This is a trial: every run was set to {plan.max_steps:,} steps."
    yield Paragraph(text, is_warning=counts[DONE] < len(plan.needs) or bool(plan.max_steps))
    yield from (Paragraph(caveat, is_warning=True) for caveat in plan.caveats)
    if scores.later_seeds:
        yield Paragraph(_stop_for_time(scores), is_warning=True)

    changes = []
    if plan.pairing_changed:
        changes.append("The pairing by seed was changed after the study had started.")
    if plan.earlier_seeds:
        seeds = {*plan.seeds, *scores.later_seeds}
        sizes = " and then ".join(str(len(each)) for each in (*plan.earlier_seeds, seeds))
        changes.append(f"The seeds were changed after the study had started: it had {sizes}.")
    looks = [count for count in plan.time_stops if 1 < count < len(plan.seeds)]
    if looks and not plan.seed_groups:
        counts_then = joined(list(map(str, looks)))
        changes.append(f"The claims were also judged at {counts_then} seeds, when time ran out.")
    if changes and plan.claims:
        risk = "If results had been seen by then, the chance of a false verdict is above 5%."
        yield Paragraph(sentences(*changes, risk), is_warning=True)


def _stop_for_time(scores: Scores) -> str:
    """Say which seeds a study that stopped for time is scored on."""
    whole = scores.whole_seeds
    total = len({*scores.plan.seeds, *scores.later_seeds})
    return sentences(
        f"The study stopped for time, with {whole:,} of its {total:,} seeds whole.",
        "The scores use the whole seeds alone."
        if whole
        else "The scores use the first seed alone.",
        "The finished runs of the other seeds are kept, and the same command carries on.",
    )


def _failures(scores: Scores) -> Table | None:
    rows = [list(failure) for failure in scores.reasons.items()][:_LISTED_FAILURES]
    caption = f"Why runs failed ({len(rows):,} of {len(scores.reasons):,} are shown)."
    return Table("failures", caption, ["run", "reason"], rows, 2, is_detail=True) if rows else None


def _method(scores: Scores) -> Iterator[str]:
    """Yield the paragraphs that define the terms and the statistics that this report uses."""
    plan = scores.plan
    used = {arm.control for arm in scores.cells}
    controls = [
        f"{plan.look.label(name)} ({control.description})"
        for name, control in CONTROLS.items()
        if control in used
    ]
    yield sentences(
        "A source is what a model is pretrained on, and a target is what it is scored on. An arm "
        "is one source or control, with one encoder, on one target.",
        f"A control lacks what pretraining taught. This study has {joined(controls)}."
        * bool(controls),
    )
    test = "the paired t-test, seed by seed" if plan.paired else "Welch's t-test"
    yield sentences(
        "The unit of independence is a seed: one encoder that was pretrained or initialised, with "
        f"its transfers averaged. Arms are compared by {test}.",
        "Where an arm is one published checkpoint, the unit is the fine-tuning seed, which also "
        "picks the training subset, and the paired test decides."
        * any(arm.uses_published_weights for arm in scores.cells),
        "An arm is called the best only if it beats each of the others at a two-sided p below "
        "0.05. A comparison with a failed or unfinished run decides nothing. Confidence intervals "
        "are Student's, without correction, and figures cut them off at the limits of the metric.",
        "comparisons.csv also has the run-level test of Ri & Tsuruoka, which takes every transfer "
        "as independent, and so overstates the evidence when an encoder has several.",
    )
    if plan.claims:
        totals = list(map(str, plan.seed_groups))
        yield sentences(
            _RULES[plan.rule],
            f"They were to be judged at {joined(totals)} seeds, so each p-value is multiplied by "
            f"{len(totals)} too, and the first verdict stands." * bool(totals),
            "A p-value is for the comparison as it was claimed, margin included. Equivalence takes "
            "two one-sided tests, and a margin in percent is tested on logarithms. The minimum "
            "detectable difference is the true difference that would be found four times in five.",
        )
    if any(cell.variant for cell in plan.cells):
        yield "For each arm, a swept setting takes the value with the best mean on validation."
    if any(AREA in one.spec.metrics and len(one.sizes) > 1 for one in plan.targets.values()):
        yield (
            "The area under a learning curve is the mean accuracy over the logarithm of the number "
            "of training examples."
        )
