"""This module defines the causal language model, and the methods that `generate` needs."""

import copy
from typing import Any, ClassVar, NoReturn

import torch
from torch import Tensor
from transformers import GenerationMixin, StoppingCriteria, StoppingCriteriaList
from transformers.cache_utils import Cache
from transformers.modeling_outputs import CausalLMOutputWithPast

from .caching import InputCache
from .configuration_tilt import TiltConfig
from .language_models import TiltLanguageModel


class _CausalName(str):
    """A string for our model's class name that also compares equal to `"GPT2LMHeadModel"`.

    This makes `Trainer` treat the model as causal. Under label smoothing, `Trainer` computes the
    loss itself, and shifts the labels only if the class name is in its table of causal models.
    Without the shift, it would train the model to repeat its input.
    """

    __slots__ = ()
    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        return other in (str(self), "GPT2LMHeadModel")


class _StopStrings(StoppingCriteria):
    """A stopping criterion that ends a row when its newest token completes a stop string."""

    def __init__(self, tokenizer: Any, strings: str | list[str]) -> None:
        self.tokenizer = tokenizer
        self.strings = [strings] if isinstance(strings, str) else strings
        self.window = 1 + max(len(string.encode()) for string in self.strings)  # in tokens

    def __call__(self, input_ids: Tensor, scores: Any, **kwargs: Any) -> Tensor:
        stops = [self._stops(ids) for ids in input_ids[:, -self.window :].tolist()]
        return torch.tensor(stops, device=input_ids.device)

    def _stops(self, ids: list[int]) -> bool:
        text = self.tokenizer.decode(ids)
        earlier = self.tokenizer.decode(ids[:-1])
        known = len(earlier.rstrip("\ufffd"))  # the newest token may complete a character
        return any(string in text[max(0, known - len(string) + 1) :] for string in self.strings)


class TiltForCausalLM(TiltLanguageModel, GenerationMixin):
    """A language model that predicts each next token with a causal tilt_hf encoder.

    As in other `transformers` models, `labels` has the same shape as `input_ids`, and the model
    shifts it by one position itself.

    Args:
        config: The encoder's type and sizes.

    Raises:
        ValueError: If the encoder is bidirectional.

    Examples:
        >>> from tilt_hf import TiltConfig, TiltForCausalLM
        >>> model = TiltForCausalLM(TiltConfig(vocab_size=105, hidden_size=32)).eval()
        >>> ids = model.generate(max_new_tokens=20, do_sample=True)
    """

    output_class = CausalLMOutputWithPast
    shifts_labels = True
    remote_classes: ClassVar = {"AutoModelForCausalLM": "TiltForCausalLM"}

    def __init__(self, config: TiltConfig) -> None:
        if config.bidirectional:
            raise ValueError(
                "A bidirectional encoder sees the word that it should predict, so it cannot be a "
                "causal language model. Use TiltConfig(bidirectional=False), or an encoder that "
                "was pretrained with the objective clm."
            )
        super().__init__(config)

    def _get_name(self) -> str:
        return _CausalName(type(self).__name__)

    def _default_cache(self) -> Cache | None:
        """Return the generation cache to use when the caller does not ask for one.

        Like other `transformers` models, this one returns a cache by default, if it is in eval mode
        and the config's `use_cache` is on. Most callers never use that cache, so it is an
        `InputCache`, which stores only the inputs and costs nothing to fill.
        """
        uses_cache = getattr(self.config, "use_cache", True) and not self.training
        return InputCache() if uses_cache else None

    def _prepare_position_ids_for_generation(self, *args: Any, **kwargs: Any) -> None:
        """Return None, because `forward` works out the positions itself from the attention mask."""

    def _get_static_cache_init_shape(self) -> None:
        """Return None, so that a static cache takes its shape from the first tensors put in it.

        The default shape comes from the number of attention heads, and an LSTM has none.
        """

    def _get_stopping_criteria(
        self, generation_config: Any, stopping_criteria: Any, tokenizer: Any = None
    ) -> StoppingCriteriaList:
        """Replace the default `stop_strings` criterion, which fails on a word-level tokenizer."""
        if generation_config.stop_strings and tokenizer is not None:
            stop = _StopStrings(tokenizer, generation_config.stop_strings)
            stopping_criteria = StoppingCriteriaList([*stopping_criteria, stop])
            generation_config = copy.copy(generation_config)
            generation_config.stop_strings = None
        return super()._get_stopping_criteria(generation_config, stopping_criteria, tokenizer)

    def prepare_inputs_for_generation(
        self,
        input_ids: Tensor,
        next_sequence_length: int | None = None,
        inputs_embeds: Tensor | None = None,
        is_first_iteration: bool | None = False,
        **kwargs: Any,
    ) -> dict[str, Any]:
        """Return the arguments of `forward` for the next step of `generate`, which calls this.

        It replaces the default method, which would make the attention mask four-dimensional for a
        static cache.

        Args:
            input_ids: The prompt and the tokens generated so far, as [batch, length].
            next_sequence_length: How many of the last tokens are not yet cached. None means all.
            inputs_embeds: The prompt's embeddings, which replace `input_ids` in the first step.
            is_first_iteration: Whether this is the first step.
            kwargs: Further arguments of `forward`, such as the attention mask and the cache.

        Returns:
            The keyword arguments of `forward`, with only the tokens that are not yet cached.

        Raises:
            ValueError: If every prompt already ends with the end-of-sentence token.
        """
        uncached = slice(-(next_sequence_length or 0), None)
        if is_first_iteration and inputs_embeds is not None:
            inputs = kwargs | {"input_ids": None, "inputs_embeds": inputs_embeds[:, uncached]}
        else:
            inputs = kwargs | {"input_ids": input_ids[:, uncached]}
        if is_first_iteration:
            self._require_unfinished(input_ids)
        for name in ("labels", "tokenizer"):  # token healing passes `tokenizer`
            inputs.pop(name, None)
        device = self.device
        if device in (input_ids.device, torch.device("meta")):  # offloaded weights are on meta
            return inputs
        return {
            name: value.to(device) if torch.is_tensor(value) else value
            for name, value in inputs.items()
        }

    def _require_unfinished(self, prompts: Tensor) -> None:
        """Raise a `ValueError` if every prompt for `generate` is a sentence that has already ended.

        That happens when the prompts were encoded with a tokenizer that appends the end-of-sentence
        token, as it must for training.
        """
        start = self.config.bos_token_id
        end = self.config.eos_token_id
        if not isinstance(end, int) or start in (None, end) or prompts.shape[1] < 2:
            return
        is_sentence = ((prompts == start).sum(1) == 1) & ((prompts == end).sum(1) == 1)
        if (is_sentence & (prompts[:, -1] == end)).all():
            raise ValueError(
                "Every prompt already ends with the end-of-sentence token, so there is nothing "
                "to continue. Tokenize the prompts without that token, as "
                "language_tokenizer(..., add_eos=False) does. To generate a further sentence, "
                "append the start token."
            )

    def init_continuous_batching(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Reject continuous batching, because tilt_hf's encoders have no paged attention.

        Raises:
            NotImplementedError: Always.
        """
        raise NotImplementedError(
            f"{type(self).__name__} does not support continuous batching (generate_batch, or "
            "cache_implementation='paged'). Use generate with padding on the left."
        )
