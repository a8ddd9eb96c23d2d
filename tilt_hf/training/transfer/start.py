"""What a transfer starts from: the pretrained model or one of its controls, and the loaded task."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from tilt_hf.adapters import ModelAdapter, adapter_for
from tilt_hf.config.controls import BASELINES
from tilt_hf.config.presets import Values
from tilt_hf.config.run import ELMO
from tilt_hf.config.tasks import SEQUENCE_HEADS
from tilt_hf.config.transfer import BPE, TransferConfig
from tilt_hf.data.load import load_target
from tilt_hf.data.overlap import Fingerprints, load_fingerprints
from tilt_hf.data.tokenizers import matches_vocab_size, tokenizer_digest
from tilt_hf.errors import add_note, require
from tilt_hf.runs import RunFolder
from tilt_hf.storage import Json, value_digest
from tilt_hf.tasks.registry import TASK_CLASSES
from tilt_hf.tasks.task import Task
from tilt_hf.tasks.user_metrics import UserMetrics
from tilt_hf.training.bodies.growing import larger_adapter
from tilt_hf.training.bodies.loading import Checkpoint, open_tokenizer
from tilt_hf.training.bodies.lora import add_lora
from tilt_hf.training.bodies.shaping import architecture_adapter, encoder_adapter
from tilt_hf.training.bodies.transplanting import (
    apply_control,
    body_buffers,
    body_tensors,
    require_task_fits,
    transplant,
)
from tilt_hf.training.bodies.weights import body_digest, seeded_rng


@dataclass(frozen=True)
class StartingPoint:
    """The model that a transfer was given, opened and checked against the task.

    Attributes:
        name: Its name in results, which has no local folder in it.
        family: The adapter of the model that will train.
        source_width: The width of the given model, which differs from the other under `grow_into`.
        tokenizer: The tokenizer to read the data with, or None if the task builds one.
        shares_vocabulary: Whether the setting `tokenizer` gives the model's own ids.
        digest: A digest of all that the run may read of the model.
        pretrained: The model's weights, unless the control has no use for them.
        identity: The name and the digest of that body.
        origin: The folder that those weights came from, if it is known.
    """

    name: str
    adapter: ModelAdapter
    source_width: int
    tokenizer: PreTrainedTokenizerBase = None
    shares_vocabulary: bool = False
    digest: str | None = None
    pretrained: PreTrainedModel = None
    identity: Json | None = None
    origin: Path | None = None

    @property
    def trained_on(self) -> Fingerprints:
        """The text that its weights have been trained on, as far as our runs know it."""
        return load_fingerprints(self.origin)

    @property
    def pretraining(self) -> Json | None:
        """The results of the pretraining that made exactly this body, if they came with it."""
        if not (self.origin and self.identity):
            return None
        results = RunFolder(self.origin).finished_results()
        made = results.get("pretraining") or results  # a frozen transfer hands its body on
        return made if made.get("encoder_sha256") == self.identity["sha256"] else None


def open_starting_point(settings: TransferConfig) -> StartingPoint:
    """Open the model and the tokenizer of a transfer, and refuse them if they do not fit it."""
    task, tokenizer = settings.task_spec, None
    if settings.tokenizer not in (None, BPE):
        tokenizer = open_tokenizer(settings.value_of("tokenizer"), settings.hub_token)
    if settings.model in BASELINES:
        adapter = encoder_adapter(settings, bidirectional=settings.objective == "mlm")
        require_task_fits(adapter, task)
        return StartingPoint(settings.model, adapter, adapter.config.hidden_size, tokenizer)

    with_weights = settings.uses_checkpoint
    shape = settings.shape()  # which loads the layer, if it is given for a checkpoint that lacks it
    if settings.model == ELMO and not with_weights and not Path(ELMO).exists():
        checkpoint = Checkpoint.elmo()
    else:
        model = settings.value_of("model")
        checkpoint = Checkpoint.open(
            model, settings.revision, settings.hub_token, with_weights, settings.trust_code
        )
    adapter = _build_checked_adapter(checkpoint, settings, shape)
    source_width = adapter.config.hidden_size

    uses_its_tokenizer = tokenizer is None and (task.uses_model_tokenizer or not task.trains)
    digest = checkpoint.digest(uses_its_tokenizer)
    if tokenizer is None:
        shares_vocabulary = False
        tokenizer = checkpoint.tokenizer() if uses_its_tokenizer else None
    else:
        shares_vocabulary = _shares_vocabulary(checkpoint, tokenizer, settings)
        if not task.trains or task in SEQUENCE_HEADS or task.code:
            digest = value_digest([digest, tokenizer_digest(tokenizer)])
    require(
        task.trains or len(tokenizer or ()) <= adapter.config.vocab_size,
        f"The tokenizer has more tokens than {settings.model} has embeddings, so it is not its "
        "own.",
    )
    if settings.grow_into:
        large = Checkpoint.open(settings.value_of("grow_into"), None, settings.hub_token, False)
        adapter = larger_adapter(adapter, large.config)
        digest = value_digest([digest, large.digest(False)])
    opened = partial(StartingPoint, checkpoint.name, adapter, source_width, tokenizer)
    if not with_weights:
        return opened(shares_vocabulary and task in SEQUENCE_HEADS, digest)

    if task.trains:
        pretrained = checkpoint.model(
            bare=not (shares_vocabulary or settings.embedding_init == "source")
        )
    else:
        pretrained = checkpoint.language_model()
    identity = {"name": checkpoint.name, "sha256": body_digest(pretrained)}
    digest = value_digest([digest, checkpoint.weights_digest(pretrained)])
    return opened(shares_vocabulary, digest, pretrained, identity, checkpoint.origin)


def _build_checked_adapter(
    checkpoint: Checkpoint, settings: TransferConfig, shape: Values
) -> ModelAdapter:
    adapter = adapter_for(checkpoint.config)
    require_task_fits(adapter, settings.task_spec)
    require(
        not settings.lora or adapter.can_take_lora,
        "LoRA is for a Hub model. The encoders of tilt_hf are small enough to tune whole.",
    )
    require(
        not settings.lora or checkpoint.folder,
        "A LoRA run saves only its adapter, which must name its base model. Give the model's "
        "folder or Hub id instead of the object.",
    )
    if not settings.uses_checkpoint and adapter.has_own_tokenizer:
        adapter, shape = architecture_adapter(settings, checkpoint.config), {}
    actual = adapter.describe_body() | {"objective": "mlm" if adapter.is_bidirectional else "clm"}
    for key, value in (shape | {"objective": settings.objective}).items():
        require(
            value in (None, actual.get(key)),
            f"{key} is {value}, but {settings.model} has {actual.get(key)}. A checkpoint brings "
            f"its own shape, so leave {key} unset.",
        )
    return adapter


def _shares_vocabulary(
    checkpoint: Checkpoint, tokenizer: PreTrainedTokenizerBase, settings: TransferConfig
) -> bool:
    """Return whether the model's embeddings go with `tokenizer`, and are to be kept."""
    task, its_own = settings.task_spec, checkpoint.tokenizer_or_none()
    if its_own is not None:
        is_same = its_own.get_vocab() == tokenizer.get_vocab()
        require(
            is_same or task.trains,
            f"{settings.model} has a tokenizer of its own, and {settings.tokenizer} gives other "
            "ids, which would mean nothing to it. Leave out --tokenizer.",
        )
    else:  # a classifier reads with the model's tokenizer, so one that fits must be that
        is_same = task in SEQUENCE_HEADS and matches_vocab_size(tokenizer, checkpoint.config)
    return is_same and task.trains and not (settings.fresh_embeddings or settings.grow_into)


def load_task(
    settings: TransferConfig,
    start: StartingPoint,
    run: RunFolder | None = None,
    is_preview: bool = False,
) -> Task:
    """Load and tokenize the splits, and refuse held-out data that the model has been trained on."""
    data = load_target(settings, start.tokenizer, run=run, model=start.origin)
    task_class = TASK_CLASSES[settings.task_spec.name]
    load = task_class.preview if is_preview else task_class.load
    task = load(data, settings, start.adapter, start.tokenizer)
    if settings.tokenizer and settings.task_spec.trains:
        task.keeps_embeddings = start.shares_vocabulary
        if start.shares_vocabulary:
            add_note("This is the model's own tokenizer, so its embeddings are kept.")
        elif (
            settings.task_spec in SEQUENCE_HEADS
            and start.pretrained
            and not settings.fresh_embeddings
        ):
            add_note("This is not the model's own tokenizer, so the embeddings are new.")
    task.measure_overlap(start.trained_on)
    if run is None or not run.is_started:  # a run that has begun passed this check then
        task.require_unseen(settings.model)
    if settings.compute_metrics:
        UserMetrics.of(settings).add_to(task)
    return task


def build_model(
    settings: TransferConfig, start: StartingPoint, task: Task, *, random: bool = False
) -> PreTrainedModel:
    """Return the model at step 0. With `random`, return one of its shape that reads no weights."""
    if not settings.task_spec.trains:
        return _model_to_score(settings, start)
    model = _transplant_body(settings, start, task, settings.seed, random)
    if random:
        return model
    if settings.body_seed != settings.seed:
        other = _transplant_body(settings, start, task, settings.body_seed, random)
        body = body_tensors(other) | body_buffers(other, model)
        model.base_model.load_state_dict(body, strict=False)
    if settings.lora:
        is_local = Path(settings.model).expanduser().is_dir()
        base = str(start.origin.resolve()) if start.origin and is_local else settings.model
        with seeded_rng(settings.seed, "adapter"):
            add_lora(model, start.pretrained, base, settings.revision)
    return model


def _transplant_body(
    settings: TransferConfig, start: StartingPoint, task: Task, seed: int, random: bool
) -> PreTrainedModel:
    random = random or start.pretrained is None
    return transplant(
        start.adapter.config if random else start.pretrained,
        task.tokenizer,
        task=settings.task_spec.name,
        weights="random" if random else settings.control or "pretrained",
        keep_embeddings=task.keeps_embeddings,
        parts=settings.parts,
        layers=settings.layers,
        embedding_init="random" if random or task.keeps_embeddings else settings.embedding_init,
        embedding_std=settings.embedding_std,
        initializer_range=settings.initializer_range,
        grow_into=start.adapter.config if settings.grow_into and not random else None,
        seed=seed,
        dropout=settings.dropout,
        **task.head_config(),
    )


def _model_to_score(settings: TransferConfig, start: StartingPoint) -> PreTrainedModel:
    model = start.pretrained
    if model is None:
        with seeded_rng(settings.body_seed, "transplanted weights"):
            return start.adapter.build_lm()
    if settings.control:
        tensors = apply_control(body_tensors(model), settings.control, settings.body_seed, model)
        model.base_model.load_state_dict(tensors, strict=False)
    return model
