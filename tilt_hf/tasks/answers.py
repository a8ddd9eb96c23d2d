"""The task `answers` tests a model, without training, on generated recall problems such as `mqar`.

Each generated sequence has marked positions, its answers, whose words the model must predict.
"""

from collections import Counter

import numpy as np
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from tilt_hf.adapters import ModelAdapter, adapter_for
from tilt_hf.config.transfer import TransferConfig
from tilt_hf.data.batches import Batch, batches_by_length, labelled_batch
from tilt_hf.data.load import ScoredSource
from tilt_hf.data.pretraining.sources import language_fingerprint, language_for
from tilt_hf.data.tokenizers import is_word_level, tokenizer_digest
from tilt_hf.errors import require
from tilt_hf.measures import Measure
from tilt_hf.storage import Json, value_digest
from tilt_hf.tasks.likelihood import loss_metrics
from tilt_hf.tasks.pretraining_source import trained_range
from tilt_hf.tasks.task import Record, Scoring, evaluation_mode, map_across_ranks
from tilt_hf.tokens import IGNORE, SPECIAL_TOKENS, Ints

_SPLITS = ("validation", "test")
_ROWS = 1000  # the default number of rows in each split
_LENGTH_BINS = 10


class Answers(Scoring):
    """Scores how often the correct answer is the model's likeliest word in the whole vocabulary."""

    added_tokens = 2

    def __init__(
        self,
        data: ScoredSource,
        settings: TransferConfig,
        adapter: ModelAdapter,
        tokenizer: PreTrainedTokenizerBase,
    ) -> None:
        source = data.settings
        language = language_for(source)
        require(
            language and language.has_labels and not source.perturb,
            f"{source.source} has no answers to score. The task 'answers' is only for languages "
            "whose rows have marked answers, such as mqar and parity_check. Use the task 'lm' or "
            "'pairs' instead.",
        )
        assert language
        words = [*SPECIAL_TOKENS, *language.words]
        require(
            is_word_level(tokenizer)
            and tokenizer.convert_ids_to_tokens(range(len(words))) == words,
            f"This model's vocabulary does not match that of the language {language.address} with "
            "these settings. Score a model that was pretrained on that language, with one token "
            "for each word.",
        )
        count = settings.num_examples or _ROWS
        self.rows = {split: language.sentences(split, 0, count) for split in _SPLITS}
        self.chance_level = language.chance_level
        trained = data.results["source"] if data.results else {}
        identity = language.full_identity()
        self.is_as_trained = all(trained.get(name) == value for name, value in identity.items())
        self.trained_range = trained_range(settings, data)

        digest = value_digest(
            [language_fingerprint(language), identity.get("lengths"), identity.get("options")]
        )
        examples = dict.fromkeys(_SPLITS, count)
        super().__init__(
            tokenizer,
            {"name": language.address, "sha256": digest, "examples": examples},
            {split: rows.ids.lengths for split, rows in self.rows.items()},
        )
        for split in _SPLITS:
            self.measures[split] = Measure(
                value_digest([digest, split, count]), None, False, tokenizer_digest(tokenizer)
            )
        require(
            self.longest <= (adapter.max_positions or self.longest),
            f"A row of the language has {self.longest:,} tokens, but this model accepts at most "
            f"{adapter.max_positions or 0:,}. Score it on shorter rows.",
        )

    def collate(self, split: str, rows: Ints) -> Batch:
        sentences = self.rows[split].take(rows)
        assert sentences.targets is not None
        return labelled_batch(sentences.ids, sentences.targets)

    def records(self, model: PreTrainedModel, split: str) -> list[Record]:
        adapter = adapter_for(model.config)
        lengths = self.lengths[split]

        def score(rows: Ints) -> np.ndarray:
            batch = self.collate(split, rows)
            losses, hits = adapter.score_tokens(model, batch)
            answers = (batch["labels"] != IGNORE).sum(1)
            return np.stack([rows, answers, hits.sum(1), losses.sum(1)], axis=1)

        with evaluation_mode(model):
            table = np.concatenate(
                map_across_ranks(score, batches_by_length(lengths, adapter.scored_tokens))
            )
        return [
            {"length": int(lengths[int(row)]), "answers": int(answers), "right": int(right)}
            | {"loss": loss}
            for row, answers, right, loss in sorted(table.tolist())
        ]

    def metrics(self, split: str, records: list[Record]) -> Json:
        answers = sum(record["answers"] for record in records)
        metrics = {
            "accuracy": sum(record["right"] for record in records) / answers,
            "loss": loss_metrics((record["loss"] for record in records), answers)["loss"],
            "answers": answers,
            "accuracy_by_length": _accuracy_by_length(records),
        }
        chance = {} if self.chance_level is None else {"chance_accuracy": self.chance_level}
        return metrics | chance

    def facts(self) -> Json:
        return {"is_as_trained": self.is_as_trained} | self.trained_range


def _accuracy_by_length(records: list[Record]) -> dict[str, float]:
    """Return the accuracy in bins of sequence length, keyed by the longest length in each bin.

    All bins have the same width. That is a power of two, so that runs with different seeds, whose
    lengths differ a little, usually get the same bins.
    """
    lengths = [record["length"] for record in records]
    width = 2 ** ((max(lengths) - min(lengths)) // (2 * _LENGTH_BINS)).bit_length()
    right: Counter[int] = Counter()
    answers: Counter[int] = Counter()
    for record in records:
        end = -(-record["length"] // width) * width
        right[end] += record["right"]
        answers[end] += record["answers"]
    return {str(end): right[end] / answers[end] for end in sorted(answers) if answers[end] >= 10}
