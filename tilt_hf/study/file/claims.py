"""Reading a study file's claims into plain two-arm comparisons."""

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
_NAMED = ("source", "encoder", "target")
_ENDS = {"smallest": 0, "largest": -1}

Selector = Json  # some of an arm's coordinates


def read_claims(section: Node, design: Design) -> list[Claim]:
    reader, claims = _ComparisonReader(design), []
    for name, node in section.mapping().items():
        if node.value is None:  # taken out by a study that extends this one
            continue
        keys = node.mapping(("says", *JOINS))
        joins = [join for join in JOINS if join in keys]
        node.require(
            len(joins) == 1, "a claim needs one of all, most and any, with its comparisons."
        )
        found = dict.fromkeys(c for item in keys[joins[0]].items() for c in reader.read(item))
        node.require(found, "a claim needs at least one comparison.")
        claims.append(
            Claim(name, keys["says"].text() if "says" in keys else "", joins[0], tuple(found))
        )
    return claims


class _ComparisonReader:
    """Works on all that the file declares, so that running a part of it never weakens a claim."""

    def __init__(self, design: Design) -> None:
        self.targets, arms = design.described, dict.fromkeys(design.arms())
        for name, target in self.targets.items():
            for arm in [arm for arm in arms if [arm.target] == target.members[:1]]:
                if all(arm._replace(target=member) in arms for member in target.members):
                    arms[arm._replace(target=name)] = None
        self.arms = arms
        self.known = {key: dict.fromkeys(getattr(arm, key) for arm in arms) for key in _NAMED}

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
            "equivalent needs a margin above 0, such as 0.01 or 2%: the largest gap that you "
            "would call no difference.",
        )
        shared = self._selectors(
            replace(node, value={k: keys[k] for k in Arm._fields if k in keys})
        )
        sides = [self._selectors(keys[key]) for key in (kind, _SIDES[kind])]
        node.require(sides[0] and sides[1], "a comparison needs an arm on each side.")
        node.require(
            len(shared) * len(sides[0]) * len(sides[1]) <= MAX_RUNS, "too many comparisons."
        )
        for common, one, other in product(shared, *sides):
            one, other = common | one, common | other
            pairs = list(self._pairs(one, other))
            node.require(
                pairs, f"the study has no pair of arms like {_shown(one)} and {_shown(other)}."
            )
            for first, second in pairs:
                metric, offsets = self._metric(node, first, second)
                node.require(
                    abs(margin) < 1 or not METRICS[metric].is_share,
                    "this score is a share, so a margin of one point is 0.01.",
                )
                for pair in self._sized(node, metric, (first, one), (second, other)):
                    node.require(pair[0] != pair[1], "this compares an arm with itself.")
                    yield Comparison(kind, *pair, metric, margin, is_relative, offsets)

    def _metric(self, node: Node, first: Arm, second: Arm) -> tuple[str, tuple[int, ...]]:
        one, other = self.targets[first.target], self.targets[second.target]
        node.require(one.task == other.task, "compare arms of one task.")
        task, offsets = one.spec, tuple(int(n.number()) for n in node["offsets"].items())
        known = [metric.name for metric in task.metrics]
        metric = node.get("metric", known[0]).text(known, f"metric of {task.name}")
        node.require(
            METRICS[metric] not in (TOKENS, ALL_TOKENS)
            or first[1:3] == second[1:3]
            or (one.goal == other.goal and one.goal is not None),
            "tokens compare across encoders or targets only at one goal. Set a goal.",
        )
        node.require(task.has_offsets or not offsets, f"the task {task.name} has no offsets.")
        return metric, offsets

    def _selectors(self, node: Node) -> list[Selector]:
        """A source's name, coordinates, or a list of either. A list of values means each."""
        if isinstance(node.value, list):
            return [selector for item in node.items() for selector in self._selectors(item)]
        keys = node.mapping(Arm._fields) if isinstance(node.value, dict) else {"source": node}
        values = {
            key: list(dict.fromkeys(self._coordinate(key, item) for item in given.items()))
            for key, given in keys.items()
        }
        node.require(math.prod(map(len, values.values())) <= MAX_RUNS, "too many comparisons.")
        return [dict(zip(values, chosen, strict=True)) for chosen in product(*values.values())]

    def _coordinate(self, key: str, node: Node) -> object:
        if key in _NAMED:
            return node.text(self.known[key], key)
        return node.text() if key == "size" and node.text() in _ENDS else node.integer(1)

    def _pairs(self, one: Selector, other: Selector) -> Iterator[tuple[Arm, Arm]]:
        """What one side leaves out is the other's. What both leave out takes each value in turn."""
        wanted = {key: value for key, value in (other | one).items() if key in _NAMED}
        for arm in self.arms:
            is_meant = (
                arm.step is None
                and all(getattr(arm, key) == value for key, value in wanted.items())
                and ("source" in wanted or not arm.is_control)
                and ("target" in wanted or not self.targets[arm.target].members)
                and ("target" in wanted or not self.targets[arm.target].frees_readout_of)
            )
            second = arm._replace(**{key: other[key] for key in _NAMED if key in other})
            if is_meant and second in self.arms:
                # A control has no pretraining to take a step of.
                first, second = (
                    side if side.is_control else side._replace(step=selector.get("step"))
                    for side, selector in ((arm, one), (second, other))
                )
                yield first, second

    def _sized(
        self, node: Node, metric: str, *sides: tuple[Arm, Selector]
    ) -> list[tuple[Arm, Arm]]:
        (first, one), (second, other) = sides
        wanted = [one.get("size", other.get("size")), other.get("size", one.get("size"))]
        sizes = [self.targets[arm.target].sizes for arm in (first, second)]
        if metric == AREA.name:
            node.require(
                wanted[0] is None and sizes[0] == sizes[1] and sizes[0],
                "area is over all of train_size, which both arms must share. Leave size out.",
            )
            return [(first, second)]
        if wanted[0] is None:
            each = self.targets[first.target].points
            others = self.targets[second.target]
            if len(each) == len(others.points) == 1 and others.unit == "tokens":
                return [(first._replace(size=each[0]), second._replace(size=others.points[0]))]
            return [(first._replace(size=size), second._replace(size=size)) for size in each]
        node.require(all(sizes), "size is for a target that has a train_size.")
        chosen = [
            own[_ENDS[size]] if size in _ENDS else size
            for size, own in zip(wanted, sizes, strict=True)
        ]
        return [(first._replace(size=chosen[0]), second._replace(size=chosen[1]))]


def _margin(node: Node | None) -> tuple[float, bool]:
    if node is None:
        return 0.0, False
    if not node.text().endswith("%"):
        return node.number(), False
    share = replace(node, value=node.text().removesuffix("%")).number() / 100
    node.require(abs(share) < 1, "a margin must lie between -100% and 100%.")
    return share, True


def _shown(selector: Selector) -> str:
    return "(" + ", ".join(f"{key} {value}" for key, value in selector.items()) + ")"
