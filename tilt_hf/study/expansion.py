"""From a design to its runs. A run is named after its resolved settings and its data's digests."""

import re
from functools import cache
from itertools import product
from typing import NamedTuple

from tilt_hf.config.controls import RANDOM, SHUFFLED
from tilt_hf.config.extensions import describe_extensions
from tilt_hf.config.identity import (
    canonical_settings,
    planned_digest,
    planned_settings,
    planned_shape,
)
from tilt_hf.config.presets import Values
from tilt_hf.config.pretrain import PretrainConfig
from tilt_hf.config.run import ELMO, RunConfig
from tilt_hf.config.tasks import LANGUAGE, OWN_SOURCE, SEQUENCE_HEADS, TASKS, TaskSpec
from tilt_hf.config.transfer import TransferConfig
from tilt_hf.data.files.resolve import ReadOptions
from tilt_hf.data.labelled import can_spell
from tilt_hf.data.pretraining.sources import language_for
from tilt_hf.errors import errors_located_at, require
from tilt_hf.seeding import derive_seed
from tilt_hf.storage import value_digest
from tilt_hf.study.design import Design
from tilt_hf.study.inputs import Content, InputDigests
from tilt_hf.study.plan import CONJUNCTION, PUBLISHED, Arm, Cell, Job, Plan
from tilt_hf.synthetic.nilm.registry import is_task
from tilt_hf.user_code import NO_HELPERS, is_import_path, refers_to_code
from tilt_hf.user_code.model_classes import register_layer

# These are part of a run's name even at their defaults. Adding one would rename stored runs.
_ALWAYS_NAMED = {
    *("lr_scheduler_type", "warmup_steps", "weight_decay", "max_grad_norm", "patience", "task"),
    *("adam_beta1", "adam_beta2", "adam_epsilon", "trainable", "text_column", "label_column"),
    *("mlm_probability", "mask_replace_prob", "random_replace_prob", "validation_sentences"),
}
_CHECKED = 32  # tokens and words, with which a user's class is tried before the study starts
Settings = tuple[tuple[str, object], ...]  # in a form that can be a cache's key


def expand(planner: "Planner") -> tuple[Plan, dict[str, Job]]:
    """Plan the runs seed by seed, so that a half-finished study has all its arms."""
    design, earlier = planner.design, planner.earlier_plan
    arms = [
        arm._replace(size=size)
        for arm in filter(design.keeps, design.arms())
        for size in design.described[arm.target].points
    ]
    require(arms, f"{design.where}: these sources, encoders and targets make no run.")
    cells = [
        planner.cell(arm, seed, repeat, index)
        for seed, arm, repeat in product(design.seeds, arms, range(design.transfers))
        for index in range(len(design.variants(arm.target)))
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
        earlier.rule if earlier and not design.seed_groups else CONJUNCTION,
        design.paired,
        design.seed_groups,
        _earlier_seeds(design, earlier),
        design.look,
        earlier is not None and (earlier.pairing_changed or earlier.paired != design.paired),
        time_stops=earlier.time_stops if earlier else [],
        extensions=describe_extensions(
            (target.spec for target in design.described.values()), (arm.control for arm in arms)
        ),
    )
    return plan, planner.jobs


def _earlier_seeds(design: Design, earlier: Plan | None) -> list[list[int]]:
    """The folder's seeds before each change that no `seed_groups` foresaw."""
    if earlier is None:
        return []
    is_planned = earlier.seed_groups == design.seed_groups and (
        design.seed_groups or earlier.seeds == design.seeds
    )
    return earlier.earlier_seeds + ([] if is_planned else [earlier.seeds])


class _Planned(NamedTuple):
    settings: Values  # to pass, but for the seed
    digest: str
    group: str  # the start of its folder's name
    inputs: str
    content: Content


class Planner:
    """Names and describes the runs of a design. `earlier` is the plan that its folder has.

    Settings are resolved once for all seeds, which keeps a large grid quick.
    """

    def __init__(self, design: Design, earlier: Plan | None) -> None:
        self.earlier_plan = earlier
        self.design, self.inputs = design, InputDigests(earlier.versions if earlier else {})
        self.earlier = set(re.findall("[0-9a-f]{12}", " ".join(earlier.needs if earlier else ())))
        self.jobs: dict[str, Job] = {}
        self.pretraining, self.transfer = cache(self._pretraining), cache(self._transfer)
        self.score = cache(self._score)
        self.may_keep_embeddings = cache(self._may_keep_embeddings)

    def cell(self, arm: Arm, seed: int, repeat: int, index: int) -> Cell:
        if of := self.design.described[arm.target].of:
            trained = arm._replace(target=of, size=self.design.described[of].points[-1])
            return self._scoring(arm, self.cell(trained, seed, repeat, index))
        transfer, needs = self.transfer(arm._replace(step=None), index), None
        group, unit = transfer.group, (seed, repeat)
        if arm.source == PUBLISHED and self._ignores_the_seed(arm, transfer.settings):
            seed = repeat = 0
        if arm.origin not in (None, PUBLISHED):
            encoder = self.pretraining(arm.origin, arm.encoder, arm.target, index)
            given, group = encoder.settings, encoder.group
            # Other snapshots need another pretraining run, but change no transfer.
            kept = f"-{value_digest(given['keep_steps'])[:6]}" if given["keep_steps"] else ""
            needs = f"{group}-seed{seed}/pretrain{kept}"
            label = _label(
                f"pretrain {arm.origin}", arm.encoder, given["objective"], f"seed {seed}"
            )
            job = Job(
                needs,
                "pretrain",
                given | {"seed": seed},
                label,
                inputs=encoder.inputs,
            )
            self.jobs.setdefault(needs, job)

        own, parts = transfer.settings | {"seed": seed}, [transfer.digest, arm.step, repeat]
        if repeat:
            own["seed"] = derive_seed(seed, "transfer", repeat) % 2**32
            if arm.is_control or own.get("parts") or own.get("layers"):  # one body for each seed
                own["body_seed"] = seed
                parts.append("body_seed")
        parts += self._control_marks(arm)
        name = self._with_helpers(value_digest(parts)[:12], transfer.content.helpers)
        run = f"{group}-seed{seed}/{own['task']}-{name}"
        swept = self.design.targets[arm.target].variants[index]
        variant = _label(*(f"{key}={value}" for key, value in swept.items()))
        label = _label(
            *(
                f"{arm.source} to {arm.target}",
                arm.encoder,
                arm.size and f"{arm.size} {self.design.described[arm.target].unit}",
            ),
            *(arm.step and f"step {arm.step}", variant, f"seed {seed}"),
            repeat and f"transfer {repeat + 1}",
        )
        self.jobs.setdefault(
            run, Job(run, "transfer", own, label, needs, arm.step, transfer.inputs)
        )
        return Cell(arm, *unit, variant, run)

    def _ignores_the_seed(self, arm: Arm, settings: Values) -> bool:
        """Only the draw of a table's shots is random in a score that trains nothing."""
        is_drawn = settings.get("shots") and not is_task(settings["data"])
        trains = self.design.described[arm.target].spec.trains
        return not (trains or is_drawn)

    def _digest(self, settings: RunConfig, given: Values, content: Content, *more: object) -> str:
        digest = content.digest
        if content.choices is not None and isinstance(digest, list):
            digest = [*digest, self._corpus_choices(content.choices, given)]
        values, marks = self._values(settings), self._content_marks(content)
        return planned_digest(settings, values, self._named(given), digest, *more, *marks)

    # The next six methods decide how runs are named.

    def _values(self, settings: RunConfig) -> Values:
        return canonical_settings(planned_settings(settings))

    def _named(self, given: Values) -> set[str]:
        """Return the settings that are part of a run's name even at their defaults."""
        return _ALWAYS_NAMED

    def _corpus_choices(self, choices: Values, given: Values) -> Values:
        return choices

    def _content_marks(self, content: Content) -> list[object]:
        return [] if content.reading is None else [content.reading]

    def _control_marks(self, arm: Arm) -> list[str]:
        return ["new shuffle"] if arm.control is SHUFFLED else []

    def _target_settings(self, given: Values, task: TaskSpec) -> Values:
        return given

    def _scoring(self, arm: Arm, trained: Cell) -> Cell:
        score = self.score(arm.target)
        name = self._with_helpers(
            value_digest([score.digest, trained.run])[:12], score.content.helpers
        )
        run = f"{trained.run.partition('/')[0]}/{score.settings['task']}-{name}"
        label = f"{arm.target} of {self.jobs[trained.run].label}"
        self.jobs.setdefault(
            run,
            Job(run, "transfer", score.settings, label, trained.run, None, score.inputs),
        )
        return trained._replace(arm=arm, run=run)

    def _score(self, target: str) -> _Planned:
        given = self.design.transfer_settings("", target, {})
        given = self._target_settings(given, self.design.described[target].spec)
        with errors_located_at(self.design.targets[target].where):
            resolved = TransferConfig.preview(**given)
            data = self.inputs.data(resolved)
            given |= self._includes(resolved)
        return _Planned(
            given, self._digest(resolved, given, data), "", self.inputs.of_run(resolved), data
        )

    def _includes(self, settings: TransferConfig) -> Values:
        """Return the files that a worker must run to know the user's own task or control."""
        for kind, code in settings.user_code.items():
            require(
                code.file,
                f"a study's workers cannot load a {kind} from a notebook. Put it in a .py file.",
            )
        return {"include": settings.included_files} if settings.user_code else {}

    def _with_helpers(self, digest: str, helpers: str | None) -> str:
        """A run that was named without its helpers keeps that name until one of them is edited."""
        if helpers in (None, NO_HELPERS):
            return digest
        versions = self.inputs.versions
        if digest in self.earlier:
            versions.setdefault(digest, helpers)
        return digest if versions.get(digest) == helpers else value_digest([digest, helpers])[:12]

    def _pretraining(self, source: str, encoder: str, target: str, index: int) -> _Planned:
        design, entry = self.design, self.design.sources[source]
        given = design.pretraining_settings(source, encoder, design.targets[target].variants[index])
        name, task = given.get("architecture"), design.described[target].task
        given["objective"] = None if name else self._objective(encoder, target)
        given["keep_steps"] = entry.checkpoints or None
        with errors_located_at(design.encoders[encoder].where):
            model = name and self._model(name, task, bool(given.get("keep_weights")), encoder)
        with errors_located_at(entry.where):
            resolved = PretrainConfig.preview(**given)
            word, content = self.inputs.source(resolved)
        digest = self._digest(resolved, given, content, model)[:12]
        digest = self._with_helpers(digest, content.helpers)
        group = f"{word}-{_body_word(resolved)}-{digest}"
        return _Planned(given, digest, group, self.inputs.of_run(resolved), content)

    def _transfer(self, arm: Arm, index: int) -> _Planned:
        design, control, target = self.design, arm.control, self.design.targets[arm.target]
        swept = target.variants[index]
        given = design.transfer_settings(arm.encoder, arm.target, swept)
        task = design.described[arm.target].spec
        given = self._target_settings(given, task)
        given |= {task.size_setting or "train_size": arm.size, "objective": None}
        body, model = design.body(arm.encoder), None
        if task.data_format is LANGUAGE and arm.origin not in (None, PUBLISHED):
            source = design.pretraining_settings(arm.origin, arm.encoder, {})  # its code is trusted
            if given["data"] == OWN_SOURCE and refers_to_code(source["source"]):
                given["data"] = source["source"]
            if refers_to_code(source.get("perturb", "")):
                given.setdefault("perturb", source["perturb"])
        name = body.pop("architecture", None)
        if control:
            given["control"] = control.name
            given |= {} if control.frozen is None else {"freeze_encoder": None}
            given |= {"trainable": None} if control.frozen is False else {}
        if arm.origin is None:
            if given.get("grow_into") or given.get("embedding_init") == "source":
                with errors_located_at(target.where):  # a control trains as its arm does
                    own = TransferConfig.preview(**design.transfer_settings(*arm[1:3], swept))
                given.setdefault("optimizer", own.optimizer)
            given |= body | {"model": name or RANDOM.name, "parts": None, "layers": None}
            given |= {"embedding_init": None} if "embedding_init" in given else {}
            given["objective"] = None if name else self._objective(arm.encoder, arm.target)
        elif arm.uses_published_weights:
            given["model"] = name
        with errors_located_at(design.encoders[arm.encoder].where):
            if name is None:
                PretrainConfig.preview(**design.common_settings, **body)  # checks the shape
            elif "model" in given:
                self._require_one_tokenizer(arm)
                model = self._model(name, task.name, arm.uses_published_weights, arm.encoder)
        with errors_located_at(target.where):
            resolved = TransferConfig.preview(**given)
            data = self.inputs.data(resolved)
            given |= self._includes(resolved)
        is_open = "fresh_embeddings" not in given
        if name is None and arm.origin and is_open and self._needs_new_embeddings(arm, resolved):
            given["fresh_embeddings"] = True
            resolved = TransferConfig.preview(**given)
        start = value_digest(
            [model, planned_shape(resolved, self._named(given)), resolved.objective]
        )[:12]
        word = PUBLISHED if arm.uses_published_weights else arm.source
        group = f"{word}-{_body_word(resolved)}-{start}"
        digest = self._digest(resolved, given, data)
        return _Planned(given, digest, group, self.inputs.of_run(resolved), data)

    def _model(self, name: str, task: str, with_weights: bool, encoder: str) -> object:
        """Its digest, once it is known to take the encoder's shape and to fit the task."""
        settings = self.design.common_settings | self.design.body(encoder)
        _check_model(tuple(settings.items()), task, value_digest(self.inputs.model(name, False)))
        return self.inputs.model(name, with_weights)

    def _needs_new_embeddings(self, arm: Arm, settings: TransferConfig) -> bool:
        """One source may not keep its embeddings where the target's other sources get new ones."""
        design = self.design
        sources = design.sources_for(design.encoders[arm.encoder], design.targets[arm.target])
        return (
            settings.vocab_size is None
            and len(sources) > 1
            and settings.task_spec in SEQUENCE_HEADS
            and self.may_keep_embeddings(
                arm.origin, arm.encoder, settings.data, ReadOptions.of(settings)
            )
        )

    def _may_keep_embeddings(
        self, source: str, encoder: str, data: str, table: ReadOptions
    ) -> bool:
        given = self.design.pretraining_settings(source, encoder, {})
        with errors_located_at(self.design.sources[source].where):
            language = language_for(PretrainConfig.preview(**given))
        return can_spell(set(language.words) if language else None, self.inputs.sample(data, table))

    def _objective(self, encoder: str, target: str) -> str:
        objective = self.design.objective(encoder, target)
        task = TASKS[self.design.described[target].task]
        with errors_located_at(self.design.targets[target].where):
            fits = objective in task.objectives
            require(fits, f"the task {task.name} needs the objective {task.objectives[0]}.")
        settings = self.design.common_settings | self.design.body(encoder)
        if is_import_path(settings.get("encoder", "")):
            with errors_located_at(self.design.encoders[encoder].where):
                version = register_layer(settings["encoder"])
                _check_layer(tuple(settings.items()), objective, version)
        return objective

    def _require_one_tokenizer(self, arm: Arm) -> None:
        design, task = self.design, TASKS[self.design.described[arm.target].task]
        sources = design.sources_for(design.encoders[arm.encoder], design.targets[arm.target])
        settings = [design.pretraining_settings(s.name, arm.encoder, {}) for s in sources]
        differs = any(
            s.get(name)
            for s in settings
            for name in ("new_tokenizer", "word_tokenizer", "tokenizer")
        )
        require(
            arm.origin or not (differs and task.uses_model_tokenizer),
            f"{arm.source} would read {arm.target} with the architecture's tokenizer, and the "
            "sources with their own. Give this encoder `controls: shuffled`.",
        )


@cache
def _check_model(given: Settings, task: str, content: str) -> None:
    """Refuse an architecture before any run starts. `content` tells its versions apart."""
    from tilt_hf.training.bodies.checks import probe_model
    from tilt_hf.training.bodies.loading import Checkpoint
    from tilt_hf.training.bodies.shaping import architecture_adapter
    from tilt_hf.training.bodies.transplanting import require_task_fits
    from tilt_hf.training.bodies.weights import seeded_rng

    settings = PretrainConfig.preview(**dict(given))
    name = str(settings.architecture)
    if name == ELMO:
        checkpoint = Checkpoint.elmo()
    else:
        checkpoint = Checkpoint.open(name, weights=False, trust_code=settings.trust_code)
    adapter = architecture_adapter(settings, checkpoint.config)
    require_task_fits(adapter, TASKS[task])
    if is_import_path(name):
        with seeded_rng(0, "checks"):
            probe_model(
                adapter.build_lm(), min(_CHECKED, adapter.max_positions or _CHECKED), is_lm=True
            )


@cache
def _check_layer(given: Settings, objective: str, version: str) -> None:
    """Refuse a user's layer before any run starts."""
    from tilt_hf.training.bodies.layer_checks import check_layers
    from tilt_hf.training.bodies.shaping import encoder_adapter
    from tilt_hf.training.bodies.weights import seeded_rng

    settings = PretrainConfig.preview(**dict(given))
    adapter = encoder_adapter(settings, vocab_size=_CHECKED, bidirectional=objective == "mlm")
    with seeded_rng(0, "checks"):
        check_layers(adapter.build_lm(), _CHECKED)


def _body_word(settings: RunConfig) -> str:
    """Return the word for a run's encoder in its folder's name."""
    return (settings.encoder or "architecture").rpartition(":")[2]


def _label(*parts: object) -> str:
    return ", ".join(str(part) for part in parts if part)
