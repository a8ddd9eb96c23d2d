"""This module prepares the architecture, the tokenizer and the data of a pretraining run."""

import math
from dataclasses import dataclass, field
from pathlib import Path

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from tilt_hf.adapters import ModelAdapter, adapter_for
from tilt_hf.adapters.training_format import TrainingFormat
from tilt_hf.config.presets import LESSONS, SOURCE_RECIPES, Values, width_factor
from tilt_hf.config.pretrain import PretrainConfig
from tilt_hf.config.run import ELMO
from tilt_hf.data.load import open_source
from tilt_hf.data.pretraining.objectives import (
    PretrainingData,
    SubwordData,
    TokenizedData,
    train_tokenizer,
)
from tilt_hf.data.pretraining.source import PretrainingSource
from tilt_hf.data.tokenizers import (
    is_word_level,
    matches_vocab_size,
    tokenizer_config_values,
    tokenizer_digest,
    word_tokenizer,
)
from tilt_hf.errors import add_note, require
from tilt_hf.runs import RunFolder
from tilt_hf.storage import Json, value_digest
from tilt_hf.tokens import SPECIAL_TOKENS
from tilt_hf.training.bodies.loading import (
    Checkpoint,
    load_weights,
    open_tokenizer,
    quiet_transformers,
)
from tilt_hf.training.bodies.positions import fix_positions, position_table
from tilt_hf.training.bodies.shaping import architecture_adapter, encoder_adapter
from tilt_hf.training.bodies.weights import body_digest
from tilt_hf.training.engine.hardware import check_vocabulary_fits


@dataclass(frozen=True)
class PretrainingSetup:
    """This record holds everything that is needed to start a pretraining run.

    Attributes:
        settings: The run's settings, with the values that depend on the architecture filled in.
        adapter: The `ModelAdapter` that builds and runs this architecture.
        tokenizer: The tokenizer of the model.
        data: The training and validation batches.
        architecture: The name and digest of the architecture, or None for a built-in encoder.
        start: The checkpoint whose weights training starts from, if `keep_weights` is set.
        digest: A digest of the architecture's config and tokenizer.
        original_dropout: The dropout rates in the architecture's own config, which are restored
            when the model is saved.
    """

    settings: PretrainConfig
    adapter: ModelAdapter
    tokenizer: PreTrainedTokenizerBase
    data: PretrainingData
    architecture: Json | None = None
    start: Checkpoint | None = None
    digest: str | None = None

    original_dropout: Values = field(default_factory=dict)

    @property
    def training_format(self) -> TrainingFormat:
        """Return how the training text was formatted, so that later scoring can do the same."""
        source = self.data.source
        if self.settings.pack_length or source.validation.labels is not None:
            return TrainingFormat(context=source.longest + 1)
        rules = source.identity.get("tokenization")
        return TrainingFormat(None, True, rules, source.language_code if rules == "moses" else None)

    def build(self) -> PreTrainedModel:
        """Return the model as it is before training, with random or pretrained weights."""
        model = self.adapter.build_lm()
        if self.start is None:
            self.adapter.rescale(
                model, self.settings.initializer_range, self.settings.embedding_std
            )
            if self.settings.sinusoidal_positions:
                fix_positions(model)
            return model
        # ELMo's output layer is new, because it predicts the source's words.
        if self.settings.objective == "bilm":
            model.base_model.load_state_dict(self.start.model(bare=True).base_model.state_dict())
            return model
        if self.start.folder is None:
            given = self.start.model()
            if type(given) is type(model):
                model.load_state_dict(given.state_dict())
            else:
                model.base_model.load_state_dict(given.base_model.state_dict(), strict=False)
                add_note(
                    "The model has no output layer for this pretraining objective, so a new "
                    "one is trained from random weights."
                )
            return model
        with quiet_transformers():
            model, missing = load_weights(type(model), self.start.folder, model.config, model.dtype)
        if missing:
            add_note(
                "The checkpoint has no output layer, so a new one is trained from random weights."
            )
        return model


def lesson_settings(adapter: ModelAdapter) -> Values:
    """Return the settings for pretraining this architecture to copy from its context.

    They are for the curriculum `copying`, which prepares a model for training on real text. The
    learning rate and the initialisation are scaled to the model's hidden size.
    """
    recipe = SOURCE_RECIPES[LESSONS]
    factor = width_factor(adapter.config.hidden_size)
    scales = ("learning_rate", "initializer_range", "embedding_std")
    values: Values = {name: round(recipe[name] * factor, 6) for name in scales}
    with torch.device("meta"), torch.random.fork_rng(devices=[]):
        has_position_table = position_table(adapter.build_lm()) is not None
    # With AdamW, a model with learned positions is far slower to learn the curriculum.
    if has_position_table:
        values |= {"sinusoidal_positions": True, "optimizer": "muon"}
        values["learning_rate"] = round(4e-3 * factor, 6)
    return values


def build_pretraining_data(
    settings: PretrainConfig,
    source: PretrainingSource,
    adapter: ModelAdapter,
    tokenizer: PreTrainedTokenizerBase,
) -> PretrainingData:
    """Return the batches of the pretraining data `source`, as ids of the model's tokenizer."""
    positions = adapter.max_positions
    uses_subwords = settings.tokenizer or (settings.architecture and not settings.word_tokenizer)
    if uses_subwords and not source.holds_token_ids and not _has_source_ids(tokenizer, source):
        longest = positions and min(positions, tokenizer.model_max_length)
        return SubwordData(source, settings, tokenizer, longest)
    advice = "Shorten the rows." if source.holds_token_ids else "Lower max_length or pack_length."
    require(
        source.longest + 2 <= (positions or math.inf),
        f"A sentence of the source can have {source.longest + 2:,} tokens, including the start "
        f"and end tokens, but this model has only {positions or 0:,} positions. {advice}",
    )
    if source.holds_token_ids:
        return TokenizedData(source, settings, tokenizer)
    return PretrainingData(source, settings)


def _has_source_ids(tokenizer: PreTrainedTokenizerBase, source: PretrainingSource) -> bool:
    """Return whether the tokenizer numbers the words exactly as the pretraining data does."""
    tokens = [*SPECIAL_TOKENS, *source.words]
    is_same_size = len(tokenizer) == len(tokens) and is_word_level(tokenizer)
    return is_same_size and tokenizer.convert_ids_to_tokens(range(len(tokens))) == tokens


def prepare_pretraining(
    settings: PretrainConfig, run: RunFolder | None = None, is_preview: bool = False
) -> PretrainingSetup:
    """Load the data, the tokenizer and the model's config for a run, without building a model."""
    tokenizer = None
    if settings.tokenizer:
        tokenizer = open_tokenizer(settings.value_of("tokenizer"), settings.hub_token)
    if settings.architecture is not None:
        return _prepare_with_architecture(settings, tokenizer, run, is_preview)
    is_masked = settings.objective == "mlm"
    source = open_source(settings, tokenizer, run, is_preview=is_preview)
    digest = None if tokenizer is None else tokenizer_digest(tokenizer)
    tokenizer = _word_tokenizer(source, is_masked) if tokenizer is None else tokenizer
    values = tokenizer_config_values(tokenizer) | {
        "dropout": settings.dropout,
        "bidirectional": is_masked,
    }
    adapter = encoder_adapter(settings, **values)
    data = build_pretraining_data(settings, source, adapter, tokenizer)
    return PretrainingSetup(settings, adapter, tokenizer, data, digest=digest)


def _word_tokenizer(source: PretrainingSource, is_masked: bool) -> PreTrainedTokenizerBase:
    check_vocabulary_fits(len(source.words))
    return word_tokenizer(source.words, add_eos=is_masked)


def _prepare_with_architecture(
    settings: PretrainConfig,
    given_tokenizer: PreTrainedTokenizerBase | None,
    run: RunFolder | None,
    is_preview: bool,
) -> PretrainingSetup:
    """Prepare a run that pretrains the model given as `architecture`, not a built-in encoder."""
    checkpoint = _open_architecture(settings)
    adapter = architecture_adapter(settings, checkpoint.config)
    adapter = adapter_for(adapter.with_overrides(settings.dropout))
    settings = _resolve_settings(settings, checkpoint, adapter)
    is_masked = settings.objective == "mlm"
    is_elmo = settings.objective == "bilm"

    tokenizer = given_tokenizer
    if tokenizer is None and not settings.word_tokenizer:
        tokenizer = checkpoint.tokenizer()
    source = open_source(
        settings,
        None if settings.new_tokenizer or is_elmo else tokenizer,
        run,
        is_preview=is_preview,
    )
    if settings.new_tokenizer:
        folder = Path(settings.output_dir).expanduser()
        tokenizer = train_tokenizer(tokenizer, source, settings.vocab_size, folder)
    elif tokenizer is None:
        tokenizer = _word_tokenizer(source, is_masked)
    elif source.identity["kind"] == "language" and not (
        is_masked or is_elmo or given_tokenizer is not None
    ):
        source.notes.append(
            "The model's tokenizer splits each word of the artificial language into several "
            "subwords. If you only need the pretrained body, set word_tokenizer, which uses "
            "one token per word and trains much faster."
        )
    is_new = settings.new_tokenizer or settings.word_tokenizer or given_tokenizer is not None
    if is_new and not settings.keep_weights:
        vocabulary = tokenizer_config_values(tokenizer)
        if given_tokenizer is not None and matches_vocab_size(
            tokenizer, adapter.config
        ):  # Keep the embedding table's size, even if it has unused rows.
            vocabulary["vocab_size"] = adapter.config.vocab_size
        adapter.config.update(adapter.with_ids_in_range(vocabulary))
    tokenizer = adapter.tokenizer_to_save(tokenizer)
    embedding_rows = adapter.config.vocab_size
    advice = (
        "Lower vocab_size." if settings.keep_weights else "Use new_tokenizer or word_tokenizer."
    )
    require(
        # ELMo's vocab_size counts the words that it predicts, and not its input tokens.
        len(tokenizer) <= embedding_rows or is_elmo,
        f"The tokenizer has {len(tokenizer):,} tokens, but the config of "
        f"{settings.architecture} has only {embedding_rows:,} embeddings. {advice}",
    )
    data = build_pretraining_data(settings, source, adapter, tokenizer)
    if is_elmo:
        adapter.config.vocab_size = data.vocab_size

    start = checkpoint if settings.keep_weights else None
    weights = start and body_digest(start.model(bare=True))
    identity = {"name": checkpoint.name, "sha256": value_digest([tokenizer.get_vocab(), weights])}
    digest = checkpoint.digest(not settings.word_tokenizer and given_tokenizer is None)
    if given_tokenizer is not None:
        digest = value_digest([digest, tokenizer_digest(given_tokenizer)])
    if start and start.model_object is not None:
        digest = value_digest([digest, start.weights_digest(start.model_object)])
    dropout_rates = adapter_for(checkpoint.config).dropout_to_save()
    return PretrainingSetup(
        settings, adapter, tokenizer, data, identity, start, digest, dropout_rates
    )


def _open_architecture(settings: PretrainConfig) -> Checkpoint:
    """Open the model or config that `architecture` names, and check it against the settings."""
    keeps_weights = settings.keep_weights
    if settings.architecture == ELMO:
        require(
            not keeps_weights,
            "keep_weights needs pretrained weights, but the architecture 'elmo' has none. "
            "Give a checkpoint as architecture, or remove keep_weights.",
        )
        return Checkpoint.elmo()
    checkpoint = Checkpoint.open(
        settings.value_of("architecture"),
        None,
        settings.hub_token,
        keeps_weights,
        settings.trust_code,
    )
    if not adapter_for(checkpoint.config).has_own_tokenizer:
        require(
            not checkpoint.folder,
            f"{checkpoint.name} is a saved tilt_hf encoder, but architecture takes other kinds "
            "of model. To pretrain a built-in encoder, use the setting encoder instead.",
        )
        require(
            not settings.shape(),
            f"The config {checkpoint.name} already sets the model's sizes. Remove size "
            "settings such as hidden_size, or change them in the config.",
        )
    if checkpoint.model_object is not None and not keeps_weights:
        add_note(
            f"Only the architecture of {checkpoint.name} is used, with new random weights. "
            "Pass keep_weights=True to start from that model's weights."
        )
    if (
        keeps_weights
        and settings.tokenizer
        and (model_tokenizer := checkpoint.tokenizer_or_none()) is not None
    ):
        require(
            model_tokenizer.get_vocab()
            == open_tokenizer(settings.value_of("tokenizer")).get_vocab(),
            "keep_weights keeps the model's embeddings, but the given tokenizer has other ids "
            "than the model's own tokenizer, so they would not match. Remove tokenizer or "
            "keep_weights.",
        )
    return checkpoint


def _resolve_settings(
    settings: PretrainConfig, checkpoint: Checkpoint, adapter: ModelAdapter
) -> PretrainConfig:
    """Return the settings with the values that depend on the architecture filled in."""
    objective = adapter.objective
    require(
        settings.objective in (None, objective),
        f"A {adapter.config.model_type} model can only be pretrained with the objective "
        f"{objective}, but objective is {settings.objective}. Remove that setting.",
    )
    chooses_tokenizer = settings.new_tokenizer or settings.word_tokenizer or settings.tokenizer
    require(
        not (objective == "bilm" and chooses_tokenizer),
        "ELMo reads the bytes of each word, so it cannot use another tokenizer. Remove the "
        "settings tokenizer, new_tokenizer and word_tokenizer.",
    )
    values: Values = {"objective": objective}
    if not (chooses_tokenizer or checkpoint.folder or objective == "bilm"):
        needs_words = not (adapter.has_own_tokenizer or settings.keep_weights)
        values["word_tokenizer"] = needs_words or not checkpoint.config.name_or_path
    if settings.source in SOURCE_RECIPES and not settings.keep_weights:
        recipe = lesson_settings(adapter)
        values |= {name: recipe[name] for name in recipe.keys() - settings.model_fields_set}
    if settings.source in SOURCE_RECIPES and adapter.max_positions and not settings.max_length:
        values["max_length"] = min(adapter.max_positions - 2, 256)
    return settings.replaced(**values)
