"""The tokenizer and the collator that train on a language's rows in any `Trainer`.

The rows of a language have no start or end token, and `pretrain` trains on both. These parts add
them, so that another loop sees the same tokens.
"""

import copy
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from transformers import BatchEncoding, PreTrainedTokenizerBase, PreTrainedTokenizerFast

from tilt_hf.data.batches import Batch, causal_batch, labelled_batch
from tilt_hf.data.tokenizers import word_tokenizer
from tilt_hf.errors import require
from tilt_hf.synthetic.language import Language
from tilt_hf.synthetic.registry import get_language
from tilt_hf.tokens import BOS_ID, EOS, EOS_ID, Ragged


class _LanguageTokenizer(PreTrainedTokenizerFast):
    """Gives each sentence one start and one end token, however a training tool passes it."""

    def __call__(self, text: Any = None, *args: Any, **kwargs: Any) -> BatchEncoding:
        """Tokenize as usual, but add no second end token to a text that trl has given one."""
        if isinstance(text, str) and self.add_eos_token and kwargs.get("add_special_tokens", True):
            text = text.removesuffix(EOS)
        return super().__call__(text, *args, **kwargs)

    def pad(self, encoded_inputs: Any, *args: Any, **kwargs: Any) -> BatchEncoding:
        """Pad as usual. The stock collators call this, also with rows that were not tokenized."""
        if isinstance(encoded_inputs, Sequence):
            encoded_inputs = [self._completed(row) for row in encoded_inputs]
        return super().pad(encoded_inputs, *args, **kwargs)

    def _completed(self, row: Mapping[str, Any]) -> Mapping[str, Any]:
        """Add the special tokens to a row that comes straight from the dataset."""
        ids = row["input_ids"]
        if "attention_mask" not in row and BOS_ID not in ids:
            ids = [BOS_ID, *map(int, ids), *([EOS_ID] if self.add_eos_token else [])]
        labels = row.get("labels")
        is_per_token = isinstance(labels, list) or getattr(labels, "ndim", 0) > 0
        require(
            not (is_per_token and len(row["labels"]) == len(ids) - 1 - self.add_eos_token),
            "These rows have labels for their words alone, as a language that chooses its targets "
            "does. A stock collator would lose them: use DataCollatorForArtlang.",
        )
        return {**row, "input_ids": ids}

    def save_pretrained(self, *args: Any, **kwargs: Any) -> tuple[str, ...]:
        """Save it as a stock tokenizer, which loads without tilt_hf."""
        stock = copy.copy(self)
        stock.__class__ = PreTrainedTokenizerFast
        return stock.save_pretrained(*args, **kwargs)


def language_tokenizer(
    name: str | os.PathLike[str] | type[Language], *, add_eos: bool = True, **settings: Any
) -> PreTrainedTokenizerFast:
    """Build the tokenizer of an artificial language.

    It gives each word the id that it has in `load_artlang`'s rows and in `pretrain`. It has five
    special tokens before the words, so a model's `vocab_size` must be `len(tokenizer)`. It adds the
    start and the end token to a text. Its `pad`, which the stock collators call, adds them to rows
    that come straight from the dataset.

    Args:
        name: The language, as in `load_artlang`.
        add_eos: Whether to add the end token. Training needs it, and a prompt must not have it.
        settings: The language's settings, as in `load_artlang`.

    Returns:
        A fast tokenizer of `transformers`.

    Raises:
        TiltError: If the language or a setting is unknown or out of range.

    Examples:
        >>> tokenizer = language_tokenizer("zipf_nesting_dependency", vocab_size=100)
        >>> len(tokenizer), tokenizer("<1 1>")["input_ids"]
        (105, [2, 7, 8, 3])
    """
    language = get_language(name if isinstance(name, type) else os.fspath(name), **settings)
    tokenizer = word_tokenizer(language.words)
    tokenizer.__class__ = _LanguageTokenizer
    tokenizer.add_eos_token = add_eos
    return tokenizer


@dataclass
class DataCollatorForArtlang:
    """Turn the rows of a language into the batches that `pretrain` gives a causal model.

    Every word and the end token is a target. If the rows have `labels`, because the language
    chooses its targets, only those are. The rows may come straight from `load_artlang`, or have
    been tokenized without padding.

    Args:
        tokenizer: The language's tokenizer. `Trainer` saves it with the model.

    Raises:
        TiltError: On a call, if the rows have ids beyond the tokenizer's, or labels that do not
            match their words.

    Examples:
        >>> collator = DataCollatorForArtlang(language_tokenizer("previous_word"))
        >>> trainer = Trainer(model, args, collator, load_artlang("previous_word", "train"))
    """

    tokenizer: PreTrainedTokenizerBase

    def __call__(self, rows: Sequence[Mapping[str, Any]]) -> Batch:
        sentences = Ragged.from_rows(_words_of(row["input_ids"]) for row in rows)
        require(
            sentences.values.max() < len(self.tokenizer),
            f"The rows have the id {sentences.values.max()}, but the tokenizer has only "
            f"{len(self.tokenizer)} tokens. Give language_tokenizer the dataset's settings.",
        )
        if "labels" not in rows[0]:
            return causal_batch(sentences)
        labels = Ragged.from_rows(row["labels"] for row in rows)
        require(
            (labels.lengths == sentences.lengths).all(),
            "A row's labels must have one value for each word, and none for special tokens.",
        )
        return labelled_batch(sentences, labels)


def _words_of(ids: Sequence[int]) -> Sequence[int]:
    """Remove the start and the end token, where the row has them."""
    start = int(ids[0] == BOS_ID)
    stop = len(ids) - int(ids[-1] == EOS_ID)
    return ids[start:stop]
