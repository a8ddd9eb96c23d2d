"""`load_artlang`: the languages as a `datasets` builder, from any folder and with any settings."""

from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa
from datasets.builder import Key

import tilt_hf
from tilt_hf.data.configs import SCHEMA, LanguageData, Shard
from tilt_hf.errors import require, unknown_name
from tilt_hf.runs.files import file_digest, value_digest
from tilt_hf.tokens import SPLITS

_TABLE_ROWS = 8000


@cache
def _generator_digest() -> str:
    """Of the code that makes the rows, so that an edit to it never meets an old cache."""
    root = Path(tilt_hf.__file__).parent
    others = ("seeding.py", "tokens.py", "data/configs.py", "data/artlang.py")
    files = [*sorted(root.glob("synthetic/**/*.py")), *(root / name for name in others)]
    return value_digest([file_digest(path) for path in files])


class ArtLang(datasets.ArrowBasedBuilder):
    """The given splits of one language. Its cache folder is named after all that decides a row."""

    def __init__(self, data: LanguageData, splits: list[str], cache_dir: str | None) -> None:
        self.data, self.split_names = data, splits
        digest = value_digest([_generator_digest(), data.identity(), splits])[:32]
        super().__init__(cache_dir, dataset_name="artlang", config_name=data.name, hash=digest)

    def _info(self) -> datasets.DatasetInfo:
        return datasets.DatasetInfo(
            description=self.data.language.description,
            features=datasets.Features.from_arrow_schema(SCHEMA),
        )

    def _split_generators(self, dl_manager: Any) -> list[datasets.SplitGenerator]:
        return [
            datasets.SplitGenerator(split, {"shards": self.data.shards(split)})
            for split in self.split_names
        ]

    def _generate_tables(self, shards: list[Shard]) -> Iterator[tuple[Key, pa.Table]]:
        for index, shard in enumerate(shards):
            for part, start in enumerate(range(shard.start, shard.stop, _TABLE_ROWS)):
                rows = Shard(shard.split, start, min(start + _TABLE_ROWS, shard.stop))
                yield Key(index, part), self.data.table(rows)


def load_artlang(
    name: str,
    split: str | None = None,
    *,
    num_sentences: int | None = None,
    num_held_out: int | None = None,
    streaming: bool = False,
    cache_dir: str | Path | None = None,
    num_proc: int | None = None,
    **settings: Any,
) -> Any:
    """An artificial language, as `load_dataset` would return it. It needs no network.

    Args:
        name: A language of `tilt-hf list`, or `<name>_full` for the paper's 12.8M sentences.
        split: `"train"`, `"validation"`, `"test"`, a slice such as `"train[:100]"`, or all three.
        num_sentences: Size of the training split. A smaller one is a prefix of a larger one.
        num_held_out: Size of the validation split and of the test split.
        streaming: Generate the rows as they are read, and store nothing.
        cache_dir: As in `load_dataset`.
        num_proc: As in `load_dataset`.
        settings: `vocab_size`, `seed`, `lengths`, `min_length`, `max_length`, `zipf_exponent` and
            `open_probability`, as docs/languages.md describes them.
    """
    data = LanguageData.named(name, num_sentences, num_held_out, **settings)
    needed = list(SPLITS)
    if split is not None:
        split = str(split)
        needed = sorted({part.partition("[")[0].strip() for part in split.split("+")})
        for part in needed:
            if part not in SPLITS:
                raise unknown_name("split", part, SPLITS)
        require(not streaming or split in SPLITS, "A stream cannot be sliced: use take and skip.")
    builder = ArtLang(data, needed, None if cache_dir is None else str(cache_dir))
    if streaming:
        return builder.as_streaming_dataset(split=split)
    builder.download_and_prepare(num_proc=num_proc)
    return builder.as_dataset(split=split)
