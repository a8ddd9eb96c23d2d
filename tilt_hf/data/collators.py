"""These collators pad tokenized rows into batches. `TransferTrainer` uses them by default."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedTokenizerBase

from tilt_hf.data.batches import Batch
from tilt_hf.errors import require
from tilt_hf.tokens import IGNORE

TokenizedRows = Sequence[Mapping[str, Any]]


@dataclass
class DataCollatorForCausalLM:
    """A collator that pads `input_ids` on the right and makes every token but the first a target.

    Unlike `DataCollatorForLanguageModeling`, it recognises padding by its position and not by its
    id, so an end token is still a target when the tokenizer also pads with it. Rows that already
    have `labels` keep them. A call returns tensors of `input_ids`, `attention_mask` and `labels`.

    Args:
        tokenizer: The model's tokenizer, which supplies the padding token.

    Raises:
        TiltError: If it is called on rows that have no `input_ids`.

    Examples:
        >>> from tilt_hf import DataCollatorForCausalLM, language_tokenizer
        >>> collator = DataCollatorForCausalLM(language_tokenizer("dyck"))
        >>> collator([{"input_ids": [2, 7, 3]}])["labels"]
        tensor([[-100,    7,    3]])
    """

    tokenizer: PreTrainedTokenizerBase

    def __call__(self, rows: TokenizedRows) -> Batch:
        batch = pad_inputs(rows, self.tokenizer)
        labels = pad_rows((row.get("labels", row["input_ids"]) for row in rows), IGNORE)
        labels[:, 0] = IGNORE
        return batch | {"labels": labels.masked_fill(batch["attention_mask"] == 0, IGNORE)}


@dataclass
class DataCollatorForClassification:
    """A collator that pads `input_ids`, and batches the column `label` or `labels` with them.

    A label may be one value for the row, or a list with a value for each token. A call returns
    tensors of `input_ids` and `attention_mask`, and of `labels` and `token_type_ids` if the rows
    have them.

    Args:
        tokenizer: The model's tokenizer, which supplies the padding token.
        padding_side: `"right"`, or `"left"` for a model that classifies from the last position.

    Raises:
        TiltError: If it is called on rows that have no `input_ids`.

    Examples:
        >>> from tilt_hf import DataCollatorForClassification, language_tokenizer
        >>> collator = DataCollatorForClassification(language_tokenizer("dyck"))
        >>> collator([{"input_ids": [2, 7], "label": 1}])["labels"]
        tensor([1])
    """

    tokenizer: PreTrainedTokenizerBase
    padding_side: str = "right"

    def __call__(self, rows: TokenizedRows) -> Batch:
        batch = pad_inputs(rows, self.tokenizer, self.padding_side)
        if "token_type_ids" in rows[0]:
            types = (row["token_type_ids"] for row in rows)
            batch["token_type_ids"] = pad_rows(types, 0, self.padding_side)
        column = next((name for name in ("labels", "label") if name in rows[0]), None)
        if column is None:
            return batch
        labels = [torch.as_tensor(row[column]) for row in rows]
        if labels[0].ndim:
            return batch | {"labels": pad_rows(labels, IGNORE, self.padding_side)}
        return batch | {"labels": torch.stack(labels)}


def pad_inputs(
    rows: TokenizedRows, tokenizer: PreTrainedTokenizerBase, side: str = "right"
) -> Batch:
    """Return the `input_ids` and the `attention_mask` of a batch."""
    require(
        "input_ids" in rows[0],
        f"The rows have no input_ids, only {', '.join(rows[0])}. Tokenize the dataset first.",
    )
    ids = [torch.as_tensor(row["input_ids"], dtype=torch.long) for row in rows]
    masks = [
        row["attention_mask"] if "attention_mask" in row else torch.ones_like(row_ids)
        for row, row_ids in zip(rows, ids, strict=True)
    ]
    pad_id = tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id
    return {
        "input_ids": pad_rows(ids, pad_id or 0, side),
        "attention_mask": pad_rows(masks, 0, side),
    }


def pad_rows(rows: Iterable[Any], value: int, side: str = "right") -> torch.Tensor:
    tensors = list(map(torch.as_tensor, rows))
    return pad_sequence(tensors, batch_first=True, padding_value=value, padding_side=side)
