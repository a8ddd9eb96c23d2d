"""The sentences of a natural corpus: split, tokenised, filtered by length, and counted."""

import math
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from itertools import chain, islice
from typing import Any

from tqdm import tqdm

from tilt_hf.data.corpus.origins import Origin, find_origin
from tilt_hf.errors import TiltError, import_extra, require
from tilt_hf.settings.pretraining import CorpusSettings

Words = list[str]

_KANA = re.compile("[\u3040-\u30ff]")
# A stop inside quotation marks or parentheses does not end the sentence.
_JAPANESE_SENTENCE = re.compile(
    r"(?:「[^「」]{,200}」|（[^（）]{,200}）|[^。！？])+[。！？]*|[。！？]+"
)
_ATTACHED_MARK = re.compile(r"([^\W\d_]{2}[,?!]|[^\W\d_]{5}\.)[\"')”»]?$")  # but not "corp."
_SPACED_MARK = re.compile(r"[,.?!]$")
_PACKAGES = {"moses": ("sacremoses", "sentence-splitter"), "mecab": ("fugashi", "unidic-lite")}
_SAMPLE_DOCUMENTS, _SAMPLE_CHARACTERS = 500, 2000
_STREAMED_FOR_LENGTHS = 100_000


def guess_tokenization(sample: Sequence[str]) -> str:
    """`mecab` for unspaced Japanese, `moses` where punctuation sticks to words, else `given`."""
    text = "\n".join(sample)
    if len(_KANA.findall(text)) > 0.1 * len(text) and text.count(" ") < 0.2 * len(text):
        return "mecab"
    words = text.split()
    attached = sum(bool(_ATTACHED_MARK.search(word)) for word in words)
    spaced = sum(bool(_SPACED_MARK.match(word)) for word in words)
    return "moses" if attached > max(spaced, 0.01 * len(words)) else "given"


@dataclass(frozen=True)
class Segmenter:
    """A line of a document never joins the next. Under `given`, each line is one sentence."""

    tokenization: str
    language: str = "en"  # whose Moses rules

    def __call__(self, document: str) -> list[Words]:
        split = _splitter(self.tokenization, self.language)
        return [words for line in document.split("\n") for words in split(line) if words]

    def versions(self) -> dict[str, str]:
        """Of the packages that decide the words. It also finds out early if one is missing."""
        _splitter(self.tokenization, self.language)
        return {package: version(package) for package in _PACKAGES.get(self.tokenization, ())}


def installed_versions() -> dict[str, str]:
    """Of those packages behind any tokenization that are installed."""
    found = {}
    for package in chain.from_iterable(_PACKAGES.values()):
        with suppress(PackageNotFoundError):
            found[package] = version(package)
    return found


@cache
def _splitter(tokenization: str, language: str) -> Callable[[str], Iterator[Words]]:
    if tokenization == "moses":
        return _moses(language)
    if tokenization == "mecab":
        return _mecab()
    return lambda line: iter([line.split()])


def _moses(language: str) -> Callable[[str], Iterator[Words]]:
    tokenizer = import_extra("sacremoses", "text", "Moses tokenization").MosesTokenizer(language)
    rules = import_extra("sentence_splitter", "text", "Moses tokenization")
    try:
        splitter = rules.SentenceSplitter(language)
    except rules.SentenceSplitterException as error:
        raise TiltError(
            f"Moses has no sentence rules for the language {language!r}. Give a code such as en, "
            "es, de or fr, or tokenise the text yourself and use --tokenization given."
        ) from error
    return lambda line: (tokenizer.tokenize(text, escape=False) for text in splitter.split(line))


def _mecab() -> Callable[[str], Iterator[Words]]:
    dictionary = import_extra("unidic_lite", "japanese", "MeCab tokenization").DICDIR
    # Name the dictionary, or fugashi would prefer any other that happens to be installed.
    tagger = import_extra("fugashi", "japanese", "MeCab tokenization").GenericTagger(
        f'-Owakati -d "{dictionary}" -r "{dictionary}/mecabrc"'
    )
    return lambda line: (tagger.parse(text).split() for text in _JAPANESE_SENTENCE.findall(line))


@dataclass
class Tally:
    """What became of every sentence that was read."""

    kept: int = 0
    too_short: int = 0
    too_long: int = 0
    split: int = 0
    tokenization: str = ""
    versions: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        cut = f", {self.split:,} long ones split" if self.split else ""
        return (
            f"{self.kept:,} sentences kept, {self.too_short:,} too short, {self.too_long:,} too "
            f"long{cut} (tokenization: {self.tokenization})"
        )


@dataclass(frozen=True)
class Reading:
    """All that decides which sentences an origin gives."""

    tokenization: str
    language: str
    min_length: int
    max_length: int
    split_long: bool
    limit: int | None

    @classmethod
    def of(cls, origin: Origin, settings: CorpusSettings, needed: int) -> "Reading":
        """`needed` is how many sentences to take from a stream, unless the settings say."""
        low, high = settings.min_length or 6, settings.max_length or 60
        require(low <= high, f"min_length {low} is above max_length {high}.")
        return cls(
            origin.tokenization if settings.tokenization == "auto" else settings.tokenization,
            settings.language or origin.language,
            low,
            high,
            settings.split_long,
            settings.num_sentences or (needed if origin.is_endless else None),
        )

    def sentences(self, origin: Origin, tally: Tally) -> Iterator[Words]:
        return chain.from_iterable(self.by_document(origin, tally))

    def by_document(self, origin: Origin, tally: Tally, done: int = 0) -> Iterator[list[Words]]:
        """The sentences of each document after the first `done`, which `tally` has counted."""
        documents = (document for document in origin.documents() if document.strip())
        sample = list(islice(documents, _SAMPLE_DOCUMENTS))
        require(sample, f"{origin.name} is empty: it holds no text.")
        tally.tokenization = self.tokenization
        if self.tokenization == "auto":
            tally.tokenization = guess_tokenization([text[:_SAMPLE_CHARACTERS] for text in sample])
        segmenter = Segmenter(tally.tokenization, self.language)
        tally.versions = segmenter.versions()
        shown = {"unit": " sentences", "delay": 2, "leave": False, "disable": None}  # on a terminal
        with tqdm(None, f"Reading {origin.name}", self.limit, initial=tally.kept, **shown) as bar:
            for document in islice(chain(sample, documents), done, None):
                room = self.limit and self.limit - tally.kept
                kept = list(islice(self._filtered(segmenter(document), tally), room))
                bar.update(len(kept))
                yield kept
                if tally.kept == self.limit:
                    return

    def _filtered(self, sentences: Iterable[Words], tally: Tally) -> Iterator[Words]:
        for words in sentences:
            pieces = 1
            if len(words) > self.max_length and self.split_long:
                pieces = math.ceil(len(words) / self.max_length)
                tally.split += 1
            for index in range(pieces):  # of nearly equal length, so that no stub is left over
                piece = words[len(words) * index // pieces : len(words) * (index + 1) // pieces]
                if len(piece) < self.min_length:
                    tally.too_short += 1
                elif len(piece) > self.max_length:
                    tally.too_long += 1
                else:
                    tally.kept += 1
                    yield piece


def length_counts(source: str, settings: CorpusSettings) -> dict[int, int]:
    origin = find_origin(source, settings)
    reading, tally = Reading.of(origin, settings, _STREAMED_FOR_LENGTHS), Tally()
    counts = Counter(map(len, reading.sentences(origin, tally)))
    require(counts, f"{origin.name} has no sentence to take lengths from: {tally}.")
    return dict(sorted(counts.items()))


def corpus_lengths(source: str | os.PathLike[str], **settings: Any) -> dict[int, int]:
    """How many sentences of each length a corpus has, for a language's `lengths`.

    `source` and `settings` are as for pretraining on that corpus, such as `language="es"` or
    `max_length=100`. Of a Hub dataset it reads the first 100,000 sentences.
    """
    return length_counts(os.fspath(source), CorpusSettings.of(**settings))
