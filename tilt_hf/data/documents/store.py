"""A corpus as whole documents, divided into splits and kept on disk."""

import hashlib
import json
import re
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from tilt_hf.data.corpus.origins import Files, HubDataset, files_in, find_origin
from tilt_hf.data.files.named import NAMED_DATA
from tilt_hf.data.files.splits import label, note_unread, split_files
from tilt_hf.data.files.tables import TABLES, as_text, is_table, table_rows
from tilt_hf.errors import TiltError, require
from tilt_hf.notes import collecting_notes, listed, note
from tilt_hf.reading import content_digest, lines, suffix, text_digest
from tilt_hf.settings.pretraining import CorpusSettings
from tilt_hf.settings.tasks import LM
from tilt_hf.storage import cached_folder, file_digest, write_json
from tilt_hf.tokens import SPLITS

Document = tuple[str, str]  # where it is, and its text
_UNDIVIDED = "all"
_HELD_OUT, _MOST_HELD_OUT = 0.1, 1000  # a share of the documents, for validation and again for test
_STREAMED = 100_000  # documents of a Hub dataset, unless `num_documents` says
_SPLIT_NAMES = {
    "train": {"train", "training", "trainset"},
    "validation": {"valid", "validation", "validset", "dev", "devset"},
    "test": {"test", "testset"},
}
_ANY_SPLIT = "|".join(sorted(set().union(*_SPLIT_NAMES.values()), key=len, reverse=True))
_PROSE, _SCRIPTS = (*TABLES, ".txt", ".json", ".raw", ".tokens", ""), (".py", ".sh", ".ipynb")
_CODE = (
    __file__,
    *(str(Path(__file__).parents[1] / f"files/{n}.py") for n in ("tables", "csv_tables")),
)


@dataclass(frozen=True)
class TextSource:
    """What `--data` stands for. Nothing has been read yet but the digests of files."""

    name: str
    files: dict[str, list[Path]]  # by split, or else under `_UNDIVIDED`
    column: str
    encoding: str | None
    limit: int | None
    whole_files: bool = False  # whether a text file is one document, and not one a line
    hub: HubDataset | None = None

    @classmethod
    def find(cls, data: str, column: str, encoding: str | None, limit: int | None) -> "TextSource":
        if data in NAMED_DATA:
            NAMED_DATA[data].require_task(LM)
            return cls(data, NAMED_DATA[data].files(), column, "utf-8", limit)
        path = Path(data).expanduser()
        if not path.is_dir():
            origin = find_origin(data, CorpusSettings(text_column=column))
            if isinstance(origin, HubDataset):
                return cls(origin.name, {}, column, None, limit or _STREAMED, hub=origin)
            assert isinstance(origin, Files)
            return cls(origin.name, {_UNDIVIDED: origin.paths}, column, encoding, limit)
        if _has_splits(path):
            files = split_files(path)
            note_unread(path, files)
            return cls(
                label(path), {s: files[s] for s in SPLITS if s in files}, column, encoding, limit
            )
        folders = _split_folders(path)
        if folders:
            note_unread(path, {split: [folder] for split, folder in folders.items()})
        files = {s: _files_to_read(f) for s, f in (folders or {_UNDIVIDED: path}).items()}
        whole_files = any(len(paths) > 1 for paths in files.values())
        if not all(map(is_table, chain.from_iterable(files.values()))):
            note(f"Each {'text file' if whole_files else 'line'} of {label(path)} is a document.")
        return cls(label(path), files, column, encoding, limit, whole_files)

    def request(self) -> list[Any]:
        """All that decides its documents, but for the commit of a Hub dataset."""
        files = {s: [[suffix(p), file_digest(p)] for p in paths] for s, paths in self.files.items()}
        return [
            files,
            self.hub and self.hub.request(),
            self.column,
            self.encoding,
            self.limit,
            self.whole_files,
        ]

    def read(self, split: str) -> Iterator[Document]:
        found: Iterable[Document] = chain.from_iterable(map(self._file, self.files.get(split, [])))
        if self.hub:
            found = ((f"{self.name}, row {n}", t) for n, t in enumerate(self.hub.documents(), 1))
        for count, document in enumerate(one for one in found if one[1].strip()):
            if count == self.limit and split in ("train", _UNDIVIDED):
                which = "training documents" if split == "train" else "documents"
                note(
                    f"Only the first {count:,} {which} of {self.name} are read: see num_documents."
                )
                return
            yield document

    def _file(self, path: Path) -> Iterator[Document]:
        require(suffix(path) != ".conllu", f"{path} is a treebank, not running text.")
        if is_table(path):
            for where, (text,) in table_rows(path, [self.column], self.encoding):
                yield where.replace(str(path), path.name), as_text(text, where)
        elif self.whole_files:
            yield path.name, "".join(f"{line}\n" for _, line in lines(path, self.encoding))
        else:
            yield from ((f"{path.name}, line {n}", line) for n, line in lines(path, self.encoding))


def _files_to_read(folder: Path) -> list[Path]:
    read, skipped = files_in(folder, with_held_out=True)
    names = [listed(f.relative_to(folder).as_posix() for f in part) for part in (read, skipped)]
    note(f"Read in {label(folder)}: {names[0]}." + f" Not read: {names[1]}." * bool(skipped))
    return read


def _visible(folder: Path) -> list[Path]:
    return [path for path in folder.iterdir() if not path.name.startswith(".")]


def _splits_named(path: Path) -> set[str]:
    words = set(re.findall("[a-z]+", path.name.lower()))
    return {split for split, names in _SPLIT_NAMES.items() if words & names}


def _split_folders(folder: Path) -> dict[str, Path]:
    """Its subfolders by split, if it has several and each is named after a split of its own."""
    inner = [path for path in _visible(folder) if path.is_dir()]
    found = {s: path for s in SPLITS for path in inner if path.name.lower() in _SPLIT_NAMES[s]}
    return found if len(found) == len(inner) > 1 else {}


def _has_splits(folder: Path) -> bool:
    """Whether its files are named after splits, and are not documents such as `test_io.py`."""
    files = [path for path in _visible(folder) if path.is_file()]
    data = [p for p in files if suffix(p) not in _SCRIPTS and "requirements" not in p.name.lower()]
    if set().union(*map(_splits_named, data)) == set(SPLITS):
        shapes = Counter(re.sub(_ANY_SPLIT, "", p.name.lower()) for p in data if _splits_named(p))
        if max(shapes.values()) >= len(SPLITS):  # such as train.en, valid.en and test.en
            return True
    prose = [path for path in data if suffix(path) in _PROSE]
    is_joined = any("train" in path.name.lower() for path in prose)  # such as ptbtrain and ptbtest
    named = [
        path
        for path in prose
        if _splits_named(path) or (is_joined and re.search(f"({_ANY_SPLIT})\\b", path.name.lower()))
    ]
    return 3 * len(named) > len(files)


class Documents:
    """The splits of a source. With `as_test`, one that has none of its own is all test data."""

    def __init__(self, source: TextSource, *, as_test: bool = False) -> None:
        version = source.hub.version() if source.hub else ""
        if version is None:
            raise TiltError(
                f"{source.name} is not a local path, and the Hub cannot be reached to stream it. "
                "Download its text, and give that file."
            )
        request = source.request()

        def build(folder: Path) -> None:
            _write(source, folder, as_test)
            require(source.request() == request, f"{source.name} changed while it was read.")

        key = [list(map(file_digest, map(Path, _CODE))), request, version, as_test]
        self.folder = cached_folder("documents", key, build)
        facts = json.loads((self.folder / "facts.json").read_bytes())
        self.identity: dict[str, Any] = {"name": source.name} | facts["identity"]
        self.held_out_files = set(facts["held_out_files"])
        self.splits: list[str] = list(self.identity["examples"])
        for said in facts["notes"]:
            note(said)

    def fingerprints(self, split: str) -> Any:
        return np.load(self.folder / f"{split}.npy")["hash"]

    def bytes(self, split: str) -> Any:
        """Of each document, in UTF-8."""
        return np.load(self.folder / f"{split}.npy")["bytes"]

    def read(self, split: str) -> Iterator[Document]:
        """Training documents come in the order of their hashes, so any prefix is a fair sample."""
        with (self.folder / "text.jsonl").open("rb") as file:
            for place in np.load(self.folder / f"{split}.npy")["place"]:
                file.seek(place)
                yield tuple(json.loads(file.readline()))


def _write(source: TextSource, folder: Path, as_test: bool) -> None:
    index = {}
    with (folder / "text.jsonl").open("wb") as file, collecting_notes() as notes:
        for split in source.files or [_UNDIVIDED]:
            entries = array("Q")
            for where, text in source.read(split):
                data = text.encode()
                digest = int.from_bytes(hashlib.sha256(data).digest()[:8])
                entries.extend((digest, file.tell(), len(data)))
                file.write(json.dumps([where, text], ensure_ascii=False).encode() + b"\n")
            require(entries, f"{source.name} has no text{f' for {split}' * (split != _UNDIVIDED)}.")
            index[split] = np.frombuffer(
                entries, [("hash", "u8"), ("place", "u8"), ("bytes", "u8")]
            )
        held_out = [
            path for split, paths in source.files.items() if split != "train" for path in paths
        ]
        digests = [
            digest
            for path in held_out
            for digest in (
                file_digest(path),
                content_digest(path),
                text_digest(t for _, t in source._file(path)),
            )
        ]
    if _UNDIVIDED in index:
        index = {"test": index[_UNDIVIDED]} if as_test else _divided(index[_UNDIVIDED], source.name)
    for split, rows in index.items():
        np.save(folder / f"{split}.npy", np.sort(rows) if split == "train" else rows)
    identity = {
        "sha256": {
            s: hashlib.sha256(rows["hash"].tobytes()).hexdigest() for s, rows in index.items()
        },
        "examples": {split: len(rows) for split, rows in index.items()},
    }
    write_json(
        folder / "facts.json", {"identity": identity, "held_out_files": digests, "notes": notes}
    )


def _divided(rows: Any, name: str) -> dict[str, Any]:
    """By a hash of the text: no seed changes it, and copies stay in one split."""
    distinct = np.unique(rows["hash"])
    require(
        len(distinct) >= len(SPLITS),
        f"{name} has only {len(distinct)} different documents, too few to split in three.",
    )
    size = min(max(1, round(_HELD_OUT * len(distinct))), _MOST_HELD_OUT)
    part = np.searchsorted(distinct[[size - 1, 2 * size - 1]], rows["hash"])
    return {split: rows[part == 2 - place] for place, split in enumerate(SPLITS)}
