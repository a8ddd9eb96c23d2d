"""Prepares a corpus of real text for pretraining, as a vocabulary and memory-mapped word ids.

The sentences pass through a file on disk. Memory use therefore grows only with the number of
distinct words, and by a few numbers for each sentence.
"""

from array import array
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, replace
from itertools import compress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tilt_hf.data.files.splitting import bag_hashes
from tilt_hf.data.files.text import Passage, TextReader
from tilt_hf.data.overlap import MAX_SEEN_SHARE, Fingerprints, HeldOutText, passage_fingerprints
from tilt_hf.data.store import Purpose, Store, cached_build
from tilt_hf.data.text.segmenting import Segmenter
from tilt_hf.data.text.sentences import CorpusStats, SentenceOptions
from tilt_hf.data.tokenizers import batches_of_texts, most_frequent_words, word_counts, word_ids
from tilt_hf.errors import require
from tilt_hf.storage import Json, file_digest, value_digest
from tilt_hf.tokens import FIRST_WORD_ID, UNK_ID, Ragged

_SENTENCES = "sentences.txt"
# This many sentences are reordered at once.
_REORDERED = 10_000


@dataclass(frozen=True)
class Corpus:
    """A corpus of real text that has been converted to word ids for pretraining.

    Attributes:
        file_digests: The digests of the bytes of the training files.
        text_digests: The digests of the text in the training files.
        fingerprints: Hashes of the training text, for detecting overlap with other text.
        seen_rate: The share of the validation text that also occurs in the training text.
    """

    words: list[str]
    train: Ragged
    validation: Ragged
    sha256: str
    statistics: Json
    file_digests: list[str]
    text_digests: list[str]
    fingerprints: Fingerprints
    seen_rate: float | None

    @classmethod
    def open(cls, folder: Path, values: Json) -> "Corpus":
        """Open a corpus from a cache folder that `encode_corpus` has filled."""
        train = _open_ids(folder / "train")
        validation = _open_ids(folder / "validation")
        return cls(train=train, validation=validation, **values)


def load_corpus(
    text: TextReader, options: SentenceOptions, vocab_size: int, validation_sentences: int
) -> Corpus:
    """Tokenize as much of a corpus as `options` asks for, or open the result from the cache."""
    store = Store(text, Purpose.PRETRAINING, streamed=0)
    sizes = store.text_sizes()
    store.describe({"train": "", **sizes} | ({"train": "streamed"} if text.source.hub else {}))
    # A Hub dataset is streamed, and must not be opened here in case its result is cached.
    is_local = not text.source.hub
    tokenization = options.tokenization_of(store.stream()) if is_local else options.tokenization
    options = replace(options, tokenization=tokenization)
    versions = Segmenter(tokenization, options.language).versions()
    key = [store.key, versions, asdict(options), vocab_size, validation_sentences]

    def build(folder: Path) -> Json:
        return _build(text, store, options, vocab_size, validation_sentences, folder)

    return Corpus.open(*cached_build("corpora", key, build))


def _build(
    text: TextReader,
    store: Store[Passage],
    options: SentenceOptions,
    vocab_size: int,
    validation_sentences: int,
    folder: Path,
) -> Json:
    name = store.source.name
    order = None
    if options.is_sample and "train" in store.running:
        # To sample the whole text evenly, read its passages in the order of their hashes. Their
        # original order is restored afterwards.
        rows = store.rows["train"].sorted_by("key")
        stats, fingerprints, counts = write_sentences(name, rows, options, folder)
        order = np.argsort(np.repeat(rows.numbers[: len(counts)], counts), kind="stable")
    else:
        stats, fingerprints, _ = write_sentences(name, store.stream(), options, folder)
    advice = (
        "Check --tokenization, change --min_length or --max_length, or pass --split_long to "
        "divide long sentences."
    )
    length_range = f"of {options.min_length} to {options.max_length} words"
    require(
        stats.kept >= 2,
        f"The corpus {name} has too few sentences {length_range} to train on: {stats}. {advice}",
    )
    require(
        stats.kept_words >= stats.dropped_words or not options.has_usual_lengths,
        f"Most of the text of {name} would be dropped, because it is not in sentences "
        f"{length_range}: {stats}. {advice}",
    )

    held_out = replace(options, tokenization=stats.tokenization, limit=validation_sentences)
    passages, validation = _validation(store, held_out)
    seen_rate = HeldOutText.of(passages).share_in(fingerprints)
    require(
        seen_rate <= MAX_SEEN_SHARE,
        f"{seen_rate:.0%} of the validation text of {name} also occurs in its training text. "
        "Remove the duplicates, or give only the training file, from which tilt_hf will hold out "
        "validation data.",
    )
    files = store.source.files and store.source.for_training(needs_test=False).parts["train"]
    file_digests, text_digests = text.file_digests(files or [])
    values = {"file_digests": file_digests, "text_digests": text_digests, "seen_rate": seen_rate}
    return values | encode_corpus(name, folder, validation, vocab_size, stats, fingerprints, order)


def write_sentences(
    name: str, passages: Iterable[Passage], options: SentenceOptions, folder: Path
) -> tuple[CorpusStats, Fingerprints, NDArray[np.int64]]:
    """Split lines, paragraphs or documents (passages) into sentences, and write those to `folder`.

    Returns:
        The counts of kept and dropped sentences, the hashes of the passages that were read,
        and the number of sentences that each passage gave.
    """
    stats = CorpusStats()
    hashes = array("Q")
    counts = array("q")
    with (folder / _SENTENCES).open("w", encoding="utf-8", newline="\n") as file:
        for passage, sentences in options.by_passage(name, passages, stats):
            hashes.extend(passage_fingerprints(passage))
            counts.append(len(sentences))
            file.write("\n".join([*sentences, ""]))
    return stats, np.unique(np.frombuffer(hashes, np.uint64)), np.frombuffer(counts, np.int64)


def read_sentences(folder: Path) -> Iterator[str]:
    """Yield the sentences that `write_sentences` wrote."""
    with (folder / _SENTENCES).open(encoding="utf-8", newline="\n") as file:
        yield from (line[:-1] for line in file)


def _validation(store: Store[Passage], options: SentenceOptions) -> tuple[list[Passage], list[str]]:
    """Return the first lines or documents of the validation split, and their sentences.

    They are ordered by hash, so that the same ones are chosen even if the corpus's rows, or the
    words within each row, have been sorted.
    """
    rows = store.rows["validation"]
    stats = CorpusStats()
    rows = rows[np.lexsort([rows.field("key"), bag_hashes(row.text for row in rows)])]
    passages, sentences = zip(*options.by_passage(store.source.name, rows, stats), strict=True)
    require(
        stats.kept,
        f"The validation text of {store.source.name} has no sentence of {options.min_length} to "
        f"{options.max_length} words: {stats}. Check --min_length and --max_length.",
    )
    return list(passages), [
        sentence for passage_sentences in sentences for sentence in passage_sentences
    ]


def encode_corpus(
    name: str,
    folder: Path,
    validation: Iterable[str],
    vocab_size: int,
    stats: CorpusStats,
    fingerprints: Fingerprints,
    order: NDArray[np.int64] | None = None,
    is_training: NDArray[np.bool_] | None = None,
) -> Json:
    """Convert the sentences in `folder` to files of word ids, and return the fields of `Corpus`.

    Args:
        name: The corpus's name.
        folder: The folder in which `write_sentences` wrote the training sentences.
        validation: The validation sentences.
        vocab_size: How many of the commonest words to keep. Any other word becomes the unknown
            token, even if it is spelled like a special token.
        stats: The counts of kept and dropped sentences.
        fingerprints: Hashes of the training text, for detecting overlap with other text.
        order: The order in which to store the sentences. By default their order is unchanged.
        is_training: A mask of the sentences to keep. By default all are kept.
    """

    def training() -> Iterator[str]:
        sentences = read_sentences(folder)
        return sentences if is_training is None else compress(sentences, is_training)

    words = most_frequent_words(word_counts(training()), vocab_size)
    require(words, f"{name} has no words to train on.")
    vocabulary = {word: index for index, word in enumerate(words, FIRST_WORD_ID)}
    _write_ids(
        (word_ids(vocabulary, batch) for batch in batches_of_texts(validation)),
        folder / "validation",
    )
    parts = (word_ids(vocabulary, batch) for batch in batches_of_texts(training()))
    if order is not None:
        _write_ids(parts, folder / "unordered")
        unordered = _open_ids(folder / "unordered")
        starts = range(0, len(order), _REORDERED)
        parts = (unordered.take(order[start : start + _REORDERED]) for start in starts)
    counts = _write_ids(parts, folder / "train")
    for path in [folder / _SENTENCES, *folder.glob("unordered.*")]:
        path.unlink()
    sha256 = value_digest([words, [file_digest(path) for path in sorted(folder.iterdir())]])
    return {
        "words": words,
        "sha256": sha256,
        "statistics": asdict(stats) | counts,
        "fingerprints": fingerprints,
    }


def _write_ids(parts: Iterable[Ragged], stem: Path) -> Json:
    total = unknown = count = 0
    with (
        stem.with_suffix(".ids").open("wb") as ids,
        stem.with_suffix(".offsets").open("wb") as offsets,
    ):
        offsets.write(bytes(8))
        for rows in parts:
            ids.write(rows.values.astype("<i4").tobytes())
            offsets.write((rows.offsets[1:] + total).astype("<i8").tobytes())
            total = total + len(rows.values)
            count = count + len(rows)
            unknown += int((rows.values == UNK_ID).sum())
    return {"training_sentences": count, "training_words": total, "unknown_rate": unknown / total}


def _open_ids(stem: Path) -> Ragged:
    ids = np.memmap(stem.with_suffix(".ids"), "<i4", "r")
    return Ragged(np.asarray(ids), np.asarray(np.memmap(stem.with_suffix(".offsets"), "<i8", "r")))
