"""`transplant`: an encoder's body under a new vocabulary and head."""

import os
from collections.abc import Collection
from typing import Any

import torch
from transformers import (
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from tilt_hf.errors import TiltError, require, unknown_name
from tilt_hf.hub.pull import locate
from tilt_hf.models import ElmoConfig, TiltConfig
from tilt_hf.runs.folder import RunResult
from tilt_hf.tasks.registry import TASK_CLASSES
from tilt_hf.training.bodies import stock
from tilt_hf.training.bodies.identity import body_of, build_config
from tilt_hf.training.bodies.loading import load_checkpoint
from tilt_hf.training.bodies.parts import chosen_parameters
from tilt_hf.training.bodies.seeds import seeded

WEIGHTS = ("pretrained", "shuffled", "random")
_TOKEN_IDS = ("pad_token_id", "bos_token_id", "eos_token_id")


def transplant(
    model: PreTrainedModel | PreTrainedConfig | RunResult | str | os.PathLike[str],
    tokenizer: PreTrainedTokenizerBase | None = None,
    *,
    vocab_size: int | None = None,
    task: str = "lm",
    weights: str = "pretrained",
    keep_embeddings: bool = False,
    parts: str | Collection[str] | None = None,
    layers: Collection[int] | None = None,
    seed: int = 0,
    revision: str | None = None,
    **config: Any,
) -> Any:
    """A new model with a copy of `model`'s body, fresh embeddings and a fresh head.

    Nothing is frozen: `FrozenEncoderCallback` does that. For `lm` and `classify`, `model` may be of
    any architecture, and the result is then a stock model that loads without tilt_hf.

    Args:
        model: A model, a run, its folder or its Hub id. A config is enough for random weights.
        tokenizer: The target's tokenizer, which sets the vocabulary size and the special ids.
        vocab_size: Rows of the new embeddings, instead of `tokenizer`.
        task: Whose head to add.
        weights: `"pretrained"`; `"shuffled"`, with each tensor's values permuted; or `"random"`.
        keep_embeddings: Carry the word embeddings over too. The vocabulary must be the same.
        parts: Carry only `"attention"`, `"feed_forward"`, `"norms"`, `"positions"`, or modules of
            other names. The rest starts from random weights.
        layers: Carry only these layers, counted from 0.
        seed: Seeds all that is new. One seed gives the same embeddings whatever `weights` is.
        revision: The branch, tag or commit of a Hub model.
        config: Values of the config outside the body's shape, such as `dropout`.
    """
    if task not in TASK_CLASSES:
        raise unknown_name("task", task, TASK_CLASSES)
    if weights not in WEIGHTS:
        raise unknown_name("weights", weights, WEIGHTS)
    require((tokenizer is None) != (vocab_size is None), "Give a tokenizer or a vocab_size.")
    if isinstance(model, RunResult):
        model = model.output_dir
    if isinstance(model, str | os.PathLike):
        model = load_checkpoint(locate(os.fspath(model), revision), bare=True)
    old = model if isinstance(model, PreTrainedConfig) else model.config
    require(
        weights == "random" or model is not old,
        "A config has no weights to carry over. Pass a model, or weights='random'.",
    )
    require_fit(old, task)
    fixed = sorted(config.keys() & body_of(old).keys())
    require(not fixed, f"{', '.join(fixed)} belongs to the body, so a transplant cannot change it.")

    vocabulary: dict[str, Any] = {"vocab_size": vocab_size}
    if tokenizer is not None:
        vocabulary = {"vocab_size": len(tokenizer)} | {
            name: getattr(tokenizer, name) for name in _TOKEN_IDS
        }
        is_stock_decoder = task == "lm" and not isinstance(old, TiltConfig)
        if is_stock_decoder and tokenizer.pad_token_id in (
            tokenizer.bos_token_id,
            tokenizer.eos_token_id,
        ):
            vocabulary["pad_token_id"] = None  # a padding row starts at zero, and never learns
    with seeded(seed, "transplanted weights"):
        new = _untrained(old, task, vocabulary | config, keep_embeddings)
    if weights != "random":
        chosen = chosen_parameters(
            model.base_model, [parts] if isinstance(parts, str) else parts, layers
        )
        carried = _carried(model, chosen, keep_embeddings)
        new.base_model.load_state_dict(
            _shuffled(carried, seed) if weights == "shuffled" else carried, strict=False
        )
    return new


def require_fit(config: Any, task: str) -> None:
    require(
        isinstance(config, TiltConfig) or TASK_CLASSES[task].stock_class,
        f"The task {task} is for the encoders of tilt_hf, but this is a {config.model_type} model. "
        "The task classify takes any, and lm any decoder.",
    )
    require(
        task != "lm" or isinstance(config, TiltConfig) or stock.objective_of(config) == "clm",
        f"A {config.model_type} model sees the word that it should predict, so it does not fit the "
        "task lm. The task classify takes it.",
    )


def _untrained(old: Any, task: str, values: dict[str, Any], keep_embeddings: bool) -> Any:
    if isinstance(old, ElmoConfig):  # its vocabulary is the words it predicts, not the tokenizer's
        values = {name: values[name] for name in values.keys() - {"vocab_size", *_TOKEN_IDS}}
    elif keep_embeddings:  # a table may have rows to spare
        fits = values["vocab_size"] <= old.vocab_size
        require(fits, f"The embeddings have only {old.vocab_size:,} rows, so they cannot be kept.")
        values = values | {"vocab_size": old.vocab_size}
    if not isinstance(old, TiltConfig):
        config = stock.configured(old, values.pop("dropout", None), problem_type=None, **values)
        return stock.built(TASK_CLASSES[task].stock_class, config)
    try:
        values = {"dropout": old.dropout} | body_of(old) | values
        return TASK_CLASSES[task].model_class(build_config(**values))
    except ValueError as error:
        raise TiltError(str(error)) from error


def _carried(model: Any, chosen: set[str], keep_embeddings: bool) -> dict[str, torch.Tensor]:
    """The base model's tensors that go over. The embeddings come last."""
    base = model.base_model
    embeddings = {id(parameter) for parameter in base.get_input_embeddings().parameters()}
    tensors = dict(base.named_parameters())
    body = {name: t for name, t in tensors.items() if name in chosen and id(t) not in embeddings}
    if isinstance(model.config, TiltConfig):
        body = {name: t for name, t in body.items() if name.startswith("encoder.")}
    require(body, "No weight is in one of these parts and in one of these layers.")
    kept = {name: t for name, t in tensors.items() if id(t) in embeddings and keep_embeddings}
    return {name: tensor.detach() for name, tensor in (body | kept).items()}


def _shuffled(body: dict[str, torch.Tensor], seed: int) -> dict[str, torch.Tensor]:
    """The same values in each tensor, and so the same scales, with no structure left."""
    with seeded(seed, "shuffled control"):
        return {
            name: tensor.cpu().flatten()[torch.randperm(tensor.numel())].view(tensor.shape)
            for name, tensor in body.items()
        }
