"""Expands a parsed study file into the list of its runs, and gives each run its name.

A run's name contains a hash of its settings and of the data that it reads. A finished run with the
same name would give the same result, so it is never repeated.
"""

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
from tilt_hf.config.presets import DERIVED_EMBEDDINGS, Values
from tilt_hf.config.pretrain import PretrainConfig
from tilt_hf.config.run import ELMO, RunConfig
from tilt_hf.config.tasks import LANGUAGE, OWN_SOURCE, PACKED_LM, SEQUENCE_HEADS, TASKS, TaskSpec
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

# These settings are part of a run's name even at their defaults. Adding one to this set would
# rename stored runs.
_ALWAYS_NAMED = {
    *("lr_scheduler_type", "warmup_steps", "weight_decay", "max_grad_norm", "patience", "task"),
    *("adam_beta1", "adam_beta2", "adam_epsilon", "trainable", "text_column", "label_column"),
    *("mlm_probability", "mask_replace_prob", "random_replace_prob", "validation_sentences"),
}
# The sequence length and vocabulary size with which a user's class is tested before a study starts.
_CHECK_SIZE = 32
Settings = tuple[tuple[str, object], ...]  # Settings in a hashable form, for use as a cache key.


def expand(planner: "Planner") -> tuple[Plan, dict[str, Job]]:
    """Return the study's plan (its list of runs), and the job that carries out each run.

    The runs are listed seed by seed, so that a half-finished study has results for every
    experimental condition.
    """
    design = planner.design
    earlier = planner.earlier_plan
    arms = [
        arm._replace(size=size)
        for arm in filter(design.keeps, design.arms())
        for size in design.target_specs[arm.target].points
    ]
    require(
        arms,
        f"{design.where}: the study has no runs, because none of its sources, encoders and "
        "targets are combined with each other. Check the key `only`, and the lists of sources, "
        "encoders and targets inside each entry.",
    )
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
        design.target_specs,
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
            (target.spec for target in design.target_specs.values()), (arm.control for arm in arms)
        ),
    )
    return plan, planner.jobs


def _earlier_seeds(design: Design, earlier: Plan | None) -> list[list[int]]:
    """Return the study's earlier lists of seeds, one for each time that the user changed them.

    Seeds that were added as `seed_groups` laid down in advance do not count as a change.
    """
    if earlier is None:
        return []
    is_planned = earlier.seed_groups == design.seed_groups and (
        design.seed_groups or earlier.seeds == design.seeds
    )
    return earlier.earlier_seeds + ([] if is_planned else [earlier.seeds])


class _Planned(NamedTuple):
    """The settings and hashes of a run, apart from its seed. All the seeds share them."""

    settings: Values  # All of the run's settings except the seed.
    digest: str
    group: str  # The start of the name of the run's parent folder.
    inputs: str
    content: Content


class Planner:
    """Works out the name and the settings of each run in a study.

    Settings are resolved once and reused for all seeds, which keeps planning a large grid quick.

    Args:
        design: The study to plan.
        earlier: The list of runs that the study's folder already holds, or None for a new folder.
    """

    def __init__(self, design: Design, earlier: Plan | None) -> None:
        self.earlier_plan = earlier
        self.design = design
        self.inputs = InputDigests(earlier.versions if earlier else {})
        self.earlier_digests = set(
            re.findall("[0-9a-f]{12}", " ".join(earlier.needs if earlier else ()))
        )
        self.jobs: dict[str, Job] = {}
        self.pretraining = cache(self._resolve_pretraining)
        self.transfer = cache(self._resolve_transfer)
        self.score = cache(self._resolve_score)
        self.may_keep_embeddings = cache(self._may_keep_embeddings)

    def cell(self, arm: Arm, seed: int, repeat: int, index: int) -> Cell:
        """Plan one run on a target task, and add it and its pretraining run to `jobs`.

        `arm` is the experimental condition. `repeat` numbers the runs that start from the same
        pretrained model, and `index` selects one combination of the swept hyperparameters.
        """
        if scored_target := self.design.target_specs[arm.target].of:
            trained = arm._replace(
                target=scored_target, size=self.design.target_specs[scored_target].points[-1]
            )
            return self._scoring_cell(arm, self.cell(trained, seed, repeat, index))
        transfer = self.transfer(arm._replace(step=None), index)
        needs = None
        group = transfer.group
        seed_and_repeat = (seed, repeat)
        if arm.source == PUBLISHED and self._ignores_the_seed(arm, transfer.settings):
            seed = repeat = 0
        if arm.origin not in (None, PUBLISHED):
            pretraining = self.pretraining(arm.origin, arm.encoder, arm.target, index)
            pretrain_settings = pretraining.settings
            group = pretraining.group
            # Saving other checkpoints needs a new pretraining run, but does not rename any
            # transfer.
            suffix = (
                f"-{value_digest(pretrain_settings['keep_steps'])[:6]}"
                if pretrain_settings["keep_steps"]
                else ""
            )
            needs = f"{group}-seed{seed}/pretrain{suffix}"
            label = _label(
                f"pretrain {arm.origin}",
                arm.encoder,
                pretrain_settings["objective"],
                f"seed {seed}",
            )
            job = Job(
                needs,
                "pretrain",
                pretrain_settings | {"seed": seed},
                label,
                inputs=pretraining.inputs,
            )
            self.jobs.setdefault(needs, job)

        settings = transfer.settings | {"seed": seed}
        parts = [transfer.digest, arm.step, repeat]
        if repeat:
            settings["seed"] = derive_seed(seed, "transfer", repeat) % 2**32
            # Repeated transfers under one seed must all start from the same body.
            if arm.is_control or settings.get("parts") or settings.get("layers"):
                settings["body_seed"] = seed
                parts.append("body_seed")
        parts += self._control_marks(arm)
        name = self._with_helpers(value_digest(parts)[:12], transfer.content.helpers)
        run = f"{group}-seed{seed}/{settings['task']}-{name}"
        swept = self.design.targets[arm.target].variants[index]
        variant = _label(*(f"{key}={value}" for key, value in swept.items()))
        label = _label(
            *(
                f"{arm.source} to {arm.target}",
                arm.encoder,
                arm.size and f"{arm.size} {self.design.target_specs[arm.target].unit}",
            ),
            *(arm.step and f"step {arm.step}", variant, f"seed {seed}"),
            repeat and f"transfer {repeat + 1}",
        )
        self.jobs.setdefault(
            run, Job(run, "transfer", settings, label, needs, arm.step, transfer.inputs)
        )
        return Cell(arm, *seed_and_repeat, variant, run)

    def _ignores_the_seed(self, arm: Arm, settings: Values) -> bool:
        """Return whether evaluating a published checkpoint gives the same score under every seed.

        That is so if nothing is trained and no few-shot examples are drawn at random from a table.
        """
        is_drawn = settings.get("shots") and not is_task(settings["data"])
        trains = self.design.target_specs[arm.target].spec.trains
        return not (trains or is_drawn)

    def _digest(self, settings: RunConfig, given: Values, content: Content, *more: object) -> str:
        digest = content.digest
        if content.choices is not None and isinstance(digest, list):
            digest = [*digest, self._corpus_choices(content.choices, given)]
        values = self._values(settings)
        marks = self._content_marks(content)
        return planned_digest(settings, values, self._named(given), digest, *more, *marks)

    # The next six methods decide how runs are named. `migrations` overrides them for old folders.

    def _values(self, settings: RunConfig) -> Values:
        return canonical_settings(planned_settings(settings))

    def _named(self, given: Values) -> set[str]:
        """Return the settings that go into the hash in a run's name even if left at the default."""
        return _ALWAYS_NAMED

    def _corpus_choices(self, choices: Values, given: Values) -> Values:
        return choices

    def _content_marks(self, content: Content) -> list[object]:
        return [] if content.reading is None else [content.reading]

    def _control_marks(self, arm: Arm) -> list[str]:
        return ["new shuffle"] if arm.control is SHUFFLED else []

    def _target_settings(self, given: Values, task: TaskSpec) -> Values:
        return given

    def _scoring_cell(self, arm: Arm, trained: Cell) -> Cell:
        """Plan a run that trains nothing, and only evaluates the model from the run `trained`."""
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

    def _resolve_score(self, target: str) -> _Planned:
        """Work out the settings of a task that only evaluates models trained on another task."""
        given = self.design.transfer_settings("", target, {})
        given = self._target_settings(given, self.design.target_specs[target].spec)
        with errors_located_at(self.design.targets[target].where):
            resolved = TransferConfig.preview(**given)
            data = self.inputs.data(resolved)
            given |= self._includes(resolved)
        return _Planned(
            given, self._digest(resolved, given, data), "", self.inputs.of_run(resolved), data
        )

    def _includes(self, settings: TransferConfig) -> Values:
        """Return the setting `include`: the Python files that define a user's task or baseline."""
        for kind, code in settings.user_code.items():
            require(
                code.file,
                f"a study runs in worker processes, which cannot load a {kind} that is defined in "
                "a notebook. Put it in a .py file.",
            )
        return {"include": settings.included_files} if settings.user_code else {}

    def _with_helpers(self, digest: str, helpers: str | None) -> str:
        """Combine a run's hash with the hash of the modules that the user's code imports.

        If the study's folder already has the run under a hash that left out those modules, the run
        keeps that hash until one of them is edited.
        """
        if helpers in (None, NO_HELPERS):
            return digest
        versions = self.inputs.versions
        if digest in self.earlier_digests:
            versions.setdefault(digest, helpers)
        return digest if versions.get(digest) == helpers else value_digest([digest, helpers])[:12]

    def _resolve_pretraining(self, source: str, encoder: str, target: str, index: int) -> _Planned:
        """Work out the settings to pretrain `encoder` on `source`, to suit the task `target`."""
        design = self.design
        entry = self.design.sources[source]
        given = design.pretraining_settings(source, encoder, design.targets[target].variants[index])
        name = given.get("architecture")
        task = design.target_specs[target].task
        given["objective"] = None if name else self._objective(encoder, target)
        given["keep_steps"] = entry.checkpoints or None
        with errors_located_at(design.encoders[encoder].where):
            model = name and self._checked_model_digest(
                name, task, bool(given.get("keep_weights")), encoder
            )
        with errors_located_at(entry.where):
            resolved = PretrainConfig.preview(**given)
            prefix, content = self.inputs.source(resolved)
        digest = self._digest(resolved, given, content, model)[:12]
        digest = self._with_helpers(digest, content.helpers)
        group = f"{prefix}-{_body_word(resolved)}-{digest}"
        return _Planned(given, digest, group, self.inputs.of_run(resolved), content)

    def _resolve_transfer(self, arm: Arm, index: int) -> _Planned:
        """Work out the settings for training one experimental condition on its target task.

        `index` selects one combination of the swept hyperparameters.
        """
        design = self.design
        control = arm.control
        target = self.design.targets[arm.target]
        swept = target.variants[index]
        given = design.transfer_settings(arm.encoder, arm.target, swept)
        task = design.target_specs[arm.target].spec
        given = self._target_settings(given, task)
        given |= {task.size_setting or "train_size": arm.size, "objective": None}
        body = design.body(arm.encoder)
        model = None
        if task.data_format is LANGUAGE and arm.origin not in (None, PUBLISHED):
            # The user has already trusted the source's code, so the target may use it too.
            source = design.pretraining_settings(arm.origin, arm.encoder, {})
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
            if given.get("grow_into") or given.get("embedding_init") in DERIVED_EMBEDDINGS:
                # A control gets the optimizer and the tying of the arm that it is compared with.
                with errors_located_at(target.where):
                    pretrained = design.transfer_settings(*arm[1:3], swept)
                    arm_settings = TransferConfig.preview(**self._target_settings(pretrained, task))
                given.setdefault("optimizer", arm_settings.optimizer)
                if arm_settings.embedding_init == "mixture" and task is PACKED_LM:
                    given.setdefault("tie_embeddings", True)
                    given.setdefault("embedding_epsilon", arm_settings.embedding_epsilon)
            given |= body | {"model": name or RANDOM.name, "parts": None, "layers": None}
            given |= dict.fromkeys(given.keys() & {"embedding_init", "layer_slowdown"})
            given["objective"] = None if name else self._objective(arm.encoder, arm.target)
        elif arm.uses_published_weights:
            given["model"] = name
        with errors_located_at(design.encoders[arm.encoder].where):
            if name is None:
                # This validates the shape.
                PretrainConfig.preview(**design.common_settings, **body)
            elif "model" in given:
                self._require_one_tokenizer(arm)
                model = self._checked_model_digest(
                    name, task.name, arm.uses_published_weights, arm.encoder
                )
        with errors_located_at(target.where):
            resolved = TransferConfig.preview(**given)
            data = self.inputs.data(resolved)
            given |= self._includes(resolved)
        may_choose_embeddings = "fresh_embeddings" not in given
        if (
            name is None
            and arm.origin
            and may_choose_embeddings
            and self._needs_new_embeddings(arm, resolved)
        ):
            given["fresh_embeddings"] = True
            resolved = TransferConfig.preview(**given)
        body_digest = value_digest(
            [model, planned_shape(resolved, self._named(given)), resolved.objective]
        )[:12]
        prefix = PUBLISHED if arm.uses_published_weights else arm.source
        group = f"{prefix}-{_body_word(resolved)}-{body_digest}"
        digest = self._digest(resolved, given, data)
        return _Planned(given, digest, group, self.inputs.of_run(resolved), data)

    def _checked_model_digest(
        self, name: str, task: str, with_weights: bool, encoder: str
    ) -> object:
        """Return the hash of the model `name`, after checking that it can be built for the task.

        The check uses the sizes, such as the number of layers, that the study gives `encoder`.
        """
        settings = self.design.common_settings | self.design.body(encoder)
        _check_model(tuple(settings.items()), task, value_digest(self.inputs.model(name, False)))
        return self.inputs.model(name, with_weights)

    def _needs_new_embeddings(self, arm: Arm, settings: TransferConfig) -> bool:
        """Return whether a model must get new embeddings although its pretrained ones would work.

        Keeping them would be unfair when it is compared with models that were pretrained on other
        data and have to learn new ones.
        """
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
        """Return whether the pretraining vocabulary covers the inputs of a classification task."""
        given = self.design.pretraining_settings(source, encoder, {})
        with errors_located_at(self.design.sources[source].where):
            language = language_for(PretrainConfig.preview(**given))
        return can_spell(set(language.words) if language else None, self.inputs.sample(data, table))

    def _objective(self, encoder: str, target: str) -> str:
        """Return the pretraining objective, after checking that the task and encoder allow it."""
        objective = self.design.objective(encoder, target)
        task = TASKS[self.design.target_specs[target].task]
        with errors_located_at(self.design.targets[target].where):
            fits = objective in task.objectives
            require(
                fits,
                f"the task {task.name} needs the objective {task.objectives[0]}, but the study "
                f"gives {objective}. Change or remove the setting objective.",
            )
        settings = self.design.common_settings | self.design.body(encoder)
        if is_import_path(settings.get("encoder", "")):
            with errors_located_at(self.design.encoders[encoder].where):
                version = register_layer(settings["encoder"])
                _check_layer(tuple(settings.items()), objective, version)
        return objective

    def _require_one_tokenizer(self, arm: Arm) -> None:
        """Raise an error if a baseline would use another tokenizer than the pretrained models."""
        design = self.design
        task = TASKS[self.design.target_specs[arm.target].task]
        sources = design.sources_for(design.encoders[arm.encoder], design.targets[arm.target])
        settings = [design.pretraining_settings(s.name, arm.encoder, {}) for s in sources]
        differs = any(
            s.get(name)
            for s in settings
            for name in ("new_tokenizer", "word_tokenizer", "tokenizer")
        )
        require(
            arm.origin or not (differs and task.uses_model_tokenizer),
            f"the control {arm.source} would tokenize the target {arm.target} with the "
            "architecture's tokenizer, while the pretrained arms use the tokenizers from their "
            "pretraining, so the comparison would be unfair. Give this encoder `controls: "
            "shuffled`.",
        )


@cache
def _check_model(given: Settings, task: str, content: str) -> None:
    """Raise an error, before any run starts, if an architecture cannot be built for the task.

    `content` is the digest of the model's files. It is only a cache key, so that a model that has
    been edited is checked again.
    """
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
                adapter.build_lm(),
                min(_CHECK_SIZE, adapter.max_positions or _CHECK_SIZE),
                is_lm=True,
            )


@cache
def _check_layer(given: Settings, objective: str, version: str) -> None:
    """Raise an error, before any run starts, if a user's custom layer fails `check_layers`."""
    from tilt_hf.training.bodies.layer_checks import check_layers
    from tilt_hf.training.bodies.shaping import encoder_adapter
    from tilt_hf.training.bodies.weights import seeded_rng

    settings = PretrainConfig.preview(**dict(given))
    adapter = encoder_adapter(settings, vocab_size=_CHECK_SIZE, bidirectional=objective == "mlm")
    with seeded_rng(0, "checks"):
        check_layers(adapter.build_lm(), _CHECK_SIZE)


def _body_word(settings: RunConfig) -> str:
    """Return the word that stands for a run's architecture in its folder's name, such as `lstm`."""
    return (settings.encoder or "architecture").rpartition(":")[2]


def _label(*parts: object) -> str:
    return ", ".join(str(part) for part in parts if part)
