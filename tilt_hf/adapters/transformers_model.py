"""This module defines the adapter for any architecture that `transformers` can build."""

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
# tilt_hf needs these sizes to be the same in every layer.
_UNIFORM_SIZES = {"hidden_size", "num_attention_heads", "intermediate_size"}


class TransformersAdapter(ModelAdapter, model_type=None):
    """The adapter for any architecture of `transformers`, such as GPT-2 or BERT.

    It computes the language-modelling loss itself, unless the model's loss has auxiliary terms.
    """

    scored_tokens = 2048
    holds_logits = True
    needs_checking = can_take_lora = fuses_attention = True
    _cached_meta_model: tuple[str, PreTrainedModel] | None = None

    @property
    def can_warm_start(self) -> bool:
        return not self.is_bidirectional

    def code_digest(self) -> str | None:
        config_class = type(self.config)
        mappings = (getattr(transformers, name) for name in _MAPPINGS)
        classes = [
            config_class,
            *(mapping[config_class] for mapping in mappings if config_class in mapping),
        ]
        digests = [
            UserCode.of(cls).sha256
            for cls in classes
            if isinstance(cls, type) and not cls.__module__.startswith("transformers.")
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
        config = self.config
        model_type = self.config.model_type
        require(
            not config.is_encoder_decoder,
            f"A {model_type} model has both an encoder and a decoder, which tilt_hf does not "
            "support. Use an encoder-only or decoder-only architecture.",
        )
        require(
            text_config_of(config) is config,
            f"A {model_type} model combines a language model with other parts, such as a vision "
            "model. Save the language model alone, and pass its folder instead.",
        )
        require(
            not getattr(config, "is_heterogeneous", False)
            or not _UNIFORM_SIZES & set(config.per_layer_attributes),
            f"The layers of a {model_type} model have different shapes, but tilt_hf needs the "
            "same width, number of heads and feed-forward size in every layer.",
        )
        for name in ("hidden_size", "num_hidden_layers", "vocab_size"):
            require(
                isinstance(getattr(config, name, None), int),
                f"The config of a {model_type} model has no single {name}. tilt_hf needs that "
                "field to be one integer, so use another architecture.",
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
        """Return the name of the position embedding matrix, and the index of its first used row.

        In models such as RoBERTa, the first token's position is the pad id plus one, and not 0. For
        all other models the result is None and 0.
        """
        if type(self.config) not in transformers.MODEL_FOR_MASKED_LM_MAPPING:
            return None, 0
        for name, module in self._meta_model().base_model.named_modules():
            if (
                name.endswith("position_embeddings")
                and getattr(module, "padding_idx", None) is not None
            ):
                return f"{name}.weight", module.padding_idx + 1
        return None, 0

    def _meta_model(self) -> PreTrainedModel:
        """Return the language model built on the meta device, where its weights take no memory."""
        key = self.config.to_json_string()
        if self._cached_meta_model is None or self._cached_meta_model[0] != key:
            with torch.device("meta"), torch.random.fork_rng(devices=[]):
                self._cached_meta_model = key, type(self)(copy.deepcopy(self.config)).build_lm()
        return self._cached_meta_model[1]

    def part_to_compile(self, model: PreTrainedModel) -> torch.nn.Module:
        """Return the base model, or its only child if it has just one.

        OPT's base model only wraps a decoder, and its head calls that decoder directly.
        """
        children = list(model.base_model.children())
        return children[0] if len(children) == 1 else model.base_model

    def fused_parts(self, model: PreTrainedModel) -> FusedParts:
        return traced_parts(model.base_model) | stacked_experts(model.base_model)

    def reshape(self, shape: Values) -> PreTrainedConfig:
        """Return a config with the sizes in `shape`, after checking that the resizing worked.

        The resized model must have the same types of module as the original, and no parameter that
        still has the old width.
        """
        new = TransformersAdapter(super().reshape(shape))
        model_type = self.config.model_type
        if all(getattr(self.config, name) == value for name, value in shape.items()):
            return copy.deepcopy(self.config)
        for name, value in shape.items():
            actual = getattr(new.config, name)
            require(
                actual == value,
                f"A {model_type} model sets its own {name}, which is {actual}, so it cannot be "
                f"{value}. Leave that setting out.",
            )
        before = self._meta_model()
        after = new._meta_model()
        if lost := sorted(_module_types(before) - _module_types(after)):
            message = (
                f"With these sizes, a {model_type} model has no {lost[0]} module, although the "
                "original has one."
            )
            require(new.config.num_hidden_layers == 1, f"{message} Give it more layers.")
            add_note(message)
        if new.config.hidden_size != self.config.hidden_size:
            values = new.config.to_dict()
            old = self.config.to_dict()
            sizes = [v for k, v in values.items() if type(v) is int and v != old.get(k)]
            explained = {size * times for size in sizes for times in (1, 2, 3, 4)}
            for name, parameter in after.named_parameters():
                is_table = isinstance(after.get_submodule(name.rpartition(".")[0]), Embedding)
                widths = set(parameter.shape[is_table:]) - explained - {values.get("vocab_size")}
                require(
                    self.config.hidden_size not in widths,
                    f"tilt_hf cannot change the hidden_size of a {model_type} model, because its "
                    f"parameter {name} would keep the old width. {CUSTOM_SHAPE_ADVICE}",
                )
        return new.config

    def vocabulary(self, values: Values, keep_embeddings: bool, task: type[TaskHead]) -> Values:
        ends = values.get("bos_token_id"), values.get("eos_token_id")
        pads_with_an_end = "pad_token_id" in values and values["pad_token_id"] in ends
        if pads_with_an_end and task.auto_class is transformers.AutoModelForCausalLM:
            # As the pad token, its embedding would stay at zero and never be trained.
            values = values | {"pad_token_id": None}
        return self.with_ids_in_range(super().vocabulary(values, keep_embeddings, task))

    def with_ids_in_range(self, values: Values) -> Values:
        rows = values["vocab_size"]
        changes: Values = {}
        for name, ids in (self.config.to_dict() | values).items():
            if not name.endswith("_token_id"):
                continue
            if ids is not None and np.max(ids, initial=0) >= rows:
                changes[name] = None if _accepts_none(self.config, name) else 0
            elif ids is None and not _accepts_none(self.config, name):
                changes[name] = values.get("eos_token_id") or 0
        if getattr(self.config, "unpadded_vocab_size", None):
            changes["unpadded_vocab_size"] = min(rows, self.config.unpadded_vocab_size)
        table, first = self._position_table()
        if table:
            pad_id = (values | changes).get("pad_token_id", first - 1)
            changes["pad_token_id"] = pad_id = min(first, rows) - 1 if pad_id is None else pad_id
            positions = self.config.max_position_embeddings
            # Positions start after the pad id, so a much higher id would leave too few of them.
            if pad_id + 1 - first > positions // 10:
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
        new_tensors = new.base_model.state_dict()
        for name, tensor in tensors.items():
            require(
                # A language model has no pooler, and needs none.
                name in new_tensors or name.startswith("pooler."),
                f"The weights of this {self.config.model_type} model cannot be transferred to "
                f"this task, because with the task's head it has no {name}.",
            )
            require(
                name not in new_tensors or new_tensors[name].shape == tensor.shape,
                f"This {self.config.model_type} model cannot take another vocabulary, because the "
                f"shape of its parameter {name} depends on the vocabulary size.",
            )
        super().load_body(tensors, new)

    @property
    def lm_class(self) -> type[PreTrainedModel]:
        masked = transformers.AutoModelForMaskedLM
        causal = transformers.AutoModelForCausalLM
        return masked if self.is_bidirectional else causal

    def build_lm(self) -> PreTrainedModel:
        return build_hf_model(self.lm_class, self.config)

    def logits_at(self, model: PreTrainedModel, inputs: ModelInputs, indices: Tensor) -> Tensor:
        forward = partial(type(model).forward, model)  # This bypasses any mixed-precision wrapper.
        return masked_logits(model, forward, inputs | self._no_cache(), indices)

    def shapes(
        self, sample: Iterable[BatchSize], longest: int, device: torch.device, is_compiled: bool
    ) -> BatchShapes | None:
        """Return the fixed shapes to pad training batches to, or None if they should not be padded.

        Fixed shapes are used only if padding cannot change the model's results. On a CPU, the model
        must also be able to keep apart several sentences that are packed into one row. If it
        cannot, each batch is split by length instead.
        """
        is_cpu = device.type == "cpu"
        if (
            self.capabilities.has_auxiliary_loss
            or not self.capabilities.ignores_padding
            or (is_cpu and not self.capabilities.can_share_rows)
        ):
            return None
        sizes = list(sample)
        cost = self._cost(reads_padding=True)
        shapes = BatchShapes(sizes, cost, longest, shares_rows=self.capabilities.can_share_rows)
        if not all(map(self._fits, shapes.all)):
            shapes = BatchShapes(sizes, cost, longest)
        return None if is_cpu and not shapes.rows else shapes

    def _fits(self, shape: PaddedShape) -> bool:
        """Return whether padding rows to the length of `shape` leaves the model's results the same.

        For example, LongRoPE changes every token's position encoding once a row is longer than the
        model's original context.
        """
        rope = getattr(self.config, "rope_parameters", None) or {}
        max_length = self.max_positions
        if rope.get("rope_type") == "longrope":
            max_length = rope["original_max_position_embeddings"]
        return shape.length <= (max_length or shape.length)

    def _fit_to_shape(self, batch: ModelInputs, shape: PaddedShape | None) -> ModelInputs:
        if shape is None or not self._fits(shape):
            return batch
        if shape.rows < len(batch["input_ids"]):
            return pack_into_rows(batch, shape)
        return pad_to_shape(batch, shape, getattr(self.config, "pad_token_id", None) or 0)

    def head_inputs(self, batch: ModelInputs, shape: PaddedShape | None = None) -> ModelInputs:
        return self._fit_to_shape(batch, shape) | self._no_cache()

    def lm_inputs(
        self, model: PreTrainedModel, batch: ModelInputs, shape: PaddedShape | None = None
    ) -> ModelInputs:
        batch = self._fit_to_shape(batch, shape)
        labels = batch["labels"]
        indices = (labels.flatten() != IGNORE).nonzero()[:, 0]
        if not self.is_bidirectional:  # nothing predicts a row's first token
            indices = indices[indices % labels.shape[1] > 0]
        indices, words = pad_targets(indices, labels.take(indices), shape.targets if shape else 0)
        return batch | {"target_indices": indices, "words": words}

    def lm_loss(
        self, model: PreTrainedModel, forward: Forward, inputs: ModelInputs, count: Tensor | int
    ) -> Tensor:
        """Return a batch's summed language-modelling loss, divided by `count`.

        `count` is the number of labels in all the batches of this optimizer step. The division is
        done here, because not every head in `transformers` does it.
        """
        if self.capabilities.has_auxiliary_loss:
            # The model's loss is a mean over this batch, with its auxiliary terms added.
            arguments = self._model_inputs(inputs) | {"labels": inputs["labels"]}
            targets = (arguments["labels"][:, 0 if self.is_bidirectional else 1 :] != IGNORE).sum()
            return divide_by_item_count(
                forward(**arguments).loss.where(targets > 0, 0) * targets, 0, count
            )
        groups = self._length_groups(model, inputs)
        if self.capabilities.has_plain_head:
            return divide_by_item_count(self._chunked_loss(model, forward, groups), 0, count)
        predictions = (self._predictions(model, forward, group) for group in groups)
        losses = [cross_entropy(*pair, reduction="sum") for pair in predictions]
        return divide_by_item_count(sum(losses[1:], losses[0]), 0, count)

    def _length_groups(self, model: PreTrainedModel, inputs: ModelInputs) -> list[ModelInputs]:
        """On a CPU, split a batch into a few smaller ones that need little padding.

        In distributed training the batch stays whole, because every process must call the model the
        same number of times.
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
        arguments = {name: inputs[name] for name in names if name in inputs}
        return arguments | (
            {"use_cache": False} if "position_ids" in arguments else self._no_cache()
        )

    def _chunked_loss(
        self, model: PreTrainedModel, forward: Forward, groups: list[ModelInputs]
    ) -> Tensor:
        """Return the summed loss of the batches in `groups`, without holding all their logits.

        A hook takes the output layer's input, and computes the loss from it a few tokens at a time.
        The hook then passes only one position on to the layer, so that the layer's own call costs
        almost nothing.
        """
        states: list[Tensor] = []
        losses = []

        def intercept(layer: torch.nn.Linear, arguments: tuple[Tensor, ...]) -> Tensor:
            indices = groups[len(states)]["target_indices"]
            states.append(arguments[0].flatten(0, 1).index_select(0, indices - 1))
            if len(states) == len(groups):
                words = torch.cat([group["words"] for group in groups])
                weight = layer.weight
                bias = layer.bias
                bias = weight.new_zeros(len(weight)) if bias is None else bias
                losses.append(summed_loss(torch.cat(states), weight, bias, words))
            return arguments[0][:1, :1].detach()

        with model.get_output_embeddings().register_forward_pre_hook(intercept):
            for group in groups:
                forward(**self._model_inputs(group))
        return losses[0]

    def _predictions(
        self, model: PreTrainedModel, forward: Forward, inputs: ModelInputs
    ) -> tuple[Tensor, Tensor]:
        """Return logits [positions, vocabulary], and each position's label (-100 for none)."""
        arguments = self._model_inputs(inputs)
        labels = inputs["labels"]
        if self.is_bidirectional:
            return masked_logits(model, forward, arguments, inputs["target_indices"]), inputs[
                "words"
            ]
        following = pad(labels[:, 1:], (0, 1), value=IGNORE)
        return forward(**arguments).logits.flatten(0, 1).float(), following.flatten()


def _accepts_none(config: PreTrainedConfig, name: str) -> bool:
    with suppress(StrictDataclassError):
        setattr(copy.copy(config), name, None)
        return True
    return False


def _module_types(model: torch.nn.Module) -> set[str]:
    return {type(module).__name__ for module in model.modules() if list(module.parameters())}


def masked_logits(
    model: PreTrainedModel, forward: Forward, inputs: ModelInputs, indices: Tensor
) -> Tensor:
    """Return the logits at the given indices of the flattened batch, as [indices, vocabulary].

    The output layer is most of a small model's work, so a hook passes it only those positions. A
    head that does not call that layer, such as MobileBERT's, computes the logits of every position.
    """
    layer = model.get_output_embeddings()
    is_narrowed = False
    shape = inputs["input_ids"].shape
    cells = indices // shape[1], indices % shape[1]

    def narrow(_: torch.nn.Module, arguments: tuple[Tensor, ...]) -> Tensor | None:
        nonlocal is_narrowed
        is_narrowed = arguments[0].shape[:-1] == shape
        return arguments[0][cells][None] if is_narrowed else None

    with layer.register_forward_pre_hook(narrow) if layer is not None else nullcontext():
        logits = forward(**inputs).logits
    return (logits[0] if is_narrowed else logits[cells]).float()
