"""What the rest of the package may ask of a model, whatever its family."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, ClassVar, Self

import torch
from torch import Tensor, nn
from transformers import AutoModel, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from tilt_hf.config.presets import Values
from tilt_hf.errors import TiltError, brief, is_out_of_memory, require
from tilt_hf.families.fused import Parts
from tilt_hf.families.reshaping import reshaped
from tilt_hf.families.shapes import BatchSize, Cost, Shapes
from tilt_hf.families.training_format import forget_format
from tilt_hf.models.packing import HostCopy, Shape

if TYPE_CHECKING:
    from tilt_hf.tasks.task import Task

Inputs = dict[str, Any]  # the keywords of a model's `forward`
_SIZES = ("hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size")


class Family(ABC):
    """The adapter of one config. A `task` here is a subclass of `Task`."""

    bare_class: ClassVar[type[PreTrainedModel]] = AutoModel  # loads a checkpoint without its head
    has_own_tokenizer: ClassVar = True  # or else its vocabulary is the words of its data
    can_truncate: ClassVar = True  # whether a text may be cut at any token
    can_shard: ClassVar = True  # whether ZeRO-3 may gather its weights module by module
    can_take_lora: ClassVar = False
    needs_checking: ClassVar = False  # whether `check_model` must find out what it does
    fuses_attention: ClassVar = False  # whether it calls torch's fused kernel on short rows
    scored_tokens: ClassVar = 8192  # in one batch of language-model evaluation

    def __init__(self, config: PreTrainedConfig) -> None:
        self.config = config
        self.has_own_loss = False  # whether its loss has more terms, as `check_model` finds out
        self.has_plain_head = False  # likewise, whether its logits are its output layer's own
        self.ignores_padding = False  # and whether more padding on the right changes nothing
        self.can_share_rows = False  # and whether `position_ids` keep a row's sentences apart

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

    def body(self, model: PreTrainedModel) -> nn.Module:
        """The module whose weights a transplant carries over, but for its input embeddings."""
        return model.base_model

    def part_to_compile(self, model: PreTrainedModel) -> nn.Module:
        """The module that a head calls to run the layers."""
        return self.body(model)

    @abstractmethod
    def fused_parts(self, model: PreTrainedModel) -> Parts:
        """The gates and projections that share a parameter, by its name in the base model."""

    def reshape(self, shape: Values) -> PreTrainedConfig:
        """A copy of the config in another shape. Its other widths keep their proportion."""
        return reshaped(self.config, shape)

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
        forget_format(config)
        config.update({} if dropout is None else dict.fromkeys(self.dropout_rates(), dropout))
        config.update(values)
        return config

    def carry(self, tensors: dict[str, Tensor], new: PreTrainedModel) -> None:
        """Put tensors of this config's base model into the base model of `new`."""
        new.base_model.load_state_dict(tensors, strict=False)

    def vocabulary(self, values: Values, keep_embeddings: bool, task: "type[Task]") -> Values:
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

    def head_class(self, task: "type[Task]") -> type[PreTrainedModel] | None:
        """None if the task has no head for this family."""
        return task.auto_class

    def build(self, task: "type[Task]", **values: Any) -> PreTrainedModel:
        """A model with the task's head and random weights. `values` override the config's."""
        return build_hf_model(task.auto_class, self.with_overrides(problem_type=None, **values))

    @property
    @abstractmethod
    def lm_class(self) -> type[PreTrainedModel]:
        """The class with the head of its `objective`."""

    def build_lm(self) -> PreTrainedModel:
        """With random weights."""
        return self.lm_class(self.config)

    def with_config(self, config: PreTrainedConfig) -> Self:
        """For a model that was built from it, with its own vocabulary, depth and dropout."""
        family = copy.copy(self)
        family.config = config
        return family

    def shapes(
        self, sample: Iterable[BatchSize], longest: int, device: torch.device, is_compiled: bool
    ) -> Shapes | None:
        """To pad its training batches to, or None where that would gain nothing."""
        return None

    def _cost(self, *, reads_padding: bool) -> Cost:
        """As if it were a Transformer, whose layer has 12 × width² weights."""
        width, layers = self.config.hidden_size, self.config.num_hidden_layers
        return Cost(1 / (6 * width), self.config.vocab_size / (12 * width * layers), reads_padding)

    def head_inputs(self, batch: Inputs, shape: Shape | None = None) -> Inputs:
        """The batch with what a head would otherwise wait to read back from the device."""
        return batch | {"host_copy": HostCopy(batch, shape)}

    def lm_inputs(
        self, model: PreTrainedModel, batch: Inputs, shape: Shape | None = None
    ) -> Inputs:
        """The same for `lm_loss`."""
        return self.head_inputs(batch, shape)

    def lm_loss(
        self,
        model: PreTrainedModel,
        forward: nn.Module,
        inputs: Inputs,
        count: Tensor | int,
    ) -> Tensor:
        """The summed loss over `count`, the targets of the whole update.

        `forward` is `model`, as wrapped for mixed precision or for several processes.
        """
        return forward(**inputs, num_items_in_batch=count).loss

    def logits_at(self, model: PreTrainedModel, inputs: Inputs, places: Tensor) -> Tensor:
        """The logits at `places` of the flattened batch, as [places, vocabulary]."""
        states = model.base_model(**inputs).last_hidden_state
        return model.get_output_embeddings()(states.flatten(0, 1)[places])

    def score_tokens(self, model: PreTrainedModel, batch: Inputs) -> tuple[Tensor, Tensor]:
        """Each label's loss and whether it was the likeliest word, both at the label's position."""
        return model.score_tokens(**batch)


def is_connected() -> bool:
    """Whether this is one of several processes that have joined up."""
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def with_base_model(model: PreTrainedModel) -> PreTrainedModel:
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
        raise TiltError(f"Cannot build this {config.model_type} model: {brief(error)}") from error
    return with_base_model(model)
