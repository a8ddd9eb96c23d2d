"""This module scores a model on the validation split of the data that it is pretrained on."""

import numpy as np
from transformers import PreTrainedModel

from tilt_hf.adapters import adapter_for
from tilt_hf.data.batches import Batch
from tilt_hf.data.pretraining.objectives import PretrainingData
from tilt_hf.errors import require
from tilt_hf.measures import Measure
from tilt_hf.reading import digest_texts
from tilt_hf.storage import Json
from tilt_hf.tasks.likelihood import loss_metrics
from tilt_hf.tasks.task import evaluation_mode, map_across_ranks
from tilt_hf.tokens import IGNORE, SPECIAL_TOKENS, Ints, Ragged


class SourceValidation:
    """This callable scores a model on the validation sentences of its pretraining data.

    It reports the loss and, where it is known, the lowest loss that any model could reach. For a
    language of paired tokens such as brackets, it also reports the accuracy on closing tokens, by
    their distance from the opening token (the arc length).
    """

    def __init__(self, data: PretrainingData) -> None:
        self.batches = data.validation()
        self.optimum = data.source.optimum if data.is_word_level and not data.masking else {}
        sentences = data.source.validation
        is_paired = (sentences.partner >= 0) & data.is_word_level
        arcs = is_paired * (sentences.ids.positions - sentences.partner)
        # A token's arc length is 0 unless it closes a pair.
        self.arcs = Ragged(arcs.clip(0), sentences.ids.offsets)
        self.seen_rate = data.source.seen_rate
        self.has_answers = sentences.labels is not None
        self.chance_level = getattr(getattr(data.source, "language", None), "chance_level", None)
        words = (*SPECIAL_TOKENS, *data.source.words)
        texts = [" ".join(words[word] for word in row) for row in sentences.ids.tolist()]
        size = sum(len(text.encode()) + 1 for text in texts)
        self.measure = Measure(
            digest_texts(texts), size, not data.masking and sentences.labels is None
        )
        self.targets = sum(int((batch["labels"] != IGNORE).sum()) for _, batch in self.batches)
        require(
            self.targets,
            "No word in the validation sentences was chosen for masking, so there is no "
            "masked-LM loss to measure. Raise validation_sentences or mlm_probability.",
        )

    def __call__(self, model: PreTrainedModel) -> Json:
        with evaluation_mode(model):
            parts = map_across_ranks(lambda job: self._score(model, *job), self.batches)
        losses, hits, arcs, correct = (
            np.concatenate(column) for column in zip(*parts, strict=True)
        )
        metrics: Json = {
            "validation_loss": loss_metrics(losses.tolist(), self.targets)["loss"],
            "validation_tokens": self.targets,
        } | {f"validation_{name}": value for name, value in self.measure.metrics().items()}
        if self.seen_rate is not None:
            metrics["validation_seen_in_training_rate"] = self.seen_rate
        metrics |= self.optimum
        if self.has_answers:
            metrics["validation_accuracy"] = float(hits.sum() / self.targets)
            metrics |= {} if self.chance_level is None else {"chance_accuracy": self.chance_level}
        if len(arcs):
            counts = np.bincount(arcs)
            closed = np.bincount(arcs, correct)
            metrics["validation_closing_accuracy"] = float(correct.mean())
            metrics["validation_closing_by_arc_length"] = {
                str(arc): {"accuracy": float(closed[arc] / counts[arc]), "tokens": int(counts[arc])}
                for arc in np.flatnonzero(counts)
            }
        return metrics

    def _score(self, model: PreTrainedModel, rows: Ints, batch: Batch) -> tuple[np.ndarray, ...]:
        """Score one validation batch.

        Returns:
            Each sentence's summed loss, each sentence's number of correct predictions, each closing
            token's distance from its opening token, and whether each closing token was predicted
            correctly.
        """
        losses, correct = (t.numpy() for t in adapter_for(model.config).score_tokens(model, batch))
        arcs = self.arcs.take(rows)
        columns = np.where(arcs.values > 0, arcs.positions + 1, 0)
        cells = (arcs.rows, columns)
        closing = (arcs.values > 0) & (batch["labels"].numpy()[cells] != IGNORE)
        return losses.sum(1), correct.sum(1), arcs.values[closing], correct[cells][closing]
