"""What a pretraining run trains: one of our encoders, or another architecture."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tilt_hf.data.files.splits import label
from tilt_hf.data.pretraining.objectives import PretrainingData
from tilt_hf.data.pretraining.perturbing import PerturbedSource
from tilt_hf.data.pretraining.sources import Source, open_source
from tilt_hf.data.pretraining.subwords import SubwordData, trained_tokenizer
from tilt_hf.data.tokenizing.elmo import elmo_tokenizer
from tilt_hf.data.tokenizing.words import word_tokenizer
from tilt_hf.errors import require
from tilt_hf.hub.pull import locate
from tilt_hf.models import ElmoConfig, TiltConfig, TiltForCausalLM, TiltForMaskedLM
from tilt_hf.settings.pretraining import PretrainSettings
from tilt_hf.storage.files import value_digest
from tilt_hf.training.bodies import stock
from tilt_hf.training.bodies.identity import body_digest, build_config
from tilt_hf.training.bodies.loading import load_checkpoint, load_tokenizer, read_config
from tilt_hf.training.bodies.quiet import without_library_noise


@dataclass(frozen=True)
class Blueprint:
    settings: PretrainSettings  # with the objective settled
    config: Any
    tokenizer: Any
    data: PretrainingData
    architecture: dict[str, Any] | None = None  # what identifies another architecture's start
    start: Any = None  # the bare model that `keep_weights` goes on from
    start_folder: Path | None = None

    def untrained(self) -> Any:
        if not isinstance(self.config, TiltConfig):
            return stock.language_model(self.config)
        return (TiltForMaskedLM if self.config.bidirectional else TiltForCausalLM)(self.config)

    def build(self) -> Any:
        model = self.untrained()
        if self.start is None:
            return model
        if self.settings.objective == "bilm":  # its output words are the source's
            model.base_model.load_state_dict(self.start.state_dict())
            return model
        with without_library_noise():
            model, report = type(model).from_pretrained(
                self.start_folder, config=self.config, dtype=model.dtype, output_loading_info=True
            )
        if report["missing_keys"]:
            self.data.source.notes.append(
                "The checkpoint has no output layer, so a new one trains."
            )
        return model


def source_of(settings: PretrainSettings) -> Source:
    source = open_source(settings)
    return (
        PerturbedSource(source, settings.perturb, settings.data_seed)
        if settings.perturb
        else source
    )


def data_for(
    settings: PretrainSettings, source: Source, config: Any, tokenizer: Any
) -> PretrainingData:
    if isinstance(config, TiltConfig):
        return PretrainingData(source, settings)
    positions = getattr(config, "max_position_embeddings", None)
    if settings.word_tokenizer:
        require(
            source.longest + 2 <= (positions or math.inf),
            f"A sentence may have {source.longest + 2:,} tokens with its marks, but this model has "
            f"{positions or 0:,} positions. Lower max_length or pack_length.",
        )
        return PretrainingData(source, settings)
    return SubwordData(
        source, settings, tokenizer, positions and min(positions, tokenizer.model_max_length)
    )


def plan(settings: PretrainSettings) -> Blueprint:
    return (
        _own_encoder(settings)
        if settings.architecture is None
        else _other(settings, settings.architecture)
    )


def _own_encoder(settings: PretrainSettings) -> Blueprint:
    masked = settings.objective == "mlm"
    config = build_config(**settings.shape(), dropout=settings.dropout, bidirectional=masked)
    data = PretrainingData(source_of(settings), settings)
    config.vocab_size = data.vocab_size
    tokenizer = word_tokenizer(data.source.words, closed=masked)
    return Blueprint(settings, config, tokenizer, data)


def _other(settings: PretrainSettings, name: str) -> Blueprint:
    start = folder = None
    if name == "elmo":
        require(not settings.keep_weights, "keep_weights needs a checkpoint as the architecture.")
        config, tokenizer = ElmoConfig(), elmo_tokenizer()
    else:
        folder = locate(name, token=settings.hub_token, weights=bool(settings.keep_weights))
        name = label(folder) if Path(name).expanduser().is_dir() else name
        config = read_config(folder)
        tokenizer = None if settings.word_tokenizer else load_tokenizer(folder)
        require(
            not isinstance(config, TiltConfig),
            "For one of our encoders, use encoder, not architecture.",
        )
        start = load_checkpoint(folder, bare=True) if settings.keep_weights else None
    objective = stock.objective_of(config)
    require(
        settings.objective in (None, objective),
        f"A {config.model_type} model is pretrained with the objective {objective}, so "
        f"{settings.objective} does not fit it.",
    )
    require(
        not (objective == "bilm" and (settings.new_tokenizer or settings.word_tokenizer)),
        "ELMo reads bytes, so it has no tokenizer to train.",
    )
    settings = replace(settings, objective=objective)
    config = stock.configured(stock.reshaped(config, settings.shape()), settings.dropout)

    source = source_of(settings)
    if settings.new_tokenizer:
        tokenizer = trained_tokenizer(
            tokenizer, source, settings.vocab_size, Path(settings.output_dir).expanduser()
        )
    elif settings.word_tokenizer:
        tokenizer = word_tokenizer(source.words, closed=objective == "mlm")
    elif source.identity["kind"] == "language" and objective == "clm":
        source.notes.append(
            "This tokenizer cuts the language's words into pieces. For a warm start, "
            "word_tokenizer is much faster."
        )
    if settings.new_tokenizer or settings.word_tokenizer:
        ids = {
            key: getattr(tokenizer, key) for key in ("pad_token_id", "bos_token_id", "eos_token_id")
        }
        config.update({"vocab_size": len(tokenizer)} | ids)
    data = data_for(settings, source, config, tokenizer)
    if objective == "bilm":
        config.vocab_size = data.vocab_size

    digest = value_digest([tokenizer.get_vocab(), start and body_digest(start)])
    identity = {"name": name, "sha256": digest}
    return Blueprint(settings, config, tokenizer, data, identity, start, folder)
