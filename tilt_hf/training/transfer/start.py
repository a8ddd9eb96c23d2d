"""This module loads the model and the task of a transfer, and builds the model that it trains."""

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
    """This record describes the model that a transfer starts from, after it has been checked.

    Attributes:
        name: The model's name in the results, which contains no local path.
        adapter: The `ModelAdapter` that builds and runs the model that will be trained.
        source_width: The hidden size of the given model. The trained model may be wider, if the
            setting `grow_into` copies the given one into a larger model.
        tokenizer: The tokenizer to read the data with, or None if the task builds one.
        shares_vocabulary: Whether the setting `tokenizer` gives the same ids as the model's own
            tokenizer, so that the embeddings can be kept.
        digest: A digest of every part of the model that the run may read.
        pretrained: The pretrained model, or None if the run starts from random weights.
        identity: The name and the digest of the pretrained layers, without embeddings and head.
        origin: The folder that the pretrained weights came from, if it is known.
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
        """Return the hashes of the text that earlier tilt_hf runs have trained this model on."""
        return load_fingerprints(self.origin)

    @property
    def pretraining(self) -> Json | None:
        """Return the results of the run that pretrained these exact weights, or None if unknown.

        The embeddings and the head may have changed since that run.
        """
        if not (self.origin and self.identity):
            return None
        results = RunFolder(self.origin).finished_results()
        # A transfer with a frozen body records the pretraining that its body came from.
        pretraining = results.get("pretraining") or results
        return pretraining if pretraining.get("encoder_sha256") == self.identity["sha256"] else None


def open_starting_point(settings: TransferConfig) -> StartingPoint:
    """Open the model and the tokenizer of a transfer, and check that they suit its task."""
    task = settings.task_spec
    tokenizer = None
    if settings.tokenizer not in (None, BPE):
        tokenizer = open_tokenizer(settings.value_of("tokenizer"), settings.hub_token)
    if settings.model in BASELINES:
        adapter = encoder_adapter(settings, bidirectional=settings.objective == "mlm")
        require_task_fits(adapter, task)
        return StartingPoint(settings.model, adapter, adapter.config.hidden_size, tokenizer)

    with_weights = settings.uses_checkpoint
    # This also loads a user's layer, in case the checkpoint has no copy of its code.
    shape = settings.shape()
    if settings.model == ELMO and not with_weights and not Path(ELMO).exists():
        checkpoint = Checkpoint.elmo()
    else:
        model = settings.value_of("model")
        checkpoint = Checkpoint.open(
            model, settings.revision, settings.hub_token, with_weights, settings.trust_code
        )
    adapter = _build_checked_adapter(checkpoint, settings, shape)
    source_width = adapter.config.hidden_size

    uses_model_tokenizer = tokenizer is None and (task.uses_model_tokenizer or not task.trains)
    digest = checkpoint.digest(uses_model_tokenizer)
    if tokenizer is None:
        shares_vocabulary = False
        tokenizer = checkpoint.tokenizer() if uses_model_tokenizer else None
    else:
        shares_vocabulary = _shares_vocabulary(checkpoint, tokenizer, settings)
        if not task.trains or task in SEQUENCE_HEADS or task.code:
            digest = value_digest([digest, tokenizer_digest(tokenizer)])
    require(
        task.trains or len(tokenizer or ()) <= adapter.config.vocab_size,
        f"The tokenizer has more tokens than {settings.model} has embeddings, so it cannot be "
        "that model's tokenizer. Pass the tokenizer that the model was trained with.",
    )
    if settings.grow_into:
        large_checkpoint = Checkpoint.open(
            settings.value_of("grow_into"), None, settings.hub_token, False
        )
        adapter = larger_adapter(adapter, large_checkpoint.config)
        digest = value_digest([digest, large_checkpoint.digest(False)])
    build_starting_point = partial(StartingPoint, checkpoint.name, adapter, source_width, tokenizer)
    if not with_weights:
        return build_starting_point(shares_vocabulary and task in SEQUENCE_HEADS, digest)

    if task.trains:
        pretrained = checkpoint.model(bare=not (shares_vocabulary or settings.derives_embeddings))
    else:
        pretrained = checkpoint.language_model()
    identity = {"name": checkpoint.name, "sha256": body_digest(pretrained)}
    digest = value_digest([digest, checkpoint.weights_digest(pretrained)])
    return build_starting_point(shares_vocabulary, digest, pretrained, identity, checkpoint.origin)


def _build_checked_adapter(
    checkpoint: Checkpoint, settings: TransferConfig, shape: Values
) -> ModelAdapter:
    """Return the checkpoint's `ModelAdapter`, after checking that the model fits the settings.

    It must suit the task, support LoRA if that is asked for, and have any sizes that were given.
    """
    adapter = adapter_for(checkpoint.config)
    require_task_fits(adapter, settings.task_spec)
    require(
        not settings.lora or adapter.can_take_lora,
        "LoRA is for a Hub model. The built-in encoders of tilt_hf are small enough to "
        "fine-tune in full, so remove the setting lora.",
    )
    require(
        not settings.lora or checkpoint.folder,
        "A LoRA run saves only its LoRA adapter, which must record where its base model is "
        "stored. Pass the model's folder or Hub id instead of a model object.",
    )
    if not settings.uses_checkpoint and adapter.has_own_tokenizer:
        adapter = architecture_adapter(settings, checkpoint.config)
        shape = {}
    actual = adapter.describe_body() | {"objective": "mlm" if adapter.is_bidirectional else "clm"}
    for key, value in (shape | {"objective": settings.objective}).items():
        require(
            value in (None, actual.get(key)),
            f"{key} is {value}, but the model {settings.model} has {actual.get(key)}. A "
            f"transfer keeps the architecture of its checkpoint, so leave {key} unset.",
        )
    return adapter


def _shares_vocabulary(
    checkpoint: Checkpoint, tokenizer: PreTrainedTokenizerBase, settings: TransferConfig
) -> bool:
    """Return whether the model's embeddings match `tokenizer` and should be kept."""
    task = settings.task_spec
    model_tokenizer = checkpoint.tokenizer_or_none()
    if model_tokenizer is not None:
        is_same = model_tokenizer.get_vocab() == tokenizer.get_vocab()
        require(
            is_same or task.trains,
            f"{settings.model} has a tokenizer of its own, and {settings.tokenizer} gives "
            "other ids, so the model's scores would be meaningless. Remove --tokenizer.",
        )
    else:  # A classifier uses the model's tokenizer, so one of the right size is taken to be that.
        is_same = task in SEQUENCE_HEADS and matches_vocab_size(tokenizer, checkpoint.config)
    return is_same and task.trains and not (settings.fresh_embeddings or settings.grow_into)


def load_task(
    settings: TransferConfig,
    start: StartingPoint,
    run: RunFolder | None = None,
    is_preview: bool = False,
) -> Task:
    """Load and tokenize the data, and check that the model has not seen the held-out splits."""
    data = load_target(settings, start.tokenizer, run=run, model=start.origin)
    task_class = TASK_CLASSES[settings.task_spec.name]
    load = task_class.preview if is_preview else task_class.load
    task = load(data, settings, start.adapter, start.tokenizer)
    if settings.tokenizer and settings.task_spec.trains:
        task.keeps_embeddings = start.shares_vocabulary
        if start.shares_vocabulary:
            add_note("The given tokenizer is the model's own, so the model's embeddings are kept.")
        elif (
            settings.task_spec in SEQUENCE_HEADS
            and start.pretrained
            and not settings.fresh_embeddings
        ):
            add_note("The given tokenizer is not the model's own, so new embeddings are trained.")
    task.measure_overlap(start.trained_on)
    # A run that has already started passed this check when it started.
    if run is None or not run.is_started:
        task.require_unseen(settings.model)
    if settings.compute_metrics:
        UserMetrics.of(settings).add_to(task)
    return task


def build_model(
    settings: TransferConfig, start: StartingPoint, task: Task, *, random: bool = False
) -> PreTrainedModel:
    """Return the model as it is before the transfer trains it.

    If `random` is true, the model has the same shape but random weights, and no checkpoint is read.
    """
    if not settings.task_spec.trains:
        return _model_to_score(settings, start)
    model = _transplant_body(settings, start, task, settings.seed, random)
    if random:
        return model
    if settings.body_seed != settings.seed:
        body_source = _transplant_body(settings, start, task, settings.body_seed, random)
        body = body_tensors(body_source) | body_buffers(body_source, model)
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
    """Return a model with new embeddings and a new head around the pretrained layers.

    For a baseline run (a control), the layers' weights are changed, for example shuffled.
    """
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
        layer_slowdown=1 if random else settings.layer_slowdown,
        seed=seed,
        dropout=settings.dropout,
        **task.head_config(),
    )


def _model_to_score(settings: TransferConfig, start: StartingPoint) -> PreTrainedModel:
    """Return the model for a task that only scores it.

    For a baseline run (a control), its layers' weights are random or changed, for example shuffled.
    """
    model = start.pretrained
    if model is None:
        with seeded_rng(settings.body_seed, "transplanted weights"):
            return start.adapter.build_lm()
    if settings.control:
        tensors = apply_control(body_tensors(model), settings.control, settings.body_seed, model)
        model.base_model.load_state_dict(tensors, strict=False)
    return model
