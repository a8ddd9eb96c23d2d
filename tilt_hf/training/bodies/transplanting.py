"""Defines `transplant`, which gives a pretrained model new embeddings and a new head."""

import os
from collections.abc import Callable, Collection
from typing import TypeVar

import torch
from transformers import (
    AutoModelForMaskedLM,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from tilt_hf.adapters import ModelAdapter, adapter_for, language_model_of
from tilt_hf.adapters.base import fix_base_model_prefix
from tilt_hf.config.controls import CONTROLS, SHUFFLED
from tilt_hf.config.extensions import add_control
from tilt_hf.config.presets import DERIVED_EMBEDDINGS, MATRIX_STD, Values, width_factor
from tilt_hf.config.tasks import TASKS, TaskSpec
from tilt_hf.data.tokenizers import tokenizer_config_values
from tilt_hf.errors import TiltError, require, unknown_name
from tilt_hf.hub.pull import locate_checkpoint
from tilt_hf.models import TiltForMaskedLM
from tilt_hf.runs import RunResult
from tilt_hf.seeding import derive_seed
from tilt_hf.tasks.registry import TASK_CLASSES
from tilt_hf.tasks.task import Task
from tilt_hf.tokens import FIRST_WORD_ID
from tilt_hf.training.bodies.growing import grow, larger_adapter
from tilt_hf.training.bodies.loading import Checkpoint, load_tokenizer, require_as_configured
from tilt_hf.training.bodies.parts import select_tensors
from tilt_hf.training.bodies.weights import saved_buffers, seeded_rng
from tilt_hf.user_code import UserCode

Tensors = dict[str, torch.Tensor]
Transform = TypeVar("Transform", bound=Callable[[Tensors], Tensors])
_MASKED = "mlm"
# With `embedding_init="source"`, this share of a new embedding's variance comes from a pretrained
# embedding, and the remainder is noise.
_FROM_SOURCE = 0.8


def transplant(
    model: PreTrainedModel | PreTrainedConfig | RunResult | str | os.PathLike[str],
    tokenizer: PreTrainedTokenizerBase | str | os.PathLike[str] | None = None,
    *,
    vocab_size: int | None = None,
    task: str = "lm",
    weights: str = "pretrained",
    keep_embeddings: bool = False,
    parts: str | Collection[str] | None = None,
    layers: Collection[int] | None = None,
    embedding_init: str = "random",
    embedding_std: float | None = None,
    initializer_range: float | None = None,
    grow_into: PreTrainedConfig | str | os.PathLike[str] | None = None,
    layer_slowdown: float = 1,
    seed: int = 0,
    revision: str | None = None,
    trust_code: bool = False,
    **config: object,
) -> PreTrainedModel:
    """Build a new model with a copy of `model`'s body, new embeddings and a new head.

    The body is the whole model except its word embeddings and head. Nothing is frozen. Use
    `FrozenEncoderCallback` for that. For the tasks `lm` and `classify`, `model` may have any
    architecture, and a `transformers` model gives a result that loads without tilt_hf.

    Args:
        model: A model, a finished run, a folder or a Hub id. For random weights, a config is
            enough.
        tokenizer: The new model's tokenizer, or its folder or Hub id. It sets the size of the
            vocabulary and the ids of the special tokens.
        vocab_size: The number of new embeddings. Give either this or `tokenizer`.
        task: The task whose head to add. `"mlm"` gives a masked language model.
        weights: `"pretrained"` copies the body's weights. `"shuffled"` permutes the values within
            each gate or projection. `"random"` initialises the body afresh.
        keep_embeddings: Whether to copy the word embeddings too. The vocabulary must be the same.
        parts: The parts of the body to copy: `"attention"`, `"feed_forward"`, `"norms"`,
            `"positions"` or the names of modules. All other parts get random weights.
        layers: The layers to copy, counted from 0. By default all are copied.
        embedding_init: `"random"`, `"source"` or `"mixture"`. With `"source"`, each new embedding
            starts close to that of a random word of `model`, so that what the body has learned to
            do with its own words also works on the new ones. With `"mixture"`, each is a random
            mixture of all of `model`'s embeddings, which keeps a large vocabulary's words distinct.
        embedding_std: The standard deviation of the random values in the new embeddings.
        initializer_range: The standard deviation of the other random matrices.
        grow_into: A wider or deeper config with the same architecture and head size, or its folder
            or Hub id. The result has that config, and copies of `model` fill its first layers.
        layer_slowdown: With `grow_into`, the pretrained layers are rescaled so that the matrices
            which read their input change this many times more slowly in training. No output
            changes.
        seed: The seed for all new weights. A seed gives the same embeddings whatever `weights` is.
        revision: The branch, tag or commit of a Hub model.
        trust_code: Whether to run the code of a user's own layer or model that the checkpoint
            holds.
        **config: Config values to change, such as `dropout`. They must not affect the body's shape.

    Returns:
        The new model. `model` itself is not changed.

    Raises:
        TiltError: If the model cannot be loaded or does not fit the task, or the arguments
            conflict.

    Examples:
        >>> from tilt_hf import transplant
        >>> from transformers import GPT2Config, GPT2LMHeadModel
        >>> pretrained = GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=16, n_head=2))
        >>> transplant(pretrained, vocab_size=50).config.vocab_size
        50
    """
    if task not in (*TASKS, _MASKED):
        raise unknown_name("task", task, [*TASKS, _MASKED])
    kinds = ["pretrained", *_TRANSFORMS, "random"]
    if weights not in kinds:
        raise unknown_name("weights", weights, kinds)
    require(
        (tokenizer is None) != (vocab_size is None),
        "Give transplant either a tokenizer or a vocab_size, but not both.",
    )
    if embedding_init not in ("random", *DERIVED_EMBEDDINGS):
        raise unknown_name("embedding_init", embedding_init, ("random", *DERIVED_EMBEDDINGS))
    from_source = embedding_init in DERIVED_EMBEDDINGS
    require(
        not from_source or (weights != "random" and not keep_embeddings),
        f"embedding_init {embedding_init!r} derives new embeddings from pretrained ones, so it "
        "cannot be combined with random weights or with keep_embeddings.",
    )
    require(
        layer_slowdown == 1 or (layer_slowdown > 1 and grow_into is not None),
        "layer_slowdown must be at least 1, and a value above 1 needs grow_into.",
    )
    if isinstance(tokenizer, str | os.PathLike):
        tokenizer = load_tokenizer(locate_checkpoint(os.fspath(tokenizer), weights=False))
    if isinstance(model, PreTrainedConfig):
        model = language_model_of(model)
    if isinstance(model, str | os.PathLike):
        checkpoint = Checkpoint.open(os.fspath(model), revision, trust_code=trust_code)
        model = checkpoint.model(bare=not (keep_embeddings or from_source))
    elif isinstance(model, PreTrainedModel):
        require_as_configured(model)
    source_config = model if isinstance(model, PreTrainedConfig) else model.config
    require(
        weights == "random" or model is not source_config,
        "A config has no weights to carry over. Pass a model, or weights='random'.",
    )
    adapter = adapter_for(source_config)
    task_class = _task_class(adapter, task)
    fixed = sorted(config.keys() & adapter.describe_body().keys())
    require(
        not fixed,
        f"{', '.join(fixed)} is a setting of the pretrained body, so transplant cannot change it. "
        "Leave it out.",
    )

    vocabulary = (
        {"vocab_size": vocab_size} if tokenizer is None else tokenizer_config_values(tokenizer)
    )
    if grow_into is not None:
        require(
            task_class.is_lm and from_source and parts is None and layers is None,
            "grow_into needs a language modelling task and embedding_init 'source' or 'mixture', "
            "and cannot be combined with parts or layers.",
        )
        large = larger_adapter(adapter, grow_into)
        factor = width_factor(large.config.hidden_size)
        with seeded_rng(seed, "grown weights"):
            new = large.build(
                task_class, **large.vocabulary(vocabulary, False, task_class) | config
            )
            new_embedding_std = embedding_std or float(
                model.get_input_embeddings().weight.detach().std()
            )
            large.rescale(new, initializer_range or MATRIX_STD * factor, new_embedding_std)
            rows = new.config.vocab_size
            copy_options: Values = {
                "embedding_init": embedding_init,
                "embedding_std": embedding_std,
            }
            copy_options |= {"vocab_size": rows, "weights": weights}
            grow(
                lambda n: transplant(model, seed=derive_seed(seed, "copy", n), **copy_options),
                new,
                layer_slowdown,
            )
        return new
    vocabulary = adapter.vocabulary(vocabulary, keep_embeddings, task_class)
    with seeded_rng(seed, "transplanted weights"):
        new = adapter.build(task_class, **vocabulary | config)
        adapter.rescale(new, initializer_range, embedding_std)
    if weights != "random":
        base = fix_base_model_prefix(model).base_model
        try:
            base.get_input_embeddings()
        except NotImplementedError:
            raise TiltError(
                f"A {source_config.model_type} model cannot be transplanted, because it does not "
                "implement get_input_embeddings."
            ) from None
        carried = body_tensors(model)
        buffers = body_buffers(model, new)
        if parts is not None or layers is not None:
            selected = select_tensors(base, [parts] if isinstance(parts, str) else parts, layers)
            carried = {name: tensor for name, tensor in carried.items() if name in selected}
            buffers = {name: tensor for name, tensor in buffers.items() if name in selected}
        require(
            carried,
            "The settings parts and layers together select no weights, so there is nothing to "
            "copy. Choose parts that those layers have.",
        )
        if keep_embeddings:
            carried |= _tensors_in(base, base.get_input_embeddings())
        adapter.load_body(apply_control(carried, weights, seed, model) | buffers, new)
        if keep_embeddings and task_class.is_lm:
            _carry_output_layer(model, new, weights, seed)
        if from_source:
            with seeded_rng(seed, "source embeddings"):
                _derive_embeddings(model, new, embedding_init, embedding_std)
    return new


class _MaskedHead(Task):
    model_class = TiltForMaskedLM
    auto_class = AutoModelForMaskedLM
    is_lm = True


def _task_class(adapter: ModelAdapter, task: str) -> type[Task]:
    if task != _MASKED:
        require_task_fits(adapter, TASKS[task])
        return TASK_CLASSES[task]
    require(
        adapter.objective == _MASKED,
        f"The task mlm needs a masked language model, but this {adapter.config.model_type} model "
        "is causal. Use one pretrained with --objective mlm.",
    )
    return _MaskedHead


def _untied_output(model: PreTrainedModel) -> torch.nn.Linear | None:
    layer = model.get_output_embeddings()
    return None if layer is None or layer.weight is model.get_input_embeddings().weight else layer


def _carry_output_layer(
    old: PreTrainedModel, new: PreTrainedModel, weights: str, seed: int
) -> None:
    """Copy the output layer to the new model, changed as `weights` says, such as "shuffled".

    If the layer's weight is tied to the embeddings, only its bias needs copying.
    """
    if (layer := old.get_output_embeddings()) is not None:
        untied = {
            n: t for n, t in layer.state_dict().items() if n != "weight" or _untied_output(old)
        }
        tensors = apply_control(untied, weights, derive_seed(seed, "output layer"))
        new.get_output_embeddings().load_state_dict(tensors, strict=False)


@torch.no_grad()
def _derive_embeddings(
    old: PreTrainedModel, new: PreTrainedModel, embedding_init: str, std: float | None
) -> None:
    """Initialise the new model's embeddings from the pretrained ones, as `embedding_init` says.

    If the output layer is untied, its row for a new word comes from the same pretrained words.
    """
    source = old.get_input_embeddings()
    table = new.get_input_embeddings()
    require(
        isinstance(table, torch.nn.Embedding) and source.weight.shape[1] == table.weight.shape[1],
        f"embedding_init {embedding_init!r} needs the new word embeddings to have the same width "
        "as the pretrained ones. Use embedding_init 'random' for this task.",
    )
    require(
        len(source.weight) > FIRST_WORD_ID,
        f"embedding_init {embedding_init!r} needs pretrained word embeddings, but this model's "
        "vocabulary has only special tokens.",
    )
    pretrained, targets = [source.weight], [table.weight]
    if (old_output := _untied_output(old)) and (new_output := _untied_output(new)):
        pretrained.append(old_output.weight)
        targets.append(new_output.weight)
    pretrained = [rows[FIRST_WORD_ID:].cpu().float() for rows in pretrained]
    if embedding_init == "mixture":
        mixed = _random_mixtures(torch.cat(pretrained, 1), len(table.weight))
        derived = list(mixed.split([rows.shape[1] for rows in pretrained], 1))
    else:
        words = torch.randint(len(pretrained[0]), (len(table.weight),))
        derived = [
            _FROM_SOURCE**0.5 * rows[words]
            + (1 - _FROM_SOURCE) ** 0.5 * (torch.randn_like(target) * (noise_std or rows.std()))
            for rows, target, noise_std in zip(pretrained, targets, (std, None), strict=False)
        ]
    for target, rows in zip(targets, derived, strict=True):
        target.copy_(rows)


def _random_mixtures(rows: torch.Tensor, count: int) -> torch.Tensor:
    """Return `count` Gaussian vectors that have the same mean and covariance as `rows`."""
    mean = rows.mean(0)
    factor = torch.linalg.qr(rows - mean, mode="r").R / len(rows) ** 0.5
    return mean + torch.randn(count, len(factor)) @ factor


def require_task_fits(adapter: ModelAdapter, task: TaskSpec) -> None:
    """Raise an error unless the model's architecture and pretraining objective suit the task."""
    objective = adapter.objective

    def fits(other: TaskSpec) -> bool:
        task_class = TASK_CLASSES.get(other.name)
        return bool(task_class and (not other.trains or adapter.head_class(task_class)))

    kind = adapter.config.model_type
    if fits(task) and objective in task.objectives:
        return
    others = [t.name for t in TASKS.values() if fits(t) and objective in t.objectives]
    advice = f"The tasks that accept this model are: {', '.join(others)}."
    require(
        fits(task),
        f"The task {task.name} works only with tilt_hf's own encoders, but this is a {kind} "
        f"model. {advice}",
    )
    leak = "bidirectional, and sees the word that it should predict"
    raise TiltError(
        f"This {kind} model is {leak if adapter.is_bidirectional else 'causal'}, so it does not "
        f"fit the task {task.name}. Use one pretrained with --objective {task.objectives[0]}. "
        f"{advice}"
    )


def body_tensors(model: PreTrainedModel) -> Tensors:
    """Return the body's parameters by their names in the base model, without word embeddings."""
    base = model.base_model
    embeddings = _tensors_in(base, base.get_input_embeddings())
    # A model that has no separate base model contains its output layer too.
    if (output_layer := model.get_output_embeddings()) is not None:
        embeddings |= _tensors_in(base, output_layer)
    body = _tensors_in(base, adapter_for(model.config).body(model))
    return {name: tensor for name, tensor in body.items() if name not in embeddings}


def body_buffers(model: PreTrainedModel, new: PreTrainedModel) -> Tensors:
    """Return the base model's persistent buffers that should be copied into `new` with the weights.

    The integer buffers of a `transformers` model may hold ids of the old vocabulary, so they are
    left out. Those of a user's own model class are copied, since they may hold a random permutation
    or mask that the weights were trained with.
    """
    adapter = adapter_for(model.config)
    stored = new.base_model.state_dict()
    is_the_users = adapter.user_class_name or adapter.code_digest()
    return {
        name: buffer
        for name, buffer in saved_buffers(model.base_model).items()
        if name in stored and stored[name].shape == buffer.shape
        if is_the_users or buffer.is_floating_point()
    }


def _tensors_in(base: torch.nn.Module, part: torch.nn.Module) -> Tensors:
    parameter_ids = set(map(id, part.parameters()))
    return {
        name: tensor.detach()
        for name, tensor in base.named_parameters()
        if id(tensor) in parameter_ids
    }


def apply_control(
    tensors: Tensors, weights: str, seed: int, model: PreTrainedModel = None
) -> Tensors:
    """Return pretrained tensors changed for a baseline (a control), such as by shuffling them.

    `weights` names the change, and "pretrained" means none. A fused tensor of `model`, such as one
    for queries, keys and values, is changed one gate or projection at a time.
    """
    if weights not in CONTROLS:
        return tensors
    fused = adapter_for(model.config).fused_parts(model) if model is not None else {}
    separated: Tensors = {}
    for name, tensor in tensors.items():
        parts = {f"{name}.{n}": tensor[index] for n, index in enumerate(fused.get(name, ()))}
        separated |= parts or {name: tensor.clone()}  # a user's control may work in place
    with seeded_rng(seed, f"{weights} control"):
        changed = _TRANSFORMS[weights](separated)
    require(
        isinstance(changed, dict)
        and {n: t.shape for n, t in changed.items()} == {n: t.shape for n, t in separated.items()},
        f"The control {weights} must return a dict of tensors with the same names and shapes as "
        "those that it was given.",
    )
    for name in tensors.keys() & fused.keys():
        changed[name] = torch.empty_like(tensors[name], device="cpu")
        for n, index in enumerate(fused[name]):
            changed[name][index] = changed.pop(f"{name}.{n}").cpu()
    return changed


def shuffle_tensors(tensors: Tensors) -> Tensors:
    """Return a copy of each tensor with its values in a random order."""
    return {
        name: tensor.cpu().flatten()[torch.randperm(tensor.numel())].view(tensor.shape)
        for name, tensor in tensors.items()
    }


_TRANSFORMS: dict[str, Callable[[Tensors], Tensors]] = {SHUFFLED.name: shuffle_tensors}


def register_control(name: str) -> Callable[[Transform], Transform]:
    """Return a decorator that registers a function which alters pretrained weights for a baseline.

    Such a baseline, called a control, is trained on the same task as the unaltered model.

    The function gets the tensors of the model's layers by name, and returns tensors of the same
    names and shapes. A tensor that holds several gates or projections comes as one tensor for each.
    torch's random generator is seeded from the run's seed. The first line of the docstring
    describes the control in reports.

    The control works once its file has been imported. On the command line and in an experiment's
    YAML file, name that Python file under `include`. A run records a hash of the function's code,
    so a changed function counts as a different run.

    Args:
        name: The name to give as `control`, or under `controls` in an experiment's YAML file.

    Returns:
        The decorator, which returns the function unchanged.

    Raises:
        TiltError: If the name is that of a built-in control.

    Examples:
        >>> from tilt_hf import register_control
        >>> @register_control("halved")
        ... def halve(tensors):
        ...     "half of each pretrained weight"
        ...     return {name: tensor / 2 for name, tensor in tensors.items()}
    """

    def register(transform: Transform) -> Transform:
        description = (transform.__doc__ or name).strip().splitlines()[0].rstrip(".")
        add_control({"name": name, "description": description}, UserCode.of(transform))
        _TRANSFORMS[name] = transform
        return transform

    return register
