"""This module has a tokenizer and a collator for training on an artificial language.

The rows of an artificial language have no start or end token, but `pretrain` trains on both. The
classes here add them, so that any other `Trainer` sees the same tokens.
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
    """A tokenizer that gives each sentence exactly one start token and one end token."""

    def __call__(self, text: Any = None, *args: Any, **kwargs: Any) -> BatchEncoding:
        """Tokenize as usual, but do not add a second end token if trl has already appended one."""
        if isinstance(text, str) and self.add_eos_token and kwargs.get("add_special_tokens", True):
            text = text.removesuffix(EOS)
        return super().__call__(text, *args, **kwargs)

    def pad(self, encoded_inputs: Any, *args: Any, **kwargs: Any) -> BatchEncoding:
        """Pad as usual, after adding special tokens to rows that come straight from the dataset.

        The collators of `transformers` call this method.
        """
        if isinstance(encoded_inputs, Sequence):
            encoded_inputs = [self._with_special_tokens(row) for row in encoded_inputs]
        return super().pad(encoded_inputs, *args, **kwargs)

    def _with_special_tokens(self, row: Mapping[str, Any]) -> Mapping[str, Any]:
        """Add the special tokens to a row that comes straight from the dataset."""
        ids = row["input_ids"]
        if "attention_mask" not in row and BOS_ID not in ids:
            ids = [BOS_ID, *map(int, ids), *([EOS_ID] if self.add_eos_token else [])]
        labels = row.get("labels")
        is_per_token = isinstance(labels, list) or getattr(labels, "ndim", 0) > 0
        require(
            not (is_per_token and len(row["labels"]) == len(ids) - 1 - self.add_eos_token),
            "These rows have a label for each word but none for the start and end tokens, "
            "because their language chooses which words are targets. A collator from "
            "transformers would lose those labels. Use DataCollatorForArtlang.",
        )
        return {**row, "input_ids": ids}

    def save_pretrained(self, *args: Any, **kwargs: Any) -> tuple[str, ...]:
        """Save this as a plain `PreTrainedTokenizerFast`, which loads without tilt_hf."""
        standard = copy.copy(self)
        standard.__class__ = PreTrainedTokenizerFast
        return standard.save_pretrained(*args, **kwargs)


def language_tokenizer(
    name: str | os.PathLike[str] | type[Language], *, add_eos: bool = True, **settings: Any
) -> PreTrainedTokenizerFast:
    """Build the tokenizer of an artificial language.

    Each word gets the id that it has in the rows of `load_artlang` and in `pretrain`. Five special
    tokens come before the words, so a model's `vocab_size` must be `len(tokenizer)`. The tokenizer
    adds the start and the end token to a text. Its `pad` method, which the collators of
    `transformers` call, also adds them to rows that come straight from the dataset.

    Args:
        name: The language's name, class or grammar file, as in `load_artlang`.
        add_eos: Whether to add the end token. Training needs it, and a prompt must not have it.
        **settings: The language's settings, as in `load_artlang`.

    Returns:
        A fast tokenizer of `transformers`.

    Raises:
        TiltError: If the language or a setting is unknown, or a value is out of range.

    Examples:
        >>> from tilt_hf import language_tokenizer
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
    """A collator that batches an artificial language as `pretrain` does for a causal model.

    Every word and the end token is a target. Some languages choose their own targets, and their
    rows have `labels`. Then only those labels are targets. The rows may come straight from
    `load_artlang`, or may have been tokenized without padding. A call returns tensors of
    `input_ids`, `attention_mask` and `labels`.

    Args:
        tokenizer: The language's tokenizer, from `language_tokenizer`. `Trainer` saves it with the
            model.

    Raises:
        TiltError: If it is called on rows whose ids are outside the tokenizer's vocabulary, or
            whose labels do not match their words.

    Examples:
        >>> from tilt_hf import DataCollatorForArtlang, language_tokenizer
        >>> collator = DataCollatorForArtlang(language_tokenizer("dyck"))
        >>> collator([{"input_ids": [7, 8]}])["labels"]
        tensor([[-100,    7,    8,    3]])
    """

    tokenizer: PreTrainedTokenizerBase

    def __call__(self, rows: Sequence[Mapping[str, Any]]) -> Batch:
        sentences = Ragged.from_rows(_strip_special_tokens(row["input_ids"]) for row in rows)
        require(
            sentences.values.max() < len(self.tokenizer),
            f"The rows have the token id {sentences.values.max()}, but the tokenizer has only "
            f"{len(self.tokenizer)} tokens. Pass language_tokenizer the same settings as you "
            "passed to load_artlang.",
        )
        if "labels" not in rows[0]:
            return causal_batch(sentences)
        labels = Ragged.from_rows(row["labels"] for row in rows)
        require(
            (labels.lengths == sentences.lengths).all(),
            "A row's labels must have one value for each word, and none for special tokens.",
        )
        return labelled_batch(sentences, labels)


def _strip_special_tokens(ids: Sequence[int]) -> Sequence[int]:
    """Remove the start and the end token, where the row has them."""
    start = int(ids[0] == BOS_ID)
    stop = len(ids) - int(ids[-1] == EOS_ID)
    return ids[start:stop]
