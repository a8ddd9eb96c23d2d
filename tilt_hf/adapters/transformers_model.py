"""The adapter of any architecture that `transformers` knows. Its loss comes from its logits."""

import copy
from collections.abc import Callable, Iterable
from contextlib import nullcontext, suppress
from functools import partial

import numpy as np
import torch
import transformers
from huggingface_hub.errors import StrictDataclassError
from torch import Tensor
from torch.nn import Embedding
from torch.nn.functional import cross_entropy, pad
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from tilt_hf.adapters.base import (
    ModelAdapter,
    ModelInputs,
    TaskHead,
    build_hf_model,
    is_distributed,
    text_config_of,
)
from tilt_hf.adapters.fused import FusedParts, stacked_experts, traced_parts
from tilt_hf.adapters.reshaping import CUSTOM_SHAPE_ADVICE
from tilt_hf.adapters.shapes import BatchShapes, BatchSize
from tilt_hf.adapters.transformers_batches import pack_into_rows, pad_to_shape, split_by_length
from tilt_hf.config.presets import Values
from tilt_hf.data.tokenizers import reloadable_tokenizer
from tilt_hf.errors import add_note, require
from tilt_hf.models.loss import divide_by_item_count, summed_loss
from tilt_hf.models.packing import IGNORE, PaddedShape, pad_targets
from tilt_hf.storage import value_digest
from tilt_hf.user_code import UserCode

Forward = Callable[..., transformers.utils.ModelOutput]
_MAPPINGS = (
    "MODEL_MAPPING",
    "MODEL_FOR_CAUSAL_LM_MAPPING",
    "MODEL_FOR_MASKED_LM_MAPPING",
    "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING",
)
_SHARED = {"hidden_size", "num_attention_heads", "intermediate_size"}  # by all layers


class TransformersAdapter(ModelAdapter, model_type=None):
    scored_tokens = 2048
    holds_logits = True
    needs_checking = can_take_lora = fuses_attention = True
    _built: tuple[str, PreTrainedModel] | None = None

    @property
    def can_warm_start(self) -> bool:
        return not self.is_bidirectional

    def code_digest(self) -> str | None:
        kind = type(self.config)
        mappings = (getattr(transformers, name) for name in _MAPPINGS)
        classes = [kind, *(mapping[kind] for mapping in mappings if kind in mapping)]
        digests = [
            UserCode.of(one).sha256
            for one in classes
            if isinstance(one, type) and not one.__module__.startswith("transformers.")
        ]
        return value_digest(digests) if digests else None

    def tokenizer_to_save(self, tokenizer: PreTrainedTokenizerBase) -> PreTrainedTokenizerBase:
        return reloadable_tokenizer(tokenizer, self.config)

    def dropout_to_save(self) -> Values:
        return self.dropout_rates()

    def expose_attention(self, model: PreTrainedModel) -> None:
        model.set_attn_implementation("eager")

    @property
    def objective(self) -> str:
        config, kind = self.config, self.config.model_type
        require(
            not config.is_encoder_decoder, f"{kind} is neither an encoder nor a decoder, but both."
        )
        require(
            text_config_of(config) is config,
            f"A {kind} model is a language model together with other parts. Save the language "
            "model alone, and give its folder.",
        )
        require(
            not getattr(config, "is_heterogeneous", False)
            or not _SHARED & set(config.per_layer_attributes),
            f"The layers of a {kind} model have different shapes, which tilt_hf cannot describe.",
        )
        for name in ("hidden_size", "num_hidden_layers", "vocab_size"):
            require(
                isinstance(getattr(config, name, None), int),
                f"The config of a {kind} model has no single {name}, which tilt_hf needs.",
            )
        is_masked = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
        is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        is_decoder = is_causal and getattr(config, "is_decoder", False)
        return "mlm" if is_masked and not is_decoder else "clm"

    @property
    def max_positions(self) -> int | None:
        positions = super().max_positions
        return positions and positions - self._position_table()[1]

    def _position_table(self) -> tuple[str | None, int]:
        """The table and its first row, where positions start after the pad id, as in RoBERTa."""
        if type(self.config) not in transformers.MODEL_FOR_MASKED_LM_MAPPING:
            return None, 0
        for name, module in self._skeleton().base_model.named_modules():
            if (
                name.endswith("position_embeddings")
                and getattr(module, "padding_idx", None) is not None
            ):
                return f"{name}.weight", module.padding_idx + 1
        return None, 0

    def _skeleton(self) -> PreTrainedModel:
        """The model without memory for its weights."""
        key = self.config.to_json_string()
        if self._built is None or self._built[0] != key:
            with torch.device("meta"), torch.random.fork_rng(devices=[]):
                self._built = key, type(self)(copy.deepcopy(self.config)).build_lm()
        return self._built[1]

    def part_to_compile(self, model: PreTrainedModel) -> torch.nn.Module:
        """OPT's base model only wraps a decoder, which its head calls directly."""
        children = list(model.base_model.children())
        return children[0] if len(children) == 1 else model.base_model

    def fused_parts(self, model: PreTrainedModel) -> FusedParts:
        return traced_parts(model.base_model) | stacked_experts(model.base_model)

    def reshape(self, shape: Values) -> PreTrainedConfig:
        """The result is built, to see that it has the same modules and none of the old width."""
        new, kind = TransformersAdapter(super().reshape(shape)), self.config.model_type
        if all(getattr(self.config, name) == value for name, value in shape.items()):
            return copy.deepcopy(self.config)
        for name, value in shape.items():
            found = getattr(new.config, name)
            require(found == value, f"A {kind} model sets its own {name}, which is {found}.")
        before, after = self._skeleton(), new._skeleton()
        if lost := sorted(_kinds(before) - _kinds(after)):
            message = f"In this shape a {kind} model has no {lost[0]}, which the original has."
            require(new.config.num_hidden_layers == 1, f"{message} Give it more layers.")
            add_note(message)
        if new.config.hidden_size != self.config.hidden_size:
            values, old = new.config.to_dict(), self.config.to_dict()
            sizes = [v for k, v in values.items() if type(v) is int and v != old.get(k)]
            explained = {size * times for size in sizes for times in (1, 2, 3, 4)}
            for name, parameter in after.named_parameters():
                is_table = isinstance(after.get_submodule(name.rpartition(".")[0]), Embedding)
                widths = set(parameter.shape[is_table:]) - explained - {values.get("vocab_size")}
                require(
                    self.config.hidden_size not in widths,
                    f"A {kind} model cannot be given another width here: {name} would keep the "
                    f"old one. {CUSTOM_SHAPE_ADVICE}",
                )
        return new.config

    def vocabulary(self, values: Values, keep_embeddings: bool, task: type[TaskHead]) -> Values:
        ends = values.get("bos_token_id"), values.get("eos_token_id")
        pads_with_an_end = "pad_token_id" in values and values["pad_token_id"] in ends
        if pads_with_an_end and task.auto_class is transformers.AutoModelForCausalLM:
            values = values | {"pad_token_id": None}  # or its row would stay at zero
        return self.with_ids_in_range(super().vocabulary(values, keep_embeddings, task))

    def with_ids_in_range(self, values: Values) -> Values:
        rows = values["vocab_size"]
        changes: Values = {}
        for name, ids in (self.config.to_dict() | values).items():
            if name.endswith("_token_id") and ids is not None and np.max(ids, initial=0) >= rows:
                changes[name] = None if _accepts_none(self.config, name) else 0
            elif (
                name.endswith("_token_id") and ids is None and not _accepts_none(self.config, name)
            ):
                changes[name] = values.get("eos_token_id") or 0
        if getattr(self.config, "unpadded_vocab_size", None):
            changes["unpadded_vocab_size"] = min(rows, self.config.unpadded_vocab_size)
        table, first = self._position_table()
        if table:
            pad_id = (values | changes).get("pad_token_id", first - 1)
            changes["pad_token_id"] = pad_id = min(first, rows) - 1 if pad_id is None else pad_id
            positions = self.config.max_position_embeddings
            if pad_id + 1 - first > positions // 10:  # the shift would take too many of them
                changes["max_position_embeddings"] = positions + pad_id + 1 - first
        return values | changes

    def load_body(self, tensors: dict[str, Tensor], new: PreTrainedModel) -> None:
        table, first = self._position_table()
        if table is not None and table in tensors:
            rows = new.base_model.get_parameter(table).detach().clone()
            start = type(self)(new.config)._position_table()[1]
            count = min(len(rows) - start, len(tensors[table]) - first) + 1  # with the pad's row
            rows[start - 1 :][:count] = tensors[table][first - 1 :][:count]
            tensors = tensors | {table: tensors[table] if start == first else rows}
        own = new.base_model.state_dict()
        for name, tensor in tensors.items():
            require(
                name in own or name.startswith("pooler."),  # which a language model has no use for
                f"The body of a {self.config.model_type} model cannot be carried over: with this "
                f"head it has no {name}.",
            )
            require(
                name not in own or own[name].shape == tensor.shape,
                f"The body of a {self.config.model_type} model cannot take another vocabulary: "
                f"{name} depends on it.",
            )
        super().load_body(tensors, new)

    @property
    def lm_class(self) -> type[PreTrainedModel]:
        masked, causal = transformers.AutoModelForMaskedLM, transformers.AutoModelForCausalLM
        return masked if self.is_bidirectional else causal

    def build_lm(self) -> PreTrainedModel:
        return build_hf_model(self.lm_class, self.config)

    def logits_at(self, model: PreTrainedModel, inputs: ModelInputs, places: Tensor) -> Tensor:
        forward = partial(type(model).forward, model)  # past any mixed-precision wrapper
        return masked_logits(model, forward, inputs | self._no_cache(), places)

    def shapes(
        self, sample: Iterable[BatchSize], longest: int, device: torch.device, is_compiled: bool
    ) -> BatchShapes | None:
        """Padding must not change a result. Unless sentences share rows, a CPU takes groups."""
        is_cpu = device.type == "cpu"
        if (
            self.capabilities.has_auxiliary_loss
            or not self.capabilities.ignores_padding
            or (is_cpu and not self.capabilities.can_share_rows)
        ):
            return None
        sizes, cost = list(sample), self._cost(reads_padding=True)
        shapes = BatchShapes(sizes, cost, longest, shares_rows=self.capabilities.can_share_rows)
        if not all(map(self._fits, shapes.all)):
            shapes = BatchShapes(sizes, cost, longest)
        return None if is_cpu and not shapes.rows else shapes

    def _fits(self, shape: PaddedShape) -> bool:
        """Past its original length, LongRoPE changes its frequencies for every token."""
        rope, most = getattr(self.config, "rope_parameters", None) or {}, self.max_positions
        if rope.get("rope_type") == "longrope":
            most = rope["original_max_position_embeddings"]
        return shape.length <= (most or shape.length)

    def _in_shape(self, batch: ModelInputs, shape: PaddedShape | None) -> ModelInputs:
        if shape is None or not self._fits(shape):
            return batch
        if shape.rows < len(batch["input_ids"]):
            return pack_into_rows(batch, shape)
        return pad_to_shape(batch, shape, getattr(self.config, "pad_token_id", None) or 0)

    def head_inputs(self, batch: ModelInputs, shape: PaddedShape | None = None) -> ModelInputs:
        return self._in_shape(batch, shape) | self._no_cache()

    def lm_inputs(
        self, model: PreTrainedModel, batch: ModelInputs, shape: PaddedShape | None = None
    ) -> ModelInputs:
        batch = self._in_shape(batch, shape)
        labels = batch["labels"]
        places = (labels.flatten() != IGNORE).nonzero()[:, 0]
        if not self.is_bidirectional:  # nothing predicts a row's first token
            places = places[places % labels.shape[1] > 0]
        places, words = pad_targets(places, labels.take(places), shape.targets if shape else 0)
        return batch | {"places": places, "words": words}

    def lm_loss(
        self, model: PreTrainedModel, forward: Forward, inputs: ModelInputs, count: Tensor | int
    ) -> Tensor:
        """Not every stock head divides by the targets of the whole update, so this does."""
        if (
            self.capabilities.has_auxiliary_loss
        ):  # a mean over this part of the batch, with its other terms added
            given = self._model_inputs(inputs) | {"labels": inputs["labels"]}
            targets = (given["labels"][:, 0 if self.is_bidirectional else 1 :] != IGNORE).sum()
            return divide_by_item_count(
                forward(**given).loss.where(targets > 0, 0) * targets, 0, count
            )
        groups = self._by_length(model, inputs)
        if self.capabilities.has_plain_head:
            return divide_by_item_count(self._chunked_loss(model, forward, groups), 0, count)
        predictions = (self._predictions(model, forward, group) for group in groups)
        losses = [cross_entropy(*pair, reduction="sum") for pair in predictions]
        return divide_by_item_count(sum(losses[1:], losses[0]), 0, count)

    def _by_length(self, model: PreTrainedModel, inputs: ModelInputs) -> list[ModelInputs]:
        """On a CPU, a few groups of rows with little padding.

        Connected processes keep the batch whole, since each must call the model equally often.
        """
        if "position_ids" in inputs or not inputs["input_ids"].is_cpu or is_distributed():
            return [inputs]
        groups = split_by_length(inputs)
        return [self.lm_inputs(model, group) for group in groups] if groups[1:] else [inputs]

    def _no_cache(self) -> ModelInputs:
        has_cache = getattr(self.config, "use_cache", False) and not self.is_bidirectional
        return {"use_cache": False} if has_cache else {}

    def _model_inputs(self, inputs: ModelInputs) -> ModelInputs:
        names = ("input_ids", "attention_mask", "position_ids")
        given = {name: inputs[name] for name in names if name in inputs}
        return given | ({"use_cache": False} if "position_ids" in given else self._no_cache())

    def _chunked_loss(
        self, model: PreTrainedModel, forward: Forward, groups: list[ModelInputs]
    ) -> Tensor:
        """Computed where the output layer would be, which is left one position to work on."""
        states: list[Tensor] = []
        found = []

        def intercept(layer: torch.nn.Linear, given: tuple[Tensor, ...]) -> Tensor:
            places = groups[len(states)]["places"]
            states.append(given[0].flatten(0, 1).index_select(0, places - 1))
            if len(states) == len(groups):
                words = torch.cat([group["words"] for group in groups])
                weight, bias = layer.weight, layer.bias
                bias = weight.new_zeros(len(weight)) if bias is None else bias
                found.append(summed_loss(torch.cat(states), weight, bias, words))
            return given[0][:1, :1].detach()

        with model.get_output_embeddings().register_forward_pre_hook(intercept):
            for group in groups:
                forward(**self._model_inputs(group))
        return found[0]

    def _predictions(
        self, model: PreTrainedModel, forward: Forward, inputs: ModelInputs
    ) -> tuple[Tensor, Tensor]:
        """Logits as [positions, vocabulary], and the target of each, which may be `IGNORE`."""
        given, labels = self._model_inputs(inputs), inputs["labels"]
        if self.is_bidirectional:
            return masked_logits(model, forward, given, inputs["places"]), inputs["words"]
        following = pad(labels[:, 1:], (0, 1), value=IGNORE)
        return forward(**given).logits.flatten(0, 1).float(), following.flatten()


def _accepts_none(config: PreTrainedConfig, name: str) -> bool:
    with suppress(StrictDataclassError):
        setattr(copy.copy(config), name, None)
        return True
    return False


def _kinds(model: torch.nn.Module) -> set[str]:
    return {type(module).__name__ for module in model.modules() if list(module.parameters())}


def masked_logits(
    model: PreTrainedModel, forward: Forward, inputs: ModelInputs, places: Tensor
) -> Tensor:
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
