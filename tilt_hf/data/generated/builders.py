"""Loads artificial languages and generated classification tasks as `datasets` objects."""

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
    """Return a digest of the code that generates the rows, so that edits invalidate the cache."""
    root = Path(tilt_hf.__file__).parent
    patterns = ("synthetic/**/*.py", "seeding.py", "tokens.py", "data/generated/*.py")
    return value_digest([file_digest(path) for p in patterns for path in sorted(root.glob(p))])


class Builder(datasets.ArrowBasedBuilder):
    """A `datasets` builder for some splits of a generated dataset.

    The name of its cache folder includes a digest of everything that determines the rows.
    """

    def __init__(self, data: GeneratedConfig, splits: list[str], cache_dir: str | None) -> None:
        self.data = data
        self.split_names = splits
        digest = value_digest([_generator_digest(), data.identity(), splits])[:32]
        names = {"dataset_name": data.repo, "config_name": data.name, "hash": digest}
        try:
            super().__init__(cache_dir, **names)
        except json.JSONDecodeError:  # The cache's dataset_info.json is truncated.
            self._delete_damaged_cache()
            super().__init__(cache_dir, **names)

    def prepare(self, num_proc: int | None) -> None:
        """Generate the rows into the cache, unless it already holds all of them."""
        self.download_and_prepare(num_proc=num_proc)
        with suppress(OSError, pa.ArrowInvalid):
            if all(len(self.as_dataset(s)) == self.data.sizes[s] for s in self.split_names):
                return
        self._delete_damaged_cache()
        self.download_and_prepare(num_proc=num_proc, verification_mode="no_checks")

    def _delete_damaged_cache(self) -> None:
        logger.warning(
            "The dataset cache %s is damaged, so it is being generated again.", self.cache_dir
        )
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
    """Load an artificial language as a dataset. The rows are generated, so no network is needed.

    Args:
        name: A language that `tilt-hf list` shows, a mixture such as `"3*dyck+copy"`, the path of a
            grammar file, or your own `Language` subclass. Add `_full` to a built-in name for the
            12.8 million training sentences of Ri & Tsuruoka (2022).
        split: `"train"`, `"validation"`, `"test"`, or a slice such as `"train[:100]"`. By default
            all three splits are loaded.
        num_sentences: The size of the training split, which is 1,280,000 by default. A smaller
            split is a prefix of a larger one.
        num_held_out: The size of the validation split and of the test split, which is 10,000 by
            default.
        streaming: Whether to generate the rows as they are read, and store nothing on disk.
        cache_dir: The folder in which to cache the rows, as in `datasets.load_dataset`.
        num_proc: The number of processes that generate the rows.
        **settings: The language's settings, such as `vocab_size`, `seed` and `lengths`.
            docs/languages.md lists them all.

    Returns:
        A `Dataset` if `split` is given, and otherwise a `DatasetDict`. With `streaming`, it is an
        `IterableDataset` or an `IterableDatasetDict`. The columns are `text`, `input_ids` and
        `partner`, and some languages also have `labels`. `partner` gives the position of each
        token's matching token, such as its closing bracket, or -1 if it has none.

    Raises:
        TiltError: If the language, the split or a setting is unknown, or a value is invalid.

    Examples:
        >>> from tilt_hf import load_artlang
        >>> rows = load_artlang("dyck", "train", num_sentences=100, vocab_size=20)
        >>> rows.column_names
        ['text', 'input_ids', 'partner']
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
    """Load a generated classification task of the NILM benchmark as a dataset.

    NILM's tasks need no knowledge of language: one example is to recognise a palindrome. The rows
    are generated, so no network is needed.

    Args:
        name: A NILM benchmark task that `tilt-hf list` shows, or your own `NilmTask` subclass.
        split: `"train"`, `"validation"`, `"test"`, or a slice such as `"train[:100]"`. A task whose
            name ends in `_hard` also has `"test_long"`. By default all splits are loaded.
        seed: The random seed of all the splits.
        num_examples: The size of the training split, which is 10,000 by default. The classes are
            balanced in every prefix of the split.
        num_held_out: The size of each of the other splits.
        streaming: Whether to generate the rows as they are read, and store nothing on disk.
        cache_dir: The folder in which to cache the rows, as in `datasets.load_dataset`.

    Returns:
        A `Dataset` if `split` is given, and otherwise a `DatasetDict`. With `streaming`, it is an
        `IterableDataset` or an `IterableDatasetDict`. The columns are `text`, `input` and `label`.

    Raises:
        TiltError: If the task or the split is unknown, or a size is invalid.

    Examples:
        >>> from tilt_hf import load_nilm
        >>> rows = load_nilm("palindrome", "test", num_held_out=10)
        >>> rows.features["label"].names
        ['no', 'yes']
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
        require(
            not streaming or split in needed,
            f"With streaming=True, a split cannot be sliced or combined as in {split!r}. Load one "
            "whole split, and use its methods take and skip.",
        )
    builder = Builder(data, needed, None if cache_dir is None else str(cache_dir))
    if streaming:
        return builder.as_streaming_dataset(split=split)
    builder.prepare(num_proc)
    return builder.as_dataset(split=split)
