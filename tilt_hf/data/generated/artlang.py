"""Defines the dataset `artlang`, which has one config for each artificial language."""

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
# A shard has at most this many tokens, so a language of long sentences has fewer rows per shard.
_SHARD_TOKENS = 4_000_000


class LanguageConfig(GeneratedConfig):
    """One artificial language with its settings and split sizes, as a dataset config."""

    repo = "artlang"
    file_format = "arrow"
    published_names: ClassVar = sorted(PUBLISHED_NAMES, key=lambda name: name != DEFAULT_LANGUAGE)
    names: ClassVar = [name + suffix for name in published_names for suffix in ("", FULL)]
    names += [name for name in LANGUAGES if name not in PUBLISHED_NAMES]
    about: ClassVar = {
        "title": "Artificial languages",
        "summary": "These are the artificial languages of Ri & Tsuruoka (2022) and of later work. "
        "They are for pretraining a model and measuring what transfers to real tasks. The lengths "
        "`wikipedia` are the histogram of sentence lengths that Ri & Tsuruoka measured on English "
        "Wikipedia.",
        "columns": {
            "text": "The sentence, with spaces between its tokens.",
            "input_ids": "The token ids, without start and end tokens. Ids 0 to 4 are reserved "
            "for special tokens.",
            "partner": "For each token, the position of the token that it is paired with, such as "
            "its matching bracket. Positions count from 0, and -1 means none.",
            "labels": "The id to predict at each position, or -100 for none. Only some languages "
            "have this column.",
        },
        "method": "The statistics are measured on each validation split. An arc joins an opening "
        "token to its closing token, and its length is the distance between them. The optimal "
        "loss is that of a model that knows the language perfectly, in nats per token, counting "
        "the end token.",
        "tasks": ["text-generation", "fill-mask"],
    }

    def __init__(self, name: str, language: Language, sizes: dict[str, int]) -> None:
        self.name = name
        self.language = language
        self.sizes = sizes
        self.description = language.description
        numbers = datasets.List(datasets.Value("int32"))
        columns = {"text": datasets.Value("string"), "input_ids": numbers, "partner": numbers}
        self.features = datasets.Features(
            columns | ({"labels": numbers} if language.has_labels else {})
        )
        # `language.longest` includes a margin of one bracket pair.
        longest = max(1, language.longest - 2)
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
        """Yield the rows of a shard in tables that start small and double in size.

        A shuffled stream opens ten shards before it gives its first row, so a small first table
        makes it start sooner.
        """
        start = shard.start
        size = max(1, self.shard_rows // 128)
        while start < shard.stop:
            stop = min(start + size, shard.stop)
            yield self.table(Shard(shard.split, start, stop))
            start = stop
            size = 2 * size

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
