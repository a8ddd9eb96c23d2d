"""Scores a language model that was trained on single sentences, one sentence at a time."""

from collections.abc import Iterable, Iterator
from itertools import chain

import numpy as np
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from tilt_hf.adapters.training_format import TrainingFormat
from tilt_hf.data.files.text import Passage
from tilt_hf.data.store import Store
from tilt_hf.data.text.segmenting import Segmenter
from tilt_hf.data.text.sentences import segment_passages
from tilt_hf.data.text.subwords import require_nothing_lost
from tilt_hf.data.tokenizers import (
    is_word_level,
    plain_ids,
    start_id,
    tokenizer_digest,
    without_markers,
)
from tilt_hf.errors import require
from tilt_hf.storage import Json
from tilt_hf.tasks.likelihood import loss_metrics, sequence_losses
from tilt_hf.tasks.task import MOST_UNKNOWN, Record, Task, text_measure
from tilt_hf.tokens import FIRST_WORD_ID, Ragged


def sentences_as_trained(
    passages: Iterable[Passage], trained: TrainingFormat, tokenizer: PreTrainedTokenizerBase
) -> Iterator[list[str]]:
    """Split each text in `passages` into sentences, formatted like the model's training data.

    For example, pretraining with a subword tokenizer puts a space before every word, including the
    first, so these sentences then start with a space too.
    """
    segmenter = Segmenter(trained.tokenization or "given", trained.language or "en")
    space = "" if is_word_level(tokenizer) else " "
    for _, sentences in segment_passages(passages, segmenter):
        yield [space + sentence for sentence in map(without_markers, sentences) if sentence]


class ScoredSentences(Task):
    """Scores each sentence separately, with its end token if the model learned to predict one."""

    is_lm = True
    added_tokens = 0

    def __init__(
        self,
        documents: Store[Passage],
        tokenizer: PreTrainedTokenizerBase,
        trained: TrainingFormat,
        context: int,
    ) -> None:
        self.documents = documents
        self.trained = trained
        self.context = context
        self.ids: dict[str, Ragged] = {}
        self.unknown: dict[str, float] = {}
        self.scored_bytes: dict[str, int] = {}  # this counts one byte for each sentence's end
        name = documents.identity["name"]
        splits = [s for s in documents.rows if s != "train"]
        start = start_id(tokenizer)
        ending = [tokenizer.eos_token_id] if trained.ends else []
        for split in splits:
            texts = list(chain(*sentences_as_trained(documents.rows[split], trained, tokenizer)))
            require_nothing_lost(tokenizer, texts, name)
            self.scored_bytes[split] = sum(len(text.strip().encode()) + 1 for text in texts)
            rows = plain_ids(tokenizer, texts)
            unknown = sum(row.count(tokenizer.unk_token_id) for row in rows)
            self.unknown[split] = unknown / max(1, sum(map(len, rows)))
            require(
                self.unknown[split] <= MOST_UNKNOWN,
                f"{self.unknown[split]:.0%} of the {split} words of {name} are not in this "
                "model's vocabulary, so the perplexity would be meaningless. Transfer the model "
                "to this text first.",
            )
            self.ids[split] = Ragged.from_rows([start, *row, *ending] for row in rows)
        identity = documents.identity | {"tokenizer_sha256": tokenizer_digest(tokenizer)}
        super().__init__(tokenizer, identity, {s: ids.lengths - 1 for s, ids in self.ids.items()})
        self.measures = {s: text_measure(documents, s, tokenizer, trained.ends) for s in splits}
        self.watch_documents(documents, splits, by_sentence=True)

    @property
    def longest(self) -> int:
        return min(self.context, super().longest)

    def examples(self, split: str, count: int) -> list[list[int]]:
        return self.ids[split].take(np.arange(min(count, len(self.ids[split])))).tolist()

    def records(self, model: PreTrainedModel, split: str) -> list[Record]:
        losses, counts = sequence_losses(model, self.ids[split], self.context)
        return [{"loss": loss, "tokens": n} for loss, n in zip(losses, counts, strict=True)]

    def metrics(self, split: str, records: list[Record]) -> Json:
        """Return the perplexity, and also the bits per byte if the tokens cover the whole text.

        They do not if the tokenizer has dropped white space, or replaced a word by the unknown
        token.
        """
        tokens = sum(record["tokens"] for record in records)
        size = int(self.documents.rows[split].field("bytes").sum())
        is_exact = not self.unknown[split] and self.trained.tokenization in (None, "given")
        is_exact = is_exact and size <= 1.001 * self.scored_bytes[split]
        scores = loss_metrics(
            (record["loss"] for record in records), tokens, size if is_exact else None
        )
        return scores | {"unknown_rate": self.unknown[split]}

    def facts(self) -> Json:
        size = len(self.tokenizer)
        words = (
            {"vocabulary_size": size - FIRST_WORD_ID + 2} if is_word_level(self.tokenizer) else {}
        )
        return {"tokenizer_size": size, "context_length": self.context} | words
