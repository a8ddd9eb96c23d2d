"""From a design to its runs. A run is named after its resolved settings and its data's digests."""

from functools import cache
from itertools import product

from tilt_hf.errors import located, require
from tilt_hf.seeding import derive_seed
from tilt_hf.settings.controls import RANDOM
from tilt_hf.settings.identity import planned_digest
from tilt_hf.settings.presets import Values
from tilt_hf.settings.pretraining import PretrainSettings
from tilt_hf.settings.tasks import TASKS
from tilt_hf.settings.transferring import TransferSettings
from tilt_hf.storage import value_digest
from tilt_hf.study.design import PATHS, Design
from tilt_hf.study.inputs import Inputs, file_stamps
from tilt_hf.study.plan import PUBLISHED, Arm, Cell, Job, Plan


def expand(design: Design, versions: dict[str, str]) -> tuple[Plan, dict[str, Job]]:
    """Seed by seed, so that a half-finished study has all its arms."""
    planner = _Planner(design, Inputs(versions))
    arms = [
        arm._replace(size=size)
        for arm in filter(design.keeps, design.arms())
        for size in design.described[arm.target].points
    ]
    require(arms, f"{design.where}: these sources, encoders and targets make no run.")
    cells = [
        planner.cell(arm, seed, repeat, index)
        for seed, arm, repeat in product(design.seeds, arms, range(design.transfers))
        for index in range(len(design.targets[arm.target].variants))
    ]
    plan = Plan(
        design.title,
        design.question,
        design.preset,
        design.split,
        list(design.sources),
        design.described,
        design.claims,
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
        self.stamps = cache(file_stamps)

    def cell(self, arm: Arm, seed: int, repeat: int, index: int) -> Cell:
        (settings, digest, group), needs = self.transfer(arm._replace(step=None), index), None
        if arm.origin not in (None, PUBLISHED):
            given, group = self.pretraining(arm.origin, arm.encoder, arm.target, index)
            # Other snapshots need another pretraining run, but change no transfer.
            kept = f"-{value_digest(given['keep_steps'])[:6]}" if given["keep_steps"] else ""
            needs = f"{group}-seed{seed}/pretrain{kept}"
            label = _label(
                f"pretrain {arm.origin}", arm.encoder, given["objective"], f"seed {seed}"
            )
            job = Job(needs, "pretrain", given | {"seed": seed}, label, files=self._files(given))
            self.jobs.setdefault(needs, job)
        name = f"{settings['task']}-{value_digest([digest, arm.step, repeat])[:12]}"
        run, swept = f"{group}-seed{seed}/{name}", self.design.targets[arm.target].variants[index]
        variant = _label(*(f"{key}={value}" for key, value in swept.items()))
        label = _label(
            *(f"{arm.source} to {arm.target}", arm.encoder, arm.size and f"{arm.size} examples"),
            *(arm.step and f"step {arm.step}", variant, f"seed {seed}"),
            repeat and f"transfer {repeat + 1}",
        )
        own_seed = derive_seed(seed, "transfer", repeat) % 2**32 if repeat else seed
        own, files = settings | {"seed": own_seed}, self._files(settings)
        self.jobs.setdefault(run, Job(run, "transfer", own, label, needs, arm.step, files))
        return Cell(arm, seed, repeat, variant, run)

    def _pretraining(
        self, source: str, encoder: str, target: str, index: int
    ) -> tuple[Values, str]:
        """The settings to pass, and the start of the name of the encoder's folder."""
        design, entry = self.design, self.design.sources[source]
        given = design.pretraining_settings(source, encoder, design.targets[target].variants[index])
        name, task = given.get("architecture"), design.described[target].task
        given["objective"] = None if name else self._objective(encoder, target)
        given["keep_steps"] = entry.checkpoints or None
        with located(design.encoders[encoder].where):
            model = name and self.inputs.model(name, task, bool(given.get("keep_weights")))
        with located(entry.where):
            resolved = PretrainSettings.preview(**given)
            word, content = self.inputs.source(resolved)
        digest = planned_digest(resolved, content, model)[:12]
        return given, f"{word}-{resolved.encoder or 'architecture'}-{digest}"

    def _transfer(self, arm: Arm, index: int) -> tuple[Values, str, str]:
        """The settings to pass, their digest, and a folder for an arm that pretrains nothing."""
        design, control, target = self.design, arm.control, self.design.targets[arm.target]
        given = design.transfer_settings(arm.encoder, arm.target, target.variants[index])
        given |= {"train_size": arm.size, "objective": None}
        body, model = design.body(arm.encoder), None
        name = body.pop("architecture", None)
        if control:
            given["control"] = control.name
            given |= {} if control.frozen is None else {"freeze_encoder": None}
            given |= {"trainable": None} if control.frozen is False else {}
        if arm.origin is None:
            given |= body | {"model": name or RANDOM.name, "parts": None, "layers": None}
            given["objective"] = None if name else self._objective(arm.encoder, arm.target)
        elif arm.is_one_checkpoint:
            given["model"] = name
        with located(design.encoders[arm.encoder].where):
            if name is None:
                PretrainSettings.preview(preset=design.preset, **body)  # checks the shape
            elif "model" in given:
                self._require_one_tokenizer(arm)
                model = self.inputs.model(name, given["task"], arm.is_one_checkpoint)
        with located(target.where):
            resolved = TransferSettings.preview(**given)
            data = self.inputs.data(resolved.data, resolved.task)
        start = value_digest([model, resolved.shape(), resolved.objective])[:12]
        word = PUBLISHED if arm.is_one_checkpoint else arm.source
        group = f"{word}-{resolved.encoder or 'architecture'}-{start}"
        return given, planned_digest(resolved, data), group

    def _objective(self, encoder: str, target: str) -> str:
        objective = self.design.objective(encoder, target)
        task = TASKS[self.design.described[target].task]
        with located(self.design.targets[target].where):
            fits = objective in task.objectives
            require(fits, f"the task {task.name} needs the objective {task.objectives[0]}.")
        return objective

    def _require_one_tokenizer(self, arm: Arm) -> None:
        design, task = self.design, TASKS[self.design.described[arm.target].task]
        sources = design.sources_for(design.encoders[arm.encoder], design.targets[arm.target])
        settings = [design.pretraining_settings(s.name, arm.encoder, {}) for s in sources]
        differs = any(s.get("new_tokenizer") or s.get("word_tokenizer") for s in settings)
        require(
            arm.origin or not (differs and task.uses_model_tokenizer),
            f"{arm.source} would read {arm.target} with the architecture's tokenizer, and the "
            "sources with their own. Give this encoder `controls: shuffled`.",
        )

    def _files(self, settings: Values) -> dict[str, str]:
        names = filter(None, (settings.get(key) for key in (*PATHS, "model")))
        return {path: stamp for name in names for path, stamp in self.stamps(name).items()}


def _label(*parts: object) -> str:
    return ", ".join(str(part) for part in parts if part)
