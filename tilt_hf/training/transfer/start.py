"""The model that a transfer starts from: a pretrained one, or one of its controls."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tilt_hf.errors import require
from tilt_hf.families import Family, family_of
from tilt_hf.models import TiltConfig
from tilt_hf.runs import RunFolder
from tilt_hf.settings.common import ELMO
from tilt_hf.settings.controls import BASELINES, FINAL_NORM
from tilt_hf.settings.transferring import TransferSettings
from tilt_hf.storage import value_digest
from tilt_hf.tasks.task import Task
from tilt_hf.training.bodies.freezing import FrozenEncoderCallback
from tilt_hf.training.bodies.loading import Checkpoint, load_model
from tilt_hf.training.bodies.parts import final_norm
from tilt_hf.training.bodies.transplanting import body_tensors, require_fit, transformed, transplant
from tilt_hf.training.bodies.weights import body_digest, seeded, tensor_digest


@dataclass(frozen=True)
class Start:
    settings: TransferSettings
    name: str  # fit to publish: no local folder is in it
    family: Family
    tokenizer: Any = None  # the checkpoint's, for a task that reads with it
    digest: str | None = None  # of all that the run may read of the checkpoint
    pretrained: Any = None  # the checkpoint's model, unless the control has no use for its weights
    identity: dict[str, Any] | None = None  # of those weights
    pretraining: dict[str, Any] | None = None  # the results of the run that made them

    def build(self, task: Task, *, random: bool = False) -> Any:
        """The model at step 0. With `random`, one of its shape that reads no weights."""
        model = self._build(task, self.settings.seed, random)
        if self.settings.body_seed is not None and not random and self.settings.task_spec.trains:
            body = body_tensors(self._build(task, self.settings.body_seed, random))
            model.base_model.load_state_dict(body, strict=False)
        return model

    def _build(self, task: Task, seed: int, random: bool) -> Any:
        settings, random = self.settings, random or self.pretrained is None
        weights = "random" if random else settings.control or "pretrained"
        if settings.task_spec.trains:
            return transplant(
                self.family.config if random else self.pretrained,
                task.tokenizer,
                task=settings.task,
                weights=weights,
                keep_embeddings=task.keeps_embeddings,
                parts=settings.parts,
                layers=settings.layers,
                seed=seed,
                dropout=settings.dropout,
                **task.head_config(),
            )
        seed = seed if settings.body_seed is None else settings.body_seed
        if random:
            with seeded(seed, "transplanted weights"):
                return self.family.build_lm()
        tensors = transformed(body_tensors(self.pretrained), weights, seed)
        self.pretrained.base_model.load_state_dict(tensors, strict=False)
        return self.pretrained


def starting_point(settings: TransferSettings) -> Start:
    task, shape = settings.task_spec, settings.shape()
    if settings.model in BASELINES:
        masked = (settings.objective or task.objectives[0]) == "mlm"
        start = Start(
            settings, settings.model, family_of(TiltConfig(**shape, bidirectional=masked))
        )
        require_fit(start.family, task)
        return start

    with_weights = settings.uses_checkpoint
    if settings.model == ELMO and not with_weights and not Path(ELMO).exists():
        checkpoint = Checkpoint.elmo()
    else:
        checkpoint = Checkpoint.open(
            settings.model, settings.revision, settings.hub_token, with_weights
        )
    family = family_of(checkpoint.config)
    require_fit(family, task)
    if not with_weights:
        family = family_of(family.reshape(shape))
    own = family.describe_body() | {"objective": "mlm" if family.is_bidirectional else "clm"}
    for key, value in (shape | {"objective": settings.objective}).items():
        require(
            value in (None, own.get(key)),
            f"{key} is {value}, but {settings.model} has {own.get(key)}. A checkpoint brings "
            f"its own shape, so leave {key} unset.",
        )
    tokenizer = checkpoint.tokenizer() if task.uses_model_tokenizer or not task.trains else None
    digest = checkpoint.digest(tokenizer is not None)
    if not (with_weights and checkpoint.folder):
        return Start(settings, checkpoint.name, family, tokenizer, digest)
    model = load_model(checkpoint.folder, bare=task.trains)
    identity = {"name": checkpoint.name, "sha256": body_digest(model)}
    pretraining = _pretraining(RunFolder(checkpoint.folder), identity["sha256"])
    digest = value_digest([digest, tensor_digest(dict(model.named_parameters()))])
    return Start(settings, checkpoint.name, family, tokenizer, digest, model, identity, pretraining)


def freezer_for(
    settings: TransferSettings, model: Any
) -> tuple[FrozenEncoderCallback | None, list[str]]:
    """What freezes this arm, and what to note about it."""
    if not settings.freeze_encoder:
        return None, []
    parts, notes = list(settings.control_spec.trainable if settings.control_spec else ()), []
    if FINAL_NORM in parts and not final_norm(model):
        parts.remove(FINAL_NORM)
        notes.append(f"This body has no final norm, so {settings.control} trains none.")
    return FrozenEncoderCallback([*settings.trainable, *parts]), notes


def _pretraining(run: RunFolder, digest: str) -> dict[str, Any] | None:
    """The results of the pretraining that made exactly this body, if they came with it."""
    results = run.result().results if run.is_finished else {}
    made = results.get("pretraining") or results  # a frozen transfer hands its body on
    return made if made.get("encoder_sha256") == digest else None
