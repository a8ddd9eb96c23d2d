"""What `TransferTrainer` supplies when its caller does not: model, collator, tokens and metrics."""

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
_MAX_PROBED_PARAMETERS = (
    500_000_000  # parameters, above which a copy to probe may not fit in memory
)


def infer_task(model: PreTrainedModel) -> str:
    """Return the task that the model's head is for."""
    name = type(model.get_base_model() if hasattr(model, "get_base_model") else model).__name__
    if "DependencyParsing" in name:
        return PARSE.name
    if "SequenceClassification" in name:
        return REGRESS.name if model.config.num_labels == 1 else CLASSIFY.name
    require(
        hasattr(model, "generate") and not adapter_for(model.config).is_bidirectional,
        f"A {name} has no head for the tasks {', '.join(_TASKS)}. Give it one with transplant, or "
        "use Trainer with FrozenEncoderCallback.",
    )
    return LM.name


def transplant_saved_model(
    model: str | os.PathLike[str],
    task: str,
    tokenizer: PreTrainedTokenizerBase | None,
    train_dataset: Any,
    seed: int,
) -> PreTrainedModel:
    """Return the body of a saved model under new embeddings and a head for the training data."""
    require(tokenizer is not None, "A model that is given by name needs a processing_class.")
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
    column = "labels" if "labels" in _first_row(dataset) else "label"
    require(column in _first_row(dataset), "To classify, the rows need a column 'label'.")
    features = getattr(dataset, "features", None) or {}
    if names := getattr(features.get(column), "names", None):
        return names
    labels = {row[column] for row in dataset}
    labels -= {-1} if 0 in labels else set()
    if all(isinstance(label, str) for label in labels):
        return sorted(labels)
    require(
        all(type(label) is int and label >= 0 for label in labels),
        f"The column {column!r} must hold names, or class ids from 0. For scores, use the task "
        "regress.",
    )
    return [str(label) for label in range(max(labels) + 1)]


def default_collator(
    task: str, tokenizer: PreTrainedTokenizerBase | None, config: PreTrainedConfig
) -> Callable[[list[Any]], Batch]:
    if task not in _TASKS:
        raise unknown_name("task with a default collator", task, _TASKS)
    if tokenizer is None:
        raise TiltError("Give the tokenizer as processing_class, or give a data_collator.")
    if task == PARSE.name:
        return DataCollatorForDependencyParsing(tokenizer, config)
    if task in _LABELLED:
        return DataCollatorForClassification(tokenizer, padding_side(config))
    return DataCollatorForCausalLM(tokenizer)


def default_metrics(
    task: str, data_collator: Any, config: PreTrainedConfig
) -> Callable[[EvalPrediction], Mapping[str, float]] | None:
    if task == PARSE.name:
        return data_collator.compute_metrics
    if task == REGRESS.name or (task == CLASSIFY.name and _is_single_label(config)):
        return _label_scores
    return None


def _label_scores(prediction: EvalPrediction) -> Json:
    from tilt_hf.tasks.metrics import ClassificationScores, RegressionScores

    outputs, labels = prediction.predictions, prediction.label_ids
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
    """Return the dataset with `input_ids` and class ids. One that has them stays as it is.

    A language model's row is its text between a start and an end token, and is never cut.
    """
    if isinstance(dataset, Mapping):
        return {
            name: tokenize_dataset(rows, task, tokenizer, config) for name, rows in dataset.items()
        }
    if dataset is None or isinstance(dataset, str) or tokenizer is None or task not in _TASKS[:-1]:
        return dataset
    first = _first_row(dataset)
    needs_ids = "input_ids" not in first and "text" in first
    is_language = task == LM.name and "partner" in first  # its rows have no start or end token
    named = [name for name in ("label", "labels") if isinstance(first.get(name), str)]
    named = named if task == CLASSIFY.name else []
    labels = [name for name in ("label", "labels") if isinstance(first.get(name), int)]
    numbered = labels if task == CLASSIFY.name and -1 in _labels_in(dataset, labels) else []
    named += numbered + (labels if task == REGRESS.name else [])
    if not (needs_ids or is_language or named):
        return dataset

    def encode(rows: dict[str, list[Any]]) -> dict[str, list[Any]]:
        columns: dict[str, list[Any]] = {
            name: [_encode_label(label, task, config) for label in rows[name]] for name in named
        }
        if task == LM.name:
            start = [start_id(tokenizer)]
            end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
            ids = plain_ids(tokenizer, rows["text"]) if "text" in rows else rows["input_ids"]
            columns["input_ids"] = [[*start, *row, *end] for row in ids]
            if "labels" in rows:
                require(
                    ids == rows.get("input_ids"),
                    "These rows have labels, which go with other ids than this tokenizer gives.",
                )
                columns["labels"] = [[-100, *row, *[-100] * len(end)] for row in rows["labels"]]
        elif needs_ids:
            columns |= tokenizer(rows["text"], rows.get("text_pair"), return_attention_mask=False)
        return columns

    if is_instance(dataset, "Dataset", "IterableDataset"):
        replaced = [*named, *["partner"] * is_language]
        return dataset.with_format(None).map(encode, batched=True, remove_columns=replaced)
    rows = [dict(dataset[index]) for index in range(len(dataset))]
    columns = encode({name: [row[name] for row in rows] for name in first})
    return [
        {name: value for name, value in row.items() if name != "partner"}
        | {name: values[index] for name, values in columns.items()}
        for index, row in enumerate(rows)
    ]


def add_pair_separator_if_needed(tokenizer: PreTrainedTokenizerBase | None, *datasets: Any) -> Any:
    """Return a tokenizer that marks the end of a pair's first text, if a dataset has pairs."""
    single = [one for one in datasets if one is not None and not isinstance(one, Mapping | str)]
    has_pairs = tokenizer is not None and any("text_pair" in _first_row(one) for one in single)
    return with_pair_separator(tokenizer) if has_pairs else tokenizer


def _first_row(dataset: Any) -> Mapping[str, Any]:
    row = next(iter(dataset), None)
    require(row is not None, "The dataset has no rows.")
    return row if isinstance(row, Mapping) else {}


def _labels_in(dataset: Any, columns: list[str]) -> Iterable[int]:
    """Return the labels of a dataset. A stream may be endless, so it is taken to have a -1."""
    if not columns or not hasattr(dataset, "__len__"):
        return [-1]
    return (
        dataset[columns[0]]
        if is_instance(dataset, "Dataset")
        else (row[columns[0]] for row in dataset)
    )


def _encode_label(label: str | int, task: str, config: PreTrainedConfig) -> float:
    """Return a label as the loss takes it. Among classes, -1 marks a row that has no label."""
    if task == REGRESS.name:
        return float(label)
    if isinstance(label, int):
        return IGNORE if label == -1 else label
    if label not in config.label2id:
        raise unknown_name("label", label, config.label2id)
    return config.label2id[label]


def has_plain_loss(model: Any, task: str, args: TrainingArguments) -> bool:
    """Return whether our loss is the model's own. Wrappers and other engines keep `Trainer`'s."""
    is_wrapped = not isinstance(model, PreTrainedModel) or getattr(model, "peft_config", None)
    has_other_engine = args.torch_compile or args.deepspeed_plugin or args.fsdp
    is_plain_task = task != CLASSIFY.name or _is_single_label(model.config)
    return is_plain_task and not (is_wrapped or has_other_engine)


def probe_capabilities(model: PreTrainedModel, is_lm: bool) -> Capabilities:
    """Probe a copy of a model that is not one of ours."""
    if not adapter_for(model.config).needs_checking:
        return Capabilities()
    if model.num_parameters() > _MAX_PROBED_PARAMETERS:
        return Capabilities(has_auxiliary_loss=is_lm)  # its own loss is right whatever it adds
    return probe_model(copy_of(model).float(), _PROBED_LENGTH, is_lm=is_lm)[0]
