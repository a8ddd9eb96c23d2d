"""A natural corpus for pretraining, as a vocabulary and memory-mapped word ids.

Its sentences pass through a file on disk, so memory grows only with the number of different words
and by a few numbers for each sentence.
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
_REORDERED = 10_000  # sentences at once


@dataclass(frozen=True)
class Corpus:
    """What a run pretrains on.

    Attributes:
        file_digests: The digests of the bytes of the files that it trains on.
        text_digests: Those of their text.
        fingerprints: Those of the training text.
        seen_rate: The share of the validation text that is in the training text too.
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
        """Open a folder of the cache that `encode_corpus` has filled."""
        train, validation = _open_ids(folder / "train"), _open_ids(folder / "validation")
        return cls(train=train, validation=validation, **values)


def load_corpus(
    text: TextReader, reading: SentenceOptions, vocab_size: int, validation_sentences: int
) -> Corpus:
    """Tokenize as much of a corpus as `reading` asks for, or open that from the cache."""
    store = Store(text, Purpose.PRETRAINING, streamed=0)
    sizes = store.text_sizes()
    store.describe({"train": "", **sizes} | ({"train": "streamed"} if text.source.hub else {}))
    is_local = not text.source.hub  # a stream is opened only if there is no cache of it
    tokenization = reading.tokenization_of(store.stream()) if is_local else reading.tokenization
    reading = replace(reading, tokenization=tokenization)
    versions = Segmenter(tokenization, reading.language).versions()
    key = [store.key, versions, asdict(reading), vocab_size, validation_sentences]

    def build(folder: Path) -> Json:
        return _build(text, store, reading, vocab_size, validation_sentences, folder)

    return Corpus.open(*cached_build("corpora", key, build))


def _build(
    text: TextReader,
    store: Store[Passage],
    reading: SentenceOptions,
    vocab_size: int,
    validation_sentences: int,
    folder: Path,
) -> Json:
    name, order = store.source.name, None
    if reading.is_sample and "train" in store.running:
        # Its passages are read in the order of their hashes, and then put back in their own.
        rows = store.rows["train"].sorted_by("key")
        stats, seen, counts = write_sentences(name, rows, reading, folder)
        order = np.argsort(np.repeat(rows.numbers[: len(counts)], counts), kind="stable")
    else:
        stats, seen, _ = write_sentences(name, store.stream(), reading, folder)
    cure = "Check --tokenization, --min_length and --max_length, or --split_long."
    wanted = f"of {reading.min_length} to {reading.max_length} words"
    require(stats.kept >= 2, f"{name} has too few sentences {wanted}: {stats}. {cure}")
    require(
        stats.kept_words >= stats.dropped_words or not reading.has_usual_lengths,
        f"Most of the text of {name} is not in sentences {wanted}: {stats}. {cure}",
    )

    held_out = replace(reading, tokenization=stats.tokenization, limit=validation_sentences)
    passages, validation = _validation(store, held_out)
    seen_rate = HeldOutText.of(passages).share_in(seen)
    require(
        seen_rate <= MAX_SEEN_SHARE,
        f"{seen_rate:.0%} of the validation text of {name} is training text too. Remove the "
        "copies, or give the training file alone, which is split for you.",
    )
    files = store.source.files and store.source.for_training(needs_test=False).parts["train"]
    file_digests, text_digests = text.file_digests(files or [])
    values = {"file_digests": file_digests, "text_digests": text_digests, "seen_rate": seen_rate}
    return values | encode_corpus(name, folder, validation, vocab_size, stats, seen, order)


def write_sentences(
    name: str, passages: Iterable[Passage], reading: SentenceOptions, folder: Path
) -> tuple[CorpusStats, Fingerprints, NDArray[np.int64]]:
    """Write the training sentences into `folder`, where `read_sentences` finds them.

    Returns:
        What became of them, the fingerprints of the passages read, and how many each of those gave.
    """
    stats, hashes, counts = CorpusStats(), array("Q"), array("q")
    with (folder / _SENTENCES).open("w", encoding="utf-8", newline="\n") as file:
        for passage, sentences in reading.by_passage(name, passages, stats):
            hashes.extend(passage_fingerprints(passage))
            counts.append(len(sentences))
            file.write("\n".join([*sentences, ""]))
    return stats, np.unique(np.frombuffer(hashes, np.uint64)), np.frombuffer(counts, np.int64)


def read_sentences(folder: Path) -> Iterator[str]:
    """Yield the sentences that `write_sentences` wrote."""
    with (folder / _SENTENCES).open(encoding="utf-8", newline="\n") as file:
        yield from (line[:-1] for line in file)


def _validation(store: Store[Passage], reading: SentenceOptions) -> tuple[list[Passage], list[str]]:
    """Return the first validation passages and their sentences.

    They come in an order that sorting the rows, or the words of each, does not change.
    """
    rows, stats = store.rows["validation"], CorpusStats()
    rows = rows[np.lexsort([rows.field("key"), bag_hashes(row.text for row in rows)])]
    passages, sentences = zip(*reading.by_passage(store.source.name, rows, stats), strict=True)
    require(
        stats.kept,
        f"The validation text of {store.source.name} has no sentence of {reading.min_length} to "
        f"{reading.max_length} words: {stats}. Check --min_length and --max_length.",
    )
    return list(passages), [sentence for kept in sentences for sentence in kept]


def encode_corpus(
    name: str,
    folder: Path,
    validation: Iterable[str],
    vocab_size: int,
    stats: CorpusStats,
    seen: Fingerprints,
    order: NDArray[np.int64] | None = None,
    is_training: NDArray[np.bool_] | None = None,
) -> Json:
    """Replace the folder's sentences by their ids, and return the values that `Corpus` needs.

    Args:
        name: The corpus's name.
        folder: Where `write_sentences` wrote the training sentences.
        validation: The validation sentences.
        vocab_size: How many of the commonest words to keep. Any other is unknown, even one that is
            spelled like a special token.
        stats: What became of the sentences.
        seen: Their fingerprints.
        order: The order to put them in, if not the one that they were written in.
        is_training: Which of them to keep, if not all.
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
        unordered, starts = _open_ids(folder / "unordered"), range(0, len(order), _REORDERED)
        parts = (unordered.take(order[start : start + _REORDERED]) for start in starts)
    counts = _write_ids(parts, folder / "train")
    for path in [folder / _SENTENCES, *folder.glob("unordered.*")]:
        path.unlink()
    sha256 = value_digest([words, [file_digest(path) for path in sorted(folder.iterdir())]])
    return {
        "words": words,
        "sha256": sha256,
        "statistics": asdict(stats) | counts,
        "fingerprints": seen,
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
            total, count = total + len(rows.values), count + len(rows)
            unknown += int((rows.values == UNK_ID).sum())
    return {"training_sentences": count, "training_words": total, "unknown_rate": unknown / total}


def _open_ids(stem: Path) -> Ragged:
    ids = np.memmap(stem.with_suffix(".ids"), "<i4", "r")
    return Ragged(np.asarray(ids), np.asarray(np.memmap(stem.with_suffix(".offsets"), "<i8", "r")))
