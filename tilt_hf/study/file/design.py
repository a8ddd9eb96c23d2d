"""What a study file asks for: its axes, its controls, and the arms that they make."""

import math
from dataclasses import replace
from itertools import product
from typing import Any

from tilt_hf.settings.presets import Values
from tilt_hf.settings.transferring import CONTROLS, MASKED_TASKS, TUNED_TASKS
from tilt_hf.study.file.entries import (
    AXES,
    BODY,
    PATHS,
    PRETRAINING,
    TRANSFER,
    Entry,
    EntryReader,
    setting_value,
)
from tilt_hf.study.file.nodes import Node
from tilt_hf.study.plan import PUBLISHED, SHUFFLED, Arm, Target

MAX_RUNS = 200_000
SEEDS = 5
OF_PRETRAINING = "pretrain."  # before a swept setting
SLURM_KEYS = (
    *("partition", "account", "qos", "constraint", "exclude", "gres", "mem"),
    *("time", "cpus_per_task", "gpus_per_node", "array_parallelism", "max_queued"),
)
# The controls of a body that trains. A frozen one has all four.
_OF_TUNED = ("shuffled", "scratch")
_SHAPES_ARMS = (*BODY, *PATHS, "task", "objective", "train_size", "freeze_encoder")


class Design:
    def __init__(self, document: Node, preset: str, trust_code: bool) -> None:
        self.document, self.preset = document, preset
        document.require(
            self["sources"].value and self["targets"].value, "give sources and targets."
        )
        reader = EntryReader(self["data"].mapping(), trust_code)
        self.sources = reader.axis("sources", self["sources"])
        self.encoders = reader.axis("encoders", self._or("encoders", "transformer"))
        self.targets = reader.axis("targets", self["targets"])
        shared = {key: value for key, value in PRETRAINING.items() if key not in PATHS}
        self.pretrain = reader.settings(self["pretrain"], shared)[0]
        general = {k: v for k, v in TRANSFER.items() if k not in ("task", "data", "train_size")}
        self.transfer = reader.settings(self["transfer"], general)[0]
        self.transfer_by_encoder = {
            name: reader.settings(entry.extras.get("transfer", self[""]), general)[0]
            for name, entry in self.encoders.items()
        }
        self.replaceable = sorted(reader.replaceable)
        for name, node in reader.replacements.items():
            replace(node, value=name).text(self.replaceable, "data to replace")
        self._check_names()

        self.seeds = self._seeds()
        self.transfers = self._or("transfers", "1").integer(1)
        self.max_steps = self["max_steps"].integer(1) if self["max_steps"].value else None
        self.split = self._or("split", "test").text(("test", "validation"), "split")
        self.controls = _controls(self._or("controls", "true"))
        self.shuffle = (
            _names(self["shuffle"], self.sources) if self["shuffle"].value else self.sources
        )
        self.slurm = {
            key: _one_line(node) for key, node in self["slurm"].mapping(SLURM_KEYS).items()
        }
        self.variants = {name: self._variants(entry) for name, entry in self.targets.items()}
        self.described = self._described()
        self._check_size()

    def __getitem__(self, key: str) -> Node:
        return self.document.value.get(key) or replace(self.document, value=None)

    def _or(self, key: str, default: str) -> Node:
        return self[key] if self[key].value is not None else replace(self[key], value=default)

    def _check_names(self) -> None:
        axes = dict(zip(AXES, (self.sources, self.encoders, self.targets), strict=True))
        for entry in (entry for entries in axes.values() for entry in entries.values()):
            for axis in entry.extras.keys() & axes.keys():
                _names(entry.extras[axis], axes[axis])
        self.kept = [set(entries) for entries in axes.values()]
        for layer in self["only"].items():  # each replaces the one before on the axes that it names
            only = set(_names(layer, [name for entries in axes.values() for name in entries]))
            pairs = zip(axes.values(), self.kept, strict=True)
            self.kept = [only & entries.keys() or kept for entries, kept in pairs]

    def _seeds(self) -> list[int]:
        node = self._or("seeds", str(SEEDS))
        if not isinstance(node.value, list):
            node.require(
                node.integer(1) <= MAX_RUNS, f"a study may have {MAX_RUNS:,} runs at most."
            )
            return list(range(node.integer(1)))
        seeds = _integers(node, 0)
        node.require(seeds and max(seeds) < 2**32, "give one or more seeds below 4,294,967,296.")
        return seeds

    def _variants(self, target: Entry) -> list[Values]:
        """Every combination of the swept settings. A target's own take the place of the study's."""
        declared = TRANSFER | {OF_PRETRAINING + key: value for key, value in PRETRAINING.items()}
        known = [key for key in declared if key.removeprefix(OF_PRETRAINING) not in _SHAPES_ARMS]
        nodes = self["sweep"].mapping(known) | target.extras.get("sweep", self[""]).mapping(known)
        values = {
            key: list(dict.fromkeys(setting_value(item, declared[key]) for item in node.items()))
            for key, node in nodes.items()
            if node.value
        }
        count = math.prod(map(len, values.values()))
        self["sweep"].require(count <= MAX_RUNS, f"a study may have {MAX_RUNS:,} runs at most.")
        return [dict(zip(values, chosen, strict=True)) for chosen in product(*values.values())]

    def _described(self) -> dict[str, Target]:
        described = {}
        for name, entry in self.targets.items():
            task, goal = entry.settings["task"], entry.extras.get("goal")
            sizes = entry.extras.get(
                "train_size", self["train_size"] if task == "classify" else None
            )
            if goal:
                goal.require(task in ("lm", "classify"), "goal is for the tasks lm and classify.")
                goal.require(
                    task == "lm" or goal.number() <= 1, "an accuracy is a share, as in 0.9."
                )
            described[name] = Target(
                task, sorted(_integers(sizes, 1)) if sizes else [], goal.number() if goal else None
            )
        for name, node in self["averages"].mapping().items():
            node.require(name not in described, f"{name} is a target already.")
            members = _names(node, self.targets)
            node.require(
                members and all(described[member] == described[members[0]] for member in members),
                "an average needs targets of one task, with the same train_size and goal.",
            )
            described[name] = replace(described[members[0]], members=members)
        return described

    def _check_size(self) -> None:
        steps = sum(1 + len(self.steps_of(source)) for source in self.sources.values())
        arms = steps + len(self.shuffle) + len(CONTROLS)
        count = arms * len(self.encoders) * len(self.seeds) * self.transfers
        count *= sum(len(self.variants[t]) * len(self.described[t].points) for t in self.targets)
        self.document.require(
            count <= MAX_RUNS,
            f"this grid has up to {count:,} transfers, but a study may have {MAX_RUNS:,}. Cut "
            "seeds, sizes or swept values, or split it.",
        )

    def steps_of(self, source: Entry) -> list[int]:
        """The earlier points of its pretraining that are transferred too."""
        if source.name == PUBLISHED:
            return []
        steps = sorted(_integers(source.extras.get("checkpoints", self["checkpoints"]), 1))
        return [step for step in steps if step < (self.max_steps or math.inf)]

    def arms(self) -> list[Arm]:
        """All that the file declares, whatever `only` keeps, and without their sizes."""
        arms = []
        for target, encoder in product(self.targets.values(), self.encoders.values()):
            if not _go_together("targets", target, "encoders", encoder):
                continue
            sources = [s for s in self.sources.values() if self._fits(s, encoder, target)]
            for source in sources:
                steps = [*self.steps_of(source), None]
                arms += [Arm(source.name, encoder.name, target.name, step=step) for step in steps]
            controls = self._controls_of(encoder, target)
            names = [
                SHUFFLED + s.name
                for s in sources
                if s.name in self.shuffle and "shuffled" in controls
            ]
            names += [name for name in ("random", "random_norm", "scratch") if name in controls]
            arms += [Arm(name, encoder.name, target.name) for name in names]
        return arms

    def keeps(self, arm: Arm) -> bool:
        sources, encoders, targets = self.kept
        has_source = arm.source in CONTROLS or arm.source.removeprefix(SHUFFLED) in sources
        return has_source and arm.encoder in encoders and arm.target in targets

    def _fits(self, source: Entry, encoder: Entry, target: Entry) -> bool:
        body = (self.pretrain | encoder.settings).keys() & set(BODY)
        has_weights = body == {"architecture"} and encoder.settings["architecture"] != "elmo"
        return (
            (source.name != PUBLISHED or has_weights)
            and _go_together("sources", source, "encoders", encoder)
            and _go_together("sources", source, "targets", target)
        )

    def objective(self, encoder: str, target: str) -> str:
        """What an encoder of ours is pretrained with, to be transferred to `target`."""
        settings = self._transfer_of(encoder, target)
        objective = settings.get("objective", "mlm" if settings["task"] in MASKED_TASKS else "clm")
        self.targets[target].node.require(
            (settings["task"], objective) != ("lm", "mlm"), "the task lm needs the objective clm."
        )
        return objective

    def _transfer_of(self, encoder: str, target: str) -> Values:
        return self.transfer | self.targets[target].settings | self.transfer_by_encoder[encoder]

    def _controls_of(self, encoder: Entry, target: Entry) -> list[str]:
        settings = self._transfer_of(encoder.name, target.name)
        is_frozen = settings.get("freeze_encoder", settings["task"] not in TUNED_TASKS)
        is_lstm = encoder.settings.get("encoder") == "lstm"  # whose random_norm is its random
        own = encoder.extras.get("controls")
        return [
            name
            for name in (_controls(own) if own else self.controls)
            if (is_frozen or name in _OF_TUNED) and not (is_lstm and name == "random_norm")
        ]


def _controls(node: Node) -> list[str]:
    if node.is_boolean:
        return list(CONTROLS) * node.boolean()
    return [item.text(CONTROLS, "control") for item in node.items()]


def _go_together(axis: str, entry: Entry, other_axis: str, other: Entry) -> bool:
    return entry.goes_with(other_axis, other.name) and other.goes_with(axis, entry.name)


def _names(node: Node, known: Any) -> list[str]:
    return [item.text(known, "name") for item in node.items()]


def _integers(node: Node, low: int) -> list[int]:
    numbers = [item.integer(low) for item in node.items()]
    node.require(len(set(numbers)) == len(numbers), "a number is in this list twice.")
    return numbers


def _one_line(node: Node) -> str:
    node.require(node.text().isprintable(), "a setting of Slurm must be one line of text.")
    return node.text()
