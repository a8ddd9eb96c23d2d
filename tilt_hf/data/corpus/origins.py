"""Where a natural corpus comes from: the user's files, or a dataset on the Hub."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from tilt_hf.data.files.csv_tables import find_column
from tilt_hf.data.files.named import HUB_CORPORA, NAMED_DATA, WIKIPEDIAS
from tilt_hf.data.files.splits import existing, label
from tilt_hf.data.files.tables import TABLES, as_text, documents
from tilt_hf.errors import TiltError, require
from tilt_hf.notes import listed
from tilt_hf.reading import suffix, text_digest
from tilt_hf.settings.pretraining import CorpusSettings
from tilt_hf.storage import file_digest
from tilt_hf.synthetic.registry import LANGUAGES

_NAMES = [*LANGUAGES, *WIKIPEDIAS, *HUB_CORPORA, *NAMED_DATA]
OUTPUT_MARKS = ("run.json", "study.json")  # of a folder that tilt_hf writes to
_OF_A_STUDY = ("study.json", "results.jsonl", "runs", "report")
_SPLIT_MARK = "(?<![a-z])(train|valid|dev|test)"
_PROSE = (*TABLES, ".json", ".txt", ".text", ".md", "")


class Origin(ABC):
    name: str  # fit to publish: no local folder is in it
    tokenization: str = "auto"
    language: str = "en"
    note: str | None = None  # what was left unread
    is_endless: bool = False  # too large to read whole unless the user says so

    @abstractmethod
    def documents(self) -> Iterator[str]: ...

    @abstractmethod
    def request(self) -> dict[str, Any]:
        """What was asked for. It needs no network."""

    def file_digests(self) -> list[str]:
        return []

    def text_digests(self) -> list[str]:
        return []

    def require_unchanged(self) -> None:  # noqa: B027
        """After reading: what was read must be what `request` describes."""

    def version(self) -> str | None:
        """Which content that is now, if `request` leaves it open. None if it cannot be told."""
        return ""


@dataclass
class Files(Origin):
    name: str
    paths: list[Path]
    column: str
    encoding: str | None

    def documents(self) -> Iterator[str]:
        for path in self.paths:
            yield from documents(path, self.column, self.encoding)

    @cached_property
    def _digests(self) -> list[str]:
        return [file_digest(path) for path in self.paths]

    def file_digests(self) -> list[str]:
        return self._digests

    def text_digests(self) -> list[str]:
        return [text_digest(documents(path, self.column, self.encoding)) for path in self.paths]

    def require_unchanged(self) -> None:
        for path, digest in zip(self.paths, self._digests, strict=True):
            require(file_digest(path) == digest, f"{path} changed while it was read. Try again.")

    def request(self) -> dict[str, Any]:
        request = {"files": [list(map(suffix, self.paths)), self._digests], "column": self.column}
        return request | ({"encoding": self.encoding} if self.encoding else {})


@dataclass
class HubDataset(Origin):
    name: str
    repo: str
    config: str | None
    split: str
    revision: str | None
    columns: tuple[str, ...]
    tokenization: str = "auto"
    language: str = "en"
    file: str | None = None
    is_endless = True

    def request(self) -> dict[str, Any]:
        names = ("repo", "config", "split", "revision", "columns", "file")
        return {name: getattr(self, name) for name in names}

    def version(self) -> str | None:
        from huggingface_hub import HfApi
        from huggingface_hub.errors import RepositoryNotFoundError, RevisionNotFoundError

        try:
            return HfApi().dataset_info(self.repo, revision=self.revision, timeout=20).sha
        except RevisionNotFoundError as error:
            raise TiltError(f"The dataset {self.repo} has no revision {self.revision}.") from error
        except RepositoryNotFoundError as error:
            raise TiltError(
                f"There is no file or folder {self.repo}, and no such dataset on the Hub. "
                "If it is private or gated, run `hf auth login`."
            ) from error
        except Exception:  # offline, or any of the HTTP client's ways to fail
            return None

    def documents(self) -> Iterator[str]:
        from datasets import load_dataset

        try:
            if self.file is None:
                where = {"path": self.repo, "name": self.config, "revision": self.revision}
            else:
                url = f"hf://datasets/{self.repo}@{self.revision or 'main'}/{self.file}"
                # As lines: the JSON reader fixes its column types from the first few megabytes.
                where = {"path": "text", "data_files": url}
            columns: list[str] = []
            for number, row in enumerate(
                load_dataset(**where, split=self.split, streaming=True), 1
            ):
                row = json.loads(row["text"]) if self.file else row
                columns = columns or [find_column(name, row, self.repo) for name in self.columns]
                for column in columns:
                    yield as_text(row[column], f"{self.repo}, row {number}")
        except TiltError:
            raise
        except Exception as error:
            raise TiltError(f"Cannot stream {self.repo} from the Hub: {error}") from error


def find_origin(source: str, settings: CorpusSettings) -> Origin:
    column, split, revision = settings.text_column, settings.source_split, settings.source_revision
    if source in WIKIPEDIAS:
        language = source.removeprefix("wikipedia_")
        config = settings.source_config or f"20231101.{language}"
        rules = "mecab" if language == "ja" else "moses"
        return HubDataset(
            source, "wikimedia/wikipedia", config, split, revision, (column,), rules, language
        )
    if corpus := HUB_CORPORA.get(source):
        columns = (column,) if "text_column" in settings.corpus_choices() else corpus.columns
        address = (corpus.repo, settings.source_config or corpus.config, split, revision)
        return HubDataset(source, *address, columns, corpus.tokenization, file=corpus.file)
    path = Path(source).expanduser()
    is_repo = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source) and suffix(path) not in (*TABLES, ".txt")
    if is_repo and not path.exists():
        return HubDataset(source, source, settings.source_config, split, revision, (column,))
    if source not in NAMED_DATA:
        existing(source, _NAMES)
    for name in ("source_config", "source_split", "source_revision"):
        require(
            name not in settings.corpus_choices(), f"{name} is for a Hub dataset, not for {source}."
        )
    if source in NAMED_DATA:
        return Files(source, NAMED_DATA[source].files()["train"], column, None)
    read, skipped = files_in(path) if path.is_dir() else ([path], [])
    origin = Files(label(path), read, column, settings.encoding)
    if not any(suffix(file) in _PROSE for file in read):
        origin.tokenization = "given"  # code, or music
    if path.is_dir():
        ours, others = (listed(f.relative_to(path).as_posix() for f in x) for x in (read, skipped))
        origin.note = f"Read in {origin.name}: {ours}." + (
            f" Not read: {others}." if others else ""
        )
    return origin


def files_in(folder: Path, *, with_held_out: bool = False) -> tuple[list[Path], list[Path]]:
    """The files to read at any depth, and the rest, such as held-out splits and descriptions."""
    paths, passed_over = _walk(folder)

    def marked(words: set[str]) -> list[Path]:
        names = {path: path.relative_to(folder).as_posix().lower() for path in paths}
        is_marked = (path for path in paths if words & set(re.findall("[a-z]+", names[path])))
        return [path for path in is_marked if suffix(path) in _PROSE]

    held_out = set(marked({"valid", "validation", "val", "dev", "test"}))
    training = [path for path in marked({"train", "training"}) if path not in held_out]
    about = {*marked({"readme", "license", "licence"}), *(p for p in paths if suffix(p) == ".json")}
    data = [path for path in paths if path not in about]
    read = training if held_out and training else [p for p in data if p not in held_out] or data
    starts = {path: re.findall(_SPLIT_MARK, path.name.lower()) for path in data}
    if not held_out and all(starts.values()):  # such as trainset and testset
        read = [path for path in data if "train" in starts[path]] or read
    read = data if with_held_out else read
    require(read, f"{folder} holds no text files.")
    return read, sorted({*paths, *passed_over} - set(read))


def _walk(folder: Path) -> tuple[list[Path], list[Path]]:
    """Its files, and what is passed over: hidden names, links to folders, and our own output."""
    files, passed_over = [], []
    is_study = (folder / _OF_A_STUDY[0]).is_file()
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") or (is_study and path.name in _OF_A_STUDY):
            passed_over.append(path)
        elif path.is_file():
            files.append(path)
        elif path.is_symlink() or not path.is_dir() or _is_output(path):
            passed_over.append(path)
        else:
            inside = _walk(path)
            files += inside[0]
            passed_over += inside[1]
    return files, passed_over


def _is_output(folder: Path) -> bool:
    marks = (folder / name for name in OUTPUT_MARKS)
    return any(mark.is_file() and b'"format_version"' in mark.read_bytes()[:99] for mark in marks)
