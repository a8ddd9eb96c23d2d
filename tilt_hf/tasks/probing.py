"""The task `probe` measures how well a token's neighbours can be read from its hidden state."""

from pathlib import Path
from typing import Self

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase

from tilt_hf.adapters import ModelAdapter
from tilt_hf.config.transfer import TransferConfig
from tilt_hf.data.batches import Batch, input_batch
from tilt_hf.data.tokenizers import word_tokenizer
from tilt_hf.measures import Measure
from tilt_hf.models import TiltForProbing
from tilt_hf.models.packing import NO_COPY
from tilt_hf.storage import Json, value_digest
from tilt_hf.synthetic import data_version
from tilt_hf.synthetic.registry import get_language
from tilt_hf.tasks.task import Record, SavedRun, Task
from tilt_hf.tokens import Ints

SIZES = {"train": 90_000, "validation": 5000, "test": 5000}
CAUSAL_OFFSETS = [-9, -4, -3, -2, -1, 0]  # from the last word
MASKED_OFFSETS = [-6, -3, -2, -1, 0, 1, 2, 3, 6]  # from the middle word


class Probing(Task):
    """Trains linear classifiers to name a token's neighbours, on random sequences of words.

    The sequences have 15 to 25 words, and are the same in every run, whatever its seed.
    """

    model_class = TiltForProbing
    takes_host_copy = True

    def __init__(self, settings: TransferConfig, adapter: ModelAdapter, splits: list[str]) -> None:
        language = get_language("uniform", vocab_size=settings.vocab_size or 100, lengths="15-25")
        self.ids = {split: language.sentences(split, 0, SIZES[split]).ids for split in splits}
        self.from_middle = adapter.is_bidirectional
        self.chance = 1 / len(language.words)
        self.offsets = MASKED_OFFSETS if self.from_middle else CAUSAL_OFFSETS
        super().__init__(
            word_tokenizer(language.words, add_eos=True),
            {"name": settings.data, "examples": SIZES} | data_version(),
            {split: ids.lengths for split, ids in self.ids.items()},
        )
        for split in set(splits) - {"train"}:
            digest = value_digest([self.ids[split].values.tolist(), self.offsets])
            self.measures[split] = Measure(digest)

    @classmethod
    def load(
        cls,
        data: None,
        settings: TransferConfig,
        adapter: ModelAdapter,
        tokenizer: PreTrainedTokenizerBase,
    ) -> Self:
        return cls(settings, adapter, list(SIZES))

    @classmethod
    def restore(cls, data: None, run: SavedRun) -> Self:
        return cls(run.settings, run.adapter, ["validation", "test"])

    def head_config(self) -> Json:
        return {"probe_offsets": self.offsets}

    def collate(self, split: str, rows: Ints) -> Batch:
        sentences = self.ids[split].take(rows)
        batch = input_batch(sentences)
        lengths = torch.from_numpy(sentences.lengths)
        columns = 1 + lengths // 2 if self.from_middle else lengths  # column 0 is the start token
        labels = batch["input_ids"].gather(1, columns[:, None] + torch.tensor(self.offsets))
        return batch | {"columns": columns, "labels": labels}

    def predict(self, model: TiltForProbing, batch: Batch) -> list[Record]:
        labels = batch.pop("labels")
        guesses = model.score_neighbours(**batch, host_copy=NO_COPY).argmax(-1)
        return [{"correct": row} for row in (guesses == labels).tolist()]

    def metrics(self, split: str, records: list[Record]) -> Json:
        accuracy = np.mean([record["correct"] for record in records], axis=0)
        by_offset = dict(zip(map(str, self.offsets), accuracy.tolist(), strict=True))
        return {"accuracy": float(accuracy.mean()), "accuracy_by_offset": by_offset}

    def facts(self) -> Json:
        return {"chance_accuracy": self.chance}

    def save_predictions(self, run: Path, split: str, records: list[Record]) -> None:
        super().save_predictions(run, split, records)
        if split == "test":
            accuracy = self.metrics(split, records)["accuracy_by_offset"]
            anchor = "middle" if self.from_middle else "last"
            _plot_accuracy(accuracy, self.chance, anchor, run / "probe.png")


def _plot_accuracy(accuracy: dict[str, float], chance: float, anchor: str, path: Path) -> None:
    """Plot how accurately each nearby word is predicted from the hidden state of one word.

    `anchor` says which word of the sequence that is: "last" or "middle".
    """
    from tilt_hf.figures import (  # matplotlib is slow to import
        COLOURS,
        Figure,
        figure_style,
        save_figure,
    )

    with figure_style():
        figure = Figure(figsize=(6.5, 4))
        axes = figure.subplots()
        offsets = list(map(int, accuracy))
        bars = axes.bar(offsets, [100 * value for value in accuracy.values()], color=COLOURS[0])
        axes.bar_label(bars, fmt="%.1f", padding=2)
        axes.axhline(100 * chance, color=COLOURS[1], linestyle="--", label=f"chance ({chance:.1%})")
        axes.set(xticks=offsets, ylim=(0, 108), ylabel="test accuracy (%)")
        axes.set(xlabel=f"offset from the {anchor} word", title="Probe accuracy for nearby words")
        figure.legend(loc="outside lower center")
        save_figure(figure, path)
