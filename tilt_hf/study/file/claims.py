"""Reads a study file's hypotheses (claims), as comparisons between experimental conditions."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from tilt_hf.config.tasks import ALL_TOKENS, AREA, METRICS, TOKENS
from tilt_hf.storage import Json
from tilt_hf.study.design import Design
from tilt_hf.study.file.nodes import Node
from tilt_hf.study.plan import MAX_RUNS, Arm, Claim, Comparison

JOINS = ("all", "most", "any")
_SIDES = {"better": "than", "equivalent": "to"}
_NAME_FIELDS = ("source", "encoder", "target")
_SIZE_INDICES = {"smallest": 0, "largest": -1}
_TOO_MANY = f"this expands to more than {MAX_RUNS:,} comparisons. Shorten its lists."

Selector = Json  # Values for some of an arm's fields, such as its source and its target.


def read_claims(section: Node, design: Design) -> list[Claim]:
    """Return the hypotheses that the study file states under its key `claims`."""
    reader = _ComparisonReader(design)
    claims = []
    for name, node in section.mapping().items():
        if node.value is None:  # A study that extends this one has removed the claim.
            continue
        keys = node.mapping(("says", *JOINS))
        joins = [join for join in JOINS if join in keys]
        node.require(
            len(joins) == 1,
            "a claim needs exactly one of the keys all, most and any, with the claim's "
            "comparisons under it.",
        )
        comparisons = dict.fromkeys(c for item in keys[joins[0]].items() for c in reader.read(item))
        node.require(comparisons, "a claim needs at least one comparison.")
        claims.append(
            Claim(name, keys["says"].text() if "says" in keys else "", joins[0], tuple(comparisons))
        )
    return claims


class _ComparisonReader:
    """Expands one comparison in a study file into the pairs of experimental conditions it covers.

    It considers every condition that the file declares, even if the filter `only` runs just some of
    them. Running part of a study therefore never makes a hypothesis easier to support.
    """

    def __init__(self, design: Design) -> None:
        self.targets = design.target_specs
        arms = dict.fromkeys(design.arms())
        for name, target in self.targets.items():
            for arm in [arm for arm in arms if [arm.target] == target.members[:1]]:
                if all(arm._replace(target=member) in arms for member in target.members):
                    arms[arm._replace(target=name)] = None
        self.arms = arms
        self.known = {key: dict.fromkeys(getattr(arm, key) for arm in arms) for key in _NAME_FIELDS}

    def read(self, node: Node) -> Iterator[Comparison]:
        keys = node.mapping(
            (*_SIDES, *_SIDES.values(), *Arm._fields, "metric", "margin", "offsets")
        )
        kind = next((kind for kind, other in _SIDES.items() if {kind, other} <= keys.keys()), "")
        node.require(
            kind and len(keys.keys() & {*_SIDES, *_SIDES.values()}) == 2,
            "write a comparison as `better: A, than: B` or `equivalent: A, to: B, margin: M`.",
        )
        margin, is_relative = _margin(keys.get("margin"))
        node.require(
            kind == "better" or margin > 0,
            "equivalent needs a margin above 0, such as `margin: 0.01` or `margin: 2%`. The "
            "margin is the largest difference that you would still count as no difference.",
        )
        shared = self._selectors(
            replace(node, value={k: keys[k] for k in Arm._fields if k in keys})
        )
        sides = [self._selectors(keys[key]) for key in (kind, _SIDES[kind])]
        node.require(
            sides[0] and sides[1],
            "a comparison needs a source, a control or an arm on each of its two sides.",
        )
        node.require(len(shared) * len(sides[0]) * len(sides[1]) <= MAX_RUNS, _TOO_MANY)
        for common, first_selector, second_selector in product(shared, *sides):
            first_selector = common | first_selector
            second_selector = common | second_selector
            pairs = list(self._pairs(first_selector, second_selector))
            node.require(
                pairs,
                f"the study has no pair of arms that match {_describe(first_selector)} and "
                f"{_describe(second_selector)}. Check that these sources, encoders and targets "
                "are run together.",
            )
            for first, second in pairs:
                metric, offsets = self._metric(node, first, second)
                node.require(
                    abs(margin) < 1 or not METRICS[metric].is_share,
                    f"the metric {metric} lies between 0 and 1, so a margin of {margin:g} is too "
                    "large. Write one percentage point as 0.01.",
                )
                for pair in self._pairs_by_size(
                    node, metric, (first, first_selector), (second, second_selector)
                ):
                    node.require(
                        pair[0] != pair[1],
                        "this compares an arm with itself. Make the two sides differ in their "
                        "source, encoder, target, size or step.",
                    )
                    yield Comparison(kind, *pair, metric, margin, is_relative, offsets)

    def _metric(self, node: Node, first: Arm, second: Arm) -> tuple[str, tuple[int, ...]]:
        """Return the metric on which two conditions are compared, and the offsets to score.

        Offsets apply only to a probe, which predicts the word at a given distance from a token.
        """
        first_target = self.targets[first.target]
        second_target = self.targets[second.target]
        node.require(
            first_target.task == second_target.task,
            f"this compares an arm of the task {first_target.task} with an arm of the task "
            f"{second_target.task}. Both sides must have the same task.",
        )
        task = first_target.spec
        offsets = tuple(int(n.number()) for n in node["offsets"].items())
        known = [metric.name for metric in task.metrics]
        metric = node.get("metric", known[0]).text(known, f"metric of {task.name}")
        node.require(
            METRICS[metric] not in (TOKENS, ALL_TOKENS)
            or first[1:3] == second[1:3]
            or (first_target.goal == second_target.goal and first_target.goal is not None),
            f"the metric {metric} counts the tokens needed to reach a validation loss, so "
            "different encoders or targets can be compared only if they aim for the same loss. "
            "Give their targets the same goal.",
        )
        node.require(
            task.has_offsets or not offsets,
            f"offsets applies only to a probe, and this comparison is on the task {task.name}. "
            "Remove offsets.",
        )
        return metric, offsets

    def _selectors(self, node: Node) -> list[Selector]:
        """Return the filters that pick the experimental conditions on one side of a comparison.

        A side is a pretraining source's name, a mapping such as `{source: dyck, encoder: lstm}`, or
        a list of either. A field with a list of values gives one filter for each value.
        """
        if isinstance(node.value, list):
            return [selector for item in node.items() for selector in self._selectors(item)]
        keys = node.mapping(Arm._fields) if isinstance(node.value, dict) else {"source": node}
        values = {
            key: list(dict.fromkeys(self._coordinate(key, item) for item in given.items()))
            for key, given in keys.items()
        }
        node.require(math.prod(map(len, values.values())) <= MAX_RUNS, _TOO_MANY)
        return [dict(zip(values, chosen, strict=True)) for chosen in product(*values.values())]

    def _coordinate(self, key: str, node: Node) -> object:
        if key in _NAME_FIELDS:
            return node.text(self.known[key], key)
        return node.text() if key == "size" and node.text() in _SIZE_INDICES else node.integer(1)

    def _pairs(
        self, first_selector: Selector, second_selector: Selector
    ) -> Iterator[tuple[Arm, Arm]]:
        """Yield the pairs of experimental conditions that match two filters, one for each side.

        A field, such as the encoder, that only one filter gives applies to both sides. A field that
        neither gives takes each of its values in turn.
        """
        required = {
            key: value
            for key, value in (second_selector | first_selector).items()
            if key in _NAME_FIELDS
        }
        for arm in self.arms:
            matches = (
                arm.step is None
                and all(getattr(arm, key) == value for key, value in required.items())
                and ("source" in required or not arm.is_control)
                and ("target" in required or not self.targets[arm.target].members)
                and ("target" in required or not self.targets[arm.target].frees_readout_of)
            )
            second = arm._replace(
                **{key: second_selector[key] for key in _NAME_FIELDS if key in second_selector}
            )
            if matches and second in self.arms:
                # A control has no pretraining checkpoints to choose from.
                first, second = (
                    side if side.is_control else side._replace(step=selector.get("step"))
                    for side, selector in ((arm, first_selector), (second, second_selector))
                )
                yield first, second

    def _pairs_by_size(
        self, node: Node, metric: str, *sides: tuple[Arm, Selector]
    ) -> list[tuple[Arm, Arm]]:
        """Repeat a pair of conditions for each training-set size at which they are compared."""
        (first, first_selector), (second, second_selector) = sides
        requested = [
            first_selector.get("size", second_selector.get("size")),
            second_selector.get("size", first_selector.get("size")),
        ]
        sizes = [self.targets[arm.target].sizes for arm in (first, second)]
        if metric == AREA.name:
            node.require(
                requested[0] is None and sizes[0] == sizes[1] and sizes[0],
                "the metric area is the area under a whole learning curve. Give both targets the "
                "same list for train_size, and leave size out of the comparison.",
            )
            return [(first, second)]
        if requested[0] is None:
            first_sizes = self.targets[first.target].points
            second_target = self.targets[second.target]
            if (
                len(first_sizes) == len(second_target.points) == 1
                and second_target.unit == "tokens"
            ):
                return [
                    (
                        first._replace(size=first_sizes[0]),
                        second._replace(size=second_target.points[0]),
                    )
                ]
            return [(first._replace(size=size), second._replace(size=size)) for size in first_sizes]
        node.require(
            all(sizes),
            "size selects a point on a learning curve, but this target has none. Give the target "
            "a train_size, or leave size out.",
        )
        chosen = [
            available[_SIZE_INDICES[size]] if size in _SIZE_INDICES else size
            for size, available in zip(requested, sizes, strict=True)
        ]
        return [(first._replace(size=chosen[0]), second._replace(size=chosen[1]))]


def _margin(node: Node | None) -> tuple[float, bool]:
    """Return the size of difference that counts in a comparison, and whether it is in percent."""
    if node is None:
        return 0.0, False
    if not node.text().endswith("%"):
        return node.number(), False
    share = replace(node, value=node.text().removesuffix("%")).number() / 100
    node.require(
        abs(share) < 1, f"a margin must lie between -100% and 100%, but this one is {node.text()}."
    )
    return share, True


def _describe(selector: Selector) -> str:
    return "(" + ", ".join(f"{key} {value}" for key, value in selector.items()) + ")"
