"""The configs of the dataset `tilt_hf/artlang`, and the shards that they are made of."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tilt_hf.errors import require, unknown_name
from tilt_hf.synthetic.language import Language
from tilt_hf.synthetic.registry import DEFAULT_LANGUAGE, LANGUAGES, get_language
from tilt_hf.tokens import FIRST_WORD_ID

# `datasets` caches by URL, and every URL has this in it. Released sentences never change, which
# tests/test_formats.py holds. Rows that must differ all the same need a new version here.
DATA_VERSION = "v1"

FULL = "_full"
PLAIN_SENTENCES, FULL_SENTENCES, HELD_OUT_SENTENCES = 1_280_000, 12_800_000, 10_000
CONFIGS = [
    name + suffix
    for name in sorted(LANGUAGES, key=lambda name: name != DEFAULT_LANGUAGE)
    for suffix in ("", FULL)
]
SCHEMA = pa.schema(
    {"text": pa.string(), "input_ids": pa.list_(pa.int32()), "partner": pa.list_(pa.int32())}
)

_SHARD_SENTENCES = 64_000
_SHARD_TOKENS = 4_000_000  # at most, so that a language of long sentences has shorter shards


@dataclass(frozen=True)
class Shard:
    split: str
    start: int
    stop: int


@dataclass(frozen=True)
class LanguageData:
    """A language with the size of each split: one config, under any settings."""

    name: str
    language: Language
    sizes: dict[str, int]

    @classmethod
    def named(
        cls,
        name: str,
        num_sentences: int | None = None,
        num_held_out: int | None = None,
        **settings: Any,
    ) -> "LanguageData":
        if name not in CONFIGS:
            raise unknown_name("language", name, LANGUAGES)
        for key, size in (("num_sentences", num_sentences), ("num_held_out", num_held_out)):
            require(
                size is None or (isinstance(size, int | np.integer) and size > 0),
                f"{key} must be a whole number of at least 1, not {size!r}.",
            )
        train = int(num_sentences or (FULL_SENTENCES if name.endswith(FULL) else PLAIN_SENTENCES))
        held_out = int(num_held_out or HELD_OUT_SENTENCES)
        language = get_language(name.removesuffix(FULL), **settings)
        return cls(name, language, {"train": train, "validation": held_out, "test": held_out})

    def identity(self) -> dict[str, Any]:
        """All that decides the rows."""
        described = {"data_version": DATA_VERSION, "language": self.language.name}
        return described | self.language.settings.canonical() | {"sizes": self.sizes}

    def shards(self, split: str) -> list[Shard]:
        longest, size = max(self.language.settings.length_counts), self.sizes[split]
        step = min(_SHARD_SENTENCES, _SHARD_TOKENS // longest)
        return [Shard(split, start, min(start + step, size)) for start in range(0, size, step)]

    def table(self, shard: Shard) -> pa.Table:
        sentences = self.language.sentences(shard.split, shard.start, shard.stop)
        offsets = pa.array(sentences.ids.offsets, pa.int32())
        words = self._words.take(sentences.ids.values - FIRST_WORD_ID)
        columns = [
            pc.binary_join(pa.ListArray.from_arrays(offsets, words), " "),
            pa.ListArray.from_arrays(offsets, pa.array(sentences.ids.values, pa.int32())),
            pa.ListArray.from_arrays(offsets, pa.array(sentences.partner, pa.int32())),
        ]
        return pa.table(columns, schema=SCHEMA)

    @cached_property
    def _words(self) -> pa.Array:
        return pa.array(self.language.words, pa.string())
