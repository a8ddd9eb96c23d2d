"""The loss at each label, from our models or from the logits of any other."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tilt_hf.data.batches import Batch
from tilt_hf.models.loss import per_item
from tilt_hf.models.saving import ModelWithCode
from tilt_hf.tokens import IGNORE


def labelled_places(labels: Tensor) -> Tensor:
    """Where the targets are, in the flattened batch."""
    return (labels.flatten() != IGNORE).nonzero()[:, 0]


def masked_logits(model: Any, forward: Callable[..., Any], inputs: Batch, places: Tensor) -> Tensor:
    """A stock masked model's logits at `places`, as [places, vocabulary].

    The output layer is most of a small model's work, so it is given those positions alone. A head
    that does not call it, such as MobileBERT's, computes them all.
    """
    layer, is_narrowed = model.get_output_embeddings(), False
    shape = inputs["input_ids"].shape
    cells = places // shape[1], places % shape[1]

    def narrow(_: torch.nn.Module, given: tuple[Tensor, ...]) -> Tensor | None:
        nonlocal is_narrowed
        is_narrowed = given[0].shape[:-1] == shape
        return given[0][cells][None] if is_narrowed else None

    with layer.register_forward_pre_hook(narrow) if layer is not None else nullcontext():
        logits = forward(**inputs).logits
    return (logits[0] if is_narrowed else logits[cells]).float()


def causal_losses(logits: Tensor, labels: Tensor) -> Tensor:
    """[batch, length], at the logits' positions, and zero where there is no target."""
    labels = functional.pad(labels[:, 1:], (0, 1), value=IGNORE)
    losses = functional.cross_entropy(
        logits.flatten(0, 1).float(), labels.flatten(), reduction="none"
    )
    return losses.view(labels.shape)


def causal_loss(output: Any, labels: Tensor, num_items_in_batch: Tensor) -> Tensor:
    """Not every stock head divides by the targets of the whole update."""
    return per_item(causal_losses(output.logits, labels).sum(), 0, num_items_in_batch)


def score_tokens(model: Any, batch: Batch, is_causal: bool) -> tuple[Tensor, Tensor]:
    """Each label's loss and whether it was the likeliest word, both at the label's position."""
    if isinstance(model, ModelWithCode):
        return model.score_tokens(**batch)
    inputs, labels = (
        {name: batch[name] for name in ("input_ids", "attention_mask")},
        batch["labels"],
    )
    forward = partial(type(model).forward, model)  # past any mixed-precision wrapper
    if is_causal:
        logits = forward(**inputs).logits
        return causal_losses(logits, labels).roll(1, 1), logits.argmax(-1).roll(1, 1) == labels
    places = labelled_places(labels)
    logits, targets = masked_logits(model, forward, inputs, places), labels.take(places)
    losses, hits = logits.new_zeros(labels.shape), torch.zeros_like(labels, dtype=torch.bool)
    return (
        losses.put(places, functional.cross_entropy(logits, targets, reduction="none")),
        hits.put(places, logits.argmax(1) == targets),
    )
