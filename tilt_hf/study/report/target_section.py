"""The report's part on one target: its scores, its sources against their controls, and figures."""

import math
from collections.abc import Iterator
from itertools import product
from statistics import fmean

from tilt_hf.config.controls import CONTROLS, SCRATCH
from tilt_hf.config.tasks import ALL_TOKENS, AREA, DOCUMENTS, EXCESS_LOSS, LANGUAGE, METRICS, TOKENS
from tilt_hf.measures import described
from tilt_hf.study.analysis.scores import Scores
from tilt_hf.study.analysis.statistics import Difference, first_reach
from tilt_hf.study.analysis.verdicts import Evidence, compare_all
from tilt_hf.study.analysis.warnings import warnings_of
from tilt_hf.study.plan import Arm, Comparison
from tilt_hf.study.report.formats import Block, Heading, Picture, Table, Text
from tilt_hf.study.report.learning import learning_figures
from tilt_hf.study.report.papers import reported
from tilt_hf.study.report.plots import Plots, distinct
from tilt_hf.study.report.wording import arm_name, large, number, p_value, seen, summary

_ARM = ("encoder", "source", "chosen on validation")  # the first columns of a table
GOAL_ACCURACY = 0.9  # unless the target has a goal of its own


def target_reports(scores: Scores) -> list["TargetReport"]:
    return [
        TargetReport(scores, name, arms)
        for name in scores.plan.targets
        for arms in scores.like_arms(name)
    ]


class TargetReport:
    """Of those arms of a target whose scores compare."""

    def __init__(self, scores: Scores, name: str, arms: list[Arm]) -> None:
        self.scores, self.name, self.plots = scores, name, Plots(scores)
        self.target, self.metric = scores.plan.targets[name], scores.headline(name)
        self.arms = arms
        self.ran = [arm for arm in self.arms if scores.results(arm)]
        pairs = [
            (arm, other)
            for arm, other in product(self.arms, self.arms)
            if other.is_control and not arm.is_control
            if other.encoder == arm.encoder and other.origin in (None, arm.source)
        ]
        self.against_controls = compare_all(
            scores, [Comparison("better", *pair, self.metric) for pair in pairs]
        )

    def blocks(self) -> Iterator[Block]:
        others, is_language = self.scores.arms(self.name), self.target.spec.data_format is LANGUAGE
        is_part = len(self.arms) < len(others)
        yield Heading(
            f"{self.name}, like {self.arms[0].source}" if is_part and is_language else self.name, 3
        )
        if not self.ran:
            yield Text("No run has finished.")
            return
        yield Text(self._data())
        if is_part:
            yield Text(
                f"The arms of {self.name} were scored with different "
                f"{self.scores.unlike(others, self.metric)}, so they are in separate tables, and "
                "are not compared.",
                is_warning=not is_language,
            )
        for warning in warnings_of(self.scores, self.name, self.ran):
            yield Text(warning, is_warning=True)
        yield from self._figures()
        if AREA in self.target.spec.metrics and self.target.sizes:
            yield self._curve_table()
        else:
            yield self._score_table()
        if any(one.p is not None for one in self.against_controls):
            yield self._control_table()
        tuned = [arm for arm in self.ran if self.scores.is_tuned(arm)]
        if (
            TOKENS in self.target.spec.metrics
            and len(self.target.sizes) < 2
            and not self.target.members
            and any(not a.is_control for a in tuned)
        ):
            yield from self._tokens([arm._replace(size=self.target.points[0]) for arm in tuned])

    def _data(self) -> str:
        if self.target.members:
            return f"The mean of {', '.join(self.target.members)}, taken for each seed."
        run, split = self.scores.results(self.ran[0])[0], self.scores.plan.split
        sizes, metrics = run["data"]["examples"], run["metrics"]
        text = f"The task {self.target.task} on {run['data']['name']}, "
        if self.target.spec.data_format is LANGUAGE:
            names = distinct(self.scores.results(arm)[0]["data"]["name"] for arm in self.ran)
            return (
                f"The task {self.target.task} on {', '.join(names)}, scored on about "
                f"{sizes[split]:,} {split} examples with their ends. For one seed, all arms have "
                f"them, each in its word order.{seen(self.scores.seen_rates(self.ran), split)}"
            )
        if split not in sizes:
            return f"{text}which has no {split} split, so this report shows no score for it."
        count = sizes[split]
        if "context_length" in metrics:
            count = min(count, run["settings"].get("num_examples") or count)
        is_text = self.target.spec.data_format is DOCUMENTS and described(metrics, split)
        text += (
            f"scored on its {split} text." if is_text else f"scored on {count:,} {split} examples."
        )
        text = f"{text} {described(metrics, split)}".strip()
        text += seen(self.scores.seen_rates(self.ran), split)
        if self.target.of:
            text += f" The models are those that {self.target.of} trained."
        if "vocabulary_size" in metrics:
            text += (
                f" The vocabulary has {metrics['vocabulary_size']:,} words, and "
                f"{metrics[f'{split}_unknown_rate']:.1%} of the words are unknown. A perplexity "
                "compares only with others at that vocabulary."
            )
        return text

    def _figures(self) -> Iterator[Picture]:
        name, plots = self.name, self.plots
        if self.target.spec.has_offsets:
            if any(arm.step is None for arm in self.ran):
                caption = f"{name}: accuracy by offset, with 95% intervals."
                yield Picture(name, caption, plots.by_offset(self.arms))
        elif len(self.target.sizes) > 1 and AREA not in self.target.spec.metrics:
            caption = f"{name}: by the distinct {self.target.unit} of training, with 95% intervals."
            yield Picture(name, caption, plots.by_size(self.arms, self.metric))
        elif self.metric != AREA.name:
            caption = f"{name}: {METRICS[self.metric].label} by source."
            yield Picture(name, caption, plots.by_source(self.arms, self.metric))
        yield from learning_figures(self.scores, name, self.ran, self.metric)
        if any(arm.step for arm in self.ran):
            caption = f"{name}: transfer from several points of pretraining."
            yield Picture(f"{name} by step", caption, plots.by_step(self.arms, self.metric))
        final = [arm for arm in self.ran if arm.step is None]
        scratch = [self.scores.results(arm)[0] for arm in final if arm.source == SCRATCH.name]
        in_average = any(name in other.members for other in self.scores.plan.targets.values())
        is_one_family = len({run["body"]["encoder"] for run in scratch}) == 1
        if (
            is_one_family
            and not in_average
            and len({r["compute"]["parameters"] for r in scratch}) > 1
        ):
            figure = plots.by_model_size(final, self.target.spec.headline.name)
            yield Picture(f"{name} by model size", f"{name}: by the size of the model.", figure)

    @property
    def _has_choices(self) -> bool:
        spec = self.target.spec
        return spec.trains or spec.data_format is LANGUAGE or bool(self.target.of)

    def _labels(self, arm: Arm) -> list[str]:
        size = (
            f", {arm.size:,} {self.target.unit}" if arm.size and len(self.target.sizes) > 1 else ""
        )
        return [arm.encoder, arm_name(arm) + size]

    def _score_table(self) -> Table:
        others = [metric.name for metric in self.target.spec.metrics if metric.in_table]
        metrics = [self.metric]
        others = [
            m
            for m in [self.target.spec.headline.name] * (self.metric == EXCESS_LOSS.name) + others
            if m != self.metric
        ]
        metrics += [m for m in others if any(self.scores.sample(arm, m).runs for arm in self.ran)]
        rows, is_uneven = [], len({round(r, 3) for r in self.scores.seen_rates(self.ran)}) > 1
        for arm in (one._replace(size=size) for size in self.target.points for one in self.arms):
            samples = [self.scores.sample(arm, m) for m in metrics]
            paper, rates = reported(self.scores, arm), self.scores.seen_rates([arm])
            rows.append(
                [
                    *self._labels(arm),
                    self.scores.choice(arm).variant if self._has_choices else "",
                    "1" if samples[0].is_single else str(len(samples[0].units)),
                    *map(summary, samples, metrics),
                    f"{100 * max(rates):.1f}" if rates and is_uneven else "",
                    f"{paper[0]} ± {paper[1]}" if paper else "",
                ]
            )
        header = [*_ARM, "seeds", *(METRICS[m].label for m in metrics)]
        header += ["seen in training (%)", "the paper (± s.d.)"]
        caption = f"{self.name}, {self.scores.plan.split}: the mean and its 95% interval."
        if any(self.scores.sample(arm, self.metric).bounds for arm in self.ran):
            caption += " An interval in brackets is over the examples, since no seed changes it."
        return Table(self.name, caption, header, rows, labels=3)

    def _curve_table(self) -> Table:
        sizes, goal, rows = self.target.sizes, self.target.goal or GOAL_ACCURACY, []
        for arm in self.arms:
            sized = [arm._replace(size=size) for size in sizes]
            samples = [self.scores.sample(one, "accuracy") for one in sized]
            area = self.scores.sample(arm, "area")
            long = self.scores.sample(sized[-1], "long_accuracy")
            means = [sample.mean for sample in samples if sample.mean is not None]
            chosen = [self.scores.choice(one).variant for one in sized]
            rows.append(
                [
                    *self._labels(arm),
                    "; ".join(chosen if len(set(chosen)) > 1 else chosen[:1]),
                    *(summary(sample, "accuracy") for sample in samples),
                    summary(area, "area") if len(sizes) > 1 else "",
                    examples_needed(sizes, means, goal) if len(means) == len(sizes) > 1 else "",
                    summary(long, "long_accuracy") if long.runs else "",
                ]
            )
            papers = [reported(self.scores, one) for one in sized]
            if any(papers):
                numbers = (f"{100 * paper[0]:.0f}" if paper else "" for paper in papers)
                name = f"{arm_name(arm)}, in the paper's base-sized model"
                rows.append(["", name, "", *numbers, "", "", ""])
        header = [*_ARM, *(f"{size:,}" for size in sizes), "area"]
        header += [f"examples for {goal:.0%}", "on longer inputs"]
        split = self.scores.plan.split
        caption = f"{self.name}: {split} accuracy (%) by training size, with 95% intervals."
        return Table(self.name, caption, header, rows, labels=3)

    def _control_table(self) -> Table:
        def cell(evidence: Evidence) -> str:
            if evidence.p_holm is None or evidence.difference is None:
                return evidence.skip_reason
            gap = number(evidence.difference.estimate, self.metric, "+")
            return f"{gap} (p {p_value(evidence.p_holm)})"

        cells = {
            (one.comparison.first, one.comparison.second.source.partition("/")[0]): cell(one)
            for one in self.against_controls
        }
        rows = [
            [*self._labels(arm), *(cells.get((arm, name), "") for name in CONTROLS)]
            for arm in distinct(arm for arm, _ in cells)
        ]
        label = self.scores.metric_label(self.name, self.metric)
        caption = (
            f"{self.name}: each source's {label} less each control's. The "
            "p-values have Holm's correction over this table."
        )
        header = ["encoder", "source", *(f"less {name}" for name in CONTROLS)]
        return Table(f"{self.name} controls", caption, header, rows, labels=2, is_detail=True)

    def _tokens(self, tuned: list[Arm]) -> Iterator[Block]:
        curves = [
            arm
            for arm in tuned
            if all(self.scores.records[c.run]["curve"] for c in self.scores.choice(arm).cells)
        ]
        if any(arm.step is None for arm in curves):
            caption = f"{self.name}: every seed's validation loss, at each arm's chosen settings."
            yield Picture(f"{self.name} by tokens", caption, self.plots.by_tokens(curves))
        rows = []
        for arm in tuned:
            row = [*self._labels(arm), f"{self.scores.goal(self.name, arm.encoder):.3f}"]
            for metric in (TOKENS.name, ALL_TOKENS.name):
                row += [summary(self.scores.sample(arm, metric), metric), self._saving(arm, metric)]
            rows.append(row)
        header = [*_ARM[:2], "goal", "real tokens", "saved", "with the warm start", "saved then"]
        caption = (
            f"{self.name}: tokens until the validation loss reaches the goal, and the share of "
            "scratch's that is saved, with 95% intervals. The warm start counts as the real "
            "tokens that its FLOP would have bought. A run is unscored if it never reached the "
            "goal, or had by its first validation."
        )
        yield Table(f"{self.name} tokens", caption, header, rows, labels=2)

    def _saving(self, arm: Arm, metric: str) -> str:
        """From the interval for the difference of the logarithms."""
        samples = [self.scores.sample(one, metric) for one in (arm, Arm(SCRATCH.name, *arm[1:4]))]
        is_whole = all(s.runs and not (s.failed or s.left or s.unscored) for s in samples)
        if arm.source == SCRATCH.name or not is_whole:
            return ""
        own, scratch = ([math.log(tokens) for tokens in s.units.values()] for s in samples)
        text = f"{-math.expm1(fmean(own) - fmean(scratch)):.0%}"
        is_paired = self.scores.plan.paired or arm.is_one_checkpoint
        if difference := (Difference.paired if is_paired else Difference.welch)(own, scratch):
            high, low = (-math.expm1(bound) for bound in difference.interval)
            text += f" ({low:.0%} to {high:.0%})"
        return text


def examples_needed(sizes: list[int], means: list[float], goal: float) -> str:
    """Where the mean curve first reaches `goal`, between sizes on a logarithmic scale."""
    place = first_reach([math.log(size) for size in sizes], means, goal)
    if place is None:
        return f"over {sizes[-1]:,}"
    return f"{sizes[0]:,} or fewer" if means[0] >= goal else large(math.exp(place))
