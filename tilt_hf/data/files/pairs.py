"""Minimal pairs: BLiMP, Zorro, or a user's own files."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from tilt_hf.data.files.splits import existing, label, note_unread
from tilt_hf.data.files.tables import as_text, is_table, table_rows
from tilt_hf.errors import TiltError, require
from tilt_hf.notes import collecting_notes, note
from tilt_hf.reading import lines, suffix
from tilt_hf.storage import cache_folder, value_digest

_COLUMNS = ("sentence_good", "sentence_bad")


class Pair(NamedTuple):
    paradigm: str
    good: str
    bad: str


@dataclass(frozen=True)
class NamedPairs:
    description: str
    archive: str  # the URL of its repository at one commit
    inside: str  # the folder of its paradigms there
    sha256: str  # of its pairs


NAMED_PAIRS = {
    "blimp": NamedPairs(
        "BLiMP's 67 paradigms of 1,000 minimal pairs (CC BY 4.0)",
        "https://github.com/alexwarstadt/blimp/archive/3e56b06f.zip",
        "data",
        "ddad36eb9f729a4420ea3ec952737d8687c1ac35c7a85e5c142b6ce7d4a9b97e",
    ),
    "zorro": NamedPairs(
        "Zorro's 23 paradigms of 2,000 minimal pairs in simple words (MIT)",
        "https://github.com/phueb/Zorro/archive/687ba433.zip",
        "sentences/babyberta",
        "c0df8d79e7d3ce034e3a9795f138d12bc180b9877c1d10fce9c2b77580698efd",
    ),
}


def read_pairs(data: str, encoding: str | None) -> tuple[str, list[Pair]]:
    """Their public name, and the pairs."""
    if data not in NAMED_PAIRS:
        path = existing(data, NAMED_PAIRS)
        return label(path), _read(path, encoding)
    folder = _named_folder(data)
    with collecting_notes():
        pairs = _read(folder, "utf-8")
    require(
        value_digest(sorted(pairs)) == NAMED_PAIRS[data].sha256,
        f"{folder} does not hold the published {data}. Replace it, or give it as a path.",
    )
    return data, pairs


def _named_folder(name: str) -> Path:
    import pooch

    named, root = NAMED_PAIRS[name], os.environ.get("TILT_HF_DATA")
    if root and (Path(root).expanduser() / name).is_dir():
        return Path(root).expanduser() / name
    folder, unzip = cache_folder("downloads", name), pooch.Unzip(extract_dir="files")
    try:
        pooch.retrieve(named.archive, None, "archive.zip", folder, unzip)
        return next((folder / "files").glob(f"*/{named.inside}"))
    except Exception as error:  # of the network, or of a damaged archive
        (folder / "archive.zip").unlink(missing_ok=True)
        raise TiltError(
            f"Cannot download {name} ({type(error).__name__}). Fetch {named.archive}, and put the "
            f"files of its folder {named.inside} in a folder {name} under TILT_HF_DATA."
        ) from error


def _read(path: Path, encoding: str | None) -> list[Pair]:
    files = [path]
    if path.is_dir():
        found = [
            p
            for p in sorted(path.iterdir())
            if p.is_file() and (is_table(p) or suffix(p) == ".txt")
        ]
        found = [p for p in found if not p.name.lower().startswith((".", "licen", "readme"))]
        files = [file for file in found if suffix(file) == ".jsonl"] or found
        require(files, f"{path} has no table or text file of pairs.")
        note_unread(path, {"test": files})
    pairs: list[Pair] = []
    for file in files:
        before = len(pairs)
        pairs += _table(file, encoding) if is_table(file) else _alternating(file, encoding)
        require(len(pairs) > before, f"{file} is empty: it holds no pairs.")
    return pairs


def _stem(path: Path) -> str:
    return path.name.removesuffix(".gz").rpartition(".")[0] or path.name


def _table(path: Path, encoding: str | None) -> Iterator[Pair]:
    def has(column: str) -> bool:
        try:
            return next(table_rows(path, [*_COLUMNS, column], encoding), None) is not None
        except TiltError:
            return False

    named = next(filter(has, ("UID", "paradigm")), None)
    for where, (good, bad, *paradigm) in table_rows(
        path, [*_COLUMNS, *filter(None, [named])], encoding
    ):
        for column, sentence in zip(_COLUMNS, (good, bad), strict=True):
            require(as_text(sentence, where).strip(), f"{where}: {column} is empty.")
        yield Pair(str(paradigm[0]) if paradigm else _stem(path), good.strip(), bad.strip())


def _alternating(path: Path, encoding: str | None) -> Iterator[Pair]:
    note(
        "In a text file of pairs the bad sentence comes first, as in Zorro, and then the good one."
    )
    numbered = [(number, line) for number, line in lines(path, encoding) if line.strip()]
    require(
        len(numbered) % 2 == 0,
        f"{path}, line {numbered[-1][0] if numbered else 0}: this sentence has no partner.",
    )
    for (_, bad), (_, good) in zip(numbered[::2], numbered[1::2], strict=True):
        yield Pair(_stem(path), good.strip(), bad.strip())
