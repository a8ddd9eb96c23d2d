"""What an encoder is pretrained on."""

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

SAMPLED = "sampled_sentences"  # in the identity of a corpus that was not read whole
PREVIEWED_SENTENCES = 2000
_SPELLED_WORDS = 1_000_000  # kept for a model that reads words in pieces


class LanguageSource(PretrainingSource):
    """An artificial language, generated as it is needed, a few batches ahead."""

    _AHEAD = 2**18  # tokens, at most

    def __init__(self, language: Language, validation_sentences: int) -> None:
        self.language = language
        self.words = language.words
        self.longest = language.longest
        self.validation = language.sentences("validation", 0, validation_sentences)
        self.log_probabilities, self.comparison_group = (
            language.log_probability(self.validation),
            language_fingerprint(language),
        )
        if self.log_probabilities is None:
            span = Span(language.settings.seed, "validation", 0, validation_sentences)
            self.log_probabilities, self.is_exact = (
                language.log_probability_lower_bound(span),
                False,
            )
        self.identity = {"kind": "language", "name": language.address} | language.full_identity()
        self.statistics, self.notes, self.file_digests = {}, [], []
        self._start, self._ready = 0, self.validation.take(np.arange(0))

    def training(self, start: int, stop: int) -> Ragged:
        return self._sentences(start, stop).ids

    def labels(self, start: int, stop: int) -> Ragged | None:
        return self._sentences(start, stop).targets if self.language.has_labels else None

    def _sentences(self, start: int, stop: int) -> Sentences:
        if not self._start <= start <= stop <= self._start + len(self._ready):
            self._start, ahead = start, self._AHEAD // self.longest
            self._ready = self.language.sentences("train", start, stop + ahead)
        return self._ready.take(np.arange(start, stop) - self._start)


class CorpusSource(PretrainingSource):
    """A natural corpus, in a new random order each epoch.

    Args:
        text: Reads the corpus.
        settings: The run's settings.
        sample: How many of a local corpus's sentences to tokenize, or None for all of them.
        is_preview: Tokenize only the few sentences that a dry run shows.
        load: Builds the corpus, or opens it from the cache.
    """

    def __init__(
        self,
        text: TextReader,
        settings: PretrainConfig,
        sample: int | None = None,
        is_preview: bool = False,
        load: Callable[..., Corpus] = load_corpus,
    ) -> None:
        wanted = settings.max_steps * settings.batch_size
        reading = SentenceOptions.of(text, settings, wanted + settings.validation_sentences)
        if is_preview and (reading.limit or math.inf) > PREVIEWED_SENTENCES:
            reading = replace(reading, limit=PREVIEWED_SENTENCES, is_sample=not reading.limit)
        elif sample and not reading.limit:
            reading = replace(reading, limit=sample, is_sample=True)
        in_pieces = settings.tokenizer or (settings.architecture and not settings.word_tokenizer)
        words = _SPELLED_WORDS if in_pieces else settings.vocab_size
        with collecting_notes() as notes:
            corpus = load(text, reading, words, settings.validation_sentences)
        self.words, self.longest = corpus.words, reading.max_length
        self.validation = Sentences(corpus.validation, np.full(len(corpus.validation.values), -1))
        self._train, self._seed = corpus.train, settings.data_seed

        self.statistics = corpus.statistics
        stats = CorpusStats(
            **{field.name: corpus.statistics[field.name] for field in fields(CorpusStats)}
        )
        is_cut = stats.kept == reading.limit
        extent = f"The run makes {wanted / len(corpus.train):.2f} passes over it."
        if is_cut and is_preview and reading.limit == PREVIEWED_SENTENCES:
            extent = "A dry run reads no more than that, so the run itself will know more words."
        elif is_cut and reading.is_sample:
            extent += (
                " That is a fixed sample, as large as the run needs. --whole_corpus reads all."
            )
        unknown = f"{corpus.statistics['unknown_rate']:.1%} of its words are unknown"
        self.notes = [*notes, f"Of the training text: {stats}; {unknown}. {extent}"]
        self.file_digests, self.text_digests = corpus.file_digests, corpus.text_digests
        self.fingerprints, self.seen_rate = corpus.fingerprints, corpus.seen_rate
        self.language_code = reading.language
        self.identity = {"kind": "corpus", "name": text.source.name, "sha256": corpus.sha256}
        self.identity |= settings.corpus_choices() | {"tokenization": stats.tokenization}
        self.identity |= text.choices | (
            {SAMPLED: stats.kept} if is_cut and reading.is_sample else {}
        )
        self.comparison_group = corpus.sha256

    def training(self, start: int, stop: int) -> Ragged:
        return self._train.take(epoch_order(self._seed, len(self._train), start, stop))


def language_for(settings: PretrainConfig) -> Language | None:
    """The source as a language, or None for a corpus. A setting of the other kind is an error."""
    name, usual = settings.source, settings.defaults()
    shaping = {key: v for key, v in settings if key in LANGUAGE_SHAPING and v != usual[key]}
    if not is_language(name):
        if given := [*shaping, "lengths_from"] if settings.lengths_from else [*shaping]:
            if "source" not in settings.object_settings:
                TextReader.find(name, ReadOptions.of(settings))  # a misspelt language is likelier
            raise TiltError(f"{given[0]} shapes a language, but {name} is a corpus.")
        return None
    require(
        not ReadOptions.of(settings).named_files,
        f"{name} is generated, so it has no files. Leave out the source, or the files.",
    )
    require(
        settings.lengths_from
        or not settings.corpus_choices().keys() - {"min_length", "max_length", "encoding"},
        f"{name} is generated, so it has no use for the settings that read a corpus: "
        f"{', '.join(settings.corpus_choices())}.",
    )
    if settings.lengths_from:
        shaping["lengths"] = length_counts(settings.lengths_from, settings)
    language = get_language(
        name,
        vocab_size=settings.vocab_size,
        min_length=settings.min_length,
        max_length=settings.max_length,
        seed=settings.data_seed,
        encoding=settings.encoding,
        **shaping,
    )
    require_used(language, {key: shaping.get(key) for key in ("zipf_exponent", "open_probability")})
    return language


def with_held_out_words(settings: PretrainConfig, language: Language) -> list[str]:
    """Its words, and then those that a larger vocab_size would add."""
    if not settings.held_out_words:
        return language.words
    larger = language_for(
        settings.replaced(vocab_size=settings.vocab_size + settings.held_out_words)
    )
    words = list(dict.fromkeys([*language.words, *(larger.words if larger else ())]))
    require(
        len(words) > len(language.words) and "successors" not in language.uses,
        f"{language.address} has no words to hold out: a larger vocab_size does not just add some.",
    )
    return words


def language_fingerprint(language: Language) -> str:
    """The same under any seed and any switches."""
    identity = language.full_identity()
    kept = {name: v for name, v in identity.items() if not name.startswith(("seed", "switches"))}
    return value_digest([language.address, kept])


class PerturbedSource(PretrainingSource):
    def __init__(self, source: PretrainingSource, settings: PretrainConfig) -> None:
        require_no_labels(source.validation.labels is not None, settings.source)
        self.source, kind = source, str(settings.perturb)
        self.change = change = Perturbation(
            kind, settings.window, settings.data_seed, source.words, source.longest
        )
        self.words, self.longest = change.words, change.longest
        self.statistics, self.notes = source.statistics, source.notes
        self.file_digests, self.text_digests = source.file_digests, source.text_digests
        self.fingerprints, self.seen_rate = source.fingerprints, source.seen_rate
        self.language_code = source.language_code
        self.identity, self.comparison_group = (
            source.identity | change.identity,
            source.comparison_group + change.comparison_group,
        )

        ids = change(source.validation.ids, "validation", 0)
        self.validation = Sentences(ids, np.full(len(ids.values), -1))
        added = change.log_probability_change(source.validation.ids.lengths)
        if source.log_probabilities is not None and added is not None:
            self.log_probabilities, self.is_exact = (
                source.log_probabilities + added,
                source.is_exact,
            )

    def training(self, start: int, stop: int) -> Ragged:
        return self.change(self.source.training(start, stop), "train", start)
