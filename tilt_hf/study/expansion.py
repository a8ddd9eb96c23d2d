"""From a design to its runs. A run is named after its resolved settings and its data's digests."""

from functools import cache
from itertools import product
from typing import Any

from tilt_hf.errors import require
from tilt_hf.seeding import derive_seed
from tilt_hf.settings.common import MACHINE, RunSettings
from tilt_hf.settings.presets import Values
from tilt_hf.settings.pretraining import PretrainSettings
from tilt_hf.settings.transferring import CONTROLS, TransferSettings
from tilt_hf.storage.files import value_digest
from tilt_hf.study.file.claims import read_claims
from tilt_hf.study.file.design import OF_PRETRAINING, Design
from tilt_hf.study.file.entries import BODY, PATHS
from tilt_hf.study.inputs import SOURCE_SETTINGS, Inputs, stamps
from tilt_hf.study.plan import PUBLISHED, SHUFFLED, Arm, Cell, Job, Plan

_NOT_IDENTITY = MACHINE | {
    *("preset", "model_size", "seed", "data_seed", "keep_steps"),
    *("model", "data", "architecture"),  # which enter by their digests
}
# A value that is given in a later place displaces its alternative from an earlier one.
_ALTERNATIVES = (("max_steps", "num_train_epochs"), ("learning_rate", "learning_rates"))


def expand(design: Design, versions: dict[str, str]) -> tuple[Plan, dict[str, Job]]:
    """Seed by seed, so that a half-finished study has all its arms."""
    claims, planner = read_claims(design), _Planner(design, Inputs(versions))
    arms = [
        arm._replace(size=size)
        for arm in filter(design.keeps, design.arms())
        for size in design.described[arm.target].points
    ]
    design.document.require(arms, "these sources, encoders and targets make no run.")
    cells = [
        planner.cell(arm, seed, repeat, index)
        for seed, arm, repeat in product(design.seeds, arms, range(design.transfers))
        for index in range(len(design.variants[arm.target]))
    ]
    title, question = (
        design[key].text() if design[key].value else "" for key in ("title", "question")
    )
    plan = Plan(
        title or "A study",
        question,
        design.preset,
        design.split,
        list(design.sources),
        design.described,
        claims,
        cells,
        {run: job.needs for run, job in planner.jobs.items()},
        planner.inputs.versions,
        design.max_steps,
    )
    return plan, planner.jobs


class _Planner:
    """Settings are resolved once for all seeds, which keeps a large grid quick."""

    def __init__(self, design: Design, inputs: Inputs) -> None:
        self.design, self.inputs = design, inputs
        self.jobs: dict[str, Job] = {}
        self.pretraining, self.transfer = cache(self._pretraining), cache(self._transfer)
        self.stamps = cache(stamps)

    def cell(self, arm: Arm, seed: int, repeat: int, index: int) -> Cell:
        source, needs = arm.source.removeprefix(SHUFFLED), None
        settings, digest, group = self.transfer(arm._replace(step=None), index)
        if source not in (*CONTROLS, PUBLISHED):
            given, group = self.pretraining(source, arm.encoder, arm.target, index)
            # Other snapshots need another pretraining run, but change no transfer.
            kept = f"-{value_digest(given['keep_steps'])[:6]}" if given["keep_steps"] else ""
            needs = f"{group}-seed{seed}/pretrain{kept}"
            words = (f"pretrain {source}", arm.encoder, given["objective"], f"seed {seed}")
            label = ", ".join(filter(None, words))
            job = Job(needs, "pretrain", given | {"seed": seed}, label, files=self._files(given))
            self.jobs.setdefault(needs, job)
        run = (
            f"{group}-seed{seed}/{settings['task']}-{value_digest([digest, arm.step, repeat])[:12]}"
        )
        variant = ", ".join(f"{k}={v}" for k, v in self.design.variants[arm.target][index].items())
        parts = (f"{arm.source} to {arm.target}", arm.encoder, arm.size and f"{arm.size} examples")
        details = (
            arm.step and f"step {arm.step}",
            variant,
            f"seed {seed}",
            repeat and f"transfer {repeat + 1}",
        )
        label = ", ".join(str(part) for part in (*parts, *details) if part)
        own_seed = derive_seed(seed, "transfer", repeat) % 2**32 if repeat else seed
        own, files = settings | {"seed": own_seed}, self._files(settings)
        self.jobs.setdefault(run, Job(run, "transfer", own, label, needs, arm.step, files))
        return Cell(arm, seed, repeat, variant, run)

    def _pretraining(
        self, source: str, encoder: str, target: str, index: int
    ) -> tuple[Values, str]:
        """The settings to pass, and the start of the name of the encoder's folder."""
        design, entry = self.design, self.design.sources[source]
        swept = {
            key.removeprefix(OF_PRETRAINING): value
            for key, value in design.variants[target][index].items()
            if key.startswith(OF_PRETRAINING)
        }
        given = _layered(
            design.pretrain,
            design.encoders[encoder].settings,
            entry.settings,
            swept,
            self._common(),
        )
        name, task = given.get("architecture"), design.described[target].task
        given["objective"] = None if name else design.objective(encoder, target)
        given["keep_steps"] = design.steps_of(entry) or None
        with design.encoders[encoder].node.blamed():
            model = name and self.inputs.model(name, task, bool(given.get("keep_weights")))
        with entry.node.blamed():
            resolved = PretrainSettings.preview(**given)
            word, content = self.inputs.source(resolved)
        identity = _identity(resolved, {*SOURCE_SETTINGS, "eval_steps"} - {"vocab_size"})
        digest = value_digest([identity, content, model])[:12]
        return given, f"{word}-{resolved.encoder or 'architecture'}-{digest}"

    def _transfer(self, arm: Arm, index: int) -> tuple[Values, str, str]:
        """The settings to pass, their digest, and a folder for an arm that pretrains nothing."""
        design, encoder = self.design, self.design.encoders[arm.encoder]
        given = _layered(
            design.transfer,
            design.targets[arm.target].settings,
            design.transfer_by_encoder[arm.encoder],
            {
                k: v
                for k, v in design.variants[arm.target][index].items()
                if OF_PRETRAINING not in k
            },
            self._common() | {"train_size": arm.size, "objective": None},
        )
        body = {k: v for k, v in (design.pretrain | encoder.settings).items() if k in BODY}
        name, model = body.pop("architecture", None), None
        if arm.source.startswith(SHUFFLED):
            given["control"] = "shuffled"
        if arm.source in CONTROLS:
            encoder.node.require(
                given["task"] != "classify" or not self._has_own_tokenizer(arm),
                f"{arm.source} would read {arm.target} with the architecture's tokenizer, and the "
                "sources with their own. Give this encoder `controls: shuffled`.",
            )
            given |= body | {"model": name or "random", "control": arm.source}
            given |= {"objective": None if name else design.objective(arm.encoder, arm.target)}
            given |= dict.fromkeys(["freeze_encoder", "parts", "layers"])
            given |= {"trainable": None} if arm.source == "scratch" else {}
        elif arm.is_one_checkpoint:
            given["model"] = name
        with encoder.node.blamed():
            _check_heads(body, design.preset, name)
            if name and "model" in given:
                model = self.inputs.model(name, given["task"], arm.is_one_checkpoint)
        with design.targets[arm.target].node.blamed():
            resolved = TransferSettings.preview(**given)
            data = self.inputs.data(resolved.data, resolved.task)
        start = value_digest([model, resolved.shape(), resolved.objective])[:12]
        word = PUBLISHED if arm.is_one_checkpoint else arm.source
        group = f"{word}-{resolved.encoder or 'architecture'}-{start}"
        return given, value_digest([_identity(resolved, set()), data]), group

    def _has_own_tokenizer(self, arm: Arm) -> bool:
        design = self.design
        shared = design.pretrain | design.encoders[arm.encoder].settings
        return any(
            (shared | source.settings).get(key)
            for source in design.sources.values()
            for key in ("new_tokenizer", "word_tokenizer")
            if source.goes_with("encoders", arm.encoder) and source.goes_with("targets", arm.target)
        )

    def _files(self, settings: Values) -> dict[str, str]:
        names = filter(None, (settings.get(key) for key in (*PATHS, "model")))
        return {path: stamp for name in names for path, stamp in self.stamps(name).items()}

    def _common(self) -> Values:
        steps = self.design.max_steps
        return {"preset": self.design.preset} | ({"max_steps": steps} if steps else {})


def _layered(*layers: Values) -> Values:
    values: Values = {}
    for layer in layers:
        for pair in _ALTERNATIVES:
            if layer.keys() & set(pair):
                values = {key: value for key, value in values.items() if key not in pair}
        values |= layer
    return values


def _identity(settings: RunSettings, without: set[str]) -> dict[str, Any]:
    """Unset values are left out, so that a later release's new setting renames no run."""
    left_out = _NOT_IDENTITY | without
    if settings.mixed_precision != "auto":  # a study that asks for one may be comparing them
        left_out -= {"mixed_precision"}
    return {k: v for k, v in vars(settings).items() if v is not None and k not in left_out}


def _check_heads(body: Values, preset: str, architecture: str | None) -> None:
    if architecture is None:
        shape = PretrainSettings.preview(preset=preset, **body).shape()
        require(
            shape["encoder"] == "lstm" or not shape["hidden_size"] % shape["num_attention_heads"],
            "hidden_size {hidden_size} must be a multiple of num_attention_heads "
            "{num_attention_heads}.".format(**shape),
        )
