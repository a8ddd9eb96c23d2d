"""This module reads tables that are already tokenized, with `input_ids` in place of text."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING

from tilt_hf.config.data_options import SPLIT_SETTINGS
from tilt_hf.data.files.csv_tables import TableFormat
from tilt_hf.data.files.objects import DatasetObject
from tilt_hf.data.files.resolve import DataSource
from tilt_hf.data.files.tables import Part, column_names, table_rows
from tilt_hf.errors import require
from tilt_hf.reading import is_table
from tilt_hf.storage import Json

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

IDS = "input_ids"
_MASK = "attention_mask"
_HUB_ROWS = 100_000  # the most rows that are read from each split of a Hub dataset


def columns_of(source: DataSource) -> list[str]:
    """Return the column names of the first table of `source`, or [] if it holds no tables."""
    first = next(chain.from_iterable(source.parts.values()), None)
    return column_names(first, source.options) if first and is_table(first) else []


def id_rows(part: Part, others: list[str], table_format: TableFormat) -> Iterator[Json]:
    """Yield each row's `input_ids` and the columns in `others`, with any padding removed."""
    columns = [IDS, *others, *{_MASK}.intersection(column_names(part, table_format))]
    for where, cells in table_rows(part, columns, table_format):
        row = dict(zip(columns, cells, strict=True))
        ids = row[IDS]
        mask = row.pop(_MASK, None)
        require(
            isinstance(ids, list) and all(type(value) is int and value >= 0 for value in ids),
            f"{where}: input_ids is {ids!r:.40}, but it must be a list of token ids.",
        )
        if mask and not all(mask):
            for name, values in row.items():
                if isinstance(values, list) and len(values) == len(mask):
                    row[name] = [
                        value for value, is_real in zip(values, mask, strict=True) if is_real
                    ]
        yield row


def require_in_vocabulary(largest: int, tokenizer: "PreTrainedTokenizerBase", name: str) -> None:
    require(
        largest < len(tokenizer),
        f"{name} has the token id {largest:,}, but the tokenizer has only {len(tokenizer):,} "
        "tokens. Give the tokenizer that made these ids.",
    )


@dataclass(frozen=True)
class TokenIdDecoder:
    """A decoder that adds a text column to rows that have only token ids.

    The text is used to split the rows, to check them for overlap and to count their bytes. The
    model still gets the user's ids, since tokenizing the text again might give different ones.

    Attributes:
        tokenizer: The tokenizer that made the ids. If it is None, each id is treated as a word.
        whole_inputs: Whether each row is a complete model input. If not, a row is a document, and
            its start and end tokens are dropped because the task adds its own.
    """

    tokenizer: "PreTrainedTokenizerBase | None"
    whole_inputs: bool = False

    def with_text(self, source: DataSource) -> DataSource:
        """Return `source` with a text column that is decoded from its column `input_ids`.

        It is returned unchanged if it already has text, or has no `input_ids`.
        """
        options = source.options
        columns = columns_of(source)
        if options.text_column in columns or IDS not in columns:
            return source
        require(
            not options.text_pair_column,
            f"{source.name} has only input_ids, so text_pair_column does nothing. Leave it out.",
        )
        tables = {}
        ids_by_text = {}
        for split, parts in source.parts.items():
            others = [*{options.label_column}.intersection(column_names(parts[0], options))]
            rows = chain.from_iterable(id_rows(part, others, options) for part in parts)
            split_rows = list(islice(rows, _HUB_ROWS if source.hub else None))
            for row in split_rows:
                ids = self._strip_special_ids(row.pop(IDS), source.name)
                row[options.text_column] = text = self._decode(ids)
                ids_by_text[text.strip()] = ids
            tables[split] = _table_like(split_rows, parts[0])
        reset_options: Json = {"source_split": "train", **dict.fromkeys(SPLIT_SETTINGS)}
        return replace(
            source,
            options=replace(options, **reset_options),
            files={},
            hub=None,
            root=None,
            others=[],
            tables=DatasetObject.of(tables, name=source.name).splits,
            token_ids=ids_by_text if self.tokenizer is not None else None,
        )

    @cached_property
    def _boundary_ids(self) -> set[int | None]:
        names = ("bos", "eos", "cls", "sep", "pad")
        return {getattr(self.tokenizer, f"{name}_token_id", None) for name in names}

    def _strip_special_ids(self, ids: list[int], name: str) -> list[int]:
        if self.tokenizer is None:
            return ids
        require_in_vocabulary(max(ids, default=0), self.tokenizer, name)
        if self.whole_inputs:
            return ids
        start = 0
        stop = len(ids)
        while start < stop and ids[start] in self._boundary_ids:
            start += 1
        while start < stop and ids[stop - 1] in self._boundary_ids:
            stop -= 1
        unknown = self.tokenizer.unk_token_id
        require(
            unknown in self._boundary_ids or unknown not in ids,
            f"The input_ids of {name} include the tokenizer's unknown token. The text that it "
            "replaced would not be scored, so bits per byte would be too low. Use a tokenizer "
            "that can encode any text, such as a byte-level BPE.",
        )
        return ids[start:stop]

    def _decode(self, ids: list[int]) -> str:
        if self.tokenizer is None:
            return " ".join(map(str, ids))
        options = {"skip_special_tokens": not self.whole_inputs}
        return self.tokenizer.decode(ids, clean_up_tokenization_spaces=False, **options)


def _table_like(rows: list[Json], original: Part) -> object:
    """Build a `Dataset` of `rows` that keeps the features, such as class names, of `original`."""
    from datasets import Dataset

    table = Dataset.from_list(rows)
    features: Mapping[str, object] = (
        {}
        if isinstance(original, Path)
        else getattr(getattr(original, "table", None), "features", {})
    )
    for name in features.keys() & table.column_names:
        table = table.cast_column(name, features[name])
    return table
