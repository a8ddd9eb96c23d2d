"""Tables whose rows are tokenized already: they have `input_ids` and no text."""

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
_HUB_ROWS = 100_000  # that are read of each split of a Hub dataset, as for text


def columns_of(source: DataSource) -> list[str]:
    """Return the columns of the first table of `source`, or none if it is not a table."""
    first = next(chain.from_iterable(source.parts.values()), None)
    return column_names(first, source.options) if first and is_table(first) else []


def id_rows(part: Part, others: list[str], form: TableFormat) -> Iterator[Json]:
    """Read each row's ids and `others` of its columns, without the padding that a mask marks."""
    columns = [IDS, *others, *{_MASK}.intersection(column_names(part, form))]
    for where, cells in table_rows(part, columns, form):
        row = dict(zip(columns, cells, strict=True))
        ids, mask = row[IDS], row.pop(_MASK, None)
        require(
            isinstance(ids, list) and all(type(one) is int and one >= 0 for one in ids),
            f"{where}: input_ids is {ids!r:.40}, but it must be a list of token ids.",
        )
        if mask and not all(mask):
            for name, values in row.items():
                if isinstance(values, list) and len(values) == len(mask):
                    row[name] = [one for one, is_real in zip(values, mask, strict=True) if is_real]
        yield row


def require_in_vocabulary(largest: int, tokenizer: "PreTrainedTokenizerBase", name: str) -> None:
    require(
        largest < len(tokenizer),
        f"{name} has the token id {largest:,}, but the tokenizer has only {len(tokenizer):,} "
        "tokens. Give the tokenizer that made these ids.",
    )


@dataclass(frozen=True)
class TokenIdDecoder:
    """Gives rows of ids a text, by which they are split, checked for overlap and measured.

    A model still gets the ids that the user gave, which the text might not tokenize to.

    Attributes:
        tokenizer: The one that made the ids. Without it, each id is a word.
        whole_inputs: Whether a row is a model's whole input. Otherwise it is a document, and its
            start and end tokens are dropped, since the task adds its own.
    """

    tokenizer: "PreTrainedTokenizerBase | None"
    whole_inputs: bool = False

    def with_text(self, source: DataSource) -> DataSource:
        """Return `source` with a column of text, if it has only ids."""
        options = source.options
        columns = columns_of(source)
        if options.text_column in columns or IDS not in columns:
            return source
        require(
            not options.text_pair_column,
            f"{source.name} has only input_ids, so text_pair_column does nothing. Leave it out.",
        )
        tables, ids_by_text = {}, {}
        for split, parts in source.parts.items():
            others = [*{options.label_column}.intersection(column_names(parts[0], options))]
            rows = chain.from_iterable(id_rows(part, others, options) for part in parts)
            kept = list(islice(rows, _HUB_ROWS if source.hub else None))
            for row in kept:
                ids = self._trimmed(row.pop(IDS), source.name)
                row[options.text_column] = text = self._text(ids)
                ids_by_text[text.strip()] = ids
            tables[split] = _table_like(kept, parts[0])
        settled: Json = {"source_split": "train", **dict.fromkeys(SPLIT_SETTINGS)}
        return replace(
            source,
            options=replace(options, **settled),
            files={},
            hub=None,
            root=None,
            others=[],
            tables=DatasetObject.of(tables, name=source.name).splits,
            token_ids=ids_by_text if self.tokenizer is not None else None,
        )

    @cached_property
    def _ends(self) -> set[int | None]:
        names = ("bos", "eos", "cls", "sep", "pad")
        return {getattr(self.tokenizer, f"{name}_token_id", None) for name in names}

    def _trimmed(self, ids: list[int], name: str) -> list[int]:
        if self.tokenizer is None:
            return ids
        require_in_vocabulary(max(ids, default=0), self.tokenizer, name)
        if self.whole_inputs:
            return ids
        start, stop = 0, len(ids)
        while start < stop and ids[start] in self._ends:
            start += 1
        while start < stop and ids[stop - 1] in self._ends:
            stop -= 1
        unknown = self.tokenizer.unk_token_id
        require(
            unknown in self._ends or unknown not in ids,
            f"The ids of {name} include the tokenizer's unknown token, so bits per byte would not "
            "pay for all the text. Use a tokenizer that spells everything.",
        )
        return ids[start:stop]

    def _text(self, ids: list[int]) -> str:
        if self.tokenizer is None:
            return " ".join(map(str, ids))
        options = {"skip_special_tokens": not self.whole_inputs}
        return self.tokenizer.decode(ids, clean_up_tokenization_spaces=False, **options)


def _table_like(rows: list[Json], original: Part) -> object:
    """Make a dataset of `rows`, with the classes of the split that they came from."""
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
