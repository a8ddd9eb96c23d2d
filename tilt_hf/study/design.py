"""Defines `Design`, which holds the contents of a study file as plain Python values."""

from dataclasses import dataclass, field
from itertools import product

from tilt_hf.config.controls import CONTROLS, RANDOM, READOUT, SHUFFLED, Control
from tilt_hf.config.presets import Values
from tilt_hf.config.pretrain import PretrainConfig
from tilt_hf.config.run import ELMO, SHAPE, merge_settings
from tilt_hf.config.tasks import LANGUAGE
from tilt_hf.config.transfer import task_for_settings
from tilt_hf.models.encoders import ENCODERS
from tilt_hf.study.plan import PUBLISHED, Arm, Claim, Target
from tilt_hf.study.plot_style import PlotStyle
from tilt_hf.user_code import is_import_path

# The settings of a body's shape, which a pretrained arm shares with its controls.
BODY = (*SHAPE, "model_size", "architecture")
MODELS = ("architecture", "tokenizer", "grow_into")
PATHS = ("source", "data", "lengths_from", *MODELS)
PRETRAIN_PREFIX = "pretrain."  # The prefix of a swept setting that belongs to pretraining.


@dataclass(frozen=True)
class Entry:
    """One pretraining source, architecture (encoder) or target task that a study file lists.

    Attributes:
        axis: The key that it is listed under: "sources", "encoders" or "targets".
        name: Its name in the study.
        where: Its file and line, for error messages.
        settings: The pretraining or transfer settings that it gives.
        partners: The only entries that it is combined with, by axis. For example, a source may be
            limited to certain targets.
        checkpoints: For a source, the pretraining steps whose checkpoints are transferred to the
            targets, besides the final weights.
        alias: The name by which other entries list it as a partner, if that is not `name`.
        controls: For an encoder, the names of the baselines to run, such as `random`.
        transfer: For an encoder, the settings that apply only to its transfers.
        variants: For a target, every combination of the swept settings' values.
        options: For a source, the names of the extra settings that its class declares.
    """

    axis: str
    name: str
    where: str
    settings: Values
    partners: dict[str, list[str]]
    checkpoints: list[int] = field(default_factory=list)
    alias: str | None = None
    controls: list[str] = field(default_factory=list)
    transfer: Values = field(default_factory=dict)
    variants: list[Values] = field(default_factory=list)
    options: frozenset[str] = frozenset()

    @property
    def has_readout(self) -> bool:
        """Return whether this encoder has a final norm or projection that can be trained."""
        encoder_type = ENCODERS.get(self.settings.get("encoder", ""))
        return (
            encoder_type.has_readout if encoder_type else self.settings.get("architecture") != ELMO
        )

    def goes_with(self, other: "Entry") -> bool:
        """Return whether the study file lets these two entries be combined in a run.

        For example, a pretraining source may list the only target tasks that it is used for.
        """
        pairs = (self, other), (other, self)
        return all(
            partner.axis not in entry.partners
            or (partner.alias or partner.name) in entry.partners[partner.axis]
            for entry, partner in pairs
        )


@dataclass(frozen=True, kw_only=True)
class Design:
    """The validated contents of a study file, for one preset (a set of sizes such as `tiny`).

    Most fields hold the value of the study file's key of the same name. See docs/study_files.md.
    """

    where: str
    title: str
    question: str
    preset: str
    split: str
    sources: dict[str, Entry]
    encoders: dict[str, Entry]
    targets: dict[str, Entry]
    target_specs: dict[str, Target]  # The targets as the plan stores them, including the averages.
    pretrain: Values
    transfer: Values
    seeds: list[int]
    transfers: int
    max_steps: int | None
    shuffle: list[str]  # The sources that get the controls made from pretrained weights.
    only: dict[str, set[str]]  # For each axis, the names of the entries that are run.
    slurm: dict[str, str]
    replaceable: list[str]  # The names of datasets and models that the key `data` may replace.
    paired: bool
    seed_groups: list[int]
    trust_code: bool = False
    readout: bool | None = None  # Whether to repeat frozen targets with a trainable readout.
    claims: list[Claim] = field(default_factory=list)
    look: PlotStyle = field(default_factory=PlotStyle)

    def pretraining_settings(self, source: str, encoder: str, variant: Values) -> Values:
        """Return the settings for pretraining the architecture `encoder` on the data `source`.

        `variant` gives one value for each hyperparameter that is swept.
        """
        swept = {k.removeprefix(PRETRAIN_PREFIX): v for k, v in variant.items() if "." in k}
        known_names = PretrainConfig.model_fields.keys() | self.sources[source].options
        swept = {key: value for key, value in swept.items() if key in known_names}
        entry_settings = self.encoders[encoder].settings, self.sources[source].settings
        return merge_settings(self.pretrain, *entry_settings, swept, self._overrides())

    def transfer_settings(self, encoder: str, target: str, variant: Values) -> Values:
        """Return the settings for training a pretrained `encoder` on the task `target`.

        `variant` gives one value for each hyperparameter that is swept.
        """
        # A target with `of` trains nothing, so the study's training settings do not apply to it.
        if self.target_specs[target].of:
            return self.targets[target].settings | self.common_settings
        swept = {key: value for key, value in variant.items() if "." not in key}
        if self.target_specs[target].spec.data_format is LANGUAGE:
            return self.targets[target].settings | swept | self.common_settings
        entry_settings = self.targets[target].settings, self.encoders[encoder].transfer
        settings = merge_settings(self.transfer, *entry_settings, swept, self._overrides())
        if settings.get("grow_into"):
            settings.setdefault("freeze_encoder", False)
        if self.target_specs[target].frees_readout_of:
            settings["trainable"] = (*settings.get("trainable", ()), READOUT)
        return settings

    @property
    def common_settings(self) -> Values:
        """Return the settings that every run of the study gets."""
        return {"preset": self.preset} | ({"trust_code": True} if self.trust_code else {})

    def _overrides(self) -> Values:
        return self.common_settings | ({"max_steps": self.max_steps} if self.max_steps else {})

    def body(self, encoder: str) -> Values:
        """Return the settings that decide an encoder's architecture and size."""
        settings = merge_settings(self.pretrain, self.encoders[encoder].settings)
        return {key: value for key, value in settings.items() if key in BODY}

    def objective(self, encoder: str, target: str) -> str:
        """Return the pretraining objective, "clm" or "mlm", that this target task calls for.

        It applies to the encoders that tilt_hf builds itself.
        """
        settings = self.transfer_settings(encoder, target, {})
        return settings.get("objective", task_for_settings(settings).objectives[0])

    def sources_for(self, encoder: Entry, target: Entry) -> list[Entry]:
        """Return the pretraining sources that the study runs with this encoder and target task."""
        body = self.body(encoder.name)
        has_weights = body.keys() == {"architecture"} and body["architecture"] != ELMO
        has_weights = has_weights and not is_import_path(body["architecture"])
        return [
            source
            for source in self.sources.values()
            if (source.name != PUBLISHED or has_weights)
            and source.goes_with(encoder)
            and source.goes_with(target)
        ]

    def arms(self) -> list[Arm]:
        """Return every experimental condition (arm) that the study file declares.

        The file's `only` filter is not applied, and the arms do not have training-set sizes yet.
        """
        arms = []
        for target, encoder in product(self.targets.values(), self.encoders.values()):
            if not target.goes_with(encoder) or self.target_specs[target.name].of:
                continue
            sources = self.sources_for(encoder, target)
            if self.target_specs[target.name].frees_readout_of:
                if not encoder.has_readout:
                    continue
                sources = [source for source in sources if source.name in self.shuffle]
            names = [(s.name, step) for s in sources for step in (*s.checkpoints, None)]
            for control in self._controls(encoder, target):
                if control.needs_checkpoint:
                    names += [
                        (f"{control.name}/{source.name}", None)
                        for source in sources
                        if source.name in self.shuffle
                    ]
                else:
                    names.append((control.name, None))
            arms += [Arm(name, encoder.name, target.name, step=step) for name, step in names]
        for target in self.targets.values():
            trained = [arm for arm in arms if arm.target == self.target_specs[target.name].of]
            arms += [arm._replace(target=target.name) for arm in trained]
        return arms

    def variants(self, target: str) -> list[Values]:
        """Return every combination of hyperparameter values that is tried for a target task."""
        return self.targets[self.target_specs[target].of or target].variants

    def keeps(self, arm: Arm) -> bool:
        """Return whether the filter `only`, which runs part of a study, keeps this condition."""
        target = self.target_specs[arm.target].frees_readout_of or arm.target
        names = {"sources": arm.origin, "encoders": arm.encoder, "targets": target}
        return all(name is None or name in self.only[axis] for axis, name in names.items())

    def _controls(self, encoder: Entry, target: Entry) -> list[Control]:
        """Return the baselines, such as random weights, to run for this encoder and target task.

        A baseline is left out if it would not be a fair comparison with the pretrained model, or if
        it would be the same run as another baseline.
        """
        if self.target_specs[target.name].frees_readout_of:
            return [SHUFFLED, RANDOM]
        settings = self.transfer_settings(encoder.name, target.name, {})
        task = task_for_settings(settings)
        if task.data_format is LANGUAGE:
            return []
        splits_gain = any(
            other.frees_readout_of == target.name for other in self.target_specs.values()
        )
        return [
            control
            for control in CONTROLS.values()
            if (control.name in encoder.controls or (splits_gain and control is RANDOM))
            and (task.trains or control.needs_checkpoint)
            and (settings.get("freeze_encoder", task.frozen) or not control.frozen)
            and (encoder.has_readout or READOUT not in control.trainable)
        ]
