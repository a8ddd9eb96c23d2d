"""The target `lm`: each sentence on its own, between a start mark and an end mark."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, Self

from transformers import PreTrainedTokenizerFast

from tilt_hf.data.batches import Batch, causal_batch
from tilt_hf.data.documents import documents
from tilt_hf.data.splits import Reader, Splits
from tilt_hf.data.tokenizer import corpus_tokenizer, encode
from tilt_hf.errors import require
from tilt_hf.models import TiltForCausalLM
from tilt_hf.settings.transferring import TransferSettings
from tilt_hf.tasks.task import Record, SavedRun, Source, Task
from tilt_hf.tokens import FIRST_WORD_ID, UNK_ID, Ints

MAX_WORDS = 10_000  # in a sentence


class LanguageModelling(Task):
    model_class = TiltForCausalLM
    selects_on = "loss"
    higher_is_better = False

    def __init__(self, splits: Splits[str], tokenizer: PreTrainedTokenizerFast) -> None:
        self.ids = {
            split: encode(tokenizer, map(str.split, sentences))
            for split, sentences in splits.examples.items()
        }
        super().__init__(
            tokenizer, splits.identity, {s: ids.lengths for s, ids in self.ids.items()}
        )
        marks = sum(
            int(((ids.values < FIRST_WORD_ID) & (ids.values != UNK_ID)).sum())
            for ids in self.ids.values()
        )
        if marks:
            self.notes.append(
                f"{marks:,} words of the text are <s>, </s>, <pad> or <mask>. Each is scored as a "
                "word, under that special token's id. Start and end marks are added for you."
            )

    @classmethod
    def load(cls, settings: TransferSettings, source: Source) -> Self:
        require(
            not source.config.bidirectional,
            "This encoder is bidirectional and sees the word that it should predict, so it does "
            "not fit the task lm. Use one pretrained with --objective clm.",
        )
        splits = _reader(settings).load(str(settings.data))
        tokenizer = corpus_tokenizer(splits.examples["train"], settings.vocab_size)
        return cls(splits, tokenizer).watch_for_copies(splits)

    @classmethod
    def restore(cls, run: SavedRun, data: str | None) -> Self:
        splits = _reader(run.settings).held_out(data, str(run.settings.data), run.results["data"])
        return cls(splits, run.tokenizer).watch_for_copies(splits, run)

    def collate(self, split: str, rows: Ints) -> Batch:
        return causal_batch(self.ids[split].take(rows))

    def predict(self, model: TiltForCausalLM, batch: Batch) -> list[Record]:
        losses = model.score_tokens(**batch)[0].cpu().double().sum(1).tolist()
        tokens = (batch["labels"] >= 0).sum(1).tolist()
        return [{"loss": loss, "tokens": count} for loss, count in zip(losses, tokens, strict=True)]

    def metrics(self, split: str, records: list[Record]) -> dict[str, Any]:
        from tilt_hf.tasks.metrics import Perplexity

        scores = Perplexity(keep_in_memory=True).compute(
            losses=[record["loss"] for record in records],
            tokens=[record["tokens"] for record in records],
        )
        return scores | {"unknown_rate": float((self.ids[split].values == UNK_ID).mean())}

    def facts(self) -> dict[str, Any]:
        # The words, the unknown word and the end mark: 10,000 for the Penn Treebank.
        return {"vocabulary_size": len(self.tokenizer) - FIRST_WORD_ID + 2}


def _reader(settings: TransferSettings) -> Reader[str]:
    return Reader("lm", partial(_sentences, column=settings.text_column), str, str)


def _sentences(path: Path, column: str) -> Iterator[str]:
    for document in documents(path, column):
        for line in document.split("\n"):
            words = line.split()
            require(
                len(words) <= MAX_WORDS,
                f"{path} has a line of {len(words):,} words, starting {line[:30]!r}. A sentence "
                f"may have {MAX_WORDS:,}, and none is ever cut: put one sentence on each line.",
            )
            if words:
                yield " ".join(words)
