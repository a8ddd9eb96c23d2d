"""Validates a study's merged YAML document, and turns it into a `Design`."""

import difflib
import math
import os
from collections.abc import Callable, Collection
from dataclasses import fields, replace
from itertools import product
from pathlib import Path
from typing import Any

from tilt_hf.config.controls import CONTROLS, RANDOM
from tilt_hf.config.data_options import DATA_FILES
from tilt_hf.config.extensions import add_metrics
from tilt_hf.config.fields import FUNCTIONS, value_type
from tilt_hf.config.presets import Values
from tilt_hf.config.pretrain import PretrainConfig
from tilt_hf.config.run import HubOptions, RunConfig
from tilt_hf.config.task_options import SOURCE_SETTINGS
from tilt_hf.config.tasks import (
    AREA,
    CLASSIFY,
    LANGUAGE,
    LM,
    LM_SCORE,
    METRICS,
    OWN_SOURCE,
    PACKED_LM,
    PAIRS,
    TASKS,
    TOKENS,
    TaskSpec,
)
from tilt_hf.config.transfer import BPE, TransferConfig, task_for_settings
from tilt_hf.data.files.named import HUB_CORPORA, NAMED_DATA, NAMED_PAIRS, WIKIPEDIAS
from tilt_hf.data.files.resolve import task_for_data
from tilt_hf.errors import errors_located_at, require, unknown_name
from tilt_hf.models.encoders import ENCODERS, TRANSFORMER
from tilt_hf.reading import file_suffix
from tilt_hf.study.design import BODY, MODELS, PATHS, PRETRAIN_PREFIX, Design, Entry
from tilt_hf.study.file.added_encoders import with_added_encoders
from tilt_hf.study.file.claims import read_claims
from tilt_hf.study.file.layers import Given, merged_documents
from tilt_hf.study.file.nodes import Node
from tilt_hf.study.file.orders import with_every_order
from tilt_hf.study.plan import MAX_RUNS, PUBLISHED, Target, control_of
from tilt_hf.study.plot_style import PlotStyle
from tilt_hf.synthetic.nilm.registry import NILM_TASKS, is_task
from tilt_hf.synthetic.registry import (
    PUBLISHED_NAMES,
    SEQUENCE_TASKS,
    declared_options,
    split_mixture,
)
from tilt_hf.user_code import is_import_path, load_file, refers_to_code, strip_class_name
from tilt_hf.user_code.model_classes import is_from_a_script

AXES = ("sources", "encoders", "targets")
SEEDS = 5
SLURM_KEYS = (
    *("partition", "account", "qos", "constraint", "exclude", "gres", "mem"),
    *("time", "cpus_per_task", "gpus_per_node", "array_parallelism", "max_queued"),
)
_TOO_MANY = f"a study may have at most {MAX_RUNS:,} runs. Use fewer seeds or swept values."
_SIZES = ("train_size", "train_tokens")  # These settings take a list, for a learning curve.
_NOT_SWEPT = (*BODY, *PATHS, *_SIZES, "task", "objective", "freeze_encoder", *FUNCTIONS)
# A study file may not give these settings. The study sets them itself, or they would let a run
# reach outside the study's folder.
_RESERVED = HubOptions.model_fields.keys() | {
    *("output_dir", "preset", "seed", "data_seed", "keep_steps", "model", "revision", "control"),
    *("report_to", "quiet", "body_seed", "project", "run_name", "include", "trust_code"),
}
_READERS: dict[type, Callable[[Node], object]] = {
    str: Node.text,
    bool: Node.boolean,
    float: Node.number,
    int: Node.integer,
}
Declared = dict[str, type[RunConfig]]  # The config class that declares each setting.


def _pretraining_fields(*without: str) -> Declared:
    """Return the pretraining settings that a study may give, apart from those in `without`."""
    left_out = {*_RESERVED, "objective", *without}  # The target decides the objective.
    return {name: PretrainConfig for name in PretrainConfig.model_fields if name not in left_out}


def _transfer_fields(*without: str) -> Declared:
    """Return the transfer settings that a study may give, apart from those in `without`."""
    left_out = {*_RESERVED, *BODY, *without}
    return {name: TransferConfig for name in TransferConfig.model_fields if name not in left_out}


def read_study(
    study: Given,
    options: Values,
    trust_code: bool,
    adjust: Callable[[Design], Design] = lambda design: design,
) -> Design:
    """Read a study file, and return its validated contents for the chosen preset, such as `tiny`.

    The file is validated for every other preset that it mentions too, so a mistake there is also an
    error. `adjust` may change the `Design` before its experimental conditions are worked out.
    """
    preset, by_preset = merged_documents(study, options)
    parsers = {name: _Parser(node, trust_code, adjust) for name, node in by_preset.items()}
    return {name: parser.design(name) for name, parser in parsers.items()}[preset]


class _Parser:
    """Builds a `Design` from a study's YAML, once the files that it extends are merged in."""

    def __init__(
        self, document: Node, trust_code: bool, adjust: Callable[[Design], Design]
    ) -> None:
        self.top = document
        self.trust_code = trust_code
        self.adjust = adjust
        for node in document["include"].items():
            node.require(
                trust_code,
                f"the study would run the Python file {node.text()}. If you trust it, pass "
                "--trust_code.",
            )
            with errors_located_at(node.where):
                load_file(_absolute(node.text(), node.folder))
        self.replacements = document["data"].mapping()
        self.replaceable: set[str] = set()
        self.options: set[str] = set()  # The extra settings that the sources' classes declare.
        self.max_steps = document["max_steps"].integer(1) if document["max_steps"].value else None

    def design(self, preset: str) -> Design:
        top = self.top
        top.require(
            top["sources"].value,
            "the study has no sources. List what to pretrain on under the key sources, as in "
            "`sources: [dyck]`.",
        )
        defaults = {"sources": "", "encoders": TRANSFORMER.name, "targets": OWN_SOURCE}
        self.axes = {axis: _entries_by_name(axis, top.get(axis, defaults[axis])) for axis in AXES}
        self.axes["encoders"] = with_added_encoders(self.axes["encoders"], top)
        self.axes["sources"] = with_every_order(self.axes["sources"])
        sources, encoders, targets = (
            {name: read(name, node) for name, node in self.axes[axis].items()}
            for axis, read in zip(AXES, (self._source, self._encoder, self._target), strict=True)
        )
        groups = top["seed_groups"].integers(2)
        top["seed_groups"].require(
            not groups
            or (groups == sorted(groups) and groups[-1] <= MAX_RUNS and not top["seeds"].value),
            "seed_groups must be an increasing list of total numbers of seeds, such as [5, 10, "
            "20], and cannot be combined with the key seeds.",
        )
        design = Design(
            where=top.where,
            title=top.get("title", "A study").text(),
            question=top["question"].text() if top["question"].value else "",
            preset=preset,
            split=top.get("split", "test").text(("test", "validation"), "split"),
            sources=sources,
            encoders=encoders,
            targets=targets,
            target_specs=self._target_specs(targets),
            pretrain=self._settings(top["pretrain"], _pretraining_fields(*PATHS)),
            transfer=self._settings(top["transfer"], _transfer_fields("task", "data", *_SIZES)),
            seeds=list(range(groups[-1])) if groups else _seeds(top.get("seeds", str(SEEDS))),
            seed_groups=groups,
            paired=top.get("paired", "false").boolean(),
            transfers=top.get("transfers", "1").integer(1),
            max_steps=self.max_steps,
            shuffle=list(sources)
            if top["shuffle"].value is None
            else top["shuffle"].names(sources),
            only=self._only(),
            slurm={key: _one_line(node) for key, node in top["slurm"].mapping(SLURM_KEYS).items()},
            replaceable=sorted(self.replaceable),
            trust_code=self.trust_code,
            readout=None if top["readout"].value is None else top["readout"].boolean(),
        )
        design = self.adjust(design)
        for name, node in self.replacements.items():
            replace(node, value=name).text(design.replaceable, "data to replace")
        if design.readout is not None:
            design = _with_free_readouts(design, TASKS.values() if design.readout else ())
        elif any(RANDOM.name in e.controls for e in encoders.values()):
            design = _with_free_readouts(design, (LM, PACKED_LM))
        _check_size(design)
        return replace(
            design,
            claims=read_claims(top["claims"], design),
            look=_plot_style(top["report"], design),
        )

    def _entry(
        self, axis: str, name: str, node: Node, declared: Declared, *keys: str, **more: Any
    ) -> Entry:
        """Read one pretraining source, encoder or target task from the study file.

        `keys` are the keys that it may have besides its run settings and its lists of the entries
        that it may be combined with.
        """
        others = [other for other in AXES if other != axis]
        settings = self._settings(node, declared, (*others, *keys))
        if self.top["encoding"].value and self._reads_local_text(settings):
            settings.setdefault("encoding", self.top["encoding"].text())
        partners = {a: node[a].names(self.axes[a]) for a in others if node[a].value is not None}
        return Entry(axis, name, node.where, settings, partners, **more)

    def _reads_local_text(self, settings: Values) -> bool:
        names = (settings.get(key, "") for key in PATHS if key not in MODELS)
        return any(Path(part).is_absolute() for name in names for _, part in split_mixture(name))

    def _source(self, name: str, node: Node) -> Entry:
        node.require(
            not control_of(name),
            f"{name} is the name of a control, so it cannot be a source. List it under controls.",
        )
        if name == PUBLISHED:
            return self._entry("sources", name, node, {})
        node = node.with_default("source", "." if _names_files(node) else name)
        given = self.replacements.get(node["source"].text(), node["source"])
        path = Path(_absolute(given.text(), given.folder))
        node.require(
            not (path.is_absolute() and any(path.glob("model*.safetensors"))),
            f"the source {name} is a trained model, but a source is the data to pretrain on. To "
            "use the model's weights, list its folder under encoders, and use the source "
            f"{PUBLISHED}.",
        )
        steps = node.get("checkpoints", self.top["checkpoints"]).integers(1)
        steps = sorted(step for step in steps if step < (self.max_steps or math.inf))
        declared = _pretraining_fields(*BODY)
        source = self._path(node["source"])
        node.require(
            not source.startswith("__main__:"),
            "a study runs in worker processes, which cannot load a class that is defined in a "
            "notebook. Put it in a .py file.",
        )
        with errors_located_at(node.where):
            options = frozenset(declared_options(source))
        self.options |= options
        entry = self._entry(
            "sources",
            name,
            node,
            declared,
            "checkpoints",
            *options,
            checkpoints=steps,
            options=options,
        )
        entry.settings.update({key: node[key].text() for key in options if node.has(key)})
        return entry

    def _encoder(self, name: str, node: Node) -> Entry:
        given = node.value if isinstance(node.value, str) else name
        is_tilt_encoder = given in ENCODERS or is_import_path(given)
        if is_tilt_encoder and not node.has("architecture"):
            node = node.with_default("encoder", name)
        elif not (node.has("encoder") or node.has("architecture")):
            if difflib.get_close_matches(given, ENCODERS, cutoff=0.7) and not node.value:
                with errors_located_at(node.where):
                    raise unknown_name("encoder", given, ENCODERS)
            is_name = not isinstance(node.value, dict)
            node.require(
                is_name,
                f"the entry {name} under encoders does not say which model it is. Give it the key "
                "encoder, such as `encoder: lstm`, or the key architecture with a Hub id or a "
                "folder.",
            )
            node = node.with_default("architecture", name)
        encoder_fields: Values = {
            "controls": _controls(node.get("controls", self.top.get("controls", "true"))),
            "transfer": self._settings(node["transfer"], _transfer_fields("task", "data", *_SIZES)),
        }
        entry = self._entry(
            "encoders", name, node, _pretraining_fields("source"), *encoder_fields, **encoder_fields
        )
        with errors_located_at(node.where):
            for key in entry.settings.keys() & {"encoder", "architecture"}:
                require(
                    not is_from_a_script(entry.settings[key]),
                    "a study runs in worker processes, which cannot load a class that is defined "
                    "in a notebook or in the running script. Put it in a .py file of its own.",
                )
        return entry

    def _target(self, name: str, node: Node) -> Entry:
        if name in TASKS and not isinstance(node.value, str):
            node = node.with_default("task", name)
        if _names_files(node):
            node = node.with_default("data", ".")
        elif _is_built_in(name) or not node.has("task"):
            node = node.with_default("data", name)
        if not node.has("task"):
            node = node.with_default("task", _task_of(node["data"].text()))
        task = node["task"].text()
        data = node["data"].text() if node.has("data") else ""
        task = task_for_data(
            task, OWN_SOURCE if node.mapping().keys() & set(SOURCE_SETTINGS) else data
        )
        if node.has("of") and task == LM.name:
            task = LM_SCORE.name
        node = replace(node, value=node.mapping() | {"task": replace(node["task"], value=task)})
        if default_data := TASKS[node["task"].text(TASKS, "task")].default_data:
            node = node.with_default("data", default_data)
        self.axes["targets"][name] = node
        keys = (*_SIZES, "sweep", "goal", "of", "metrics")
        variants = self._variants(node)
        # Scoring on a language trains nothing, so swept transfer settings do not apply.
        if TASKS[task].data_format is LANGUAGE:
            applicable = [
                {k: v for k, v in variant.items() if "." in k or k in SOURCE_SETTINGS}
                for variant in variants
            ]
            variants = [
                variant
                for number, variant in enumerate(applicable)
                if variant not in applicable[:number]
            ]
        return self._entry(
            "targets", name, node, _transfer_fields(*_SIZES), *keys, variants=variants
        )

    def _settings(self, node: Node, declared: Declared, other_keys: Collection[str] = ()) -> Values:
        """Return the run settings in a mapping, with their types and paths resolved."""
        return {
            key: self._path(item)
            if key in (*PATHS, *FUNCTIONS)
            or (key in ("perturb", "encoder") and refers_to_code(item.text()))
            else _value(item, key, declared[key])
            for key, item in node.mapping([*declared, *other_keys]).items()
            if key in declared and item.value is not None
        }

    def _path(self, node: Node) -> str:
        """Resolve the name or path of a dataset, a model or code.

        The study's key `data` may replace the name with another first. A relative path is looked
        for beside the study file, and then in the working directory. A name that matches no file is
        returned unchanged.
        """
        self.replaceable.add(node.text())
        node = self.replacements.get(node.text(), node)
        node.require(
            self.trust_code or not refers_to_code(node.text()),
            f"{node.text()} is Python code that the study would run. If you trust it, pass "
            "--trust_code.",
        )
        if (resolved := _absolute(node.text(), node.folder)) != node.text():
            return resolved
        return "+".join(
            f"{weight and f'{weight}*'}{_absolute(part, node.folder)}"
            for weight, part in split_mixture(node.text())
        )

    def _only(self) -> dict[str, set[str]]:
        """Return the sources, encoders and targets to which the key `only` limits the study."""
        selected = {axis: set(entries) for axis, entries in self.axes.items()}
        # Each filter replaces the previous one, but only on the axes that it names.
        for layer in self.top["only"].items():
            only = set(layer.names([name for entries in self.axes.values() for name in entries]))
            selected = {axis: only & self.axes[axis].keys() or selected[axis] for axis in AXES}
        return selected

    def _variants(self, target: Node) -> list[Values]:
        """Return every combination of the hyperparameter values to try on a target task.

        Where the target and the study sweep the same setting, the target's values are used.
        """
        declared = {
            PRETRAIN_PREFIX + key: field for key, field in _pretraining_fields(*_NOT_SWEPT).items()
        }
        declared = _transfer_fields(*_NOT_SWEPT) | declared
        known = [*declared, *(PRETRAIN_PREFIX + key for key in self.options)]
        nodes = self.top["sweep"].mapping(known) | target["sweep"].mapping(known)
        values = {
            key: list(
                dict.fromkeys(
                    _value(item, key, declared[key]) if key in declared else item.text()
                    for item in node.items()
                )
            )
            for key, node in nodes.items()
            if node.value
        }
        for key, node in nodes.items():
            node.require(
                not (
                    key.endswith("perturb")
                    and any(map(refers_to_code, map(str, values.get(key, ()))))
                ),
                "a sweep over perturb cannot include a Python function. Define a separate source "
                "for each function.",
            )
        self.top["sweep"].require(math.prod(map(len, values.values())) <= MAX_RUNS, _TOO_MANY)
        return [dict(zip(values, chosen, strict=True)) for chosen in product(*values.values())]

    def _target_specs(self, targets: dict[str, Entry]) -> dict[str, Target]:
        """Return a `Target` that describes each target task, and each average over tasks."""
        target_specs = {}
        for name, node in self.axes["targets"].items():
            shared = self._settings(self.top["transfer"], _transfer_fields("task", "data", *_SIZES))
            task = task_for_settings(shared | targets[name].settings)
            for key in set(_SIZES) - {task.size_setting}:
                node[key].require(
                    not node.has(key),
                    f"{key} does not apply to the task {task.name}. Remove it from this target.",
                )
            sizes = node.get(task.size_setting or _SIZES[0], self.top[task.size_setting or "none"])
            of = node["of"].text(targets, "target") if node.has("of") else None
            if of is not None:
                trained = task_for_settings(shared | targets[of].settings)
                node["of"].require(
                    not task.trains and trained in (LM, PACKED_LM),
                    "the key of scores the models that another target has trained. The target "
                    "that has it must train nothing, and the target that it names must have the "
                    "task lm.",
                )
            goal = None if node["goal"].value is None else node["goal"].number()
            if goal is not None:
                tasks_with_goal = [
                    t.name for t in TASKS.values() if {TOKENS, AREA} & set(t.metrics)
                ]
                node["goal"].require(
                    task.name in tasks_with_goal,
                    f"goal applies only to the tasks {' and '.join(tasks_with_goal)}, and this "
                    f"target has the task {task.name}.",
                )
                fits = goal <= 1 or not task.headline.is_share
                node["goal"].require(
                    fits,
                    f"goal is an accuracy between 0 and 1, such as 0.9, but it is {goal:g} here.",
                )
            target_specs[name] = Target(
                task.name,
                sorted(sizes.integers(1)),
                goal,
                of=of,
                higher_is_better=_directions(node, shared | targets[name].settings),
            )
            add_metrics(target_specs[name].custom_metrics)
        for name, node in self.top["averages"].mapping().items():
            node.require(
                name not in target_specs,
                f"the average {name} has the same name as a target. Rename it.",
            )
            members = node.names(targets)
            node.require(
                members
                and all(target_specs[member] == target_specs[members[0]] for member in members),
                "an average needs a list of targets that all have the same task, train_size and "
                "goal.",
            )
            target_specs[name] = replace(target_specs[members[0]], members=members)
        return target_specs


def _entries_by_name(axis: str, node: Node) -> dict[str, Node]:
    """Return a study's sources, encoders or targets by name, from a YAML list or mapping."""
    named = node.value
    if not isinstance(named, dict):
        named = {item.text(): replace(item, value=None) for item in node.items()}
        node.require(
            len(named) == len(node.items()),
            f"the list under {axis} has the same name twice. Remove the duplicate.",
        )
    node.require(named, f"{axis} is empty. List at least one name under it.")
    return dict(named)


def _value(node: Node, key: str, config: type[RunConfig]) -> object:
    """Convert a node to the type of the setting `key`, and validate it."""
    name = key.removeprefix(PRETRAIN_PREFIX)
    kind, is_tuple = value_type(config.model_fields[name])
    if name == "encoder_options" and isinstance(node.value, dict):
        return tuple(f"{option}={item.text()}" for option, item in node.mapping().items())
    with errors_located_at(node.where):
        value = (
            [_READERS[kind](item) for item in node.items()] if is_tuple else _READERS[kind](node)
        )
        return config.checked({name: value})[name]


def _directions(target: Node, settings: Values) -> dict[str, bool]:
    """Return whether higher is better, for each custom metric that a target declares."""
    declared = target["metrics"].mapping()
    target["metrics"].require(
        not declared or settings.get("compute_metrics"),
        "metrics declares the values that compute_metrics returns, but this target has no "
        "compute_metrics. Add that setting, or remove metrics.",
    )
    for name, node in declared.items():
        node.require(
            name not in METRICS or not any(METRICS[name] in t.metrics for t in TASKS.values()),
            f"{name} is already the name of a task's metric. Have compute_metrics return yours "
            "under another name.",
        )
    return {
        name: node.text(("higher", "lower"), "direction") == "higher"
        for name, node in declared.items()
    }


def _seeds(node: Node) -> list[int]:
    if not isinstance(node.value, list):
        node.require(node.integer(1) <= MAX_RUNS, _TOO_MANY)
        return list(range(node.integer(1)))
    seeds = node.integers(0)
    node.require(
        seeds and max(seeds) < 2**32,
        "a list of seeds must have at least one seed, and each must be below 4,294,967,296.",
    )
    return seeds


def _controls(node: Node) -> list[str]:
    return (
        ([name for name, control in CONTROLS.items() if not control.code] if node.boolean() else [])
        if node.is_boolean
        else node.names(CONTROLS, "control")
    )


def _one_line(node: Node) -> str:
    node.require(
        node.text().isprintable(), "a Slurm setting must be a single line of printable text."
    )
    return node.text()


def _plot_style(node: Node, design: Design) -> PlotStyle:
    """Read the key `report`, which sets the report's labels, their order and the figure width."""
    width = node.mapping([field.name for field in fields(PlotStyle)]).get("figure_width")
    style = PlotStyle(
        {name: label.text() for name, label in node["labels"].mapping().items()},
        [name.text() for name in node["order"].items()],
        width.number() if width else None,
    )
    with errors_located_at(node.where):
        style.check(
            {*CONTROLS, *design.target_specs, *(n for arm in design.arms() for n in arm[:2])}
        )
    return style


def _with_free_readouts(design: Design, tasks: Collection[TaskSpec]) -> Design:
    """Return the design with extra target tasks on which the model's final norm trains too.

    Each is a copy of a target whose task is in `tasks` and whose layers are frozen. The copy shows
    how much of the gain from pretraining is due to the final norm (the readout).
    """
    targets = dict(design.targets)
    target_specs = dict(design.target_specs)
    for name, entry in design.targets.items():
        task = TASKS[target_specs[name].task]
        settings = design.transfer | entry.settings
        is_frozen = task.trains and settings.get("freeze_encoder", task.frozen)
        if is_frozen and task in tasks and design.shuffle:
            copy_name = f"{name}, free readout"
            targets[copy_name] = replace(entry, name=copy_name, alias=name)
            target_specs[copy_name] = replace(target_specs[name], frees_readout_of=name)
    return replace(design, targets=targets, target_specs=target_specs)


def _check_size(design: Design) -> None:
    """Raise an error if the study's grid could have more runs than are allowed."""
    arms = sum(1 + len(source.checkpoints) for source in design.sources.values())
    arms += sum(len(design.shuffle) if c.needs_checkpoint else 1 for c in CONTROLS.values())
    count = arms * len(design.encoders) * len(design.seeds) * design.transfers
    count *= sum(
        len(t.variants) * len(design.target_specs[n].points) for n, t in design.targets.items()
    )
    require(
        count <= MAX_RUNS,
        f"{design.where}: this grid has up to {count:,} transfers, but a study may have at most "
        f"{MAX_RUNS:,}. Use fewer seeds, training-set sizes or swept values, or divide it into "
        "several studies.",
    )


def _names_files(node: Node) -> bool:
    """Return whether a source or target in the study file lists its own data files.

    By default such files are looked for beside the study file.
    """
    return any(map(node.has, DATA_FILES))


def _is_built_in(name: str) -> bool:
    """Return whether `name` is built in, and so must not be treated as a local path."""
    generated = (task.default_data for task in TASKS.values() if task is not PAIRS)
    return name in {
        BPE,
        *PUBLISHED_NAMES,
        *SEQUENCE_TASKS,
        *NILM_TASKS,
        *NAMED_DATA,
        *WIKIPEDIAS,
        *HUB_CORPORA,
        *generated,
    }


def _task_of(data: str) -> str:
    """Return the task that a dataset's name or file extension implies."""
    if data in NAMED_PAIRS:
        return PAIRS.name
    if data in NAMED_DATA:
        return NAMED_DATA[data].task.name
    kind = file_suffix(Path(data))
    by_suffix = (t for t in TASKS.values() if t.data_format and t.data_format.suffix == kind)
    return (CLASSIFY if is_task(data) else next(by_suffix, LM)).name


def _absolute(name: str, folder: Path) -> str:
    """Return `name` as an absolute path if it exists in `folder` or the working directory."""
    file = strip_class_name(name)
    candidates = (start / os.path.expanduser(file) for start in (folder, Path.cwd()))  # noqa: PTH111
    path = None if _is_built_in(name) else next(filter(os.path.exists, candidates), None)
    return f"{path}{name.removeprefix(file)}" if path else name
