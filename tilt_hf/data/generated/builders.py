"""`load_artlang` and `load_nilm`: a `datasets` builder, from any folder and with any settings."""

import json
import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TypeAlias, Unpack, overload

import datasets
import pyarrow as pa
from datasets.builder import Key

import tilt_hf
from tilt_hf.config.keywords import LanguageKeywords
from tilt_hf.data.generated.artlang import LanguageConfig
from tilt_hf.data.generated.config import GeneratedConfig, Shard
from tilt_hf.data.generated.nilm import NilmConfig
from tilt_hf.errors import require, unknown_name
from tilt_hf.storage import file_digest, value_digest
from tilt_hf.synthetic.language import Language
from tilt_hf.synthetic.nilm.task import NilmTask
from tilt_hf.user_code import import_path

logger = logging.getLogger(__name__)
LoadedDataset: TypeAlias = (
    datasets.Dataset
    | datasets.DatasetDict
    | datasets.IterableDataset
    | datasets.IterableDatasetDict
)


@cache
def _generator_digest() -> str:
    """Of the code that makes the rows, so that an edit to it never meets an old cache."""
    root = Path(tilt_hf.__file__).parent
    patterns = ("synthetic/**/*.py", "seeding.py", "tokens.py", "data/generated/*.py")
    return value_digest([file_digest(path) for p in patterns for path in sorted(root.glob(p))])


class Builder(datasets.ArrowBasedBuilder):
    """The given splits of one config. Its cache folder is named after all that decides a row."""

    def __init__(self, data: GeneratedConfig, splits: list[str], cache_dir: str | None) -> None:
        self.data, self.split_names = data, splits
        digest = value_digest([_generator_digest(), data.identity(), splits])[:32]
        names = {"dataset_name": data.repo, "config_name": data.name, "hash": digest}
        try:
            super().__init__(cache_dir, **names)
        except json.JSONDecodeError:  # the cache's own description was cut short
            self._forget()
            super().__init__(cache_dir, **names)

    def prepare(self, num_proc: int | None) -> None:
        """Fill the cache, unless every row is there already."""
        self.download_and_prepare(num_proc=num_proc)
        with suppress(OSError, pa.ArrowInvalid):
            if all(len(self.as_dataset(s)) == self.data.sizes[s] for s in self.split_names):
                return
        self._forget()
        self.download_and_prepare(num_proc=num_proc, verification_mode="no_checks")

    def _forget(self) -> None:
        logger.warning("The cache %s is damaged, so it is built again.", self.cache_dir)
        shutil.rmtree(self.cache_dir, ignore_errors=True)

    def _info(self) -> datasets.DatasetInfo:
        return datasets.DatasetInfo(description=self.data.description, features=self.data.features)

    def _split_generators(
        self, dl_manager: datasets.DownloadManager
    ) -> list[datasets.SplitGenerator]:
        return [
            datasets.SplitGenerator(split, {"shards": self.data.shards(split)})
            for split in self.split_names
        ]

    def _generate_tables(self, shards: list[Shard]) -> Iterator[tuple[Key, pa.Table]]:
        for index, shard in enumerate(shards):
            for number, table in enumerate(self.data.tables(shard)):
                yield Key(index, number), table


@overload
def load_artlang(
    name: str | os.PathLike[str],
    split: str | None = None,
    *,
    num_sentences: int | None = None,
    num_held_out: int | None = None,
    streaming: bool = False,
    cache_dir: str | Path | None = None,
    num_proc: int | None = None,
    **settings: Unpack[LanguageKeywords],
) -> LoadedDataset: ...


@overload
def load_artlang(
    name: type[Language],
    split: str | None = None,
    *,
    num_sentences: int | None = None,
    num_held_out: int | None = None,
    streaming: bool = False,
    cache_dir: str | Path | None = None,
    num_proc: int | None = None,
    **settings: object,
) -> LoadedDataset: ...


def load_artlang(
    name: str | os.PathLike[str] | type[Language],
    split: str | None = None,
    *,
    num_sentences: int | None = None,
    num_held_out: int | None = None,
    streaming: bool = False,
    cache_dir: str | Path | None = None,
    num_proc: int | None = None,
    **settings: object,
) -> LoadedDataset:
    """An artificial language, as `load_dataset` would return it. It needs no network.

    Args:
        name: A language of `tilt-hf list`, or `<name>_full` for the paper's 12.8M sentences.
            Or a mixture such as `"3*dyck+copy"`, a grammar's file, or your own `Language`.
        split: `"train"`, `"validation"`, `"test"`, a slice such as `"train[:100]"`, or all three.
        num_sentences: Size of the training split. A smaller one is a prefix of a larger one.
        num_held_out: Size of the validation split and of the test split.
        streaming: Generate the rows as they are read, and store nothing.
        cache_dir: As in `load_dataset`.
        num_proc: As in `load_dataset`.
        settings: `vocab_size`, `seed`, `lengths` and the others of docs/languages.md.
    """
    data = LanguageConfig.from_name(str(import_path(name)), num_sentences, num_held_out, **settings)
    return _load(data, split, streaming, cache_dir, num_proc)


def load_nilm(
    name: str | type[NilmTask],
    split: str | None = None,
    *,
    seed: int = 0,
    num_examples: int | None = None,
    num_held_out: int | None = None,
    streaming: bool = False,
    cache_dir: str | Path | None = None,
) -> LoadedDataset:
    """A NILM task, as `load_dataset` would return it. It needs no network.

    Args:
        name: A task of `tilt-hf list`, or your own `NilmTask`.
        split: `"train"`, `"validation"`, `"test"`, a `_hard` task's `"test_long"`, a slice, or all.
        seed: Of all the splits.
        num_examples: Size of the training split. Any prefix of it is balanced too.
        num_held_out: Size of each other split.
        streaming: Generate the rows as they are read, and store nothing.
        cache_dir: As in `load_dataset`.
    """
    data = NilmConfig.from_name(str(import_path(name)), num_examples, num_held_out, seed=seed)
    return _load(data, split, streaming, cache_dir, None)


def _load(
    data: GeneratedConfig,
    split: str | None,
    streaming: bool,
    cache_dir: str | Path | None,
    num_proc: int | None,
) -> LoadedDataset:
    needed = list(data.sizes)
    if split is not None:
        split = str(split)
        needed = sorted({part.partition("[")[0].strip() for part in split.split("+")})
        for part in needed:
            if part not in data.sizes:
                raise unknown_name("split", part, data.sizes)
        require(not streaming or split in needed, "A stream cannot be sliced: use take and skip.")
    builder = Builder(data, needed, None if cache_dir is None else str(cache_dir))
    if streaming:
        return builder.as_streaming_dataset(split=split)
    builder.prepare(num_proc)
    return builder.as_dataset(split=split)
