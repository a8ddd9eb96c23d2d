"""The task `lm` trains a language model on single sentences, between start and end tokens."""

from typing import Self

from transformers import AutoModelForCausalLM, PreTrainedModel, PreTrainedTokenizerBase

from tilt_hf.adapters import ModelAdapter
from tilt_hf.adapters.training_format import TrainingFormat
from tilt_hf.config.transfer import TransferConfig
from tilt_hf.data.batches import Batch, causal_batch
from tilt_hf.data.overlap import HeldOutText, as_passages, fingerprints
from tilt_hf.data.store import Splits
from tilt_hf.data.tokenizers import corpus_tokenizer, is_unspaced, tokenizer_digest, word_ids
from tilt_hf.errors import require
from tilt_hf.measures import Measure
from tilt_hf.models import TiltForCausalLM
from tilt_hf.reading import digest_texts
from tilt_hf.storage import Json
from tilt_hf.tasks.likelihood import loss_metrics, sequence_losses
from tilt_hf.tasks.task import MOST_UNKNOWN, Record, Task
from tilt_hf.tokens import BOS_ID, EOS_ID, FIRST_WORD_ID, UNK_ID, Ints, Ragged


class CausalTask(Task):
    """A task that trains a causal language model."""

    model_class = TiltForCausalLM
    auto_class = AutoModelForCausalLM
    is_lm = True


class LanguageModelling(CausalTask):
    """A task that trains a word-level language model on sentences and reports its perplexity."""

    def __init__(
        self,
        splits: Splits[str],
        tokenizer: PreTrainedTokenizerBase,
        adapter: ModelAdapter,
        settings: TransferConfig,
    ) -> None:
        vocabulary = tokenizer.get_vocab()
        self.ids = {split: word_ids(vocabulary, rows) for split, rows in splits.examples.items()}
        super().__init__(
            tokenizer, splits.identity, {s: ids.lengths for s, ids in self.ids.items()}
        )
        self.settings = settings
        longest = self.longest
        positions = adapter.max_positions or longest
        require(
            longest <= positions,
            f"A sentence of {splits.identity['name']} has {longest:,} tokens, but this model "
            f"accepts at most {positions:,}, and sentences are never truncated. Split the long "
            "sentences, or use a model with a longer context.",
        )
        for split in [split for split in self.ids if split != "train"]:
            _require_known_words(splits, split, float((self.ids[split].values == UNK_ID).mean()))
            sentences = sorted(splits.examples[split])
            size = sum(len(sentence.encode()) + 1 for sentence in sentences)
            self.measures[split] = Measure(
                digest_texts(sentences), size, True, tokenizer_digest(tokenizer)
            )
        if splits.store:
            self.watch_documents(splits.store, self.ids, by_sentence=True)
        else:
            self.trained_on = fingerprints(as_passages(splits.examples.get("train", ())))
            self.held_out = {
                s: HeldOutText.of(as_passages(splits.examples[s])) for s in self.measures
            }

    @property
    def training_format(self) -> TrainingFormat:
        return TrainingFormat(None, True, self.settings.tokenization, self.settings.language)

    @classmethod
    def load(
        cls,
        data: Splits[str],
        settings: TransferConfig,
        adapter: ModelAdapter,
        tokenizer: PreTrainedTokenizerBase,
    ) -> Self:
        if tokenizer is None:
            tokenizer = corpus_tokenizer(data.examples["train"], settings.vocab_size)
        return cls(data, tokenizer, adapter, settings)

    def collate(self, split: str, rows: Ints) -> Batch:
        return causal_batch(self.ids[split].take(rows))

    def records(self, model: PreTrainedModel, split: str) -> list[Record]:
        rows = Ragged.from_rows([BOS_ID, *row, EOS_ID] for row in self.ids[split].tolist())
        losses, counts = sequence_losses(model, rows, self.longest)
        return [{"loss": loss, "tokens": count} for loss, count in zip(losses, counts, strict=True)]

    def metrics(self, split: str, records: list[Record]) -> Json:
        tokens = sum(record["tokens"] for record in records)
        scores = loss_metrics((record["loss"] for record in records), tokens)
        return scores | {"unknown_rate": float((self.ids[split].values == UNK_ID).mean())}

    def facts(self) -> Json:
        # This counts the words, the unknown token and the end token, which gives the usual 10,000
        # for the Penn Treebank.
        return {"vocabulary_size": len(self.tokenizer) - FIRST_WORD_ID + 2}


def _require_known_words(splits: Splits[str], split: str, unknown: float) -> None:
    sample = " ".join(splits.examples[split][:200])
    advice = "Raise vocab_size, train on more text, or use subwords with --tokenizer bpe."
    if is_unspaced(sample):
        advice = "The text has no spaces between its words. For Japanese, use --tokenization mecab."
    require(
        unknown <= MOST_UNKNOWN,
        f"{unknown:.0%} of the {split} words of {splits.identity['name']} are not in the "
        f"vocabulary, so the perplexity would be meaningless. {advice}",
    )
