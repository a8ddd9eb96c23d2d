"""The model that a transfer starts from: a pretrained one, or one of its controls."""

from dataclasses import dataclass
from pathlib import Path

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from tilt_hf.config.controls import BASELINES
from tilt_hf.config.run import ELMO
from tilt_hf.config.transfer import BPE, TransferConfig
from tilt_hf.data.documents.subwords import tokenizer_digest
from tilt_hf.data.overlap import NOTHING, Fingerprints, load_fingerprints
from tilt_hf.errors import TiltError, require
from tilt_hf.families import Family, family_of
from tilt_hf.hub.pull import locate
from tilt_hf.models import TiltConfig
from tilt_hf.runs import RunFolder
from tilt_hf.storage import Json, value_digest
from tilt_hf.tasks.task import Task
from tilt_hf.training.bodies.freezing import FrozenEncoderCallback
from tilt_hf.training.bodies.growing import larger_family
from tilt_hf.training.bodies.loading import (
    Checkpoint,
    load_language_model,
    load_model,
    load_tokenizer,
)
from tilt_hf.training.bodies.transplanting import body_tensors, require_fit, transformed, transplant
from tilt_hf.training.bodies.weights import body_digest, seeded, tensor_digest


@dataclass(frozen=True)
class Start:
    settings: TransferConfig
    name: str  # fit to publish: no local folder is in it
    family: Family
    tokenizer: PreTrainedTokenizerBase = None  # the checkpoint's, for a task that reads with it
    digest: str | None = None  # of all that the run may read of the checkpoint
    pretrained: PreTrainedModel = (
        None  # the checkpoint's model, unless the control has no use for its weights
    )
    identity: Json | None = None  # of those weights
    pretraining: Json | None = None  # the results of the run that made them
    shares_vocabulary: bool = False  # whether `--tokenizer` is the checkpoint's own
    folder: Path | None = None  # of the checkpoint

    @property
    def trained_on(self) -> Fingerprints:
        """The text that its weights have been trained on, as far as our runs know it."""
        return NOTHING if self.pretrained is None else load_fingerprints(self.folder)

    def build(self, task: Task, *, random: bool = False) -> PreTrainedModel:
        """The model at step 0. With `random`, one of its shape that reads no weights."""
        model = self._build(task, self.settings.seed, random)
        if (
            self.settings.body_seed != self.settings.seed
            and not random
            and self.settings.task_spec.trains
        ):
            body = body_tensors(self._build(task, self.settings.body_seed, random))
            model.base_model.load_state_dict(body, strict=False)
        return model

    def _build(self, task: Task, seed: int, random: bool) -> PreTrainedModel:
        settings, random = self.settings, random or self.pretrained is None
        weights = "random" if random else settings.control or "pretrained"
        if settings.task_spec.trains:
            return transplant(
                self.family.config if random else self.pretrained,
                task.tokenizer,
                task=settings.task_spec.name,
                weights=weights,
                keep_embeddings=task.keeps_embeddings,
                parts=settings.parts,
                layers=settings.layers,
                embedding_init="random"
                if random or task.keeps_embeddings
                else settings.embedding_init,
                embedding_std=settings.embedding_std,
                initializer_range=settings.initializer_range,
                grow_into=self.family.config if settings.grow_into and not random else None,
                seed=seed,
                dropout=settings.dropout,
                **task.head_config(),
            )
        seed = settings.body_seed
        if random:
            with seeded(seed, "transplanted weights"):
                return self.family.build_lm()
        tensors = transformed(body_tensors(self.pretrained), weights, seed, self.pretrained)
        self.pretrained.base_model.load_state_dict(tensors, strict=False)
        return self.pretrained


def starting_point(settings: TransferConfig) -> Start:
    task, shape, named = settings.task_spec, settings.shape(), None
    if settings.tokenizer not in (None, BPE):
        named = load_tokenizer(
            locate(str(settings.tokenizer), None, settings.hub_token, weights=False)
        )
    if settings.model in BASELINES:
        family = family_of(TiltConfig(**shape, bidirectional=settings.objective == "mlm"))
        require_fit(family, task)
        settings = settings.at_width(family.config.hidden_size, family.config.hidden_size)
        return Start(settings, settings.model, family, named)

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
    reads_own = named is None and (task.uses_model_tokenizer or not task.trains)
    tokenizer = checkpoint.tokenizer() if reads_own else named
    digest = checkpoint.digest(reads_own)
    if named is not None and not task.trains:
        digest = value_digest([digest, tokenizer_digest(named)])
    require(
        task.trains or len(tokenizer or ()) <= family.config.vocab_size,
        f"The tokenizer has more tokens than {settings.model} has embeddings, so it is not its "
        "own.",
    )
    require(
        task.trains or named is None or _has_tokenizer(checkpoint, named) is not False,
        f"{settings.model} has a tokenizer of its own, and {settings.tokenizer} gives other ids, "
        "which would mean nothing to it. Leave out --tokenizer.",
    )
    source_width = family.config.hidden_size
    if settings.grow_into:
        large = Checkpoint.open(settings.grow_into, None, settings.hub_token, weights=False)
        family = larger_family(family, large.config)
        digest = value_digest([digest, large.digest(False)])
    settings = settings.at_width(family.config.hidden_size, source_width)
    if not (with_weights and checkpoint.folder):
        return Start(settings, checkpoint.name, family, tokenizer, digest)
    keeps = (
        named is not None
        and not (settings.fresh_embeddings or settings.grow_into)
        and bool(_has_tokenizer(checkpoint, named))
    )
    if not task.trains:
        model = load_language_model(checkpoint.folder)
    else:
        model = load_model(
            checkpoint.folder, bare=not (keeps or settings.embedding_init == "source")
        )
    identity = {"name": checkpoint.name, "sha256": body_digest(model)}
    pretraining = _pretraining(RunFolder(checkpoint.folder), identity["sha256"])
    digest = value_digest([digest, tensor_digest(dict(model.named_parameters()))])
    return Start(
        settings,
        checkpoint.name,
        family,
        tokenizer,
        digest,
        model,
        identity,
        pretraining,
        keeps,
        checkpoint.folder,
    )


def _has_tokenizer(checkpoint: Checkpoint, tokenizer: PreTrainedTokenizerBase) -> bool | None:
    """None if the checkpoint has no tokenizer."""
    try:
        return bool(checkpoint.tokenizer().get_vocab() == tokenizer.get_vocab())
    except TiltError:
        return None


def freezer_for(settings: TransferConfig) -> FrozenEncoderCallback | None:
    if not settings.freeze_encoder:
        return None
    control = settings.control_spec
    return FrozenEncoderCallback([*settings.trainable, *(control.trainable if control else ())])


def _pretraining(run: RunFolder, digest: str) -> Json | None:
    """The results of the pretraining that made exactly this body, if they came with it."""
    results = run.finished_results()
    made = results.get("pretraining") or results  # a frozen transfer hands its body on
    return made if made.get("encoder_sha256") == digest else None


def load_task(start: Start) -> Task:
    settings = start.settings
    local = settings.replaced(model=str(start.folder or settings.model))
    task = settings.task_spec.load_class().load(local, start.family, start.tokenizer)
    task.measure_overlap(start.trained_on)
    if settings.rules.checks_content:
        task.require_unseen(settings.model)
    return task
