"""A natural corpus as cached, memory-mapped ids.

It is built once, in three passes over a file on disk, so memory does not grow with its size.
"""

import hashlib
import heapq
import json
import logging
import os
import shutil
import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import asdict, dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from tilt_hf.data.corpus.origins import Origin
from tilt_hf.data.corpus.sentences import Reading, Tally, installed_versions
from tilt_hf.errors import TiltError, require
from tilt_hf.notes import collecting_notes
from tilt_hf.storage import (
    PARTIAL,
    cache_folder,
    file_digest,
    value_digest,
    verify_manifest,
    write_json,
    write_manifest,
)
from tilt_hf.tokens import FIRST_WORD_ID, SPECIAL_TOKENS, UNK_ID, Ragged

logger = logging.getLogger(__name__)

# An edit to these files, or another release of these packages, gets a new cache.
_CODE = (
    *("cache", "origins", "sentences"),
    *("../files/csv_tables", "../files/tables", "../../reading"),
)
_SENTENCES, _PROGRESS = "sentences.txt", "progress.json"
_SAVED_BYTES = 2**23  # of sentences, between two records of progress
_BATCH = 10_000  # sentences
_COUNTED_WORDS = 200_000  # distinct words counted in memory before they spill to disk


@dataclass(frozen=True)
class Corpus:
    words: list[str]
    train: Ragged
    validation: Ragged
    sha256: str
    statistics: dict[str, Any]
    notes: list[str]  # from reading its files
    text_digests: list[str]


def load_corpus(origin: Origin, reading: Reading, vocab_size: int, held_out: int) -> Corpus:
    code = [file_digest(Path(__file__).parent / f"{name}.py") for name in _CODE]
    request = value_digest(
        [code, installed_versions(), origin.request(), asdict(reading), vocab_size, held_out]
    )
    home = cache_folder("corpora", request[:32])
    with FileLock(home / ".lock"):
        folder = _cached(home, origin)
        if not verify_manifest(folder):
            staging = folder.with_suffix(PARTIAL)  # an interrupted build goes on from here
            for stale in {folder, *home.glob(f"*{PARTIAL}")} - {staging}:
                shutil.rmtree(stale, ignore_errors=True)
            staging.mkdir(exist_ok=True)
            try:
                _build(origin, reading, vocab_size, held_out, staging)
            except Exception:
                if not origin.is_endless:  # a stream that broke is worth going on with
                    shutil.rmtree(staging, ignore_errors=True)
                raise
            write_manifest(staging)
            staging.rename(folder)
        return _open(folder)


def _cached(home: Path, origin: Origin) -> Path:
    """The folder for the origin's content now or, if that cannot be asked, the newest one."""
    version = origin.version()
    if version is not None:
        return home / f"ids-{value_digest(version)[:16]}"
    whole = [
        folder for folder in home.glob("ids-*") if not folder.suffix and verify_manifest(folder)
    ]
    if not whole:
        raise TiltError(
            f"{origin.name} is not a local path, and the Hub cannot be reached to stream it. Run "
            "this once with a network, or download its text and give that file as the source."
        )
    logger.warning("The Hub cannot be reached, so this is the cached copy of %s.", origin.name)
    return max(whole, key=lambda folder: folder.stat().st_mtime)


def _open(folder: Path) -> Corpus:
    def split(name: str) -> Ragged:
        ids = np.memmap(folder / f"{name}.ids", "<i4", "r")
        return Ragged(
            np.asarray(ids), np.asarray(np.memmap(folder / f"{name}.offsets", "<i8", "r"))
        )

    facts = json.loads((folder / "corpus.json").read_text(encoding="utf-8"))
    return Corpus(train=split("train"), validation=split("validation"), **facts)


def _build(origin: Origin, reading: Reading, vocab_size: int, held_out: int, folder: Path) -> None:
    text = folder / _SENTENCES
    with collecting_notes() as notes:
        tally = _write_sentences(origin, reading, folder)
        read = {"notes": notes, "text_digests": origin.text_digests()}
    origin.require_unchanged()
    require(
        tally.kept >= 2,
        f"{origin.name} has too few sentences of {reading.min_length} to {reading.max_length} "
        f"words: {tally}. Check --tokenization, --min_length and --max_length, or --split_long.",
    )

    def lines() -> Iterator[bytes]:
        with text.open("rb") as file:
            yield from file

    # Holding out by a hash of the text keeps every copy of a validation sentence out of training.
    lowest = heapq.nsmallest(min(held_out, max(1, tally.kept // 10)), map(_hash, lines()))

    def split(is_validation: bool) -> Iterator[list[str]]:
        return (
            line.decode().split()
            for line in lines()
            if (_hash(line) <= lowest[-1]) == is_validation
        )

    words = _commonest(split(False), vocab_size, folder / "counts.sqlite")
    require(
        words, f"{origin.name} has too few different sentences to hold some out for validation."
    )
    vocabulary = {word: index for index, word in enumerate(words, FIRST_WORD_ID)}
    train = _write_ids(split(False), vocabulary, folder / "train")
    _write_ids(islice(split(True), held_out), vocabulary, folder / "validation")
    (folder / _PROGRESS).unlink(missing_ok=True)
    text.unlink()

    digests = [file_digest(path) for path in sorted(folder.iterdir())]
    facts = {"words": words, "sha256": value_digest([words, digests])}
    write_json(folder / "corpus.json", facts | read | {"statistics": asdict(tally) | train})


def _write_sentences(origin: Origin, reading: Reading, folder: Path) -> Tally:
    """The slow part. It records how far it is, and does not tokenise those documents again."""
    for path in folder.iterdir():
        if path.name not in (_SENTENCES, _PROGRESS):
            path.unlink()
    done, size, tally = 0, 0, Tally()
    with suppress(FileNotFoundError):
        saved = json.loads((folder / _PROGRESS).read_bytes())
        if saved["bytes"] <= (folder / _SENTENCES).stat().st_size:
            done, size, tally = saved["documents"], saved["bytes"], Tally(**saved["tally"])
    with (folder / _SENTENCES).open("ab") as file:
        file.truncate(size)
        file.seek(size)
        for count, sentences in enumerate(reading.by_document(origin, tally, done), done + 1):
            file.writelines(" ".join(words).encode() + b"\n" for words in sentences)
            if file.tell() - size > _SAVED_BYTES:
                file.flush()
                os.fsync(file.fileno())
                size = file.tell()
                progress = {"documents": count, "bytes": size, "tally": asdict(tally)}
                write_json(folder / _PROGRESS, progress)
    return tally


def _hash(line: bytes) -> bytes:
    return hashlib.blake2b(line, digest_size=8).digest()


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


def _write_ids(
    sentences: Iterable[list[str]], vocabulary: dict[str, int], stem: Path
) -> dict[str, Any]:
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
