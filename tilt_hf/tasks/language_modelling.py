"""The target `lm`: each sentence on its own, between a start token and an end token."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, Self

from transformers import AutoModelForCausalLM

from tilt_hf.data.batches import Batch, causal_batch
from tilt_hf.data.corpus.sentences import Segmenter
from tilt_hf.data.files.splits import Reader, Splits
from tilt_hf.data.files.tables import documents
from tilt_hf.data.tokenizers import corpus_tokenizer, encode, is_unspaced
from tilt_hf.errors import TiltError, require
from tilt_hf.families import Family
from tilt_hf.models import TiltForCausalLM
from tilt_hf.settings.tasks import LM
from tilt_hf.settings.transferring import TransferSettings
from tilt_hf.tasks.task import MANY_UNKNOWN, Record, SavedRun, Task
from tilt_hf.tokens import FIRST_WORD_ID, UNK_ID, Ints

MAX_WORDS = 10_000  # in a sentence


class LanguageModelling(Task):
    model_class = TiltForCausalLM
    auto_class = AutoModelForCausalLM
    is_lm = True

    def __init__(self, splits: Splits[str], tokenizer: Any, family: Family) -> None:
        self.ids = {
            split: encode(tokenizer, map(str.split, sentences))
            for split, sentences in splits.examples.items()
        }
        super().__init__(
            tokenizer, splits.identity, {s: ids.lengths for s, ids in self.ids.items()}
        )
        self.family, self.scored_tokens = family, family.scored_tokens
        longest = self.longest
        positions = family.max_positions or longest
        require(
            longest <= positions,
            f"A sentence of {splits.identity['name']} has {longest:,} tokens, but this model has "
            f"{positions:,} positions, and no sentence is ever cut.",
        )
        split = next(split for split in self.ids if split != "train")
        _require_known_words(splits, split, float((self.ids[split].values == UNK_ID).mean()))
        specials = sum(
            int(((ids.values < FIRST_WORD_ID) & (ids.values != UNK_ID)).sum())
            for ids in self.ids.values()
        )
        if specials:
            self.notes.append(
                f"{specials:,} words of the text are <s>, </s>, <pad> or <mask>. Each is scored as "
                "a word, under that special token's id. Start and end tokens are added for you."
            )

    @classmethod
    def load(cls, settings: TransferSettings, family: Family, tokenizer: Any) -> Self:
        splits = _reader(settings).load(str(settings.data))
        tokenizer = corpus_tokenizer(splits.examples["train"], settings.vocab_size)
        return cls(splits, tokenizer, family).check_overlap(splits)

    @classmethod
    def restore(cls, run: SavedRun, data: str | None) -> Self:
        splits = _reader(run.settings).held_out(data, str(run.settings.data), run.results["data"])
        return cls(splits, run.tokenizer, run.family).check_overlap(splits, run)

    def collate(self, split: str, rows: Ints) -> Batch:
        return causal_batch(self.ids[split].take(rows))

    def training_batch(self, model: Any, rows: Ints) -> dict[str, Any]:
        return self.family.lm_inputs(model, self.collate("train", rows))

    def loss(self, model: Any, forward: Any, inputs: dict[str, Any], count: Any) -> Any:
        return self.family.lm_loss(model, forward, inputs, count)

    def predict(self, model: Any, batch: Batch) -> list[Record]:
        losses = self.family.score_tokens(model, batch)[0].cpu().double().sum(1).tolist()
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
        # The words, the unknown word and the end token: 10,000 for the Penn Treebank.
        return {"vocabulary_size": len(self.tokenizer) - FIRST_WORD_ID + 2}

    def warnings(self, metrics: dict[str, Any]) -> list[str]:
        unknown = max(v for name, v in metrics.items() if name.endswith("_unknown_rate"))
        warning = (
            f"{unknown:.0%} of the held-out words are unknown, and each is scored as one easy "
            "token, so the perplexity is too low. Raise vocab_size, or train on more text."
        )
        return [warning] * (unknown > MANY_UNKNOWN)


def _require_known_words(splits: Splits[str], split: str, unknown: float) -> None:
    sample = " ".join(splits.examples[split][:200])
    cure = "Raise vocab_size or train on more text, and check that both are in one language."
    if unspaced := is_unspaced(sample):
        cure = "The text has no spaces between its words. For Japanese, use --tokenization mecab."
    require(
        unknown <= (0.5 if unspaced else 0.95),
        f"{unknown:.0%} of the {split} words of {splits.identity['name']} are unknown, so a "
        f"perplexity would mean nothing. {cure}",
    )


def _reader(settings: TransferSettings) -> Reader[str]:
    segmenter = Segmenter(settings.tokenization or "given", settings.language or "en")
    return Reader(
        LM, partial(_sentences, settings.text_column, segmenter), str, str, settings.encoding
    )


def _sentences(
    column: str, segmenter: Segmenter, path: Path, encoding: str | None
) -> Iterator[str]:
    for document in documents(path, column, encoding):
        for words in segmenter(document):
            if len(words) > MAX_WORDS:
                raise TiltError(
                    f"{path} has a line of {len(words):,} words, starting "
                    f"{' '.join(words[:6])!r:.40}. A sentence may have {MAX_WORDS:,}, and none is "
                    "ever cut: put one sentence on each line, or set tokenization."
                )
            yield " ".join(words)
