"""This module defines the adapters for tilt_hf's own encoders and for ELMo.

These models compute their own loss.
"""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from tilt_hf.adapters.base import ModelAdapter, ModelInputs, TaskHead
from tilt_hf.adapters.fused import FusedParts, equal_parts, torch_module_parts, traced_parts
from tilt_hf.adapters.shapes import BatchShapes, BatchSize
from tilt_hf.config.presets import Values
from tilt_hf.errors import TiltError
from tilt_hf.models import (
    ElmoForBidirectionalLM,
    TiltConfig,
    TiltForCausalLM,
    TiltForMaskedLM,
    TiltModel,
)
from tilt_hf.models.encoders import ENCODER_OPTIONS, get_encoder_spec, is_user_class
from tilt_hf.models.loss import token_losses
from tilt_hf.models.matmul import prefers_onednn
from tilt_hf.models.packing import PaddedShape
from tilt_hf.models.transformer import SHORT_SENTENCE_LENGTH
from tilt_hf.user_code.failures import running_user_code

# Without compilation, a CPU uses fixed shapes only if at most this share of the work is padding.
_MAX_WASTE = 0.1


class TiltAdapter(ModelAdapter, model_type="tilt"):
    """The adapter for tilt_hf's own encoders: the Transformer, LSTM, Mamba or a user's layer."""

    bare_class = TiltModel
    has_own_tokenizer = False

    @property
    def objective(self) -> str:
        return "mlm" if self.config.bidirectional else "clm"

    @property
    def can_compile(self) -> bool:
        return get_encoder_spec(self.config.encoder).can_compile

    def describe_body(self) -> Values:
        sizes = ("hidden_size", "num_hidden_layers", *get_encoder_spec(self.config.encoder).sizes)
        options = [name for name in ENCODER_OPTIONS if getattr(self.config, name) is not None]
        names = ("encoder", *sizes, *options, "bidirectional")
        return {name: getattr(self.config, name) for name in names}

    @property
    def user_class_name(self) -> str | None:
        return self.config.encoder if self.has_user_layer else None

    @property
    def has_user_layer(self) -> bool:
        return is_user_class(self.config.encoder)

    def body(self, model: PreTrainedModel) -> nn.Module:
        return model.base_model.encoder

    def fused_parts(self, model: PreTrainedModel) -> FusedParts:
        base = model.base_model
        has_plain_layers = "encoder_options" in get_encoder_spec(self.config.encoder).options
        traced = traced_parts(base) if has_plain_layers and base.characters is None else {}
        return traced | torch_module_parts(base) | equal_parts(base, {"query_key_value": 3})

    def reshape(self, shape: Values) -> PreTrainedConfig:
        """Return the config unchanged, ignoring `shape`.

        A baseline that is derived from a tilt_hf checkpoint, such as a copy with random weights,
        always has that checkpoint's sizes. To choose other sizes, a user passes `random` or
        `scratch` as the model, instead of a checkpoint.
        """
        return self.config

    def head_class(self, task: type[TaskHead]) -> type[PreTrainedModel] | None:
        return task.model_class

    def build(self, task: type[TaskHead], **values: Any) -> PreTrainedModel:
        values = {"dropout": self.config.dropout} | self.describe_body() | values
        try:
            with self._building():
                return task.model_class(TiltConfig(**values))
        except ValueError as error:
            raise TiltError(str(error)) from error

    @property
    def lm_class(self) -> type[PreTrainedModel]:
        return TiltForMaskedLM if self.is_bidirectional else TiltForCausalLM

    def build_lm(self) -> PreTrainedModel:
        with self._building():
            return super().build_lm()

    def _building(self) -> AbstractContextManager[None]:
        if not self.has_user_layer:
            return nullcontext()
        name = self.config.encoder.partition("@")[0]
        width = self.config.hidden_size
        return running_user_code(f"Building the layer {name} with a width of {width} fails")

    def shapes(
        self, sample: Iterable[BatchSize], longest: int, device: torch.device, is_compiled: bool
    ) -> BatchShapes | None:
        """Return the fixed shapes to pad training batches to, or None if that would not be faster.

        Several sentences are packed into one row only on a CPU, where that saves arithmetic. On a
        GPU it would rule out the fastest attention kernel.

        On a CPU without `torch.compile`, fixed shapes are faster only for short sentences and with
        the oneDNN matrix library. Even then they are used only if there is no dropout, because
        padding would change the random dropout masks.
        """
        can_share = get_encoder_spec(self.config.encoder).can_share_rows
        is_cpu = device.type == "cpu"
        is_optional = is_cpu and not is_compiled
        is_faster = can_share and longest <= SHORT_SENTENCE_LENGTH and prefers_onednn()
        if is_optional and (self.config.dropout or not is_faster):
            return None
        cost = self._cost(reads_padding=not can_share)
        shapes = BatchShapes(list(sample), cost, longest, shares_rows=can_share and is_cpu)
        return None if is_optional and shapes.waste > _MAX_WASTE else shapes

    def lm_inputs(
        self, model: PreTrainedModel, batch: ModelInputs, shape: PaddedShape | None = None
    ) -> ModelInputs:
        return batch | {"targets": model.targets(batch["attention_mask"], batch["labels"], shape)}

    def log_probabilities(
        self, model: PreTrainedModel, inputs: ModelInputs, indices: Tensor, words: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return each word's log-probability, and whether it is the most likely word.

        If the output layer is an unmodified `nn.Linear`, the logits are computed in chunks, so that
        they are never all in memory at once.
        """
        head = model.get_output_embeddings()
        if type(head) is not nn.Linear:
            return super().log_probabilities(model, inputs, indices, words)
        states = model.base_model(**inputs).last_hidden_state.flatten(0, 1)
        indices = indices.to(model.device)
        words = words.to(model.device)
        losses, is_likeliest = token_losses(states[indices], head.weight, head.bias, words)
        return -losses.cpu().double(), is_likeliest.cpu()


class ElmoAdapter(ModelAdapter, model_type="tilt_elmo"):
    """The adapter for ELMo models."""

    can_truncate = can_shard = can_compile = False
    objective = "bilm"
    lm_class = ElmoForBidirectionalLM

    def fused_parts(self, model: PreTrainedModel) -> FusedParts:
        return equal_parts(model.base_model, {"from_input": 4, "from_state": 4, "highways": 2})

    def reshape(self, shape: Values) -> PreTrainedConfig:
        """Return a resized config, in which the character convolutions scale with `hidden_size`."""
        changes: Values = {"filters": None} if "hidden_size" in shape else {}
        return super().reshape(shape | changes)

    def vocabulary(self, values: Values, keep_embeddings: bool, task: type[TaskHead]) -> Values:
        """Return no config changes for a new tokenizer, because ELMo's input is always bytes.

        Its `vocab_size` counts only the words that it predicts.
        """
        return {}

    def score_tokens(self, model: PreTrainedModel, batch: ModelInputs) -> tuple[Tensor, Tensor]:
        """Return each word's loss, and whether ELMo ranked it first from both left and right.

        The loss is the mean of the forward and the backward language model's.
        """
        losses, hits = model.score_tokens(**{n: t.to(model.device) for n, t in batch.items()})
        return losses.cpu().double(), hits.cpu()
