"""`transplant`: an encoder's body under a new vocabulary and head."""

import os
from typing import Any

import torch
from transformers import PreTrainedTokenizerBase

from tilt_hf.errors import TiltError, require, unknown_name
from tilt_hf.hub.pull import locate
from tilt_hf.models import TiltConfig, TiltPreTrainedModel
from tilt_hf.tasks.registry import TASK_CLASSES
from tilt_hf.training.encoders import body_of, build_config, load_checkpoint, seeded

WEIGHTS = ("pretrained", "shuffled", "random")


def transplant(
    model: TiltPreTrainedModel | TiltConfig | str | os.PathLike[str],
    tokenizer: PreTrainedTokenizerBase | None = None,
    *,
    vocab_size: int | None = None,
    task: str = "lm",
    weights: str = "pretrained",
    seed: int = 0,
    revision: str | None = None,
    **config: Any,
) -> Any:
    """A new model with a copy of `model`'s body, fresh embeddings and a fresh head.

    Nothing is frozen: `FrozenEncoderCallback` does that.

    Args:
        model: A model, its folder or its Hub id. A config is enough for random weights.
        tokenizer: The target's tokenizer, which sets the vocabulary size and the special ids.
        vocab_size: Rows of the new embeddings, instead of `tokenizer`.
        task: Whose head to add.
        weights: `"pretrained"`; `"shuffled"`, with each tensor's values permuted; or `"random"`.
        seed: Seeds all that is new. One seed gives the same embeddings whatever `weights` is.
        revision: The branch, tag or commit of a Hub model.
        config: Values of `TiltConfig` outside the body's shape, such as `dropout`.
    """
    if task not in TASK_CLASSES:
        raise unknown_name("task", task, TASK_CLASSES)
    if weights not in WEIGHTS:
        raise unknown_name("weights", weights, WEIGHTS)
    require((tokenizer is None) != (vocab_size is None), "Give a tokenizer or a vocab_size.")
    if isinstance(model, str | os.PathLike):
        model = load_checkpoint(locate(os.fspath(model), revision))
    old = model if isinstance(model, TiltConfig) else model.config
    require(isinstance(old, TiltConfig), f"{type(model).__name__} is not an encoder of tilt_hf.")
    require(
        weights == "random" or model is not old,
        "A config has no weights to carry over. Pass a model, or weights='random'.",
    )
    fixed = sorted(config.keys() & body_of(old).keys())
    require(not fixed, f"{', '.join(fixed)} belongs to the body, so a transplant cannot change it.")

    values = {"dropout": old.dropout, "vocab_size": vocab_size} | body_of(old)
    if tokenizer is not None:
        ids = ("pad_token_id", "bos_token_id", "eos_token_id")
        values |= {"vocab_size": len(tokenizer)} | {name: getattr(tokenizer, name) for name in ids}
    with seeded(seed, "transplanted weights"):
        try:
            new = TASK_CLASSES[task].model_class(build_config(**values | config))
        except ValueError as error:
            raise TiltError(str(error)) from error
    if isinstance(model, TiltPreTrainedModel) and weights != "random":
        body = model.base_model.encoder.state_dict()
        new.base_model.encoder.load_state_dict(
            _shuffled(body, seed) if weights == "shuffled" else body
        )
    return new


def _shuffled(body: dict[str, torch.Tensor], seed: int) -> dict[str, torch.Tensor]:
    """The same values in each tensor, and so the same scales, with no structure left."""
    with seeded(seed, "shuffled control"):
        return {
            name: tensor.cpu().flatten()[torch.randperm(tensor.numel())].view(tensor.shape)
            for name, tensor in body.items()
        }
