"""What the rest of the package may ask of a model, whatever its family."""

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
USER_MODEL = "user_model"  # in the config of a user's own model, the name of its class
_SIZES = ("hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size")


class TaskHead(Protocol):
    """What a task says of the model class that it trains."""

    model_class: ClassVar[Any]  # for our encoders
    auto_class: ClassVar[Any]  # for any other architecture
    is_lm: ClassVar[bool]


@dataclass(frozen=True)
class Capabilities:
    """What running a model has shown about it. The defaults assume nothing.

    Attributes:
        has_own_loss: Its loss has terms besides the cross-entropy, such as a router's.
        has_plain_head: Its logits are the output of one linear layer, with no cap or scale.
        ignores_padding: More padding on the right changes none of its outputs.
        can_share_rows: `position_ids` keep the sentences of one row apart.
    """

    has_auxiliary_loss: bool = False
    has_plain_head: bool = False
    ignores_padding: bool = False
    can_share_rows: bool = False


class ModelAdapter(ABC):
    """Builds and runs the models of one config."""

    bare_class: ClassVar[type[PreTrainedModel]] = AutoModel  # loads a checkpoint without its head
    has_own_tokenizer: ClassVar = True  # or else its vocabulary is the words of its data
    can_truncate: ClassVar = True  # whether a text may be cut at any token
    can_shard: ClassVar = True  # whether ZeRO-3 may gather its weights module by module
    can_take_lora: ClassVar = False
    fuses_attention: ClassVar = False  # whether it calls torch's fused kernel on short rows
    holds_logits: ClassVar = False  # whether scoring holds all the logits of a batch at once
    scored_tokens: ClassVar = 8192  # in one batch of language-model evaluation

    def __init_subclass__(cls, model_type: str | None) -> None:
        """Serve the configs of `model_type`. With None, serve those that no other class does."""
        _BY_MODEL_TYPE[model_type] = cls

    def __init__(self, config: PreTrainedConfig, capabilities: Capabilities | None = None) -> None:
        self.config = config
        self.capabilities = capabilities or Capabilities()

    @property
    @abstractmethod
    def objective(self) -> str:
        """The pretraining objective in which it cannot see the answer: clm, mlm or bilm."""

    @property
    def is_bidirectional(self) -> bool:
        return self.objective != "clm"

    @property
    def can_warm_start(self) -> bool:
        return False

    def tokenizer_to_save(self, tokenizer: PreTrainedTokenizerBase) -> PreTrainedTokenizerBase:
        """In a form that loads unchanged beside this config."""
        return tokenizer

    def dropout_to_save(self) -> Values:
        """The rates that belong to the architecture, whatever a run trains with."""
        return {}

    def expose_attention(self, model: nn.Module) -> None:  # noqa: B027, since ours always do
        """Make `model` compute its attention weights, and not only their result."""

    @property
    def can_compile(self) -> bool:
        return True

    @property
    def max_positions(self) -> int | None:
        names = ("max_position_embeddings", "max_seq_len", "max_target_positions")
        positions = next(filter(None, (getattr(self.config, name, None) for name in names)), 0)
        return positions if positions > 0 else None

    def describe_body(self) -> Values:
        """The values of the config that fix what the body computes."""
        sizes = {name: getattr(self.config, name, None) for name in (*_SIZES, "vocab_size")}
        return {"encoder": self.config.model_type, "bidirectional": self.is_bidirectional} | sizes

    @property
    def user_class_name(self) -> str | None:
        """The name of the user's layer or model class that its checkpoints need, if any."""
        return getattr(self.config, USER_MODEL, None)

    @property
    def has_user_layer(self) -> bool:
        return False

    @property
    def needs_checking(self) -> bool:
        """Whether `probe_model` must find out what it does."""
        return self.has_user_layer

    def code_digest(self) -> str | None:
        """Return a digest of the model's code, if it is a user's own and not a library's."""
        return None

    def body(self, model: PreTrainedModel) -> nn.Module:
        """The module whose weights a transplant carries over, but for its input embeddings."""
        return model.base_model

    def part_to_compile(self, model: PreTrainedModel) -> nn.Module:
        """The module that a head calls to run the layers."""
        return self.body(model)

    @abstractmethod
    def fused_parts(self, model: PreTrainedModel) -> FusedParts:
        """The gates and projections that share a parameter, by its name in the base model."""

    def reshape(self, shape: Values) -> PreTrainedConfig:
        """A copy of the config in another shape. Its other widths keep their proportion."""
        return reshape_config(self.config, shape)

    def rescale(
        self, model: PreTrainedModel, matrices: float | None, embeddings: float | None
    ) -> None:
        """Give random weights these deviations. A stock model keeps its own proportions."""
        tables = {id(m.weight): m.weight for m in model.modules() if isinstance(m, nn.Embedding)}
        usual = getattr(self.config, "initializer_range", None)
        with torch.no_grad():
            for weight in model.parameters():
                wanted = embeddings if id(weight) in tables else matrices
                if not wanted or weight.ndim < 2 or weight.is_meta:
                    continue
                if weight.mean().abs() < weight.std():  # not a fixed table, such as Mamba's decays
                    weight *= wanted / (
                        usual if usual and id(weight) not in tables else weight.std()
                    )

    def dropout_rates(self) -> Values:
        return {
            name: value
            for name, value in self.config.to_dict().items()
            if ("dropout" in name or name.endswith("pdrop")) and type(value) in (int, float)
        }

    def with_overrides(self, dropout: float | None = None, **values: Any) -> PreTrainedConfig:
        """A copy of the config with `values`, and with every dropout at one rate."""
        config = copy.deepcopy(self.config)
        clear_training_format(config)
        config.update({} if dropout is None else dict.fromkeys(self.dropout_rates(), dropout))
        config.update(values)
        return config

    def load_body(self, tensors: dict[str, Tensor], new: PreTrainedModel) -> None:
        """Put tensors of this config's base model into the base model of `new`."""
        new.base_model.load_state_dict(tensors, strict=False)

    def vocabulary(self, values: Values, keep_embeddings: bool, task: type[TaskHead]) -> Values:
        """What a transplant's config takes of a tokenizer's `vocab_size` and special ids."""
        if not keep_embeddings:
            return values
        rows = self.config.vocab_size  # a table may have rows to spare
        fits = values["vocab_size"] <= rows
        require(fits, f"The embeddings have only {rows:,} rows, so they cannot be kept.")
        return values | {"vocab_size": rows}

    def with_ids_in_range(self, values: Values) -> Values:
        """A vocabulary's `values`, and whatever else in the config must change with them."""
        return values

    def head_class(self, task: type[TaskHead]) -> type[PreTrainedModel] | None:
        """None if the task has no head for this family."""
        return task.auto_class

    def build(self, task: type[TaskHead], **values: Any) -> PreTrainedModel:
        """A model with the task's head and random weights. `values` override the config's."""
        return build_hf_model(
            task.auto_class, self.with_overrides(**{"problem_type": None} | values)
        )

    @property
    @abstractmethod
    def lm_class(self) -> type[PreTrainedModel]:
        """The class with the head of its `objective`."""

    def build_lm(self) -> PreTrainedModel:
        """With random weights."""
        return self.lm_class(self.config)

    def shapes(
        self, sample: Iterable[BatchSize], longest: int, device: torch.device, is_compiled: bool
    ) -> BatchShapes | None:
        """To pad its training batches to, or None where that would gain nothing."""
        return None

    def _cost(self, *, reads_padding: bool) -> StepCost:
        """As if it were a Transformer, whose layer has 12 × width² weights."""
        width, layers = self.config.hidden_size, self.config.num_hidden_layers
        return StepCost(
            1 / (6 * width), self.config.vocab_size / (12 * width * layers), reads_padding
        )

    def head_inputs(self, batch: ModelInputs, shape: PaddedShape | None = None) -> ModelInputs:
        """The batch with what a head would otherwise wait to read back from the device."""
        return batch | {"host_copy": HostCopy(batch, shape)}

    def lm_inputs(
        self, model: PreTrainedModel, batch: ModelInputs, shape: PaddedShape | None = None
    ) -> ModelInputs:
        """The same for `lm_loss`."""
        return self.head_inputs(batch, shape)

    def lm_loss(
        self,
        model: PreTrainedModel,
        forward: nn.Module,
        inputs: ModelInputs,
        count: Tensor | int,
    ) -> Tensor:
        """The summed loss over `count`, the targets of the whole update.

        `forward` is `model`, as wrapped for mixed precision or for several processes.
        """
        return forward(**inputs, num_items_in_batch=count).loss

    def logits_at(self, model: PreTrainedModel, inputs: ModelInputs, places: Tensor) -> Tensor:
        """The logits at `places` of the flattened batch, as [places, vocabulary]."""
        states = model.base_model(**inputs).last_hidden_state
        return model.get_output_embeddings()(states.flatten(0, 1)[places])

    def log_probabilities(
        self, model: PreTrainedModel, inputs: ModelInputs, places: Tensor, words: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Score `words` as predictions at `places` of the flattened batch.

        Returns each word's log-probability in float64, and whether it is the likeliest word. Both
        are on the CPU, since some devices have no float64.
        """
        distinct, which = (part.to(model.device) for part in places.unique(return_inverse=True))
        logits = self.logits_at(model, inputs, distinct)
        chosen, peaks = logits[which, words.to(model.device)], logits.amax(1)
        is_likeliest = logits.argmax(1)[which] == words.to(model.device)  # one word wins a tie
        totals = logits.sub_(peaks[:, None]).exp_().sum(1).cpu().double().log() + peaks.cpu()
        return chosen.cpu() - totals[which.cpu()], is_likeliest.cpu()

    @torch.no_grad()
    def score_tokens(self, model: PreTrainedModel, batch: ModelInputs) -> tuple[Tensor, Tensor]:
        """Return each label's loss and whether it was the likeliest word, at the label's position.

        The batch and both results are on the CPU.
        """
        labels = batch["labels"]
        is_target = labels != IGNORE
        if not self.is_bidirectional:
            is_target[:, 0] = False
        losses, hits = torch.zeros(labels.shape, dtype=torch.float64), torch.zeros_like(is_target)
        if is_target.any():
            places = is_target.flatten().nonzero()[:, 0] - int(not self.is_bidirectional)
            inputs = {
                name: batch[name].to(model.device) for name in ("input_ids", "attention_mask")
            }
            scores, hits[is_target] = self.log_probabilities(
                model, inputs, places, labels[is_target]
            )
            losses[is_target] = -scores
        return losses, hits


_BY_MODEL_TYPE: dict[str | None, type[ModelAdapter]] = {}


def adapter_for(config: PreTrainedConfig, capabilities: Capabilities | None = None) -> ModelAdapter:
    """Return the adapter for the models of `config`."""
    kind = USER_MODEL if hasattr(config, USER_MODEL) else config.model_type
    return _BY_MODEL_TYPE.get(kind, _BY_MODEL_TYPE[None])(config, capabilities)


def language_model_of(config: PreTrainedConfig) -> PreTrainedConfig:
    """Return the text part of a multimodal config if that is a model of its own, else `config`."""
    text = text_config_of(config)
    return text if type(text) in MODEL_FOR_CAUSAL_LM_MAPPING else config


def text_config_of(config: PreTrainedConfig) -> PreTrainedConfig | None:
    """The config itself, that of its one language model, or None if it has several."""
    try:
        return config.get_text_config()
    except ValueError:
        return None


def is_distributed() -> bool:
    """Whether this is one of several processes that have joined up."""
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def fix_base_model_prefix(model: PreTrainedModel) -> PreTrainedModel:
    """Llama 4's language model gives its body a wrong name, and so passes for its own body."""
    if model.base_model is model and isinstance(getattr(model, "model", None), PreTrainedModel):
        model.base_model_prefix = "model"
    return model


def build_hf_model(auto: type[PreTrainedModel], config: PreTrainedConfig) -> PreTrainedModel:
    """With random weights, in fp32."""
    try:
        model = auto.from_config(config, dtype=torch.float32, trust_remote_code=False)
    except Exception as error:  # an architecture may fail in any way on a config that it dislikes
        if is_out_of_memory(error):
            raise
        raise TiltError(
            f"Cannot build this {config.model_type} model: {one_line_message(error)}"
        ) from error
    return fix_base_model_prefix(model)
