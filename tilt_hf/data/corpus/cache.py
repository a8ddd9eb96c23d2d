"""A natural corpus as cached, memory-mapped ids.

It is built once, in three passes over a file on disk, so memory does not grow with its size.
"""

import json
import logging
import os
import shutil
import sqlite3
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import asdict, dataclass, replace
from itertools import chain, islice
from pathlib import Path

import numpy as np
from filelock import FileLock

from tilt_hf.data.corpus.sentences import (
    CorpusStats,
    SentenceOptions,
    installed_versions,
)
from tilt_hf.data.documents.reading import Text
from tilt_hf.data.documents.store import CODE, PRETRAINING, Documents
from tilt_hf.data.files.layout import UNSPLIT
from tilt_hf.data.files.prose import Passage
from tilt_hf.data.overlap import MOSTLY, Fingerprints, HeldOut, hashes_of
from tilt_hf.errors import TiltError, require
from tilt_hf.notes import collecting_notes
from tilt_hf.storage import (
    PARTIAL,
    Json,
    cache_folder,
    code_digests,
    file_digest,
    value_digest,
    verify_manifest,
    write_json,
    write_manifest,
)
from tilt_hf.tokens import FIRST_WORD_ID, SPECIAL_TOKENS, UNK_ID, Ragged

logger = logging.getLogger(__name__)

# An edit to these files, or another release of these packages, gets a new cache.
_CODE = CODE + code_digests(Path(__file__).parent, "*.py")
SENTENCES, HELD_OUT_SENTENCES, _PROGRESS = "sentences.txt", "held_out.txt", "progress.json"
_FINGERPRINTS = "fingerprints.npy"
_SAVED_BYTES = 2**23  # of sentences, between two records of progress
_BATCH = 10_000  # sentences
_COUNTED_WORDS = 200_000  # distinct words counted in memory before they spill to disk


@dataclass(frozen=True)
class Corpus:
    words: list[str]
    train: Ragged
    validation: Ragged
    sha256: str
    statistics: Json
    notes: list[str]  # from reading its files
    file_digests: list[str]  # of the files that it trains on
    text_digests: list[str]
    fingerprints: Fingerprints  # of the training text
    seen_rate: float | None  # the share of the validation text that is among it


def load_corpus(text: Text, reading: SentenceOptions, vocab_size: int, held_out: int) -> Corpus:
    dataset, versions = text.dataset, installed_versions()
    request = value_digest([_CODE, versions, text.request(), asdict(reading), vocab_size, held_out])
    home = cache_folder("corpora", request[:32])
    with FileLock(home / ".lock"):
        folder = _cached(home, dataset.name, dataset.version())
        if not verify_manifest(folder):
            staging = folder.with_suffix(PARTIAL)  # an interrupted build goes on from here
            for stale in {folder, *home.glob(f"*{PARTIAL}")} - {staging}:
                shutil.rmtree(stale, ignore_errors=True)
            staging.mkdir(exist_ok=True)
            try:
                _build(text, reading, vocab_size, held_out, staging)
            except Exception:
                if not dataset.hub:  # a stream that broke is worth going on with
                    shutil.rmtree(staging, ignore_errors=True)
                raise
            write_manifest(staging)
            staging.rename(folder)
        return open_corpus(folder)


def _cached(home: Path, name: str, version: str | None) -> Path:
    """The folder for the corpus's content now or, if that cannot be asked, the newest one."""
    if version is not None:
        return home / f"ids-{value_digest(version)[:16]}"
    whole = [
        folder for folder in home.glob("ids-*") if not folder.suffix and verify_manifest(folder)
    ]
    if not whole:
        raise TiltError(
            f"{name} is not a local path, and the Hub cannot be reached to stream it. Run "
            "this once with a network, or download its text and give that file as the source."
        )
    logger.warning("The Hub cannot be reached, so this is the cached copy of %s.", name)
    return max(whole, key=lambda folder: folder.stat().st_mtime)


def open_corpus(folder: Path) -> Corpus:
    def split(name: str) -> Ragged:
        ids = np.memmap(folder / f"{name}.ids", "<i4", "r")
        return Ragged(
            np.asarray(ids), np.asarray(np.memmap(folder / f"{name}.offsets", "<i8", "r"))
        )

    facts = json.loads((folder / "corpus.json").read_text(encoding="utf-8"))
    facts["fingerprints"] = np.load(folder / _FINGERPRINTS, "r")
    return Corpus(train=split("train"), validation=split("validation"), **facts)


def _build(
    text: Text, reading: SentenceOptions, vocab_size: int, held_out: int, folder: Path
) -> None:
    dataset, request = text.dataset, text.request()
    with collecting_notes() as notes:
        parts = dataset.parts.get(UNSPLIT) or dataset.for_training(needs_test=False).parts["train"]
        documents = Documents(text, PRETRAINING, streamed=0)
        stats, seen = write_sentences(dataset.name, documents.stream(), reading, folder)
        files, texts = text.file_digests(parts)
    require(text.request() == request, f"{dataset.name} changed while it was read. Try again.")
    cure = "Check --tokenization, --min_length and --max_length, or --split_long."
    wanted = f"of {reading.min_length} to {reading.max_length} words"
    require(stats.kept >= 2, f"{dataset.name} has too few sentences {wanted}: {stats}. {cure}")
    require(
        stats.kept_words >= stats.dropped_words or not reading.has_usual_lengths,
        f"Most of the text of {dataset.name} is not in sentences {wanted}: {stats}. {cure}",
    )
    known = replace(reading, tokenization=stats.tokenization, limit=held_out)
    seen_rate = _write_validation(documents, known, folder).share_in(seen)
    require(
        seen_rate <= MOSTLY,
        f"{seen_rate:.0%} of the validation text of {dataset.name} is training text too. Remove "
        "the copies, or give the training file alone, which is split for you.",
    )
    facts = {"notes": notes, "file_digests": files, "text_digests": texts, "seen_rate": seen_rate}
    encode_sentences(dataset.name, folder, vocab_size, held_out, stats, seen, facts)


def encode_sentences(
    name: str,
    folder: Path,
    vocab_size: int,
    held_out: int,
    stats: CorpusStats,
    seen: Fingerprints,
    facts: Json,
) -> None:
    """Replace the folder's two files of sentences by a vocabulary and their ids."""

    def sentences(file_name: str) -> Iterator[list[str]]:
        with (folder / file_name).open("rb") as file:
            yield from (line.decode().split() for line in file)

    words = _commonest(sentences(SENTENCES), vocab_size, folder / "counts.sqlite")
    require(words, f"{name} has no words to train on.")
    vocabulary = {word: index for index, word in enumerate(words, FIRST_WORD_ID)}
    train = _write_ids(sentences(SENTENCES), vocabulary, folder / "train")
    _write_ids(islice(sentences(HELD_OUT_SENTENCES), held_out), vocabulary, folder / "validation")
    for file_name in (_PROGRESS, SENTENCES, HELD_OUT_SENTENCES):
        (folder / file_name).unlink(missing_ok=True)

    digests = [file_digest(path) for path in sorted(folder.iterdir())]
    facts |= {"words": words, "sha256": value_digest([words, digests])}
    np.save(folder / _FINGERPRINTS, seen)
    write_json(folder / "corpus.json", facts | {"statistics": asdict(stats) | train})


def write_sentences(
    name: str, passages: Iterator[Passage], reading: SentenceOptions, folder: Path
) -> tuple[CorpusStats, Fingerprints]:
    """The slow part. It records how far it is, and does not tokenise those passages again."""
    for path in folder.iterdir():
        if path.name not in (SENTENCES, _PROGRESS):
            path.unlink()
    done, size, stats, hashes = 0, 0, CorpusStats(), array("Q")
    with suppress(FileNotFoundError):
        saved = json.loads((folder / _PROGRESS).read_bytes())
        if saved["bytes"] <= (folder / SENTENCES).stat().st_size:
            done, size, stats = saved["documents"], saved["bytes"], CorpusStats(**saved["stats"])
    with (folder / SENTENCES).open("ab") as file:
        file.truncate(size)
        file.seek(size)
        found = reading.by_passage(name, passages, stats, done)
        for count, (passage, sentences) in enumerate(found, 1):
            hashes.extend(hashes_of(passage))
            file.writelines(map(_line, sentences))
            if file.tell() - size > _SAVED_BYTES:
                file.flush()
                os.fsync(file.fileno())
                size = file.tell()
                progress = {"documents": count, "bytes": size, "stats": asdict(stats)}
                write_json(folder / _PROGRESS, progress)
    return stats, np.unique(np.frombuffer(hashes, np.uint64))


def _write_validation(documents: Documents, reading: SentenceOptions, folder: Path) -> HeldOut:
    name, stats = documents.text.dataset.name, CorpusStats()
    found = list(
        reading.by_passage(name, documents.shuffled("validation").read("validation"), stats)
    )
    require(
        stats.kept,
        f"The validation text of {name} has no sentence of {reading.min_length} to "
        f"{reading.max_length} words: {stats}. Check --min_length and --max_length.",
    )
    (folder / HELD_OUT_SENTENCES).write_bytes(
        b"".join(_line(one) for _, own in found for one in own)
    )
    return HeldOut(passage for passage, _ in found)


def _line(words: list[str]) -> bytes:
    return " ".join(words).encode() + b"\n"


def _batches(sentences: Iterable[list[str]]) -> Iterator[list[list[str]]]:
    sentences = iter(sentences)
    while batch := list(islice(sentences, _BATCH)):
        yield batch


def _commonest(sentences: Iterable[list[str]], limit: int, scratch: Path) -> list[str]:
    """Exact counts in bounded memory. Ties go in alphabetical order, as for a target corpus."""
    with closing(sqlite3.connect(scratch)) as database:
        database.execute("PRAGMA journal_mode = OFF")
        database.execute("CREATE TABLE counts (word TEXT PRIMARY KEY, n INTEGER) WITHOUT ROWID")
        add = "INSERT INTO counts VALUES (?, ?) ON CONFLICT DO UPDATE SET n = n + excluded.n"
        counts: Counter[str] = Counter()
        for batch in chain(_batches(sentences), [[]]):
            counts.update(chain.from_iterable(batch))
            if len(counts) > _COUNTED_WORDS or not batch:
                database.executemany(add, sorted(counts.items()))
                counts.clear()
        database.executemany("DELETE FROM counts WHERE word = ?", zip(SPECIAL_TOKENS))
        rows = database.execute("SELECT word FROM counts ORDER BY n DESC, word LIMIT ?", [limit])
        words = [word for (word,) in rows]
    scratch.unlink()
    return words


def _write_ids(sentences: Iterable[list[str]], vocabulary: dict[str, int], stem: Path) -> Json:
    """A word outside `vocabulary` is unknown, even one that is spelled like a special token."""
    total = unknown = count = 0
    with (
        stem.with_suffix(".ids").open("wb") as ids,
        stem.with_suffix(".offsets").open("wb") as offsets,
    ):
        offsets.write(bytes(8))
        for batch in _batches(sentences):
            rows = Ragged.from_rows([vocabulary.get(word, UNK_ID) for word in row] for row in batch)
            ids.write(rows.values.astype("<i4").tobytes())
            offsets.write((rows.offsets[1:] + total).astype("<i8").tobytes())
            total, count = total + len(rows.values), count + len(rows)
            unknown += int((rows.values == UNK_ID).sum())
    return {"training_sentences": count, "training_words": total, "unknown_rate": unknown / total}
