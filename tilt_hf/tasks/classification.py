"""The target `classify`: NILM, or any table of texts and labels."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import Self

import numpy as np
import torch
from transformers import (
    AutoModelForSequenceClassification,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    PreTrainedTokenizerFast,
)

from tilt_hf.config.transfer import TransferConfig
from tilt_hf.data.audit import best_accuracy, folding_ceiling, unknown_share
from tilt_hf.data.batches import Batch
from tilt_hf.data.collators import DataCollatorForClassification
from tilt_hf.data.documents.subwords import require_nothing_lost
from tilt_hf.data.files.labelled import (
    Labelled,
    can_spell,
    class_names,
    definition_of,
    require_one_input,
)
from tilt_hf.data.files.splits import Splits
from tilt_hf.data.tokenizers import symbol_tokenizer
from tilt_hf.errors import require
from tilt_hf.families import Family, Inputs
from tilt_hf.models import TiltForSequenceClassification
from tilt_hf.models.loss import class_loss
from tilt_hf.notes import note
from tilt_hf.runs import RunFolder
from tilt_hf.seeding import shuffled, stream_key
from tilt_hf.storage import Json
from tilt_hf.tasks.task import MOST_UNKNOWN, Record, SavedRun, Task
from tilt_hf.tokens import Ints

_LONGEST = 10_000  # tokens, for a model that states no limit
_SOME_UNKNOWN = 0.001
_MOST_UNDECIDABLE = 0.01  # of the labels of a user's table
_IMBALANCE = 0.1  # by which the commonest class may exceed an equal share


class Classification(Task):
    model_class = TiltForSequenceClassification
    takes_host_copy = True
    added_tokens = 0
    auto_class = AutoModelForSequenceClassification
    scored_tokens = 2048  # stock models pad, and smaller batches of one length pad less
    grace_steps = 200  # accuracy often sits at chance for this long, above all from random weights

    def __init__(
        self,
        splits: Splits[Labelled],
        tokenizer: PreTrainedTokenizerBase,
        classes: dict[str, str],
        family: Family,
        settings: TransferConfig,
    ) -> None:
        """`classes` has each class's name, by its label in the data, in the order of the head."""
        self.classes, self.ids, self.labels = classes, {}, {}
        index = {label: place for place, label in enumerate(classes)}
        for split, rows in splits.examples.items():
            strange = sorted({row.label for row in rows} - index.keys())
            require(
                not strange,
                f"The {split} split has the label {', '.join(strange[:5])!r}, which no training "
                f"example has. The classes are {', '.join(list(classes)[:20])}.",
            )
            self.labels[split] = np.array([index[row.label] for row in rows])
            texts = [_model_input(row, family) for row in rows]
            require_nothing_lost(tokenizer, texts, splits.identity["name"])
            self.ids[split] = _encoded(tokenizer, texts, family, settings, _given_ids(splits))
        lengths = {split: np.array(list(map(len, ids))) for split, ids in self.ids.items()}
        super().__init__(tokenizer, splits.identity, lengths)
        self.watch_examples(splits, Labelled.problem, Labelled.content)
        self.collator = DataCollatorForClassification(tokenizer, padding_side(family.config))
        unknown = max(unknown_share(ids, tokenizer) for ids in self.ids.values())
        require(
            unknown <= MOST_UNKNOWN or splits.is_benchmark,
            f"{unknown:.0%} of a split's tokens in {splits.identity['name']} are unknown to the "
            "tokenizer, so the model would hardly read the text. Use a model for its language, or "
            "train on more examples.",
        )
        if unknown > _SOME_UNKNOWN:
            note(
                f"Up to {unknown:.1%} of a split's tokens are unknown to the tokenizer, which can "
                "make labels undecidable."
            )
        self.unknown_share = unknown
        if settings.max_length is not None:
            full = sum(int((part == settings.max_length).sum()) for part in lengths.values())
            note(f"{full:,} texts reach max_length {settings.max_length}, and are cut there.")

    @classmethod
    def load(
        cls,
        data: Splits[Labelled],
        settings: TransferConfig,
        family: Family,
        tokenizer: PreTrainedTokenizerBase,
    ) -> Self:
        splits, name, own = data, settings.data, tokenizer
        if splits.dataset and not family.has_own_tokenizer:
            require_one_input(splits.dataset)
        train = splits.examples["train"]
        classes = class_names(name, splits, train)
        require(
            len({row.label for row in train}) > 1,
            f"The training examples of {name} all have one label.",
        )
        if own is not None and (settings.tokenizer or _given_ids(splits)):
            keeps_embeddings = not settings.fresh_embeddings
        else:
            texts = [_model_input(row, family) for row in train]
            tokenizer, keeps_embeddings = _tokenizer(family, own, texts, settings)
        if settings.train_size is not None:
            rows = balanced_sample([row.label for row in train], settings.train_size, settings.seed)
            splits.examples["train"] = [train[row] for row in rows]
            sample = Counter(train[row].label for row in rows)
            counts = [sample[label] for label in classes]
            if max(counts) - min(counts) > 1:
                note(f"A class ran out, so the sample is not balanced: it has {counts}.")

        task = cls(splits, tokenizer, classes, family, settings)
        task.keeps_embeddings = keeps_embeddings
        if own is not None and not keeps_embeddings and not settings.fresh_embeddings:
            note("The source's vocabulary cannot spell this data, so the embeddings are new.")
        if not task.unknown_share:
            task._check_decidable(splits, train, name, is_cut=bool(settings.max_length))
        return task

    @classmethod
    def restore(cls, data: Splits[Labelled], run: SavedRun) -> Self:
        config = run.family.config
        classes = dict(zip(config.data_labels, config.id2label.values(), strict=True))
        if data.dataset is None:  # a generated task, whose labels are the numbers of its classes
            theirs = class_names(run.settings.data, data, [])
            require(
                theirs == classes or list(classes) == list(classes.values()) == list(theirs),
                f"The classes of {run.settings.data} are not this run's, which are "
                f"{', '.join(classes.values())}.",
            )
        return cls(data, run.tokenizer, classes, run.family, run.settings)

    def _check_decidable(
        self, splits: Splits[Labelled], train: list[Labelled], data: str, is_cut: bool
    ) -> None:
        """A benchmark is run as it was published, under whatever tokenizer."""
        rows = splits.examples["validation"]
        labels = [row.label for row in rows]
        by_tokens = best_accuracy(map(tuple, self.ids["validation"]), labels)
        ceiling = min(by_tokens, folding_ceiling(train, self.tokenizer, definition_of(data)))
        lost = best_accuracy((row.text for row in rows), labels) - ceiling
        problem = (
            "The tokenizer loses what decides some labels, such as case, so no model can pass an "
            f"accuracy of about {math.floor(1000 * ceiling) / 10}%."
        )
        is_meant = splits.is_benchmark or is_cut
        require(lost <= _MOST_UNDECIDABLE or is_meant, f"{problem} Use another model.")
        if lost > 0.001:
            note(problem)

    def head_config(self) -> Json:
        names = list(self.classes.values())
        return {
            "id2label": dict(enumerate(names)),
            "label2id": {name: index for index, name in enumerate(names)},
            "data_labels": list(self.classes),
        }

    def collate(self, split: str, rows: Ints) -> Batch:
        ids, labels = self.ids[split], self.labels[split]
        return self.collator([{"input_ids": ids[row], "label": labels[row]} for row in rows])

    @classmethod
    def loss(
        cls,
        family: Family,
        model: PreTrainedModel,
        forward: torch.nn.Module,
        inputs: Inputs,
        count: torch.Tensor | int,
    ) -> torch.Tensor:
        """Stock heads average over their own part of a batch, which is wrong once it is split."""
        labels = inputs.pop("labels")
        return class_loss(forward(**inputs).logits, labels, count)

    def predict(self, model: PreTrainedModel, batch: Batch) -> list[Record]:
        predictions = self.outputs(model, batch).argmax(1)
        pairs = zip(predictions.tolist(), batch["labels"].tolist(), strict=True)
        return [{"prediction": prediction, "label": label} for prediction, label in pairs]

    def metrics(self, split: str, records: list[Record]) -> Json:
        return accuracy_of(records)

    def warnings(self, metrics: Json) -> list[str]:
        split = "test" if "test_accuracy" in metrics else next(iter(self.lengths))
        return accuracy_warnings(metrics, split, len(self.classes))


def padding_side(config: PreTrainedConfig) -> str:
    """XLNet reads the last position, wherever the text ends, so it is padded on the left."""
    return "left" if getattr(config, "summary_type", "") == "last" else "right"


def _given_ids(splits: Splits[Labelled]) -> Mapping[str, list[int]] | None:
    return splits.dataset.token_ids if splits.dataset else None


def accuracy_of(records: list[Record]) -> Json:
    from tilt_hf.tasks.metrics import Accuracy

    return Accuracy(keep_in_memory=True).compute(
        predictions=[record["prediction"] for record in records],
        references=[record["label"] for record in records],
    )


def accuracy_warnings(metrics: Json, split: str, classes: int) -> list[str]:
    low, majority = metrics[f"{split}_accuracy_low"], metrics[f"{split}_majority_accuracy"]
    found = []
    if low <= majority:
        found.append(
            f"The {split} accuracy is not clearly above the {majority:.1%} that always giving "
            "the commonest class scores."
        )
    if majority > 1 / classes + _IMBALANCE:
        found.append(
            f"One class is {majority:.1%} of the {split} examples, so read the balanced "
            "accuracy beside the accuracy."
        )
    return found


def balanced_sample(labels: list[str], size: int, seed: int) -> Ints:
    """Rows that take each class in turn, in the seed's order. A smaller sample is a prefix."""
    require(
        size <= len(labels),
        f"train_size is {size:,}, but there are only {len(labels):,} training examples.",
    )
    order = shuffled(np.arange(len(labels)), len(labels), stream_key(seed, "training sample"))
    taken: Counter[str] = Counter()
    turns = []
    for row in order:
        turns.append(taken[labels[row]])
        taken[labels[row]] += 1
    return order[np.argsort(turns, kind="stable")][:size]


def _model_input(row: Labelled, family: Family) -> str:
    """Our encoders know no English, so they get a NILM problem without its question."""
    return row.text if family.has_own_tokenizer else row.problem()


def _tokenizer(
    family: Family, own: PreTrainedTokenizerBase, texts: list[str], settings: TransferConfig
) -> tuple[PreTrainedTokenizerBase, bool]:
    """The tokenizer to use, and whether the source's embeddings go with it."""
    fresh = settings.fresh_embeddings
    if family.has_own_tokenizer:
        require(settings.vocab_size is None, "vocab_size cannot change another model's tokenizer.")
        return own, not fresh
    may_keep = own is not None and not fresh and settings.vocab_size is None
    if may_keep and can_spell(own.get_vocab(), texts):
        return own, True
    if saved := RunFolder(settings.output_dir).any_checkpoint():  # its weights go with its own
        return PreTrainedTokenizerFast.from_pretrained(saved), False
    return symbol_tokenizer(texts, settings.vocab_size), False


def _encoded(
    tokenizer: PreTrainedTokenizerBase,
    texts: list[str],
    family: Family,
    settings: TransferConfig,
    given: Mapping[str, list[int]] | None,
) -> list[list[int]]:
    require(
        family.can_truncate or not settings.max_length,
        "ELMo has no length limit, and max_length could cut inside a word. Leave it unset.",
    )
    cut = {"truncation": True, "max_length": settings.max_length} if settings.max_length else {}
    if given is None:
        ids = tokenizer(texts, verbose=False, split_special_tokens=True, **cut)["input_ids"]
    else:
        require(not cut, "max_length cuts text, and these rows are tokenized. Leave it unset.")
        ids = [given[text] for text in texts]
    limit = min(tokenizer.model_max_length, family.max_positions or _LONGEST)
    too_long = sum(len(row) > limit for row in ids)
    require(
        not too_long,
        f"{too_long:,} texts are longer than this model's {limit:,} tokens. Nothing is cut unless "
        f"you ask for it: pass --max_length {limit}.",
    )
    require(all(ids), "A text is empty, and this model's tokenizer gives no token for it.")
    return ids
