"""What a report says, from top to bottom."""

from collections import Counter
from collections.abc import Iterator

from tilt_hf.config.tasks import AREA, LANGUAGE
from tilt_hf.measures import flop_per_token
from tilt_hf.study.analysis.scores import Results, Scores
from tilt_hf.study.analysis.verdicts import Verdict
from tilt_hf.study.folder import DONE, FAILED, LEFT, RUNNING, counted
from tilt_hf.study.plan import CONJUNCTION, HOLM, Arm
from tilt_hf.study.report.claim_section import claim_summary
from tilt_hf.study.report.findings import findings
from tilt_hf.study.report.formats import Block, Heading, Picture, Table, Text
from tilt_hf.study.report.learning import learning_against_transfer
from tilt_hf.study.report.plots import Plots, distinct
from tilt_hf.study.report.target_section import TargetReport
from tilt_hf.study.report.wording import span

_LISTED_FAILURES = 50
_UNITS = (
    "The unit of independence is a seed: one encoder that was pretrained or initialised, with its "
    "transfers averaged. {test} Where an arm is one published checkpoint, the unit is the "
    "fine-tuning seed, which also picks the training subset, and the paired test decides. "
    "comparisons.csv also has the run-level test of Ri & Tsuruoka, which takes every transfer as "
    "independent, and so overstates the evidence when an encoder has several."
)
_RULES = {
    HOLM: "Claims are judged by Holm's rule: each p-value is corrected over its claim.",
    CONJUNCTION: "Claims are judged as partial conjunctions. To support a claim that needs r of n "
    "comparisons, each p-value is multiplied by n - r + 1, and to contradict it, by r.",
}
_METHOD = (
    "A p-value is for the comparison as it was claimed, margin included. Below 0.05 it supports "
    "the "
    "comparison or contradicts it. Equivalence takes two one-sided tests, and a margin in percent "
    "is tested on logarithms. No interval is corrected. A comparison with a failed or unfinished "
    "run decides nothing.",
    "A swept setting takes, for each arm, the value with the best mean on validation. The area "
    "under a learning curve is the mean accuracy over the logarithm of the training size. With "
    "one size, it is the accuracy.",
)


def content(
    scores: Scores, verdicts: list[Verdict], targets: list[TargetReport]
) -> Iterator[Block]:
    yield Heading(scores.plan.title, 1)
    if scores.plan.question:
        yield Text(scores.plan.question)
    yield from _progress(scores)
    yield from findings(scores, verdicts)
    if verdicts:
        yield from claim_summary(scores, verdicts)
    yield from _overview(scores, targets)
    yield from learning_against_transfer(scores)
    yield Heading("Targets")
    for target in targets:
        yield from target.blocks()
    yield from _provenance(scores)
    yield Heading("Method")
    plan = scores.plan
    test = (
        "The study pairs its arms by seed." if plan.paired else "Arms are compared by Welch's test."
    )
    rule = _RULES[plan.rule]
    if groups := plan.seed_groups:
        rule += (
            f" They were to be judged at {', '.join(map(str, groups))} seeds, so each p-value is "
            f"multiplied by {len(groups)} too, and the first verdict stands."
        )
    yield from map(Text, (_UNITS.format(test=test), rule, *_METHOD))


def _progress(scores: Scores) -> Iterator[Block]:
    counts, plan = counted(scores.states), scores.plan
    text = f"{counts[DONE]:,} of {len(plan.needs):,} runs are done, at the preset {plan.preset}."
    if unfinished := counts[LEFT] + counts[RUNNING]:
        text += f" {unfinished:,} are unfinished, so the scores may change."
    if counts[FAILED]:
        text += f" {counts[FAILED]:,} failed, and each mean that lacks one says so."
    if plan.split != "test":
        text += " Every score is on validation data."
    if plan.max_steps:
        text += f" This is a trial: every run was set to {plan.max_steps:,} steps."
    yield Text(text, is_warning=counts[DONE] < len(plan.needs) or bool(plan.max_steps))
    done = [record["results"] for record in scores.records.values() if "results" in record]
    yield from (Text(caveat, is_warning=True) for caveat in plan.rules.caveats(done))
    changes = []
    if plan.pairing_changed:
        changes.append("The pairing by seed was changed after the study had started.")
    if plan.earlier_seeds:
        sizes = " and then ".join(str(len(seeds)) for seeds in (*plan.earlier_seeds, plan.seeds))
        changes.append(f"The seeds were changed after the study had started: it had {sizes}.")
    if changes and plan.claims:
        risk = "If results had been seen by then, false verdicts are likelier than 5%."
        yield Text(" ".join([*changes, risk]), is_warning=True)
    if scores.reasons:
        rows = [list(failure) for failure in scores.reasons.items()][:_LISTED_FAILURES]
        caption = f"Failed runs ({len(rows):,} of {len(scores.reasons):,})."
        yield Table("failures", caption, ["run", "reason"], rows, labels=2, is_detail=True)


def _overview(scores: Scores, targets: list[TargetReport]) -> Iterator[Block]:
    plots = Plots(scores)
    is_plain = all(target.target.spec.data_format is LANGUAGE for target in targets)
    encoders = [] if is_plain else distinct(arm.encoder for target in targets for arm in target.ran)
    if encoders:
        yield Heading("Overview")
    for encoder in encoders:
        own = [
            [arm for arm in t.arms if arm.encoder == encoder]
            for t in targets
            if any(a.encoder == encoder for a in t.ran)
        ]
        arms: list[Arm] = [arm for part in own for arm in part]
        caption = (
            f"Each target's headline score with the encoder {encoder}, in its table's unit. "
            "The baseline is random where the body is frozen, otherwise scratch, and without "
            "either the mean of the arms. A lone arm has none. A * marks an arm that lacks a run."
        )
        yield Picture(f"heat map {encoder}", caption, plots.heat_map(arms))
        if curves := [
            a
            for a in arms
            if len(scores.plan.targets[a.target].sizes) > 1
            and scores.headline(a.target) == AREA.name
            and not a.step
        ]:
            caption = f"Learning curves with the encoder {encoder}, and their 95% intervals."
            yield Picture(f"curves {encoder}", caption, plots.learning_curves(curves))


def _provenance(scores: Scores) -> Iterator[Block]:
    """What the arms' names stand for, as the runs themselves recorded it."""
    by_arm: dict[tuple[str, str], list[Results]] = {}
    for arm in scores.cells:
        if not arm.is_control and arm.step is None:
            by_arm.setdefault((arm.encoder, arm.source), []).extend(scores.results(arm))
    rows = [[*names, *_origin(runs)] for names, runs in by_arm.items() if runs]
    if not rows:
        return
    yield Heading("What ran")
    header = ["encoder", "source", "pretrained on", "body", "pretraining tokens", "FLOP"]
    caption = (
        "The sources. A name that starts with ./ is a local file, and not the corpus of that name."
    )
    yield Table("sources", caption, header, rows, labels=4)
    if (recipes := _recipes(scores)).rows:
        yield recipes
    runs = [scores.records[run]["results"] for run, state in scores.states.items() if state == DONE]
    notes = Counter(note for run in runs for note in run["notes"])
    if notes:
        rows = [[note, f"{count:,}"] for note, count in notes.items()]
        yield Table("notes", "What the runs noted.", ["note", "runs"], rows, is_detail=True)
    setups = distinct(_setup(run["environment"]) for run in runs)
    costs = [run["compute"] for run in runs]
    hours = sum(cost.get("seconds_at_all_rates", cost["seconds"]) for cost in costs) / 3600
    yield Text(f"Training took {hours:,.1f} hours in all, on: {'; '.join(setups)}.")


def _recipes(scores: Scores) -> Table:
    """As the chosen runs recorded them."""
    by_name: dict[tuple[str, str], list[Results]] = {}
    for cell in (cell for arm in scores.cells for cell in scores.choice(arm).cells):
        arm, run = cell.arm, scores.records[cell.run]["results"]
        made = scores.records.get(scores.plan.needs[cell.run] or "", {}).get("results", {})
        if made.get("kind") == "pretrain":
            by_name.setdefault(("pretraining", arm.encoder), []).append(made)
        if run["compute"].get("steps"):
            body = "frozen" if run["settings"]["freeze_encoder"] else "tuned"
            by_name.setdefault((f"{arm.target}, {body}", arm.encoder), []).append(run)
    rows = []
    for names, runs in by_name.items():
        settings = [run["settings"] for run in runs]
        rates = {
            r["learning_rate"]["chosen"] if "learning_rate" in r else r["settings"]["learning_rate"]
            for r in runs
        }
        ways = distinct(
            f"{s.get('optimizer') or 'adamw'}, {s['lr_scheduler_type']}" for s in settings
        )
        sizes = span(r["compute"]["steps"] for r in runs), span(s["batch_size"] for s in settings)
        rows.append(
            [*names, "; ".join(ways), *sizes, ", ".join(f"{rate:g}" for rate in sorted(rates))]
        )
    header = ["stage", "encoder", "optimizer and schedule", "steps", "batch", "peak rates"]
    return Table("recipes", "The recipes that ran.", header, rows, labels=3)


def _origin(runs: list[Results]) -> list[str]:
    body = "{encoder}, {num_hidden_layers} × {hidden_size}".format(**runs[0]["body"])
    made = [run["pretraining"] for run in runs if run["pretraining"]]
    if not made:
        return [runs[0]["model"]["name"], body, "", ""]
    source, costs = made[0]["source"], [one["compute"] for one in made]
    name = ", ".join(filter(None, (source["name"], source.get("perturb"))))
    flop = max(one["tokens"] * flop_per_token(one) for one in costs)
    return [name, body, span(one["tokens"] for one in costs), f"{flop:.1e}"]


def _setup(used: Results) -> str:
    precision, versions = used["mixed_precision"].replace("no", "fp32"), used["versions"]
    threads = f"{used['threads']} thread{'s' if used['threads'] > 1 else ''}"
    packages = f"tilt_hf {versions['tilt_hf']}, torch {versions['torch']}"
    return f"{used['device']}, {threads}, {precision}, {packages}"
