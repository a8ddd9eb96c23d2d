"""Tokenizes labelled texts, or pairs of texts, for the tasks `classify` and `regress`."""

from array import array
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from hashlib import sha256
from itertools import chain, islice
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from transformers import (
    AutoModelForSequenceClassification,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    PreTrainedTokenizerFast,
)

from tilt_hf.adapters import ModelAdapter
from tilt_hf.config.transfer import TransferConfig
from tilt_hf.data.batches import Batch
from tilt_hf.data.collators import DataCollatorForClassification
from tilt_hf.data.files.refusals import error_with_fix, format_rows
from tilt_hf.data.files.tables import first_rows
from tilt_hf.data.labelled import LabelledText, can_spell
from tilt_hf.data.store import Rows, Splits
from tilt_hf.data.text.subwords import require_nothing_lost
from tilt_hf.data.tokenizers import (
    encode_texts,
    serialize_tokenizer,
    symbol_tokenizer,
    symbol_vocabulary,
    with_pair_separator,
)
from tilt_hf.errors import add_note, require
from tilt_hf.models import TiltForSequenceClassification
from tilt_hf.runs import RunFolder
from tilt_hf.storage import Json, code_digests
from tilt_hf.tasks.task import MOST_UNKNOWN, Scored, Task
from tilt_hf.tokens import Ints, Ragged, offsets_of

_LONGEST = 10_000  # the limit on tokens for a model that states none
_SOME_UNKNOWN = 0.001  # a larger share of unknown tokens gets a note
_BATCH = 256  # texts that are tokenized at once
_CODE = code_digests(
    Path(__file__).parent, "labelled_texts.py", "classification.py", "regression.py"
)


class LabelledTexts(Task):
    """A task whose head gives one prediction for a text, or for a pair of texts.

    Attributes:
        ids: The token ids of each split.
        token_types: The `token_type_ids` of each split, if the model takes them.
        labels: The target of each example, by split. An unlabelled split has zeros.
    """

    model_class = TiltForSequenceClassification
    auto_class = AutoModelForSequenceClassification
    takes_host_copy = True
    added_tokens = 0
    # `transformers` models pad their batches, and small batches of similar lengths need less
    # padding.
    scored_tokens = 2048
    # The score often stays at chance for this many steps, especially from random weights.
    grace_steps = 200

    def __init__(
        self,
        splits: Splits[LabelledText],
        tokenizer: PreTrainedTokenizerBase,
        adapter: ModelAdapter,
        settings: TransferConfig,
    ) -> None:
        require(
            adapter.can_truncate or not settings.max_length,
            "max_length cannot be used with ELMo, because it could cut a text inside a word. "
            "ELMo has no length limit, so leave max_length unset.",
        )
        if settings.text_pair_column:
            tokenizer = with_pair_separator(tokenizer)
        self.unlabelled = set(splits.unlabelled)
        examples = splits.examples | splits.unlabelled
        tokenizer_sha256 = sha256(serialize_tokenizer(tokenizer).encode()).hexdigest()
        self.key = [_CODE, tokenizer_sha256, tokenizer.model_input_names, tokenizer.truncation_side]
        self.key += [adapter.has_own_tokenizer, settings.max_length, self.head_config()]

        def tokenize() -> Json:
            arrays: Json = {}
            for split, rows in examples.items():
                columns = self._tokenize_split(splits, split, rows, tokenizer, adapter, settings)
                arrays |= {f"{split}_{name}": values for name, values in columns.items()}
            return arrays

        arrays = splits.cached("ids", self.key, tokenize)

        def ragged(split: str, name: str) -> Ragged:
            return Ragged(arrays[f"{split}_{name}"], arrays[f"{split}_offsets"])

        self.ids = {split: ragged(split, "ids") for split in examples}
        self.token_types = {s: ragged(s, "types") for s in examples if f"{s}_types" in arrays}
        self.labels = {split: np.array(arrays[f"{split}_labels"]) for split in examples}
        super().__init__(
            tokenizer, splits.identity, {s: ids.lengths for s, ids in self.ids.items()}
        )
        self.collator = DataCollatorForClassification(tokenizer, padding_side(adapter.config))
        self.watch_examples(splits, LabelledText.seen, LabelledText.content)
        self._check_lengths(adapter, settings.max_length)
        self.unknown_share = max(arrays[f"{split}_unknown_share"] for split in examples)
        _check_unknown_share(self.unknown_share, splits)

    def targets(self, split: str, labels: list[str]) -> NDArray[Any]:
        """Convert a split's labels into the class ids or numbers that the head should predict."""
        raise NotImplementedError

    def _tokenize_split(
        self,
        splits: Splits[LabelledText],
        split: str,
        rows: Sequence[LabelledText],
        tokenizer: PreTrainedTokenizerBase,
        adapter: ModelAdapter,
        settings: TransferConfig,
    ) -> Json:
        """Tokenize a split into flat arrays of ids, offsets and labels, which can be cached."""
        given_ids = _given_ids(splits)
        max_length = settings.max_length
        require(
            given_ids is None or not max_length,
            "max_length cannot be applied to rows that are already tokenized. Leave it unset.",
        )
        fits_16_bits = given_ids is None and max(len(tokenizer), adapter.config.vocab_size) <= 2**16
        ids = array("H" if fits_16_bits else "i")
        types = array("b")
        lengths = array("q")
        labels = []
        characters = set[str]()
        remaining = iter(rows)
        unknown = 0
        while batch := list(islice(remaining, _BATCH)):
            texts = [_first_text(row, adapter) for row in batch]
            pairs = [row.pair for row in batch] if settings.text_pair_column else None
            if given_ids is None:
                batch_ids, batch_types = encode_texts(
                    tokenizer, texts, pairs, max_length=max_length
                )
            else:
                batch_ids = [given_ids[text] for text in texts]
                batch_types = None
            start = len(ids)
            for row_ids in batch_ids:
                ids.fromlist(row_ids)
            unknown += int(np.count_nonzero(np.asarray(ids[start:]) == tokenizer.unk_token_id))
            lengths.extend(map(len, batch_ids))
            types.extend(chain.from_iterable(batch_types or ()))
            labels += [row.label for row in batch]
            if adapter.has_own_tokenizer or settings.tokenizer:
                characters.update("".join([*texts, *(pairs or ())]))
        require_nothing_lost(tokenizer, list(characters), splits.identity["name"])
        is_labelled = split not in self.unlabelled
        targets = self.targets(split, labels) if is_labelled else np.zeros(len(labels), np.int64)
        arrays: Json = {"ids": np.asarray(ids), "offsets": offsets_of(lengths), "labels": targets}
        arrays |= {"unknown_share": unknown / max(1, len(ids))}
        return arrays | ({"types": np.asarray(types)} if types else {})

    def _check_lengths(self, adapter: ModelAdapter, max_length: int | None) -> None:
        lengths = np.concatenate(list(self.lengths.values()))
        limit = min(self.tokenizer.model_max_length, adapter.max_positions or _LONGEST)
        if too_long := int((lengths > limit).sum()):
            raise error_with_fix(
                f"{too_long:,} texts exceed this model's limit of {limit:,} tokens. To truncate "
                "them, pass:",
                {"max_length": limit},
            )
        require(
            lengths.min(),
            "One of the texts is empty, and this model's tokenizer produces no tokens for it. "
            "Remove that row from the data.",
        )
        if max_length is not None:
            truncated = int((lengths == max_length).sum())
            add_note(f"{truncated:,} texts reach max_length {max_length}, and are truncated there.")

    @classmethod
    def load(
        cls,
        data: Splits[LabelledText],
        settings: TransferConfig,
        adapter: ModelAdapter,
        tokenizer: PreTrainedTokenizerBase,
    ) -> Self:
        if not adapter.has_own_tokenizer:
            _require_one_input(data)
        task_tokenizer, keeps_embeddings = _choose_tokenizer(data, settings, adapter, tokenizer)
        task = cls.for_training(data, task_tokenizer, adapter, settings)
        task.keeps_embeddings = keeps_embeddings
        if tokenizer is not None and not keeps_embeddings and not settings.fresh_embeddings:
            add_note(
                "The pretrained model's vocabulary does not cover this data, so the embeddings "
                "are new."
            )
        return task

    @classmethod
    def for_training(
        cls,
        splits: Splits[LabelledText],
        tokenizer: PreTrainedTokenizerBase,
        adapter: ModelAdapter,
        settings: TransferConfig,
    ) -> Self:
        """Build the task for training, on a sample of `train_size` examples if that is set."""
        raise NotImplementedError

    def collate(self, split: str, rows: Ints) -> Batch:
        columns = {"input_ids": self.ids[split].take(rows).tolist()}
        if split in self.token_types:
            columns["token_type_ids"] = self.token_types[split].take(rows).tolist()
        columns["label"] = list(self.labels[split][rows])
        examples = zip(*columns.values(), strict=True)
        return self.collator([dict(zip(columns, example, strict=True)) for example in examples])

    def score(self, model: PreTrainedModel, split: str) -> Scored:
        """Score a split. For a split without labels, return its predictions and no metrics."""
        if split not in self.unlabelled:
            return super().score(model, split)
        return {}, [self.without_label(record) for record in self.records(model, split)]

    def without_label(self, record: Json) -> Json:
        """Return what to save for an unlabelled example: only the prediction in `record`."""
        return {"prediction": record["prediction"]}


def padding_side(config: PreTrainedConfig) -> str:
    """Return the side on which to pad a classifier's inputs.

    XLNet classifies from the last position, wherever the text ends, so it is padded on the left.
    """
    return "left" if getattr(config, "summary_type", "") == "last" else "right"


def with_training_rows(splits: Splits[LabelledText], rows: Ints) -> Splits[LabelledText]:
    """Return a copy of `splits` whose training split has only the given rows."""
    train = splits.examples["train"]
    sample = train[rows] if isinstance(train, Rows) else [train[row] for row in rows]
    key = splits.key and [splits.key, sha256(np.asarray(rows, np.int64).data).hexdigest()]
    return replace(splits, examples=splits.examples | {"train": sample}, key=key)


def require_enough(size: int, available: int) -> None:
    require(
        size <= available,
        f"train_size is {size:,}, but there are only {available:,} training examples.",
    )


def _check_unknown_share(share: float, splits: Splits[LabelledText]) -> None:
    require(
        share <= MOST_UNKNOWN or splits.is_benchmark,
        f"In one split of {splits.identity['name']}, {share:.0%} of the tokens are unknown to the "
        "tokenizer, so the model could hardly read the text. Use a model for the language of "
        "this text, or train on more examples.",
    )
    if share > _SOME_UNKNOWN:
        add_note(
            f"Up to {share:.1%} of the tokens in a split are unknown to the tokenizer, so some "
            "labels may be impossible to predict."
        )


def _given_ids(splits: Splits[LabelledText]) -> Mapping[str, list[int]] | None:
    return splits.source.token_ids if splits.source else None


def _first_text(row: LabelledText, adapter: ModelAdapter) -> str:
    """Return the text of an example, or the first text of a pair, as the model should read it.

    In the built-in benchmark of non-linguistic tasks (NILM), a text is an English question around a
    problem, such as a list of numbers. tilt_hf's own encoders know no English, so they get only the
    problem.
    """
    return row.text if adapter.has_own_tokenizer else row.problem()


def _require_one_input(splits: Splits[LabelledText]) -> None:
    """Refuse a table whose columns `input` and `text` differ, since either could be meant."""
    if splits.store and splits.store.facts["has_second_input"]:
        source = splits.store.source
        header, rows = first_rows(next(iter(source.parts.values()))[0], source.options, 3)
        raise error_with_fix(
            f"{source.name} has a column 'input' and a column 'text' with different "
            f"contents:{format_rows(rows, header)}To read 'input', pass --input_column input. To "
            "read both, pass --text_pair_column input. To read only 'text', pass:",
            {"input_column": "text"},
        )


def _choose_tokenizer(
    splits: Splits[LabelledText],
    settings: TransferConfig,
    adapter: ModelAdapter,
    given: PreTrainedTokenizerBase,
) -> tuple[PreTrainedTokenizerBase, bool]:
    """Return the tokenizer to use, and whether the pretrained embeddings can be kept with it."""
    fresh = settings.fresh_embeddings
    if given is not None and (settings.tokenizer or _given_ids(splits)):
        return given, not fresh
    if adapter.has_own_tokenizer:
        require(
            settings.vocab_size is None,
            "vocab_size cannot be set for a model that has its own tokenizer. Leave it unset.",
        )
        return given, not fresh

    def texts() -> Iterator[str]:
        return (f"{row.problem()} {row.pair}" for row in splits.examples["train"])

    may_keep = given is not None and not fresh and settings.vocab_size is None
    if may_keep and can_spell(given.get_vocab(), texts()):
        return given, True
    # A resumed run must keep the tokenizer that its saved weights were trained with.
    if saved := RunFolder(settings.output_dir).any_checkpoint():
        return PreTrainedTokenizerFast.from_pretrained(saved), False
    size = settings.vocab_size
    built = splits.cached("tokenizers", size, lambda: {"tokens": symbol_vocabulary(texts(), size)})
    return symbol_tokenizer(built["tokens"]), False
