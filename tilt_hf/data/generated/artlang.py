"""The configs of the dataset `artlang`."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, ClassVar, Self

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tilt_hf.data.generated.config import GeneratedConfig, Shard, size_or_default
from tilt_hf.storage import Json
from tilt_hf.synthetic.language import Language
from tilt_hf.synthetic.registry import (
    DEFAULT_LANGUAGE,
    FULL,
    LANGUAGES,
    PUBLISHED_NAMES,
    get_language,
)
from tilt_hf.tokens import FIRST_WORD_ID

_SHARD_SENTENCES = 64_000
_SHARD_TOKENS = 4_000_000  # at most, so that a language of long sentences has shorter shards


class LanguageConfig(GeneratedConfig):
    repo = "artlang"
    file_format = "arrow"
    published_names: ClassVar = sorted(PUBLISHED_NAMES, key=lambda name: name != DEFAULT_LANGUAGE)
    names: ClassVar = [name + suffix for name in published_names for suffix in ("", FULL)]
    names += [name for name in LANGUAGES if name not in PUBLISHED_NAMES]
    about: ClassVar = {
        "title": "Artificial languages",
        "summary": "The languages of Ri & Tsuruoka (2022), for pretraining an encoder and "
        "measuring what transfers. The `wikipedia` lengths are the histogram that they measured.",
        "columns": {
            "text": "the sentence, with spaces between its tokens",
            "input_ids": "its ids, without start and end tokens; 0 to 4 are for special tokens",
            "partner": "the position of each token's other half, counted from 0, or -1",
            "labels": "where a language chooses its targets, the id to predict there, or -100",
        },
        "method": "Measured on each validation split. An arc joins the two halves of a pair. The "
        "optimal loss is the generator's own, in nats a token with the end token counted.",
        "tasks": ["text-generation", "fill-mask"],
    }

    def __init__(self, name: str, language: Language, sizes: dict[str, int]) -> None:
        self.name, self.language, self.sizes = name, language, sizes
        self.description = language.description
        numbers = datasets.List(datasets.Value("int32"))
        columns = {"text": datasets.Value("string"), "input_ids": numbers, "partner": numbers}
        self.features = datasets.Features(
            columns | ({"labels": numbers} if language.has_labels else {})
        )
        longest = max(1, language.longest - 2)  # `longest` leaves room for one more pair
        self.shard_rows = min(_SHARD_SENTENCES, _SHARD_TOKENS // longest)

    @classmethod
    def from_name(
        cls,
        name: str,
        num_sentences: int | None = None,
        num_held_out: int | None = None,
        **settings: Any,
    ) -> Self:
        train = size_or_default(
            12_800_000 if name.endswith(FULL) else 1_280_000, num_sentences, "num_sentences"
        )
        held_out = size_or_default(10_000, num_held_out, "num_held_out")
        language = get_language(name, **settings)
        sizes = {"train": train, "validation": held_out, "test": held_out}
        return cls(name if name in cls.names else language.name, language, sizes)

    def settings(self) -> Json:
        return self.language.full_identity()

    def table(self, shard: Shard) -> pa.Table:
        sentences = self.language.sentences(shard.split, shard.start, shard.stop)
        offsets = pa.array(sentences.ids.offsets, pa.int32())
        words = self._words.take(sentences.ids.values - FIRST_WORD_ID)
        columns = [
            pc.binary_join(pa.ListArray.from_arrays(offsets, words), " "),
            pa.ListArray.from_arrays(offsets, pa.array(sentences.ids.values, pa.int32())),
            pa.ListArray.from_arrays(offsets, pa.array(sentences.partner, pa.int32())),
        ]
        if self.language.has_labels:
            columns.append(
                pa.ListArray.from_arrays(offsets, pa.array(sentences.targets.values, pa.int32()))
            )
        return pa.table(columns, schema=self.features.arrow_schema)

    def tables(self, shard: Shard) -> Iterator[pa.Table]:
        """Start with a small table, since a shuffled stream opens ten shards for its first row."""
        start, size = shard.start, max(1, self.shard_rows // 128)
        while start < shard.stop:
            stop = min(start + size, shard.stop)
            yield self.table(Shard(shard.split, start, stop))
            start, size = stop, 2 * size

    def statistics(self) -> dict[str, float | None]:
        sentences = self.language.sentences("validation", 0, min(10_000, self.sizes["validation"]))
        arcs = np.abs(sentences.partner - sentences.ids.positions)[sentences.partner >= 0]
        return {
            "mean length": float(sentences.ids.lengths.mean()),
            "mean arc": float(arcs.mean()) if len(arcs) else None,
            "adjacent arcs": float((arcs == 1).mean()) if len(arcs) else None,
            "optimal loss": self.language.optimal_loss(sentences),
        }

    @cached_property
    def _words(self) -> pa.Array:
        return pa.array(self.language.words, pa.string())
