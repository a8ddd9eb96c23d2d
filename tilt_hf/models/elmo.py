"""This module defines ELMo, with a bidirectional language-modelling head and a classifier."""

from dataclasses import dataclass
from typing import Any, ClassVar, NoReturn

import torch
from torch import Tensor, nn
from transformers import initialization as init
from transformers.modeling_outputs import MaskedLMOutput, SequenceClassifierOutput
from transformers.utils import ModelOutput, can_return_tuple

from .arguments import read_extra_arguments, select_input
from .configuration_elmo import PAD_ID, ElmoConfig
from .elmo_layers import CharacterCnn, LstmState, TwoLanguageModels, pad_spellings, spell, word_ends
from .layers import Dropout
from .loss import (
    classification_loss,
    divide_by_item_count,
    head_loss,
    head_scores,
    resolve_problem_type,
)
from .packing import IGNORE, NO_COPY, HostCopy, Packing, require_in_vocabulary, to_device
from .saving import ModelWithCode


@dataclass
class ElmoOutput(ModelOutput):
    """ELMo's output, with one position for each word, including the start and end tokens.

    The rows are padded on the right.
    """

    last_hidden_state: Tensor | None = None  # [batch, words, 2 * hidden_size]
    hidden_states: tuple[Tensor, ...] | None = None  # the word vectors, then each layer
    word_mask: Tensor | None = None  # [batch, words]
    states: list[LstmState] | None = None  # pass these on to continue each row's text


class ScalarMix(nn.Module):
    """A module that averages ELMo's layers with learned weights, and scales the result."""

    def __init__(self, layers: int) -> None:
        super().__init__()
        self.weights = nn.Parameter(torch.zeros(layers))
        self.scale = nn.Parameter(torch.ones(1))

    def forward(self, layers: tuple[Tensor, ...]) -> Tensor:
        return self.scale * (torch.stack(layers, -1) * self.weights.softmax(0)).sum(-1)


class ElmoPreTrainedModel(ModelWithCode):
    """The base class of `ElmoModel` and of the models that put a head on it."""

    config_class = ElmoConfig
    config: ElmoConfig
    base_model_prefix = "elmo"
    base_classes: ClassVar = {"AutoConfig": "ElmoConfig", "AutoModel": "ElmoModel"}
    accepts_loss_kwargs = True
    supports_gradient_checkpointing = True
    _no_split_modules: ClassVar = ["CharacterCnn", "ProjectedLstm"]

    def resize_token_embeddings(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Raise `NotImplementedError`, because ELMo reads bytes and has no word embeddings."""
        raise NotImplementedError(
            "ELMo does not support resize_token_embeddings, because it reads bytes and has no "
            "table of word embeddings."
        )

    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, nn.Embedding):
            init.uniform_(module.weight, -1, 1)
        elif isinstance(module, nn.Linear | nn.Conv1d):
            for parameter in module.parameters():
                (init.xavier_uniform_ if parameter.ndim > 1 else init.zeros_)(parameter)
        elif isinstance(module, ScalarMix):
            init.zeros_(module.weights)
            init.ones_(module.scale)


class ElmoModel(ElmoPreTrainedModel):
    """ELMo without a head: a character CNN, followed by a forward and a backward stack of LSTMs.

    It takes the ids of ELMo's byte tokenizer, and returns one vector for each word. `convert_elmo`
    saves AllenNLP's weights and that tokenizer in a folder that `from_pretrained` loads.

    Args:
        config: The model's sizes.

    Examples:
        >>> from transformers import AutoTokenizer
        >>> from tilt_hf import ElmoModel
        >>> model = ElmoModel.from_pretrained("elmo")  # the output_dir of `convert_elmo`
        >>> inputs = AutoTokenizer.from_pretrained("elmo")("The cat sleeps .", return_tensors="pt")
        >>> model(**inputs).last_hidden_state.shape
        torch.Size([1, 6, 1024])
    """

    def __init__(self, config: ElmoConfig) -> None:
        super().__init__(config)
        self.characters = CharacterCnn(config)
        self.encoder = TwoLanguageModels(config)
        self.post_init()

    def get_input_embeddings(self) -> nn.Module:
        return self.characters

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        states: list[LstmState] | None = None,
        host_copy: HostCopy = NO_COPY,
        position_ids: Tensor | None = None,
        output_hidden_states: bool | None = None,
        **kwargs: Any,
    ) -> ElmoOutput:
        """Encode a batch of texts.

        Args:
            input_ids: The ids from ELMo's byte tokenizer, as [batch, bytes].
            attention_mask: A [batch, bytes] mask with 0 on padding. By default it hides the pad id.
            states: The `states` of an earlier output, to continue its texts. Without them, each
                call starts from a zero state.
            host_copy: A CPU copy of the batch. tilt_hf's training loops pass it, so that a step
                never has to wait for the GPU.
            position_ids: They are used only to detect packed rows, since ELMo has no positions.
            output_hidden_states: It has no effect, since the hidden states are always returned.
            kwargs: Other inputs that collators add, such as `token_type_ids`.

        Returns:
            An output whose `last_hidden_state` has the shape [batch, words, 2 * hidden_size]. It
                also has every layer's `hidden_states`, a `word_mask` and the LSTMs' final `states`.

        Raises:
            IndexError: If an id is not one of the byte tokenizer's.
            TypeError: If an argument is not supported, such as `inputs_embeds`.
            ValueError: If a text is empty or truncated inside a word, or a row has several texts.
        """
        if input_ids is None:
            raise TypeError("ELMo reads each word's bytes, so pass input_ids, not inputs_embeds.")
        position_ids = read_extra_arguments(
            self, select_input(input_ids, None), position_ids, kwargs
        )
        ids = host_copy.get("input_ids", input_ids)
        mask = ids != PAD_ID if attention_mask is None else attention_mask
        mask = host_copy.get("attention_mask", mask).bool()
        if position_ids is not None and Packing.of(ids, mask, position_ids).is_packed:
            raise ValueError(
                "ELMo needs one text in each row, but position_ids restart within a row, as in a "
                "packed batch. Use a collator that pads instead of packing."
            )
        spellings, ends = spell(ids, mask, self.config.max_word_length)
        counts = ends.sum(1, keepdim=True)
        word_mask = torch.arange(int(counts.max())) < counts
        words = self.characters(pad_spellings(spellings, word_mask))
        layers, states = self.encoder(words, word_mask, states)
        return ElmoOutput(layers[-1], tuple(layers), to_device(word_mask, words.device), states)


class ElmoForBidirectionalLM(ElmoPreTrainedModel):
    """ELMo with one output layer that predicts each word from its left and from its right context.

    `labels` has the shape of `input_ids`. It holds each word's id at the word's last byte, and -100
    elsewhere. The start and end tokens are never targets. A word's loss is the mean of its forward
    and backward losses.
    """

    def __init__(self, config: ElmoConfig) -> None:
        super().__init__(config)
        self.elmo = ElmoModel(config)
        self.dropout = Dropout(config.dropout)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size)
        self.post_init()

    def _predictors(
        self,
        input_ids: Tensor,
        mask: Tensor | None,
        labels: Tensor,
        host_copy: HostCopy = NO_COPY,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor]:
        """Return the hidden states that predict the labelled words, and the word each one predicts.

        A word is predicted twice: by the forward LSTM's state at the previous word, and by the
        backward LSTM's state at the next word. All the forward states come first in the result.
        """
        output = self.elmo(input_ids, mask, host_copy=host_copy, return_dict=True, **kwargs)
        states = output.last_hidden_state
        mask = input_ids != PAD_ID if mask is None else mask
        forwards, backwards = states.chunk(2, dim=2)
        label_positions = (host_copy.get("labels", labels) != IGNORE).nonzero().T
        rows, columns = to_device(label_positions, labels.device)
        word = word_ends(input_ids, mask).cumsum(1)[rows, columns] - 1
        hidden = torch.cat([forwards[rows, word - 1], backwards[rows, word + 1]])
        return self.dropout(hidden), labels[rows, columns].repeat(2)

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        num_items_in_batch: Tensor | int | None = None,
        host_copy: HostCopy = NO_COPY,
        position_ids: Tensor | None = None,
        **kwargs: Any,
    ) -> MaskedLMOutput:
        """Return the language-modelling loss, without logits.

        Logits would not fit the usual shape: the input has one position for each byte, but each
        word has two sets of logits, one forward and one backward.
        """
        if labels is None:
            raise ValueError(
                "ELMo's language model returns only a loss, so it needs labels. If you use "
                "Trainer, do not set label_smoothing_factor or compute_loss_func, because "
                "Trainer then removes the labels from the model's inputs."
            )
        hidden, targets = self._predictors(
            input_ids, attention_mask, labels, host_copy, position_ids=position_ids, **kwargs
        )
        if not host_copy.tensors:
            size = getattr(self.lm_head, "out_features", self.config.vocab_size)
            require_in_vocabulary(targets, size, "labels")
        total = head_loss(self.lm_head, hidden, targets) / 2
        return MaskedLMOutput(
            loss=divide_by_item_count(total, len(targets) // 2, num_items_in_batch)
        )

    @torch.no_grad()
    def score_tokens(
        self, input_ids: Tensor, attention_mask: Tensor, labels: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return each label's loss, and whether ELMo ranked it first from both left and right.

        Both results have the shape [batch, length].
        """
        hidden, targets = self._predictors(input_ids, attention_mask, labels)
        losses, correct = head_scores(self.lm_head, hidden, targets)
        is_target = labels != IGNORE
        return (
            losses.new_zeros(labels.shape).masked_scatter(is_target, losses.view(2, -1).mean(0)),
            is_target.masked_scatter(is_target, correct.view(2, -1).all(0)),
        )


class ElmoForSequenceClassification(ElmoPreTrainedModel):
    """ELMo with a linear classifier on a learned mix of its layers, max-pooled over the words.

    It treats `labels` and `problem_type` as `TiltForSequenceClassification` does.
    """

    remote_classes: ClassVar = {
        "AutoModelForSequenceClassification": "ElmoForSequenceClassification"
    }

    def __init__(self, config: ElmoConfig) -> None:
        super().__init__(config)
        self.elmo = ElmoModel(config)
        self.mix = ScalarMix(config.num_hidden_layers + 1)
        self.dropout = Dropout(config.dropout)
        self.classifier = nn.Linear(2 * config.hidden_size, config.num_labels)
        self.post_init()

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        num_items_in_batch: Tensor | int | None = None,
        host_copy: HostCopy = NO_COPY,
        position_ids: Tensor | None = None,
        output_hidden_states: bool | None = None,
        **kwargs: Any,
    ) -> SequenceClassifierOutput:
        """Return `logits` as [batch, num_labels], and the mean `loss` if there are labels."""
        options = {"host_copy": host_copy, "position_ids": position_ids, "return_dict": True}
        output = self.elmo(input_ids, attention_mask, **options, **kwargs)
        mixed = self.mix(output.hidden_states).masked_fill(~output.word_mask[..., None], -torch.inf)
        logits = self.classifier(self.dropout(mixed.amax(1)))
        loss = None
        if labels is not None:
            problem_type = resolve_problem_type(self.config, labels)
            loss = classification_loss(logits, labels, num_items_in_batch, problem_type)
        if output_hidden_states is None:
            output_hidden_states = self.config.output_hidden_states
        states = output.hidden_states if output_hidden_states else None
        return SequenceClassifierOutput(loss=loss, logits=logits, hidden_states=states)
