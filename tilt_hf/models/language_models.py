"""What the language-modelling heads share, and the masked one."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache
from transformers.modeling_outputs import MaskedLMOutput
from transformers.utils import ModelOutput, can_return_tuple

from .arguments import read_extra_arguments, select_input
from .caching import CACHE_NAME
from .configuration_tilt import TiltConfig
from .encoder import OutputRecorder, TiltModel, TiltPreTrainedModel
from .layers import is_unmodified
from .loss import (
    divide_by_item_count,
    head_loss,
    head_scores,
    is_plain_head,
    summed_cross_entropy,
    weighted_mean_loss,
)
from .matmul import linear_of_few_rows
from .outputs import DeferredLogits, TrainingOutput
from .packing import IGNORE, Packing, PaddedShape, pad_targets, require_in_vocabulary, to_device


@dataclass(frozen=True)
class PreparedTargets:
    """Which token predicts which word. Made ahead on the host, it spares a step every wait."""

    packing: Packing
    predictors: Tensor  # [targets and spare ones] among the packed tokens
    places: Tensor  # [targets] the packed token that each label belongs to
    words: Tensor  # [targets and spare ones]

    def to(self, device: torch.device, non_blocking: bool = True) -> "PreparedTargets":
        device = torch.device(device)
        tensors = (self.predictors, self.places, self.words)
        return PreparedTargets(
            self.packing.to(device), *(to_device(part, device) for part in tensors)
        )


class TiltLanguageModel(TiltPreTrainedModel):
    """An output layer tied to the embeddings.

    A training step takes the fast path: it skips the padding and never holds all the logits. It
    reads the output layer's weights directly, so a model with an adapter or a hook there, and every
    other call, takes the plain path through the modules.
    """

    _tied_weights_keys: ClassVar = {"lm_head.weight": "tilt.embeddings.weight"}
    accepts_loss_kwargs = True
    output_class: type[ModelOutput]
    shifts_labels: ClassVar[bool]  # whether a label is predicted by the token before it

    def __init__(self, config: TiltConfig) -> None:
        super().__init__(config)
        self.tilt = TiltModel(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size)
        self.post_init()

    def targets(
        self, attention_mask: Tensor | None, labels: Tensor, shape: PaddedShape | None = None
    ) -> PreparedTargets:
        """Work out a batch's `targets` for `forward`, on the host."""
        packing = Packing.of(labels, attention_mask, None, shape, self.device)
        return self._targets(packing, labels, self.shifts_labels, shape.targets if shape else 0)

    def _targets(
        self, packing: Packing, labels: Tensor, shifts: bool, least: int = 0
    ) -> PreparedTargets:
        if labels.shape != packing.shape:
            raise ValueError(
                f"labels must be lined up with the input, as {list(packing.shape)}, but they are "
                f"{list(labels.shape)}."
            )
        labels = packing.pack(labels.cpu()).long()
        predictors, places = packing.neighbours() if shifts else [torch.arange(len(labels))] * 2
        words = labels.index_select(0, places)
        chosen = (words != IGNORE).nonzero().squeeze(1)
        predictors, places, words = (
            one.index_select(0, chosen) for one in (predictors, places, words)
        )
        size = getattr(self.lm_head, "out_features", self.config.vocab_size)
        require_in_vocabulary(words, size, "labels")
        predictors, words = pad_targets(predictors, words, least)
        return PreparedTargets(packing, predictors, places, words)

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        num_items_in_batch: Tensor | int | None = None,
        targets: PreparedTargets | None = None,
        position_ids: Tensor | None = None,
        use_cache: bool | None = None,
        cache: Cache | None = None,
        past_key_values: Cache | None = None,
        **kwargs: Any,
    ) -> ModelOutput:
        """Compute the logits, and the loss if there are labels.

        It takes the arguments of `TiltModel.forward`, and those below.

        Args:
            labels: [batch, length], lined up with the input, and -100 where there is no target.
                Padding is never a target.
            logits_to_keep: How many of the last positions get logits, or a tensor of their indices.
                With 0, all do.
            num_items_in_batch: The number of targets in the whole update, which `Trainer` passes.
            targets: What `targets` made of the mask and the labels. A training step that is given
                it never waits for a GPU, and returns no logits.
            kwargs: Also `shift_labels`: labels that stand at the token that predicts them.

        Returns:
            `logits` as [batch, length, vocabulary], and `loss`, the mean cross-entropy.

        Raises:
            IndexError: If an id or a label is beyond the config's `vocab_size`.
            TypeError: If an argument is not supported.
            ValueError: If the shapes disagree, or a cache cannot be used with this input.
        """
        inputs = select_input(input_ids, inputs_embeds)
        shift_labels = kwargs.pop("shift_labels", None)
        position_ids = read_extra_arguments(self, inputs, position_ids, kwargs)
        cache = past_key_values if cache is None else cache
        kept = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep

        is_prepared, counted = targets is not None, None
        labels = labels if shift_labels is None else shift_labels
        if targets is None and labels is not None:
            shifts = self.shifts_labels and shift_labels is None
            mask = attention_mask
            if cache is not None and mask is not None:
                mask = mask[:, -inputs.shape[1] :]
            packing = Packing.of(inputs, mask, position_ids)
            targets = self._targets(packing, labels, shifts).to(inputs.device)
            counted = labels[:, int(shifts) :]

        is_step = self.training and cache is None and not use_cache
        if targets is not None and is_step and self._can_skip_logits(is_prepared):
            recorder = OutputRecorder(self.config, output_attentions, output_hidden_states)
            packing = targets.packing
            vectors = self.tilt.embed(packing, input_ids, inputs_embeds, check_ids=not is_prepared)
            tokens = self.tilt.encode(vectors, packing, recorder.trace, is_prepared)
            predicting = tokens.index_select(0, targets.predictors)
            total = head_loss(self.lm_head, predicting, targets.words)
            loss = _mean_loss(total, targets, counted, num_items_in_batch)
            later = None if is_prepared else DeferredLogits(tokens, packing, self.lm_head, kept)
            return TrainingOutput(loss, later, **recorder.outputs(tokens, packing))

        if cache is None and use_cache is None and targets is None:
            cache = self._default_cache()
        output = self.tilt(
            input_ids,
            attention_mask,
            inputs_embeds,
            output_attentions,
            output_hidden_states,
            position_ids=position_ids,
            use_cache=use_cache,
            cache=cache,
            return_dict=True,
        )
        fields = dict(output)
        states = fields.pop("last_hidden_state")
        if targets is None:
            if use_cache and CACHE_NAME in fields and is_plain_head(self.lm_head):
                logits = linear_of_few_rows(states[:, kept], self.lm_head.weight, self.lm_head.bias)
            else:
                logits = self.lm_head(states[:, kept])
            return self.output_class(logits=logits, **fields)
        logits = self.lm_head(states)
        predicting = logits.flatten(0, 1).index_select(0, targets.packing.cells[targets.predictors])
        total = summed_cross_entropy(predicting, targets.words)
        loss = _mean_loss(total, targets, counted, num_items_in_batch)
        return self.output_class(loss=loss, logits=logits[:, kept], **fields)

    def _can_skip_logits(self, is_prepared: bool) -> bool:
        """Return whether the fast path gives this caller all that the plain path would."""
        if not (is_unmodified(self.tilt, TiltModel) and is_plain_head(self.lm_head)):
            return False
        # Neither the compiler nor `DataParallel` can handle logits that are computed later.
        is_wrapped = torch.compiler.is_compiling() or getattr(self, "_is_replica", False)
        return is_prepared or not is_wrapped

    def _default_cache(self) -> Cache | None:
        """Return the cache for a call that says nothing about one."""
        return None

    @torch.no_grad()
    def score_tokens(
        self, input_ids: Tensor, attention_mask: Tensor, labels: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Score each label without holding all the logits.

        Args:
            input_ids: [batch, length].
            attention_mask: [batch, length], with 0 on padding.
            labels: [batch, length], as in `forward`.

        Returns:
            Each label's loss, and whether it was the likeliest word. Both are [batch, length], at
            the label's own position, and zero where there is no target.
        """
        targets = self.targets(attention_mask, labels).to(self.device)
        packing = targets.packing
        if is_unmodified(self.tilt, TiltModel):
            tokens = self.tilt.encode(self.tilt.embed(packing, input_ids), packing)
        else:
            tokens = packing.pack(self.tilt(input_ids, attention_mask)[0])
        scores = head_scores(self.lm_head, tokens[targets.predictors], targets.words)
        losses, correct = (
            packing.unpack(part.new_zeros(len(tokens)).index_copy_(0, targets.places, part))
            for part in scores
        )
        return losses, correct


def _mean_loss(
    total: Tensor,
    targets: PreparedTargets,
    labels: Tensor | None,
    num_items_in_batch: Tensor | int | None,
) -> Tensor:
    """`labels` are those that `Trainer` counts, or None if our own loop counted the targets."""
    if labels is None:
        return divide_by_item_count(total, len(targets.places), num_items_in_batch)
    return weighted_mean_loss(total, len(targets.places), labels, num_items_in_batch)


class TiltForMaskedLM(TiltLanguageModel):
    """Predicts the labelled positions of a bidirectional encoder's input.

    Args:
        config: The encoder's kind and shape, with `bidirectional=True`.

    Raises:
        ValueError: If the encoder is causal.

    Examples:
        >>> model = TiltForMaskedLM(TiltConfig(vocab_size=len(tokenizer), bidirectional=True))
        >>> logits = model(**tokenizer("<1 <mask>", return_tensors="pt")).logits
    """

    output_class = MaskedLMOutput
    shifts_labels = False
    remote_classes: ClassVar = {"AutoModelForMaskedLM": "TiltForMaskedLM"}

    def __init__(self, config: TiltConfig) -> None:
        if not config.bidirectional:
            raise ValueError(
                "A masked language model needs an encoder that sees both sides. Use "
                "TiltConfig(bidirectional=True), or an encoder pretrained with the objective mlm."
            )
        super().__init__(config)
