"""This module supplies `TransferTrainer`'s default model, collator, tokenization and metrics."""

import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from transformers import (
    EvalPrediction,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    TrainingArguments,
)

from tilt_hf.adapters import Capabilities, adapter_for
from tilt_hf.config.fields import is_instance
from tilt_hf.config.tasks import CLASSIFY, LM, PARSE, REGRESS
from tilt_hf.data.batches import Batch
from tilt_hf.data.collators import DataCollatorForCausalLM, DataCollatorForClassification
from tilt_hf.data.tokenizers import plain_ids, start_id, with_pair_separator
from tilt_hf.errors import TiltError, require, unknown_name
from tilt_hf.storage import Json
from tilt_hf.tasks.labelled_texts import padding_side
from tilt_hf.tasks.regression import REGRESSION_HEAD
from tilt_hf.tasks.treebanks import DataCollatorForDependencyParsing, parser_vocabulary
from tilt_hf.tokens import IGNORE
from tilt_hf.training.bodies.checks import probe_model
from tilt_hf.training.bodies.transplanting import transplant
from tilt_hf.training.bodies.weights import copy_of

_LABELLED = (CLASSIFY.name, REGRESS.name)
_TASKS = (LM.name, *_LABELLED, PARSE.name)
_PROBED_LENGTH = 16
_MAX_PROBED_PARAMETERS = 500_000_000  # A copy of a larger model may not fit in memory.


def infer_task(model: PreTrainedModel) -> str:
    """Return the name of the task that the model's head is for, such as "lm" or "classify"."""
    name = type(model.get_base_model() if hasattr(model, "get_base_model") else model).__name__
    if "DependencyParsing" in name:
        return PARSE.name
    if "SequenceClassification" in name:
        return REGRESS.name if model.config.num_labels == 1 else CLASSIFY.name
    require(
        hasattr(model, "generate") and not adapter_for(model.config).is_bidirectional,
        f"A {name} has no head for any task that TransferTrainer supports "
        f"({', '.join(_TASKS)}). Give it a head with tilt_hf.transplant, or use "
        "transformers.Trainer with FrozenEncoderCallback.",
    )
    return LM.name


def transplant_saved_model(
    model: str | os.PathLike[str],
    task: str,
    tokenizer: PreTrainedTokenizerBase | None,
    train_dataset: Any,
    seed: int,
) -> PreTrainedModel:
    """Load a saved model, and give it new embeddings and a new head that fit the training data."""
    require(
        tokenizer is not None,
        "When model is a folder or a Hub id, TransferTrainer needs a tokenizer to build its "
        "new embeddings. Pass the tokenizer as processing_class.",
    )
    head: Json = {}
    if task == PARSE.name:
        values = parser_vocabulary(train_dataset)[1]
        names = ("characters", "id2label", "label2id", "root_relations")
        head = {name: values[name] for name in names if name in values}
    elif task == REGRESS.name:
        head = REGRESSION_HEAD
    elif task == CLASSIFY.name:
        classes = _class_names(train_dataset)
        head = {"id2label": dict(enumerate(classes))}
        head["label2id"] = {name: index for index, name in enumerate(classes)}
    return transplant(model, tokenizer, task=task, seed=seed, **head)


def _class_names(dataset: Any) -> list[str]:
    """Return the names of a dataset's classes, in the order of their ids."""
    column = "labels" if "labels" in _first_row(dataset) else "label"
    require(
        column in _first_row(dataset),
        "For the task classify, train_dataset needs a column named 'label' or 'labels'.",
    )
    features = getattr(dataset, "features", None) or {}
    if names := getattr(features.get(column), "names", None):
        return names
    labels = {row[column] for row in dataset}
    labels -= {-1} if 0 in labels else set()
    if all(isinstance(label, str) for label in labels):
        return sorted(labels)
    require(
        all(type(label) is int and label >= 0 for label in labels),
        f"For the task classify, the column {column!r} must hold class names as strings, or "
        "class ids as integers from 0. If the labels are numeric scores, pass task='regress'.",
    )
    return [str(label) for label in range(max(labels) + 1)]


def default_collator(
    task: str, tokenizer: PreTrainedTokenizerBase | None, config: PreTrainedConfig
) -> Callable[[list[Any]], Batch]:
    """Return the data collator that a task uses unless the caller passes one."""
    if task not in _TASKS:
        raise unknown_name("task with a default collator", task, _TASKS)
    if tokenizer is None:
        raise TiltError(
            "TransferTrainer cannot build a data collator without a tokenizer. Pass the "
            "tokenizer as processing_class, or pass a data_collator."
        )
    if task == PARSE.name:
        return DataCollatorForDependencyParsing(tokenizer, config)
    if task in _LABELLED:
        return DataCollatorForClassification(tokenizer, padding_side(config))
    return DataCollatorForCausalLM(tokenizer)


def default_metrics(
    task: str, data_collator: Any, config: PreTrainedConfig
) -> Callable[[EvalPrediction], Mapping[str, float]] | None:
    """Return a task's default `compute_metrics` function, or None if it has none."""
    if task == PARSE.name:
        return data_collator.compute_metrics
    if task == REGRESS.name or (task == CLASSIFY.name and _is_single_label(config)):
        return _label_scores
    return None


def _label_scores(prediction: EvalPrediction) -> Json:
    """Return regression scores if the model has one output, and otherwise classification scores."""
    from tilt_hf.tasks.metrics import ClassificationScores, RegressionScores

    outputs = prediction.predictions
    labels = prediction.label_ids
    logits = outputs[0] if isinstance(outputs, tuple) else outputs
    if logits.shape[-1] == 1:
        scores = RegressionScores(keep_in_memory=True)
        return scores.compute(predictions=logits.ravel(), references=labels.ravel())
    is_labelled = labels != IGNORE
    if not is_labelled.any():
        return {}
    return ClassificationScores(keep_in_memory=True).compute(
        predictions=logits.argmax(-1)[is_labelled],
        references=labels[is_labelled],
        pos_label=1 if logits.shape[-1] == 2 else None,
    )


def _is_single_label(config: PreTrainedConfig) -> bool:
    return config.num_labels > 1 and config.problem_type in (None, "single_label_classification")


def tokenize_dataset(
    dataset: Any, task: str, tokenizer: PreTrainedTokenizerBase | None, config: PreTrainedConfig
) -> Any:
    """Return the dataset with `input_ids` and numeric labels. One that has both is unchanged.

    For language modelling, each text gets a start and an end token, and is never truncated.
    """
    if isinstance(dataset, Mapping):
        return {
            name: tokenize_dataset(rows, task, tokenizer, config) for name, rows in dataset.items()
        }
    if dataset is None or isinstance(dataset, str) or tokenizer is None or task not in _TASKS[:-1]:
        return dataset
    first_row = _first_row(dataset)
    needs_ids = "input_ids" not in first_row and "text" in first_row
    # The rows of an artificial language have no start or end token.
    is_language = task == LM.name and "partner" in first_row
    label_columns = [name for name in ("label", "labels") if isinstance(first_row.get(name), str)]
    label_columns = label_columns if task == CLASSIFY.name else []
    integer_columns = [name for name in ("label", "labels") if isinstance(first_row.get(name), int)]
    columns_with_missing = (
        integer_columns
        if task == CLASSIFY.name and -1 in _labels_in(dataset, integer_columns)
        else []
    )
    label_columns += columns_with_missing + (integer_columns if task == REGRESS.name else [])
    if not (needs_ids or is_language or label_columns):
        return dataset

    def encode(rows: dict[str, list[Any]]) -> dict[str, list[Any]]:
        columns: dict[str, list[Any]] = {
            name: [_encode_label(label, task, config) for label in rows[name]]
            for name in label_columns
        }
        if task == LM.name:
            start = [start_id(tokenizer)]
            end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
            ids = plain_ids(tokenizer, rows["text"]) if "text" in rows else rows["input_ids"]
            columns["input_ids"] = [[*start, *row, *end] for row in ids]
            if "labels" in rows:
                require(
                    ids == rows.get("input_ids"),
                    "The dataset has a column 'labels', but this tokenizer does not reproduce "
                    "its input_ids, so the labels would not line up with the tokens. Pass the "
                    "tokenizer that produced input_ids as processing_class, or remove the "
                    "column 'labels'.",
                )
                columns["labels"] = [[-100, *row, *[-100] * len(end)] for row in rows["labels"]]
        elif needs_ids:
            columns |= tokenizer(rows["text"], rows.get("text_pair"), return_attention_mask=False)
        return columns

    if is_instance(dataset, "Dataset", "IterableDataset"):
        replaced = [*label_columns, *["partner"] * is_language]
        return dataset.with_format(None).map(encode, batched=True, remove_columns=replaced)
    rows = [dict(dataset[index]) for index in range(len(dataset))]
    columns = encode({name: [row[name] for row in rows] for name in first_row})
    return [
        {name: value for name, value in row.items() if name != "partner"}
        | {name: values[index] for name, values in columns.items()}
        for index, row in enumerate(rows)
    ]


def add_pair_separator_if_needed(tokenizer: PreTrainedTokenizerBase | None, *datasets: Any) -> Any:
    """Return the tokenizer, with a separator for text pairs if any dataset has `text_pair`."""
    splits = [
        dataset
        for dataset in datasets
        if dataset is not None and not isinstance(dataset, Mapping | str)
    ]
    has_pairs = tokenizer is not None and any(
        "text_pair" in _first_row(dataset) for dataset in splits
    )
    return with_pair_separator(tokenizer) if has_pairs else tokenizer


def _first_row(dataset: Any) -> Mapping[str, Any]:
    row = next(iter(dataset), None)
    require(row is not None, "A dataset that was passed to TransferTrainer has no rows.")
    return row if isinstance(row, Mapping) else {}


def _labels_in(dataset: Any, columns: list[str]) -> Iterable[int]:
    """Return the values of the first column in `columns`, to be searched for -1 ("no label").

    A streamed dataset may be endless, so it is not read, and the result is `[-1]`.
    """
    if not columns or not hasattr(dataset, "__len__"):
        return [-1]
    return (
        dataset[columns[0]]
        if is_instance(dataset, "Dataset")
        else (row[columns[0]] for row in dataset)
    )


def _encode_label(label: str | int, task: str, config: PreTrainedConfig) -> float:
    """Convert a label to the number that the loss expects. The class -1 means "no label"."""
    if task == REGRESS.name:
        return float(label)
    if isinstance(label, int):
        return IGNORE if label == -1 else label
    if label not in config.label2id:
        raise unknown_name("label", label, config.label2id)
    return config.label2id[label]


def has_plain_loss(model: Any, task: str, args: TrainingArguments) -> bool:
    """Return whether tilt_hf's fast loss can replace the model's own loss.

    It cannot for multi-label classification, for a wrapped model such as a PEFT model, or under
    `torch_compile`, DeepSpeed or FSDP.
    """
    is_wrapped = not isinstance(model, PreTrainedModel) or getattr(model, "peft_config", None)
    has_other_engine = args.torch_compile or args.deepspeed_plugin or args.fsdp
    is_plain_task = task != CLASSIFY.name or _is_single_label(model.config)
    return is_plain_task and not (is_wrapped or has_other_engine)


def probe_capabilities(model: PreTrainedModel, is_lm: bool) -> Capabilities:
    """Test a copy of the model to find which speed-ups are safe, such as packing sentences.

    The built-in encoders need no test. A very large model is not tested, to avoid the copy.
    """
    if not adapter_for(model.config).needs_checking:
        return Capabilities()
    if model.num_parameters() > _MAX_PROBED_PARAMETERS:
        # The model's own loss is right even if it adds auxiliary terms.
        return Capabilities(has_auxiliary_loss=is_lm)
    return probe_model(copy_of(model).float(), _PROBED_LENGTH, is_lm=is_lm)[0]
