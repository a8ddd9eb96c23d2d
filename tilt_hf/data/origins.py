"""Where a natural corpus comes from: the user's files, or a dataset on the Hub."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tilt_hf.data.documents import TABLES, as_text, documents, find_column
from tilt_hf.data.named import NAMED_DATA, WIKIPEDIAS
from tilt_hf.data.reading import suffix
from tilt_hf.data.splits import existing, label, split_of
from tilt_hf.errors import TiltError, require
from tilt_hf.runs.files import file_digest
from tilt_hf.settings.pretraining import CorpusSettings
from tilt_hf.synthetic.registry import LANGUAGES

_NAMES = [*LANGUAGES, *WIKIPEDIAS, *NAMED_DATA]


class Origin(ABC):
    name: str  # fit to publish: no local folder is in it
    tokenization: str = "auto"
    language: str = "en"
    is_endless: bool = False  # too large to read whole unless the user says so

    @abstractmethod
    def documents(self) -> Iterator[str]: ...

    @abstractmethod
    def request(self) -> dict[str, Any]:
        """What was asked for. It needs no network."""

    def version(self) -> str | None:
        """Which content that is now, if `request` leaves it open. None if it cannot be told."""
        return ""


@dataclass
class Files(Origin):
    name: str
    paths: list[Path]
    column: str

    def documents(self) -> Iterator[str]:
        for path in self.paths:
            yield from documents(path, self.column)

    def request(self) -> dict[str, Any]:
        return {
            "files": [(suffix(path), file_digest(path)) for path in self.paths],
            "column": self.column,
        }


@dataclass
class HubDataset(Origin):
    name: str
    repo: str
    config: str | None
    split: str
    revision: str | None
    column: str
    tokenization: str = "auto"
    language: str = "en"
    is_endless = True

    def request(self) -> dict[str, Any]:
        names = ("repo", "config", "split", "revision", "column")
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
            rows = load_dataset(
                self.repo, self.config, split=self.split, revision=self.revision, streaming=True
            )
            column = None
            for number, row in enumerate(rows, 1):
                column = column or find_column(self.column, row, self.repo)
                yield as_text(row[column], f"{self.repo}, row {number}")
        except TiltError:
            raise
        except Exception as error:
            raise TiltError(f"Cannot stream {self.repo} from the Hub: {error}") from error


def find_origin(source: str, settings: CorpusSettings) -> Origin:
    column, split, revision = settings.text_column, settings.source_split, settings.source_revision
    if source in WIKIPEDIAS:
        language = source.removeprefix("wikipedia_")
        config, rules = f"20231101.{language}", "mecab" if language == "ja" else "moses"
        return HubDataset(
            source, "wikimedia/wikipedia", config, split, revision, column, rules, language
        )
    if source in NAMED_DATA:
        return Files(source, NAMED_DATA[source].files()["train"], column)
    path = Path(source).expanduser()
    is_repo = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source) and suffix(path) not in (*TABLES, ".txt")
    if is_repo and not path.exists():
        return HubDataset(source, source, settings.source_config, split, revision, column)
    existing(source, _NAMES)
    return Files(label(path), _files_in(path) if path.is_dir() else [path], column)


def _files_in(folder: Path) -> list[Path]:
    """A folder's training files if it holds splits, else its tables, else every file under it."""
    paths = [
        path
        for path in sorted(folder.rglob("*"))
        if path.is_file()
        and not any(part.startswith(".") for part in path.relative_to(folder).parts)
    ]
    require(paths, f"{folder} holds no files.")
    splits = {path: split_of(path) for path in paths if path.parent == folder}
    if "train" in splits.values() and {"validation", "test"} & set(splits.values()):
        return [path for path, split in splits.items() if split == "train"]
    return [path for path in paths if suffix(path) in TABLES] or paths
