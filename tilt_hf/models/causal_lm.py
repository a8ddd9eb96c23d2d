"""The causal language-modelling head, and what `generate` needs of it."""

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
    """A class name that `Trainer` also finds among the names of the stock causal models.

    Under label smoothing, `Trainer` computes the loss itself. It shifts the labels only if the
    model's name is in its own table, and otherwise teaches the model to repeat its input.
    """

    __slots__ = ()
    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        return other in (str(self), "GPT2LMHeadModel")


class _StopStrings(StoppingCriteria):
    """Stops a row once its newest token completes one of the strings."""

    def __init__(self, tokenizer: Any, strings: str | list[str]) -> None:
        self.tokenizer = tokenizer
        self.strings = [strings] if isinstance(strings, str) else strings
        self.window = 1 + max(len(string.encode()) for string in self.strings)  # in tokens

    def __call__(self, input_ids: Tensor, scores: Any, **kwargs: Any) -> Tensor:
        stops = [self._stops(ids) for ids in input_ids[:, -self.window :].tolist()]
        return torch.tensor(stops, device=input_ids.device)

    def _stops(self, ids: list[int]) -> bool:
        text, earlier = self.tokenizer.decode(ids), self.tokenizer.decode(ids[:-1])
        known = len(earlier.rstrip("\ufffd"))  # the newest token may complete a character
        return any(string in text[max(0, known - len(string) + 1) :] for string in self.strings)


class TiltForCausalLM(TiltLanguageModel, GenerationMixin):
    """Predicts each next token. Labels are shifted inside, as in every `transformers` model.

    Args:
        config: The encoder's kind and shape.

    Raises:
        ValueError: If the encoder is bidirectional.

    Examples:
        >>> model = TiltForCausalLM(TiltConfig(vocab_size=len(tokenizer)))
        >>> ids = model.generate(max_new_tokens=20, do_sample=True)
    """

    output_class = CausalLMOutputWithPast
    shifts_labels = True
    remote_classes: ClassVar = {"AutoModelForCausalLM": "TiltForCausalLM"}

    def __init__(self, config: TiltConfig) -> None:
        if config.bidirectional:
            raise ValueError(
                "A bidirectional encoder sees the word that it should predict, so it cannot be a "
                "causal language model. Use an encoder pretrained with the objective clm."
            )
        super().__init__(config)

    def _get_name(self) -> str:
        return _CausalName(type(self).__name__)

    def _default_cache(self) -> Cache | None:
        """Stock models return a cache by default. Most callers never use it, so ours is cheap."""
        is_wanted = getattr(self.config, "use_cache", True) and not self.training
        return InputCache() if is_wanted else None

    def _prepare_position_ids_for_generation(self, *args: Any, **kwargs: Any) -> None:
        """Leave the positions to `forward`, which counts the real tokens under any padding."""

    def _get_static_cache_init_shape(self) -> None:
        """Leave a static cache's shape to the first call, since only attention has heads."""

    def _get_stopping_criteria(
        self, generation_config: Any, stopping_criteria: Any, tokenizer: Any = None
    ) -> StoppingCriteriaList:
        """Replace the stock test for `stop_strings`, which fails on a tokenizer of whole words."""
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
        """Return the arguments of the next call of `forward`, with the tokens that are not cached.

        The stock method would turn the mask into four dimensions for a static cache.
        """
        new = slice(-(next_sequence_length or 0), None)
        if is_first_iteration and inputs_embeds is not None:
            inputs = kwargs | {"input_ids": None, "inputs_embeds": inputs_embeds[:, new]}
        else:
            inputs = kwargs | {"input_ids": input_ids[:, new]}
        if is_first_iteration:
            self._require_unfinished(input_ids)
        for name in ("labels", "tokenizer"):  # token healing passes the second
            inputs.pop(name, None)
        device = self.device
        if device in (input_ids.device, torch.device("meta")):  # offloaded weights are on meta
            return inputs
        return {
            name: one.to(device) if torch.is_tensor(one) else one for name, one in inputs.items()
        }

    def _require_unfinished(self, prompts: Tensor) -> None:
        """Refuse prompts that come from a tokenizer for training, which adds the end token."""
        start, end = self.config.bos_token_id, self.config.eos_token_id
        if not isinstance(end, int) or start in (None, end) or prompts.shape[1] < 2:
            return
        is_sentence = ((prompts == start).sum(1) == 1) & ((prompts == end).sum(1) == 1)
        if (is_sentence & (prompts[:, -1] == end)).all():
            raise ValueError(
                "Each prompt is a whole sentence that ends with the end token, so there is nothing "
                "to continue. Tokenize prompts without it, as language_tokenizer(..., "
                "add_eos=False) does. To go on to another sentence, append the start token."
            )

    def init_continuous_batching(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Refuse, since the encoders have no paged attention."""
        raise NotImplementedError(
            f"{type(self).__name__} does not support continuous batching (generate_batch, or "
            "cache_implementation='paged'). Use generate with padding on the left."
        )
