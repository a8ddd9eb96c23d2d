"""Splits a corpus of real text into tokenized sentences, filters them by length and counts them."""

import math
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field
from itertools import chain, islice
from typing import Unpack

from tqdm import tqdm

from tilt_hf.config.fields import with_config_signature
from tilt_hf.config.keywords import CorpusKeywords
from tilt_hf.config.pretrain import USUAL_LENGTHS, CorpusOptions
from tilt_hf.data.files.layout import UNSPLIT
from tilt_hf.data.files.resolve import Data, ReadOptions
from tilt_hf.data.files.text import Passage, TextReader
from tilt_hf.data.store import cached_build
from tilt_hf.data.text.segmenting import Segmenter, guess_tokenization
from tilt_hf.errors import require
from tilt_hf.reading import digest_texts

# The tokenization is guessed from the first characters of the first passages.
_SAMPLE_PASSAGES = 500
_SAMPLE_CHARACTERS = 2000
# Text is tokenized in chunks that grow from the first number of characters to the second.
_FIRST_CHUNK = 50_000
_LARGEST_CHUNK = 2_000_000
_STREAMED_FOR_LENGTHS = 100_000
_MESSAGE_LENGTHS = USUAL_LENGTHS | {"min_length": 1}


def segment_passages(
    passages: Iterable[Passage], segmenter: Segmenter
) -> Iterator[tuple[Passage, list[str]]]:
    """Yield each line, paragraph or document with its sentences, tokenizing them lazily.

    A sentence continues across a line break only in hard-wrapped text. Moses and MeCab are slow, so
    their output is cached in chunks, which a longer run or a resumed run reuses.
    """
    if segmenter.tokenization == "given":
        for passage in passages:
            yield passage, [" ".join(line.split()) for line in passage.lines()]
        return
    rules = [asdict(segmenter), segmenter.versions()]
    for chunk in _chunks(passages):
        by_passage = [passage.lines() for passage in chunk]
        by_line = iter(_cached_sentences(list(chain(*by_passage)), segmenter, rules))
        for passage, lines in zip(chunk, by_passage, strict=True):
            yield passage, list(chain.from_iterable(islice(by_line, len(lines))))


def _cached_sentences(lines: list[str], segmenter: Segmenter, rules: object) -> list[list[str]]:
    key = [rules, digest_texts(lines)]
    _, values = cached_build("sentences", key, lambda _: {"lines": segmenter.on_all_cores(lines)})
    return values["lines"]


def _chunks(passages: Iterable[Passage]) -> Iterator[list[Passage]]:
    chunk = []
    size = 0
    target_size = _FIRST_CHUNK
    for passage in passages:
        chunk.append(passage)
        if (size := size + len(passage.text)) >= target_size:
            yield chunk
            chunk = []
            size = 0
            target_size = min(target_size * 3 // 2, _LARGEST_CHUNK)
    if chunk:
        yield chunk


@dataclass
class CorpusStats:
    """How many of a corpus's sentences were kept, were too short or too long, or were cut up."""

    kept: int = 0
    too_short: int = 0
    too_long: int = 0
    split: int = 0
    kept_words: int = 0
    dropped_words: int = 0
    tokenization: str = ""
    versions: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        divided = f", after {self.split:,} long ones were split" if self.split else ""
        return (
            f"{self.kept:,} sentences were kept, {self.too_short:,} were too short and "
            f"{self.too_long:,} were too long{divided} (tokenization: {self.tokenization})"
        )


@dataclass(frozen=True)
class SentenceOptions:
    """The settings that determine which sentences are taken from a text.

    Attributes:
        limit: How many sentences to keep, or None for all.
        has_usual_lengths: Whether `min_length` and `max_length` have their default values.
        is_sample: Whether the sentences within the limit are sampled from the whole of a continuous
            text, instead of being taken from its start.
    """

    tokenization: str
    language: str
    min_length: int
    max_length: int
    split_long: bool
    limit: int | None
    has_usual_lengths: bool = True
    is_sample: bool = False

    @classmethod
    def of(cls, text: TextReader, settings: CorpusOptions, needed: int) -> "SentenceOptions":
        """Build the options for a text from the user's settings, filling in the defaults.

        A dataset that is streamed from the Hub is limited to `needed` sentences, unless the setting
        `num_sentences` gives another limit.
        """
        defaults = _MESSAGE_LENGTHS if text.has_messages else USUAL_LENGTHS
        low, high = (getattr(settings, name) or value for name, value in defaults.items())
        require(
            low <= high,
            f"min_length ({low}) is greater than max_length ({high}), so no sentence can be kept. "
            "Change one of them.",
        )
        return cls(
            text.tokenization if settings.tokenization == "auto" else settings.tokenization,
            settings.language or text.language,
            low,
            high,
            settings.split_long,
            settings.num_sentences or (needed if text.source.hub else None),
            (low, high) == (*defaults.values(),),
        )

    def sentences(self, text: TextReader, stats: CorpusStats) -> Iterator[str]:
        """Yield the sentences of the training split, or of the whole text if it has no splits."""
        parts = text.source.parts
        read = text.read(parts.get(UNSPLIT) or parts.get("train") or next(iter(parts.values())))
        by_passage = self.by_passage(text.source.name, (passage for _, passage in read), stats)
        return chain.from_iterable(sentences for _, sentences in by_passage)

    def tokenization_of(self, passages: Iterable[Passage]) -> str:
        """Return how to split the text into words. For `auto`, guess it from the first lines."""
        if self.tokenization != "auto":
            return self.tokenization
        first = islice(passages, _SAMPLE_PASSAGES)
        return guess_tokenization([passage.text[:_SAMPLE_CHARACTERS] for passage in first])

    def by_passage(
        self, name: str, passages: Iterable[Passage], stats: CorpusStats
    ) -> Iterator[tuple[Passage, list[str]]]:
        """Yield each line, paragraph or document with its sentences of an allowed length.

        It stops once `limit` sentences have been kept.
        """
        remaining = iter(passages)
        first = list(islice(remaining, _SAMPLE_PASSAGES if self.tokenization == "auto" else 1))
        require(first, f"{name} is empty: it holds no text.")
        segmenter = Segmenter(self.tokenization_of(first), self.language)
        stats.tokenization = segmenter.tokenization
        stats.versions = segmenter.versions()
        # With disable=None, tqdm shows its progress bar only on a terminal.
        bar_options = {"unit": " sentences", "delay": 2, "leave": False, "disable": None}
        with tqdm(None, f"Reading {name}", self.limit, **bar_options) as bar:
            for passage, sentences in segment_passages(chain(first, remaining), segmenter):
                remaining_count = self.limit and self.limit - stats.kept
                kept_sentences = list(islice(self._filtered(sentences, stats), remaining_count))
                bar.update(len(kept_sentences))
                yield passage, kept_sentences
                if stats.kept == self.limit:
                    return

    def _filtered(self, sentences: Iterable[str], stats: CorpusStats) -> Iterator[str]:
        for sentence in sentences:
            pieces = [sentence]
            if self.split_long and sentence.count(" ") >= self.max_length:
                pieces = _cut(sentence.split(" "), self.max_length)
                stats.split += 1
            for piece in pieces:
                length = piece.count(" ") + 1
                if self.min_length <= length <= self.max_length:
                    stats.kept += 1
                    stats.kept_words += length
                    yield piece
                else:
                    stats.too_short += length < self.min_length
                    stats.too_long += length > self.max_length
                    stats.dropped_words += length


def _cut(words: list[str], longest: int) -> list[str]:
    """Split a long sentence into parts of nearly equal length, of at most `longest` words."""
    count = math.ceil(len(words) / longest)
    ends = [len(words) * index // count for index in range(count + 1)]
    return [" ".join(words[ends[index] : ends[index + 1]]) for index in range(count)]


def length_counts(source: Data, settings: CorpusOptions) -> dict[int, int]:
    """Count the sentences of each length in a corpus."""
    text = TextReader.find(source, ReadOptions.of(settings))
    options = SentenceOptions.of(text, settings, _STREAMED_FOR_LENGTHS)
    stats = CorpusStats()
    counts = Counter(sentence.count(" ") + 1 for sentence in options.sentences(text, stats))
    require(
        counts,
        f"No sentence lengths can be measured on {text.source.name}, because none of its "
        f"sentences was kept: {stats}. Check --min_length and --max_length.",
    )
    return dict(sorted(counts.items()))


@with_config_signature(CorpusOptions)
def corpus_lengths(
    source: str | os.PathLike[str], **settings: Unpack[CorpusKeywords]
) -> dict[int, int]:
    """Count the sentences of each length in a corpus of real text.

    Pass the result as the setting `lengths` of an artificial language, to give it the same
    distribution of sentence lengths.

    Args:
        source: The name or the path of a corpus, as for `pretrain`. For a dataset on the Hub, only
            the first 100,000 sentences are read.
        **settings: The settings for reading the corpus, such as `language="es"` or
            `max_length=100`.

    Returns:
        A dict from each length in words to its number of sentences, sorted by length.

    Raises:
        TiltError: If the corpus cannot be read, or if it has no sentence between `min_length` and
            `max_length`.

    Examples:
        >>> from tilt_hf import corpus_lengths, load_artlang
        >>> lengths = corpus_lengths("my_text.txt", language="es")
        >>> rows = load_artlang("zipf", "train", num_sentences=100, lengths=lengths)
    """
    return length_counts(os.fspath(source), CorpusOptions(**CorpusOptions.checked(settings)))
