"""The target `lm`: each sentence on its own, between a start mark and an end mark."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, Self

from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from tilt_hf.data.batches import Batch, causal_batch
from tilt_hf.data.corpus.segmenting import Segmenter
from tilt_hf.data.files.documents import documents
from tilt_hf.data.files.splits import Reader, Splits
from tilt_hf.data.tokenizing.words import corpus_tokenizer, encode
from tilt_hf.errors import TiltError, require
from tilt_hf.models import TiltConfig, TiltForCausalLM
from tilt_hf.settings.transferring import TransferSettings
from tilt_hf.tasks.task import Body, Record, SavedRun, Task
from tilt_hf.tasks.token_scores import causal_loss, score_tokens
from tilt_hf.tokens import FIRST_WORD_ID, UNK_ID, Ints

MAX_WORDS = 10_000  # in a sentence


class LanguageModelling(Task):
    model_class = TiltForCausalLM
    selects_on = "loss"
    higher_is_better = False
    stock_class = AutoModelForCausalLM

    def __init__(self, splits: Splits[str], tokenizer: PreTrainedTokenizerFast, body: Any) -> None:
        self.ids = {
            split: encode(tokenizer, map(str.split, sentences))
            for split, sentences in splits.examples.items()
        }
        super().__init__(
            tokenizer, splits.identity, {s: ids.lengths for s, ids in self.ids.items()}
        )
        if not isinstance(body, TiltConfig):
            self.loss_of, self.scored_tokens = causal_loss, 2048  # it holds all its logits
            longest = max(int(part.max()) for part in self.lengths.values()) + 2
            positions = getattr(body, "max_position_embeddings", None) or longest
            require(
                longest <= positions,
                f"A sentence of {splits.identity['name']} has {longest:,} tokens, but this model "
                f"has {positions:,} positions, and no sentence is ever cut.",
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
    def load(cls, settings: TransferSettings, source: Body) -> Self:
        require(
            not source.bidirectional,
            "This encoder is bidirectional and sees the word that it should predict, so it does "
            "not fit the task lm. Use one pretrained with --objective clm.",
        )
        splits = _reader(settings).load(str(settings.data))
        tokenizer = corpus_tokenizer(splits.examples["train"], settings.vocab_size)
        return cls(splits, tokenizer, source.config).watch_for_copies(splits)

    @classmethod
    def restore(cls, run: SavedRun, data: str | None) -> Self:
        splits = _reader(run.settings).held_out(data, str(run.settings.data), run.results["data"])
        return cls(splits, run.tokenizer, run.config).watch_for_copies(splits, run)

    def collate(self, split: str, rows: Ints) -> Batch:
        return causal_batch(self.ids[split].take(rows))

    def predict(self, model: Any, batch: Batch) -> list[Record]:
        losses = score_tokens(model, batch, is_causal=True)[0].cpu().double().sum(1).tolist()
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
    segmenter = Segmenter(settings.tokenization or "given", settings.language or "en")
    return Reader("lm", partial(_sentences, settings.text_column, segmenter), str, str)


def _sentences(column: str, segmenter: Segmenter, path: Path) -> Iterator[str]:
    for document in documents(path, column):
        for words in segmenter(document):
            if len(words) > MAX_WORDS:
                raise TiltError(
                    f"{path} has a line of {len(words):,} words, starting "
                    f"{' '.join(words[:6])!r:.40}. A sentence may have {MAX_WORDS:,}, and none is "
                    "ever cut: put one sentence on each line, or set tokenization."
                )
            yield " ".join(words)
