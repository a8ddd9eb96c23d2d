"""This module streams the splits of a dataset on the Hugging Face Hub."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING

from tilt_hf.errors import TiltError
from tilt_hf.storage import Json

if TYPE_CHECKING:
    from datasets import IterableDataset

CONFIG_JOINER = "+"  # joins the names of configs whose rows are interleaved


@dataclass(frozen=True)
class HubRepo:
    """A dataset on the Hugging Face Hub.

    Attributes:
        repo: The dataset's id.
        config: The name of a config, or several names joined by `CONFIG_JOINER`.
        revision: A branch, a tag or a commit.
        file: One JSON Lines file to read, for a repository that `datasets` cannot load whole.
        data_files: The files that the user has named, by split.
    """

    repo: str
    config: str | None = None
    revision: str | None = None
    file: str | None = None
    data_files: dict[str, list[str]] | None = None

    def request(self) -> Json:
        """Return the values that, with the commit, form the cache key of this dataset's rows."""
        values = asdict(self)
        return {name: value for name, value in values.items() if value or name != "data_files"}

    def commit(self) -> str | None:
        """Return the dataset's current commit, or None if the Hub cannot be reached."""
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
        except Exception:  # The machine is offline, or the HTTP client failed in some other way.
            return None

    def splits(self) -> dict[str, "HubSplit"]:
        """Return a stream of each split, keyed by the split's name on the Hub."""
        from datasets import interleave_datasets, load_dataset

        arguments = {"path": self.repo, "revision": self.revision, "data_files": self.data_files}
        configs = self.config.split(CONFIG_JOINER) if self.config else [None]
        if self.file:
            url = f"hf://datasets/{self.repo}@{self.revision or 'main'}/{self.file}"
            # The file is read as lines of text, because the JSON reader would fix the types of the
            # columns from the first few megabytes.
            arguments = {"path": "text", "data_files": url}
            configs = [None]
        with _streaming(self.repo):
            datasets = [load_dataset(**arguments, name=name, streaming=True) for name in configs]
            streams = datasets[0]
            for split in streams if len(datasets) > 1 else ():
                streams[split] = interleave_datasets(
                    [dataset[split] for dataset in datasets],
                    stopping_strategy="all_exhausted_without_replacement",
                )
        return {str(name): HubSplit(self, str(name), rows) for name, rows in streams.items()}


@dataclass(frozen=True, eq=False)
class HubSplit:
    """One streamed split of a dataset on the Hub. It can be read like a table file."""

    repo: HubRepo
    split: str
    stream: "IterableDataset"

    @property
    def name(self) -> str:
        return f"its split {self.split}"

    def __str__(self) -> str:
        return f"{self.repo.repo}, split {self.split}"

    def rows(self) -> Iterator[Json]:
        """Yield the rows, with the name of each class in place of its number."""
        columns = filter(self.class_names, self.stream.features or ())
        classes = {column: dict(enumerate(self.class_names(column) or ())) for column in columns}
        with _streaming(self.repo.repo):
            for row in self.stream:
                row = json.loads(row["text"]) if self.repo.file else row
                yield row | {key: names.get(row[key], row[key]) for key, names in classes.items()}

    def class_names(self, column: str) -> list[str] | None:
        """Return the names of a column's classes, if it is a `ClassLabel`."""
        return getattr((self.stream.features or {}).get(column), "names", None)


@contextmanager
def _streaming(repo: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise TiltError(f"Cannot stream {repo} from the Hub: {error}") from error
