"""Defines the main sources of pretraining data: an artificial language or a corpus of real text.

Either one may be perturbed, for example by shuffling the words of each sentence.
"""

import math
from collections.abc import Callable
from dataclasses import fields, replace

import numpy as np

from tilt_hf.config.pretrain import LANGUAGE_SHAPING, PretrainConfig
from tilt_hf.data.files.resolve import ReadOptions
from tilt_hf.data.files.text import TextReader
from tilt_hf.data.pretraining.source import PretrainingSource
from tilt_hf.data.text.corpus import Corpus, load_corpus
from tilt_hf.data.text.sentences import CorpusStats, SentenceOptions, length_counts
from tilt_hf.errors import TiltError, collecting_notes, require
from tilt_hf.seeding import epoch_order
from tilt_hf.storage import value_digest
from tilt_hf.synthetic.language import Language, Sentences, Span
from tilt_hf.synthetic.perturbations import Perturbation, require_no_labels
from tilt_hf.synthetic.registry import get_language, is_language, require_used
from tilt_hf.tokens import Ragged

# If only a sample of a corpus was read, its identity records the sample's size under this key.
SAMPLED = "sampled_sentences"
PREVIEWED_SENTENCES = 2000
# For a model with a subword tokenizer, the vocabulary of a corpus keeps this many words.
_SUBWORD_MODEL_WORDS = 1_000_000
# These settings for reading a corpus apply to a language too.
_SHARED_WITH_LANGUAGES = ("min_length", "max_length", "encoding")


class LanguageSource(PretrainingSource):
    """Pretraining data that is generated from an artificial language, a few batches in advance."""

    _TOKENS_AHEAD = 2**18

    def __init__(self, language: Language, validation_sentences: int) -> None:
        self.language = language
        self.words = language.words
        self.longest = language.longest
        self.validation = language.sentences("validation", 0, validation_sentences)
        self.log_probabilities = language.log_probability(self.validation)
        self.comparison_group = language_fingerprint(language)
        if self.log_probabilities is None:
            span = Span(language.settings.seed, "validation", 0, validation_sentences)
            self.log_probabilities = language.log_probability_lower_bound(span)
            self.is_exact = False
        self.identity = {"kind": "language", "name": language.address} | language.full_identity()
        self.statistics = {}
        self.notes = []
        self.file_digests = []
        self._start = 0
        self._ready = self.validation.take(np.arange(0))

    def training(self, start: int, stop: int) -> Ragged:
        return self._sentences(start, stop).ids

    def labels(self, start: int, stop: int) -> Ragged | None:
        return self._sentences(start, stop).targets if self.language.has_labels else None

    def _sentences(self, start: int, stop: int) -> Sentences:
        if not self._start <= start <= stop <= self._start + len(self._ready):
            self._start = start
            ahead = self._TOKENS_AHEAD // self.longest
            self._ready = self.language.sentences("train", start, stop + ahead)
        return self._ready.take(np.arange(start, stop) - self._start)


class CorpusSource(PretrainingSource):
    """A pretraining source that visits the sentences of real text in a new order each epoch.

    Args:
        text: The reader of the corpus.
        settings: The run's settings.
        sample: How many of a local corpus's sentences to tokenize, or None for all of them.
        is_preview: Whether to tokenize only the few sentences that a dry run shows.
        load: The function that builds the corpus or opens it from the cache.
    """

    def __init__(
        self,
        text: TextReader,
        settings: PretrainConfig,
        sample: int | None = None,
        is_preview: bool = False,
        load: Callable[..., Corpus] = load_corpus,
    ) -> None:
        needed_sentences = settings.max_steps * settings.batch_size
        options = SentenceOptions.of(
            text, settings, needed_sentences + settings.validation_sentences
        )
        if is_preview and (options.limit or math.inf) > PREVIEWED_SENTENCES:
            options = replace(options, limit=PREVIEWED_SENTENCES, is_sample=not options.limit)
        elif sample and not options.limit:
            options = replace(options, limit=sample, is_sample=True)
        uses_subwords = settings.tokenizer or (
            settings.architecture and not settings.word_tokenizer
        )
        words = _SUBWORD_MODEL_WORDS if uses_subwords else settings.vocab_size
        with collecting_notes() as notes:
            corpus = load(text, options, words, settings.validation_sentences)
        self.words = corpus.words
        self.longest = options.max_length
        self.validation = Sentences(corpus.validation, np.full(len(corpus.validation.values), -1))
        self._train = corpus.train
        self._seed = settings.data_seed

        self.statistics = corpus.statistics
        stats = CorpusStats(
            **{field.name: corpus.statistics[field.name] for field in fields(CorpusStats)}
        )
        reached_limit = stats.kept == options.limit
        extent = (
            f"The run makes {needed_sentences / len(corpus.train):.2f} passes over these sentences."
        )
        if reached_limit and is_preview and options.limit == PREVIEWED_SENTENCES:
            extent = "A dry run reads no more, so the real run will have a larger vocabulary."
        elif reached_limit and options.is_sample:
            extent += (
                " They are a fixed sample of the corpus, as large as the run needs. Pass "
                "--whole_corpus to read all of it."
            )
        unknown_rate = corpus.statistics["unknown_rate"]
        self.notes = [
            *notes,
            f"In the training text, {stats}. {unknown_rate:.1%} of the words are outside the "
            f"vocabulary. {extent}",
        ]
        self.file_digests = corpus.file_digests
        self.text_digests = corpus.text_digests
        self.fingerprints = corpus.fingerprints
        self.seen_rate = corpus.seen_rate
        self.language_code = options.language
        self.identity = {"kind": "corpus", "name": text.source.name, "sha256": corpus.sha256}
        self.identity |= settings.corpus_choices() | {"tokenization": stats.tokenization}
        self.identity |= text.choices | (
            {SAMPLED: stats.kept} if reached_limit and options.is_sample else {}
        )
        self.comparison_group = corpus.sha256

    def training(self, start: int, stop: int) -> Ragged:
        return self._train.take(epoch_order(self._seed, len(self._train), start, stop))


def language_for(settings: PretrainConfig) -> Language | None:
    """Build the artificial language that `settings.source` names, or return None for a corpus.

    Raises:
        TiltError: If a setting for languages is given with a corpus, or the other way round.
    """
    name = settings.source
    defaults = settings.defaults()
    language_settings = {
        key: v for key, v in settings if key in LANGUAGE_SHAPING and v != defaults[key]
    }
    if not is_language(name):
        if (
            given := [*language_settings, "lengths_from"]
            if settings.lengths_from
            else [*language_settings]
        ):
            if "source" not in settings.object_settings:
                # If no such corpus exists, report that first: the name is probably misspelt.
                TextReader.find(name, ReadOptions.of(settings))
            raise TiltError(
                f"The setting {given[0]} applies only to an artificial language, but the source "
                f"{name} is a corpus. Leave {given[0]} unset."
            )
        return None
    require(
        not ReadOptions.of(settings).named_files,
        f"The source {name} is a generated language, so it cannot be combined with data files. "
        "Give either the language or the files.",
    )
    unused = [key for key in settings.corpus_choices() if key not in _SHARED_WITH_LANGUAGES]
    require(
        settings.lengths_from or not unused,
        f"The source {name} is a generated language, so the settings for reading a corpus do not "
        f"apply to it. Remove {', '.join(unused)}.",
    )
    if settings.lengths_from:
        language_settings["lengths"] = length_counts(settings.lengths_from, settings)
    language = get_language(
        name,
        vocab_size=settings.vocab_size,
        min_length=settings.min_length,
        max_length=settings.max_length,
        seed=settings.data_seed,
        encoding=settings.encoding,
        **language_settings,
    )
    require_used(
        language, {key: language_settings.get(key) for key in ("zipf_exponent", "open_probability")}
    )
    return language


def with_held_out_words(settings: PretrainConfig, language: Language) -> list[str]:
    """Return an artificial language's vocabulary, plus extra words that training never uses.

    The extra words are those that the language would gain if `vocab_size` were larger by
    `held_out_words`.
    """
    if not settings.held_out_words:
        return language.words
    larger = language_for(
        settings.replaced(vocab_size=settings.vocab_size + settings.held_out_words)
    )
    words = list(dict.fromkeys([*language.words, *(larger.words if larger else ())]))
    require(
        len(words) > len(language.words) and "successors" not in language.uses,
        f"held_out_words cannot be used with the language {language.address}, because a larger "
        "vocab_size does not simply add words to it. Leave held_out_words unset.",
    )
    return words


def language_fingerprint(language: Language) -> str:
    """Return a digest of an artificial language's settings, except its seed and word order."""
    identity = language.full_identity()
    settings = {
        name: value for name, value in identity.items() if not name.startswith(("seed", "switches"))
    }
    return value_digest([language.address, settings])


class PerturbedSource(PretrainingSource):
    """Pretraining data that alters each sentence of other data, as by shuffling its words."""

    def __init__(self, source: PretrainingSource, settings: PretrainConfig) -> None:
        require_no_labels(source.validation.labels is not None, settings.source)
        self.source = source
        kind = str(settings.perturb)
        self.perturbation = perturbation = Perturbation(
            kind, settings.window, settings.data_seed, source.words, source.longest
        )
        self.words = perturbation.words
        self.longest = perturbation.longest
        self.statistics = source.statistics
        self.notes = source.notes
        self.file_digests = source.file_digests
        self.text_digests = source.text_digests
        self.fingerprints = source.fingerprints
        self.seen_rate = source.seen_rate
        self.language_code = source.language_code
        self.identity = source.identity | perturbation.identity
        self.comparison_group = source.comparison_group + perturbation.comparison_group

        ids = perturbation(source.validation.ids, "validation", 0)
        self.validation = Sentences(ids, np.full(len(ids.values), -1))
        added = perturbation.log_probability_change(source.validation.ids.lengths)
        if source.log_probabilities is not None and added is not None:
            self.log_probabilities = source.log_probabilities + added
            self.is_exact = source.is_exact

    def training(self, start: int, stop: int) -> Ragged:
        return self.perturbation(self.source.training(start, stop), "train", start)
