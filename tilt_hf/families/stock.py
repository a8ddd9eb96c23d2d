"""The adapter of any architecture that `transformers` knows. Its loss comes from its logits."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn.functional import cross_entropy, pad

from tilt_hf.errors import require
from tilt_hf.families.base import Family, Inputs, build_hf_model
from tilt_hf.models.loss import IGNORE, per_item
from tilt_hf.settings.presets import Values

Forward = Callable[..., Any]


class StockFamily(Family):
    scored_tokens = 2048  # it holds all its logits
    widths = ("intermediate_size", "hidden_dim", "pooler_hidden_size")
    derived = ("head_dim", "layer_types")

    @property
    def objective(self) -> str:
        require(
            not self.config.is_encoder_decoder,
            f"{self.config.model_type} is neither an encoder nor a decoder, but both.",
        )
        return "mlm" if type(self.config) in transformers.MODEL_FOR_MASKED_LM_MAPPING else "clm"

    def vocabulary(self, values: Values, keep_embeddings: bool, task: Any) -> Values:
        ends = values.get("bos_token_id"), values.get("eos_token_id")
        pads_with_an_end = "pad_token_id" in values and values["pad_token_id"] in ends
        if pads_with_an_end and task.auto_class is transformers.AutoModelForCausalLM:
            values = values | {"pad_token_id": None}  # or its row would stay at zero
        return super().vocabulary(values, keep_embeddings, task)

    def build_lm(self) -> Any:
        masked, causal = transformers.AutoModelForMaskedLM, transformers.AutoModelForCausalLM
        return build_hf_model(masked if self.is_bidirectional else causal, self.config)

    def lm_inputs(self, model: Any, batch: Inputs) -> Inputs:
        if not self.is_bidirectional:
            return batch
        return batch | {"places": (batch["labels"].flatten() != IGNORE).nonzero()[:, 0]}

    def lm_loss(self, model: Any, forward: Forward, inputs: Inputs, count: Any) -> Any:
        """Not every stock head divides by the targets of the whole update, so this does."""
        logits, targets = self._predictions(model, forward, inputs)
        return per_item(cross_entropy(logits, targets, reduction="sum"), 0, count)

    def score_tokens(self, model: Any, batch: Inputs) -> tuple[Tensor, Tensor]:
        inputs, labels = self.lm_inputs(model, batch), batch["labels"]
        forward = partial(type(model).forward, model)  # past any mixed-precision wrapper
        logits, targets = self._predictions(model, forward, inputs)
        losses, hits = cross_entropy(logits, targets, reduction="none"), logits.argmax(1) == targets
        if self.is_bidirectional:
            losses, hits = (
                x.new_zeros(labels.shape).put(inputs["places"], x) for x in (losses, hits)
            )
            return losses, hits
        return losses.view(labels.shape).roll(1, 1), hits.view(labels.shape).roll(1, 1)

    def _predictions(self, model: Any, forward: Forward, inputs: Inputs) -> tuple[Tensor, Tensor]:
        """Logits as [positions, vocabulary], and the target of each, which may be `IGNORE`."""
        given, labels = {k: inputs[k] for k in ("input_ids", "attention_mask")}, inputs["labels"]
        if self.is_bidirectional:
            places = inputs["places"]
            return masked_logits(model, forward, given, places), labels.take(places)
        following = pad(labels[:, 1:], (0, 1), value=IGNORE)
        return forward(**given).logits.flatten(0, 1).float(), following.flatten()


def masked_logits(model: Any, forward: Forward, inputs: Inputs, places: Tensor) -> Tensor:
    """The logits at `places` of the flattened batch, as [places, vocabulary].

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
