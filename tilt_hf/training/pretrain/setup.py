"""What a pretraining run trains: one of our encoders, or another architecture."""

import math
from dataclasses import dataclass, field
from pathlib import Path

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from tilt_hf.config.presets import LESSONS, SOURCE_RECIPES, Values, width_factor
from tilt_hf.config.pretrain import PretrainConfig
from tilt_hf.config.run import ELMO
from tilt_hf.data.pretraining.objectives import PretrainingData, SubwordData, trained_tokenizer
from tilt_hf.data.pretraining.source import Source
from tilt_hf.data.pretraining.sources import open_source
from tilt_hf.data.tokenizers import vocabulary_of, word_tokenizer
from tilt_hf.errors import require
from tilt_hf.families import Family, family_of
from tilt_hf.families.training_format import TrainingFormat
from tilt_hf.models import TiltConfig
from tilt_hf.notes import note
from tilt_hf.storage import Json, value_digest
from tilt_hf.training.bodies.loading import Checkpoint, load_model, quiet_transformers
from tilt_hf.training.bodies.positions import fix_positions, position_table
from tilt_hf.training.bodies.weights import body_digest


@dataclass(frozen=True)
class Setup:
    settings: PretrainConfig  # with the objective settled
    family: Family
    tokenizer: PreTrainedTokenizerBase
    data: PretrainingData
    architecture: Json | None = None  # the name and digest of another architecture
    start: Path | None = None  # the checkpoint that `keep_weights` goes on from
    digest: str | None = None  # of the architecture's config and tokenizer
    own_dropout: Values = field(default_factory=dict)  # the architecture's rates

    @property
    def training_format(self) -> TrainingFormat:
        source = self.data.source
        if self.settings.pack_length or source.validation.labels is not None:
            return TrainingFormat(context=source.longest + 1)
        rules = source.identity.get("tokenization")
        return TrainingFormat(None, True, rules, source.language_code if rules == "moses" else None)

    def build(self) -> PreTrainedModel:
        model = self.family.build_lm()
        if self.start is None:
            self.family.rescale(model, self.settings.initializer_range, self.settings.embedding_std)
            if self.settings.sinusoidal_positions:
                fix_positions(model)
            return model
        if self.settings.objective == "bilm":  # its output words are the source's
            model.base_model.load_state_dict(load_model(self.start, bare=True).state_dict())
            return model
        with quiet_transformers():
            model, report = type(model).from_pretrained(
                self.start, config=model.config, dtype=model.dtype, output_loading_info=True
            )
        if report["missing_keys"]:
            note("The checkpoint has no output layer, so a new one trains.")
        return model


def lesson_settings(family: Family) -> Values:
    """What `copying` needs for this architecture, beyond its recipe."""
    recipe, factor = SOURCE_RECIPES[LESSONS], width_factor(family.config.hidden_size)
    scales = ("learning_rate", "initializer_range", "embedding_std")
    own: Values = {name: round(recipe[name] * factor, 6) for name in scales}
    with torch.device("meta"), torch.random.fork_rng(devices=[]):
        has_table = position_table(family.build_lm()) is not None
    if has_table:  # under AdamW such a model is far slower to learn them
        own |= {"sinusoidal_positions": True, "optimizer": "muon"}
        own["learning_rate"] = round(4e-3 * factor, 6)
    return own


def data_for(
    settings: PretrainConfig, source: Source, family: Family, tokenizer: PreTrainedTokenizerBase
) -> PretrainingData:
    positions = family.max_positions
    if family.has_own_tokenizer and not settings.word_tokenizer:
        longest = positions and min(positions, tokenizer.model_max_length)
        return SubwordData(source, settings, tokenizer, longest)
    require(
        source.longest + 2 <= (positions or math.inf),
        f"A sentence may have {source.longest + 2:,} tokens with its start and end, but this model "
        f"has {positions or 0:,} positions. Lower max_length or pack_length.",
    )
    return PretrainingData(source, settings)


def prepare(settings: PretrainConfig) -> Setup:
    if settings.architecture is not None:
        return _other_architecture(settings, settings.architecture)
    masked, data = settings.objective == "mlm", PretrainingData(open_source(settings), settings)
    config = TiltConfig(**settings.shape(), dropout=settings.dropout, bidirectional=masked)
    config.vocab_size, family = data.vocab_size, family_of(config)
    return Setup(settings, family, word_tokenizer(data.source.words, add_eos=masked), data)


def _other_architecture(settings: PretrainConfig, name: str) -> Setup:
    keeps = settings.keep_weights
    require(name != ELMO or not keeps, "keep_weights needs a checkpoint as the architecture.")
    checkpoint = (
        Checkpoint.elmo()
        if name == ELMO
        else Checkpoint.open(name, None, settings.hub_token, keeps)
    )
    family, start = family_of(checkpoint.config), checkpoint.folder if keeps else None
    require(family.has_own_tokenizer, "For one of our encoders, use encoder, not architecture.")
    objective, is_retokenized = family.objective, settings.new_tokenizer or settings.word_tokenizer
    require(
        settings.objective in (None, objective),
        f"A {family.config.model_type} model is pretrained with the objective {objective}, so "
        f"{settings.objective} does not fit it.",
    )
    require(
        not (objective == "bilm" and is_retokenized),
        "ELMo reads bytes, so it has no tokenizer to train.",
    )
    settings = settings.replaced(objective=objective)
    tokenizer: PreTrainedTokenizerBase = None if settings.word_tokenizer else checkpoint.tokenizer()
    weights = start and body_digest(load_model(start, bare=True))
    family = family_of(family_of(family.reshape(settings.shape())).with_overrides(settings.dropout))

    if settings.source in SOURCE_RECIPES and not keeps:
        own = lesson_settings(family)
        settings = settings.replaced(**{n: own[n] for n in own.keys() - settings.model_fields_set})
    if settings.source in SOURCE_RECIPES and family.max_positions and not settings.max_length:
        settings = settings.replaced(max_length=min(family.max_positions - 2, 256))
    source = open_source(settings)
    if settings.new_tokenizer:
        run = Path(settings.output_dir).expanduser()
        tokenizer = trained_tokenizer(tokenizer, source, settings.vocab_size, run)
    elif settings.word_tokenizer:
        tokenizer = word_tokenizer(source.words, add_eos=objective == "mlm")
    elif source.identity["kind"] == "language" and objective == "clm":
        source.notes.append(
            "This tokenizer cuts the language's words into pieces. For a warm start, "
            "word_tokenizer is much faster."
        )
    if is_retokenized:
        family.config.update(family.with_ids_in_range(vocabulary_of(tokenizer)))
    tokenizer = family.tokenizer_to_save(tokenizer)
    rows = family.config.vocab_size
    require(
        len(tokenizer) <= rows or objective == "bilm",  # ELMo's rows are the words that it predicts
        f"The tokenizer of {name} has {len(tokenizer):,} tokens, but its config has only "
        f"{rows:,}. Use new_tokenizer or word_tokenizer.",
    )
    data = data_for(settings, source, family, tokenizer)
    if objective == "bilm":
        family.config.vocab_size = data.vocab_size
    digest = checkpoint.digest(not settings.word_tokenizer)
    rates = family_of(checkpoint.config).dropout_to_save()
    identity = {"name": checkpoint.name, "sha256": value_digest([tokenizer.get_vocab(), weights])}
    return Setup(settings, family, tokenizer, data, identity, start, digest, rates)
