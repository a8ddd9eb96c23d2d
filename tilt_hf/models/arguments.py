"""These functions check the arguments that `Trainer`, collators and pipelines pass to `forward`.

Every argument is either used, known to have no effect, or rejected with an error that names it. No
argument is dropped silently.
"""

from typing import Any

import torch
from torch import Tensor

# These arguments have no effect: the models have no segment embeddings, and need no hints about a
# batch's longest sentence.
_WITHOUT_EFFECT = {"token_type_ids", "max_length_q", "max_length_k", "cu_seq_lens_k"}
_WITHOUT_EFFECT |= {"special_tokens_mask", "length", "use_cache", "num_items_in_batch"}


def refuse_unsupported(model: object, extra: dict[str, Any]) -> None:
    """Raise a `TypeError` if `forward` was given a keyword argument that the model cannot honour.

    A value of None or False asks for nothing, so it is always accepted.
    """
    for name, value in extra.items():
        if name not in _WITHOUT_EFFECT and value is not None and value is not False:
            raise TypeError(f"{type(model).__name__} does not support the argument {name}.")


def read_extra_arguments(
    model: object, inputs: Tensor, position_ids: Tensor | None, extra: dict[str, Any]
) -> Tensor | None:
    """Check the `**kwargs` of a call to `forward`, and return the position ids to use.

    A collator that packs several sentences into a row may mark their boundaries with `seq_idx` or
    `cu_seq_lens_q`. If there are no `position_ids`, they are computed from those marks.
    """
    sentences = extra.pop("seq_idx", None)
    starts = extra.pop("cu_seq_lens_q", None)
    refuse_unsupported(model, extra)
    if position_ids is not None or (sentences is None and starts is None):
        return position_ids
    indices = torch.arange(inputs.shape[:2].numel(), device=inputs.device)
    if sentences is None:
        is_start = torch.isin(indices, starts)
    else:
        is_start = sentences.flatten() != sentences.flatten().roll(1)
    is_start |= indices % inputs.shape[1] == 0
    return (indices - (indices * is_start).cummax(0).values).view(inputs.shape[:2])


def select_input(input_ids: Tensor | None, inputs_embeds: Tensor | None) -> Tensor:
    """Return `input_ids` or `inputs_embeds`, and raise a `ValueError` unless exactly one is set."""
    inputs = inputs_embeds if input_ids is None else input_ids
    if inputs is None or (input_ids is not None and inputs_embeds is not None):
        raise ValueError("Pass exactly one of input_ids and inputs_embeds.")
    if input_ids is not None and input_ids.ndim != 2:
        raise ValueError(
            f"input_ids must have the shape [batch, length], but it has {list(input_ids.shape)}. "
            "tilt_hf's models do not support multiple-choice batches."
        )
    return inputs
