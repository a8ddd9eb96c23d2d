"""This module defines `ModelAdapter`, through which tilt_hf builds, trains and scores any model."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor, nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoModel,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from tilt_hf.adapters.fused import FusedParts
from tilt_hf.adapters.reshaping import reshape_config
from tilt_hf.adapters.shapes import BatchShapes, BatchSize, StepCost
from tilt_hf.adapters.training_format import clear_training_format
from tilt_hf.config.presets import Values
from tilt_hf.errors import TiltError, is_out_of_memory, one_line_message, require
from tilt_hf.models.packing import HostCopy, PaddedShape
from tilt_hf.tokens import IGNORE

ModelInputs = dict[str, Any]  # the keywords of a model's `forward`
USER_MODEL = "user_model"  # the config field that names a user's own model class
_SIZES = ("hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size")


class TaskHead(Protocol):
    """The attributes of a task, such as classification, that say which model class to build."""

    model_class: ClassVar[Any]  # the class for tilt_hf's own encoders
    auto_class: ClassVar[Any]  # the `Auto` class for any other architecture
    is_lm: ClassVar[bool]


@dataclass(frozen=True)
class Capabilities:
    """A record of how a model behaves, which `probe_model` finds by running it on a few tokens.

    By default every attribute is false.

    Attributes:
        has_auxiliary_loss: Whether its loss has terms besides the cross-entropy, such as the
            load-balancing loss of a mixture of experts.
        has_plain_head: Whether its logits are the output of one linear layer, with no cap or scale.
        ignores_padding: Whether its outputs stay the same when more padding is added on the right.
        can_share_rows: Whether `position_ids` stop sentences that are packed into one row from
            attending to each other.
    """

    has_auxiliary_loss: bool = False
    has_plain_head: bool = False
    ignores_padding: bool = False
    can_share_rows: bool = False


class ModelAdapter(ABC):
    """A common interface for building, training and scoring the models that a config describes.

    `adapter_for` returns the right subclass for a config.

    Attributes:
        bare_class: The class that loads a checkpoint without its head.
        has_own_tokenizer: Whether the model comes with a tokenizer. If not, its vocabulary is built
            from the words of its data.
        can_truncate: Whether a text may be truncated at any token.
        can_shard: Whether DeepSpeed's ZeRO-3 may gather the weights one module at a time.
        can_take_lora: Whether the model can be fine-tuned with LoRA.
        fuses_attention: Whether the model calls torch's fused attention even on short rows.
        holds_logits: Whether scoring keeps all the logits of a batch in memory at once.
        scored_tokens: The number of tokens in one batch when a language model is evaluated.
    """

    bare_class: ClassVar[type[PreTrainedModel]] = AutoModel
    has_own_tokenizer: ClassVar = True
    can_truncate: ClassVar = True
    can_shard: ClassVar = True
    can_take_lora: ClassVar = False
    fuses_attention: ClassVar = False
    holds_logits: ClassVar = False
    scored_tokens: ClassVar = 8192

    def __init_subclass__(cls, model_type: str | None) -> None:
        """Register a subclass as the adapter for `model_type`, or as the fallback if it is None."""
        _BY_MODEL_TYPE[model_type] = cls

    def __init__(self, config: PreTrainedConfig, capabilities: Capabilities | None = None) -> None:
        self.config = config
        self.capabilities = capabilities or Capabilities()

    @property
    @abstractmethod
    def objective(self) -> str:
        """Return the model's pretraining objective: `clm`, `mlm` or `bilm`.

        These are causal, masked and ELMo's two-direction language modelling. The right one is the
        one under which the model cannot see the word that it predicts.
        """

    @property
    def is_bidirectional(self) -> bool:
        return self.objective != "clm"

    @property
    def can_warm_start(self) -> bool:
        return False

    def tokenizer_to_save(self, tokenizer: PreTrainedTokenizerBase) -> PreTrainedTokenizerBase:
        """Return the tokenizer to save, so that it tokenizes the same way after it is reloaded."""
        return tokenizer

    def dropout_to_save(self) -> Values:
        """Return the dropout rates for the saved config, even if training overrides them."""
        return {}

    def expose_attention(self, model: nn.Module) -> None:  # noqa: B027
        """Make `model` able to return its attention weights. tilt_hf's own encoders always can."""

    @property
    def can_compile(self) -> bool:
        return True

    @property
    def max_positions(self) -> int | None:
        """Return the maximum number of tokens in an input, or None if the model has no limit."""
        names = ("max_position_embeddings", "max_seq_len", "max_target_positions")
        positions = next(filter(None, (getattr(self.config, name, None) for name in names)), 0)
        return positions if positions > 0 else None

    def describe_body(self) -> Values:
        """Return the config values that define the model without its head: its type and sizes."""
        sizes = {name: getattr(self.config, name, None) for name in (*_SIZES, "vocab_size")}
        return {"encoder": self.config.model_type, "bidirectional": self.is_bidirectional} | sizes

    @property
    def user_class_name(self) -> str | None:
        """Return the name of the user's layer or model class that the model needs, if any."""
        return getattr(self.config, USER_MODEL, None)

    @property
    def has_user_layer(self) -> bool:
        return False

    @property
    def needs_checking(self) -> bool:
        """Return whether the model must be tested on a few tokens, by `probe_model`, before use."""
        return self.has_user_layer

    def code_digest(self) -> str | None:
        """Return a digest of the model's code, if it is a user's own and not a library's."""
        return None

    def body(self, model: PreTrainedModel) -> nn.Module:
        """Return the part of `model` that is reused when it is transferred to a new task.

        That is the model without its head. Input embeddings inside it are handled separately.
        """
        return model.base_model

    def part_to_compile(self, model: PreTrainedModel) -> nn.Module:
        """Return the module to pass to `torch.compile`, which is the one that the head calls."""
        return self.body(model)

    @abstractmethod
    def fused_parts(self, model: PreTrainedModel) -> FusedParts:
        """Return the slices of each parameter that holds several projections or gates.

        An example is a single matrix for the query, key and value. The keys of the result are the
        parameters' names in the base model.
        """

    def reshape(self, shape: Values) -> PreTrainedConfig:
        """Return a copy of the config with the sizes in `shape`, such as `hidden_size`.

        Its other widths, such as that of the feed-forward block, change in proportion.
        """
        return reshape_config(self.config, shape)

    def rescale(
        self, model: PreTrainedModel, matrices: float | None, embeddings: float | None
    ) -> None:
        """Rescale a new model's weights to the standard deviations `matrices` and `embeddings`.

        The first is for the weight matrices and the second for the embedding tables. None leaves
        those weights unchanged. If the config has an `initializer_range`, all the matrices are
        multiplied by the same factor.
        """
        tables = {id(m.weight): m.weight for m in model.modules() if isinstance(m, nn.Embedding)}
        initializer_range = getattr(self.config, "initializer_range", None)
        with torch.no_grad():
            for weight in model.parameters():
                target_std = embeddings if id(weight) in tables else matrices
                if not target_std or weight.ndim < 2 or weight.is_meta:
                    continue
                # This skips tables that are not random, such as Mamba's decay rates.
                if weight.mean().abs() < weight.std():
                    is_matrix = id(weight) not in tables
                    current_std = (is_matrix and initializer_range) or weight.std()
                    weight *= target_std / current_std

    def dropout_rates(self) -> Values:
        return {
            name: value
            for name, value in self.config.to_dict().items()
            if ("dropout" in name or name.endswith("pdrop")) and type(value) in (int, float)
        }

    def with_overrides(self, dropout: float | None = None, **values: Any) -> PreTrainedConfig:
        """Return a copy of the config with `values`, and with every dropout rate set to `dropout`.

        If `dropout` is None, the rates are unchanged.
        """
        config = copy.deepcopy(self.config)
        clear_training_format(config)
        config.update({} if dropout is None else dict.fromkeys(self.dropout_rates(), dropout))
        config.update(values)
        return config

    def load_body(self, tensors: dict[str, Tensor], new: PreTrainedModel) -> None:
        """Load `tensors`, the weights of a base model with this config, into `new.base_model`."""
        new.base_model.load_state_dict(tensors, strict=False)

    def vocabulary(self, values: Values, keep_embeddings: bool, task: type[TaskHead]) -> Values:
        """Return the config values that adapt the model to a new tokenizer.

        `values` holds the tokenizer's `vocab_size` and special token ids.
        """
        if not keep_embeddings:
            return values
        rows = self.config.vocab_size  # The embeddings may have more rows than there are tokens.
        fits = values["vocab_size"] <= rows
        require(
            fits,
            f"The model's embeddings cannot be kept, because they have only {rows:,} rows and the "
            f"tokenizer has {values['vocab_size']:,} tokens. Use the model's own tokenizer, or "
            "train new embeddings.",
        )
        return values | {"vocab_size": rows}

    def with_ids_in_range(self, values: Values) -> Values:
        """Return `values`, a new vocabulary size and token ids, with any changes that they force.

        For example, a config must not keep a special token id that is outside the new vocabulary.
        """
        return values

    def head_class(self, task: type[TaskHead]) -> type[PreTrainedModel] | None:
        """Return the model class to train on `task`, or None if this kind of model has none."""
        return task.auto_class

    def build(self, task: type[TaskHead], **values: Any) -> PreTrainedModel:
        """Build a model with the task's head and random weights. `values` override the config."""
        return build_hf_model(
            task.auto_class, self.with_overrides(**{"problem_type": None} | values)
        )

    @property
    @abstractmethod
    def lm_class(self) -> type[PreTrainedModel]:
        """Return the model class with the language-modelling head for this model's objective."""

    def build_lm(self) -> PreTrainedModel:
        """Build a language model with this config and random weights."""
        return self.lm_class(self.config)

    def shapes(
        self, sample: Iterable[BatchSize], longest: int, device: torch.device, is_compiled: bool
    ) -> BatchShapes | None:
        """Return fixed shapes to pad training batches to, or None if that would not be faster."""
        return None

    def _cost(self, *, reads_padding: bool) -> StepCost:
        """Estimate a training step's arithmetic, assuming 12 × width² weights in each layer.

        That is the size of a standard Transformer layer. `reads_padding` says whether the linear
        layers also run on padding tokens.
        """
        width = self.config.hidden_size
        layers = self.config.num_hidden_layers
        return StepCost(
            1 / (6 * width), self.config.vocab_size / (12 * width * layers), reads_padding
        )

    def head_inputs(self, batch: ModelInputs, shape: PaddedShape | None = None) -> ModelInputs:
        """Turn a batch into the arguments of `forward` for a model with a task's head.

        By default it adds a CPU copy of the batch, so that the head need not wait for the GPU.
        """
        return batch | {"host_copy": HostCopy(batch, shape)}

    def lm_inputs(
        self, model: PreTrainedModel, batch: ModelInputs, shape: PaddedShape | None = None
    ) -> ModelInputs:
        """Turn a language-modelling batch into the `inputs` that `lm_loss` takes."""
        return self.head_inputs(batch, shape)

    def lm_loss(
        self,
        model: PreTrainedModel,
        forward: nn.Module,
        inputs: ModelInputs,
        count: Tensor | int,
    ) -> Tensor:
        """Return a batch's summed language-modelling loss, divided by `count`.

        `count` is the number of labels in all the batches of this optimizer step. `forward` is
        `model` after it has been wrapped for mixed precision or distributed training.
        """
        return forward(**inputs, num_items_in_batch=count).loss

    def logits_at(self, model: PreTrainedModel, inputs: ModelInputs, indices: Tensor) -> Tensor:
        """Return the logits at the given indices of the flattened batch: [indices, vocabulary]."""
        states = model.base_model(**inputs).last_hidden_state
        return model.get_output_embeddings()(states.flatten(0, 1)[indices])

    def log_probabilities(
        self, model: PreTrainedModel, inputs: ModelInputs, indices: Tensor, words: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Score each of `words` with the logits at the matching index of the flattened batch.

        Returns:
            Each word's log-probability in float64, and whether it is the most likely word. Both are
                on the CPU, because some devices have no float64.
        """
        distinct, inverse = (part.to(model.device) for part in indices.unique(return_inverse=True))
        logits = self.logits_at(model, inputs, distinct)
        chosen = logits[inverse, words.to(model.device)]
        peaks = logits.amax(1)
        is_likeliest = logits.argmax(1)[inverse] == words.to(model.device)  # one word wins a tie
        totals = logits.sub_(peaks[:, None]).exp_().sum(1).cpu().double().log() + peaks.cpu()
        return chosen.cpu() - totals[inverse.cpu()], is_likeliest.cpu()

    @torch.no_grad()
    def score_tokens(self, model: PreTrainedModel, batch: ModelInputs) -> tuple[Tensor, Tensor]:
        """Return each label's loss, and whether the model ranked it first, as [batch, length].

        The batch and both results are on the CPU.
        """
        labels = batch["labels"]
        is_target = labels != IGNORE
        if not self.is_bidirectional:
            is_target[:, 0] = False
        losses = torch.zeros(labels.shape, dtype=torch.float64)
        hits = torch.zeros_like(is_target)
        if is_target.any():
            indices = is_target.flatten().nonzero()[:, 0] - int(not self.is_bidirectional)
            inputs = {
                name: batch[name].to(model.device) for name in ("input_ids", "attention_mask")
            }
            scores, hits[is_target] = self.log_probabilities(
                model, inputs, indices, labels[is_target]
            )
            losses[is_target] = -scores
        return losses, hits


_BY_MODEL_TYPE: dict[str | None, type[ModelAdapter]] = {}


def adapter_for(config: PreTrainedConfig, capabilities: Capabilities | None = None) -> ModelAdapter:
    """Return the `ModelAdapter` that builds, trains and scores models with this config."""
    model_type = USER_MODEL if hasattr(config, USER_MODEL) else config.model_type
    return _BY_MODEL_TYPE.get(model_type, _BY_MODEL_TYPE[None])(config, capabilities)


def language_model_of(config: PreTrainedConfig) -> PreTrainedConfig:
    """Return the config of a multimodal model's causal language model, or else `config` itself."""
    text = text_config_of(config)
    return text if type(text) in MODEL_FOR_CAUSAL_LM_MAPPING else config


def text_config_of(config: PreTrainedConfig) -> PreTrainedConfig | None:
    """Return the config of a model's text part, or None if it has several.

    For a text-only model, that is `config` itself.
    """
    try:
        return config.get_text_config()
    except ValueError:
        return None


def is_distributed() -> bool:
    """Return whether this process belongs to an initialised `torch.distributed` group."""
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def fix_base_model_prefix(model: PreTrainedModel) -> PreTrainedModel:
    """Correct a model's `base_model_prefix` if it names no submodule, and return the model.

    Llama 4's language model has this fault, so its `base_model` would be the whole model.
    """
    if model.base_model is model and isinstance(getattr(model, "model", None), PreTrainedModel):
        model.base_model_prefix = "model"
    return model


def build_hf_model(auto: type[PreTrainedModel], config: PreTrainedConfig) -> PreTrainedModel:
    """Build a `transformers` model from a config, with random fp32 weights."""
    try:
        model = auto.from_config(config, dtype=torch.float32, trust_remote_code=False)
    except Exception as error:  # an architecture may fail in any way on a config that it dislikes
        if is_out_of_memory(error):
            raise
        raise TiltError(
            f"Cannot build this {config.model_type} model from its config: "
            f"{one_line_message(error)}"
        ) from error
    return fix_base_model_prefix(model)
