"""The base class of synthetic tasks, such as recall and parity, that compare architectures."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from tilt_hf.errors import require
from tilt_hf.storage import Json
from tilt_hf.synthetic.language import Language, Sentences, Span
from tilt_hf.tokens import FIRST_WORD_ID, IGNORE, Ints, Ragged, offsets_of

# In a table of answers, this marks a position that has no answer.
UNSCORED = -1


class SequenceTask(Language, ABC):
    """Generated data in which each sequence is a problem, and only its answers count in the loss.

    The label at a position is the answer that a causal model must give after it has read the
    tokens before that position.

    Attributes:
        published_settings: The `vocab_size` and `lengths` that apply unless others are given.
        added_tokens: How many tokens a row has beyond the length that `lengths` counts.
    """

    has_labels = True
    uses = frozenset()
    published_settings: ClassVar[Mapping[str, Any]]
    added_tokens = 0

    @property
    def longest(self) -> int:
        return max(self.settings.length_counts) + self.added_tokens

    @abstractmethod
    def problems(self, span: Span, lengths: Ints) -> tuple[Ints, Ints, Ints]:
        """Generate a batch of random problems, one in each row, with their answers.

        Args:
            span: The rows to make, and the source of their random draws.
            lengths: The length that was drawn for each row.

        Returns:
            The words and the answers, both as [rows, width] indices into `words`, and the number
            of tokens to keep of each row. A position without an answer holds `UNSCORED`.
        """

    def generate(self, span: Span) -> Sentences:
        lengths = self.lengths(span.draws("length", 1)[:, 0]).astype(np.int64)
        words, answers, row_lengths = self.problems(span, lengths)
        is_kept = np.arange(words.shape[1]) < row_lengths[:, None]
        ids = (words[is_kept] + FIRST_WORD_ID).astype(np.int32, copy=False)
        answers = answers[is_kept]
        labels = np.where(answers == UNSCORED, IGNORE, answers + FIRST_WORD_ID)
        return Sentences(
            Ragged(ids, offsets_of(row_lengths)),
            partner=np.full(len(ids), -1, np.int32),
            labels=labels.astype(np.int32, copy=False),
        )

    def as_line(self, row: Json) -> str:
        """Return the row's text, a tab, and its answers."""
        answers = (self.words[label - FIRST_WORD_ID] for label in row["labels"] if label != IGNORE)
        return f"{row['text']}\t{' '.join(answers)}"

    def require_length(self, needed: int, purpose: str) -> None:
        """Raise an error if the settings allow a row of fewer than `needed` tokens."""
        shortest = min(self.settings.length_counts)
        require(
            shortest >= needed,
            f"The task {self.name} needs rows of at least {needed:,} tokens {purpose}, but the "
            f"setting lengths allows rows of {shortest:,}. Raise lengths.",
        )

    def require_vocab_size(self, needed: int, purpose: str) -> None:
        """Raise an error if `vocab_size` is less than `needed`."""
        require(
            self.settings.vocab_size >= needed,
            f"The task {self.name} needs a vocab_size of at least {needed:,} {purpose}, not "
            f"{self.settings.vocab_size:,}.",
        )
