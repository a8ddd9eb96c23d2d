"""These functions check the arguments that `Trainer`, collators and pipelines pass to `forward`.

Every argument is either used, known to have no effect, or rejected with an error that names it. No
argument is dropped silently. A batch from which a trainer would compute a wrong loss is rejected
too.
"""

from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from .packing import IGNORE

# These arguments have no effect: the models have no segment embeddings, and need no hints about a
# batch's longest sentence.
_WITHOUT_EFFECT = {"token_type_ids", "max_length_q", "max_length_k", "cu_seq_lens_k"}
_WITHOUT_EFFECT |= {"special_tokens_mask", "length", "use_cache", "num_items_in_batch"}
# The ids of the start and the end token in every word-level vocabulary of tilt_hf.
_SENTENCE_MARKS = (2, 3)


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


def require_sentence_marks(config: PreTrainedConfig, input_ids: Tensor | None) -> None:
    """Raise a `ValueError` if a trainer's batch has neither a start token nor an end token.

    The rows of an artificial language have neither, and some trainers and collators use them
    without calling the tokenizer that would add them. Only a model with tilt_hf's own special
    tokens is checked, because other tokenizers need not mark each sentence.
    """
    start, end = _SENTENCE_MARKS
    if (
        input_ids is not None
        and (config.bos_token_id, config.eos_token_id) == _SENTENCE_MARKS
        and getattr(config, "requires_special_tokens", True)
        and not ((input_ids == start) | (input_ids == end)).any()
    ):
        raise ValueError(
            f"This batch has no start token (id {start}) and no end token (id {end}), so the loss "
            "would leave out the first word and the end of each sentence. The rows of a language "
            "get them from language_tokenizer. For SFTTrainer, pass "
            'data.select_columns("text"). Otherwise, first call data.map(lambda rows: '
            'tokenizer(rows["text"]), batched=True). If your data is meant to have no such '
            "tokens, set model.config.requires_special_tokens = False."
        )


def require_right_padding(attention_mask: Tensor | None) -> None:
    """Raise a `ValueError` if a real token follows padding, when `Trainer` computes a causal loss.

    `Trainer` shifts the labels by one position, so it would train the padding to predict that
    token.
    """
    if attention_mask is not None and (attention_mask.long().diff() > 0).any():
        raise ValueError(
            "Under label_smoothing_factor or compute_loss_func, Trainer computes the loss itself, "
            "and would take the first token after the padding for a target. Pad on the right, by "
            'setting tokenizer.padding_side = "right".'
        )


def require_counted_targets(labels: Tensor, target_count: int, num_items_in_batch: Tensor) -> None:
    """Raise a `ValueError` if `Trainer` would give this batch the wrong weight in its step.

    `Trainer` weights each batch of a step by its number of `labels` that are not -100. That number
    exceeds `target_count` if a label is on padding, or on the first token after it. The excess
    cancels out only if the step has no other batch.
    """
    counted = int((labels != IGNORE).sum())
    if counted != target_count and (num_items_in_batch != counted).any():
        raise ValueError(
            f"Trainer counted {counted} labels in this batch, but only {target_count} are targets, "
            "because padding is not predicted and predicts nothing. With "
            "gradient_accumulation_steps or several devices, the batches of a step would get the "
            'wrong weights. Set tokenizer.padding_side = "right", and label the padding -100.'
        )
