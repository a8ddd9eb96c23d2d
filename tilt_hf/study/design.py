"""What a study asks for, as plain values: its axes, its controls, and the arms that they make."""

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

BODY = (*SHAPE, "model_size", "architecture")  # which a source shares with its controls
MODELS = ("architecture", "tokenizer", "grow_into")
PATHS = ("source", "data", "lengths_from", *MODELS)
OF_PRETRAINING = "pretrain."  # before a swept setting


@dataclass(frozen=True)
class Entry:
    """A source, an encoder or a target."""

    axis: str
    name: str
    where: str  # its file and line, for an error
    settings: Values
    partners: dict[str, list[str]]  # by axis, the only entries that it goes with
    checkpoints: list[int] = field(default_factory=list)  # a source's earlier steps to transfer
    alias: str | None = None  # the name by which others list it as a partner, if not its own
    controls: list[str] = field(default_factory=list)  # an encoder's
    transfer: Values = field(default_factory=dict)  # an encoder's own settings for its transfers
    variants: list[Values] = field(default_factory=list)  # a target's swept values, combined
    options: frozenset[str] = frozenset()  # the settings that a source's class declares

    @property
    def has_readout(self) -> bool:
        """Of an encoder."""
        kind = ENCODERS.get(self.settings.get("encoder", ""))
        return kind.has_readout if kind else self.settings.get("architecture") != ELMO

    def goes_with(self, other: "Entry") -> bool:
        pairs = (self, other), (other, self)
        return all(
            two.axis not in one.partners or (two.alias or two.name) in one.partners[two.axis]
            for one, two in pairs
        )


@dataclass(frozen=True, kw_only=True)
class Design:
    where: str
    title: str
    question: str
    preset: str
    split: str
    sources: dict[str, Entry]
    encoders: dict[str, Entry]
    targets: dict[str, Entry]
    described: dict[str, Target]  # the targets and their averages
    pretrain: Values
    transfer: Values
    seeds: list[int]
    transfers: int
    max_steps: int | None
    shuffle: list[str]  # the sources that get the controls which need a checkpoint
    only: dict[str, set[str]]  # by axis, the entries that run
    slurm: dict[str, str]
    replaceable: list[str]  # the names of its data and models
    paired: bool
    seed_groups: list[int]
    trust_code: bool = False
    readout: bool | None = None  # whether to repeat frozen targets with a readout that trains
    claims: list[Claim] = field(default_factory=list)
    look: PlotStyle = field(default_factory=PlotStyle)

    def pretraining_settings(self, source: str, encoder: str, variant: Values) -> Values:
        swept = {k.removeprefix(OF_PRETRAINING): v for k, v in variant.items() if "." in k}
        known = PretrainConfig.model_fields.keys() | self.sources[source].options
        swept = {key: value for key, value in swept.items() if key in known}
        own = self.encoders[encoder].settings, self.sources[source].settings
        return merge_settings(self.pretrain, *own, swept, self._overrides())

    def transfer_settings(self, encoder: str, target: str, variant: Values) -> Values:
        if self.described[target].of:  # it trains nothing, so the study's recipe is not for it
            return self.targets[target].settings | self.common_settings
        swept = {key: value for key, value in variant.items() if "." not in key}
        if self.described[target].spec.data_format is LANGUAGE:
            return self.targets[target].settings | swept | self.common_settings
        own = self.targets[target].settings, self.encoders[encoder].transfer
        settings = merge_settings(self.transfer, *own, swept, self._overrides())
        if settings.get("grow_into"):
            settings.setdefault("freeze_encoder", False)
        if self.described[target].frees_readout_of:
            settings["trainable"] = (*settings.get("trainable", ()), READOUT)
        return settings

    @property
    def common_settings(self) -> Values:
        """The settings that every run gets."""
        return {"preset": self.preset} | ({"trust_code": True} if self.trust_code else {})

    def _overrides(self) -> Values:
        return self.common_settings | ({"max_steps": self.max_steps} if self.max_steps else {})

    def body(self, encoder: str) -> Values:
        settings = merge_settings(self.pretrain, self.encoders[encoder].settings)
        return {key: value for key, value in settings.items() if key in BODY}

    def objective(self, encoder: str, target: str) -> str:
        """What an encoder of ours is pretrained with, to be transferred to `target`."""
        settings = self.transfer_settings(encoder, target, {})
        return settings.get("objective", task_for_settings(settings).objectives[0])

    def sources_for(self, encoder: Entry, target: Entry) -> list[Entry]:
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
        """All that the file declares, whatever `only` keeps, and without their sizes."""
        arms = []
        for target, encoder in product(self.targets.values(), self.encoders.values()):
            if not target.goes_with(encoder) or self.described[target.name].of:
                continue
            sources = self.sources_for(encoder, target)
            if self.described[target.name].frees_readout_of:
                if not encoder.has_readout:
                    continue
                sources = [source for source in sources if source.name in self.shuffle]
            names = [(s.name, step) for s in sources for step in (*s.checkpoints, None)]
            for control in self._controls(encoder, target):
                own = [f"{control.name}/{s.name}" for s in sources if s.name in self.shuffle]
                names += [
                    (name, None) for name in (own if control.needs_checkpoint else [control.name])
                ]
            arms += [Arm(name, encoder.name, target.name, step=step) for name, step in names]
        for target in self.targets.values():
            trained = [arm for arm in arms if arm.target == self.described[target.name].of]
            arms += [arm._replace(target=target.name) for arm in trained]
        return arms

    def variants(self, target: str) -> list[Values]:
        return self.targets[self.described[target].of or target].variants

    def keeps(self, arm: Arm) -> bool:
        target = self.described[arm.target].frees_readout_of or arm.target
        names = {"sources": arm.origin, "encoders": arm.encoder, "targets": target}
        return all(name is None or name in self.only[axis] for axis, name in names.items())

    def _controls(self, encoder: Entry, target: Entry) -> list[Control]:
        """Without those that would be no fair match for the arm, or the same run as another."""
        if self.described[target.name].frees_readout_of:
            return [SHUFFLED, RANDOM]
        settings = self.transfer_settings(encoder.name, target.name, {})
        task = task_for_settings(settings)
        if task.data_format is LANGUAGE:
            return []
        is_split = any(other.frees_readout_of == target.name for other in self.described.values())
        return [
            control
            for control in CONTROLS.values()
            if (control.name in encoder.controls or (is_split and control is RANDOM))
            and (task.trains or control.needs_checkpoint)
            and (settings.get("freeze_encoder", task.frozen) or not control.frozen)
            and (encoder.has_readout or READOUT not in control.trainable)
        ]
