"""`transplant`: an encoder's body under a new vocabulary and head."""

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
from tilt_hf.config.presets import MATRIX_STD, Values, width_factor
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
_FROM_SOURCE = 0.8  # of the variance of an embedding that starts near a source word's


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
    seed: int = 0,
    revision: str | None = None,
    trust_code: bool = False,
    **config: object,
) -> PreTrainedModel:
    """A new model with a copy of `model`'s body, fresh embeddings and a fresh head.

    Nothing is frozen: `FrozenEncoderCallback` does that. For `lm` and `classify`, `model` may be of
    any architecture, and the result is then a stock model that loads without tilt_hf.

    Args:
        model: A model, a run, its folder or its Hub id. A config is enough for random weights.
        tokenizer: The target's, its folder or its Hub id. It sets the vocabulary and special ids.
        vocab_size: Rows of the new embeddings, instead of `tokenizer`.
        task: Whose head to add. `"mlm"` gives a masked language model.
        weights: `"pretrained"`; `"shuffled"`, with the values of each gate or projection permuted
            among themselves; or `"random"`.
        keep_embeddings: Carry the word embeddings over too. The vocabulary must be the same.
        parts: Carry only `"attention"`, `"feed_forward"`, `"norms"`, `"positions"`, or modules of
            other names. The rest starts from random weights.
        layers: Carry only these layers, counted from 0.
        embedding_init: With `"source"`, each new embedding is mostly that of a random word of
            `model`. What a body has learned to do with its words then works on the new ones.
        embedding_std: The standard deviation of what is random in the embeddings.
        initializer_range: That of the other random matrices.
        grow_into: A wider or deeper config of the same family and head size, its folder or its Hub
            id. The result has that config, and copies of `model` fill its first layers.
        seed: Seeds all that is new. One seed gives the same embeddings whatever `weights` is.
        revision: The branch, tag or commit of a Hub model.
        trust_code: Run the code of the user's own layer or model that the checkpoint holds.
        config: Values of the config outside the body's shape, such as `dropout`.
    """
    if task not in (*TASKS, _MASKED):
        raise unknown_name("task", task, [*TASKS, _MASKED])
    kinds = ["pretrained", *_TRANSFORMS, "random"]
    if weights not in kinds:
        raise unknown_name("weights", weights, kinds)
    require((tokenizer is None) != (vocab_size is None), "Give a tokenizer or a vocab_size.")
    if embedding_init not in ("random", "source"):
        raise unknown_name("embedding_init", embedding_init, ("random", "source"))
    from_source = embedding_init == "source"
    require(
        not from_source or (weights != "random" and not keep_embeddings),
        "embedding_init source makes new embeddings from those of a pretrained model.",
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
    old = model if isinstance(model, PreTrainedConfig) else model.config
    require(
        weights == "random" or model is not old,
        "A config has no weights to carry over. Pass a model, or weights='random'.",
    )
    adapter = adapter_for(old)
    task_class = _head(adapter, task)
    fixed = sorted(config.keys() & adapter.describe_body().keys())
    require(not fixed, f"{', '.join(fixed)} belongs to the body, so a transplant cannot change it.")

    vocabulary = (
        {"vocab_size": vocab_size} if tokenizer is None else tokenizer_config_values(tokenizer)
    )
    if grow_into is not None:
        require(
            task_class.is_lm and from_source and parts is None and layers is None,
            "grow_into gives a whole language model, with embedding_init source. Leave out parts "
            "and layers.",
        )
        large = larger_adapter(adapter, grow_into)
        factor = width_factor(large.config.hidden_size)
        with seeded_rng(seed, "grown weights"):
            new = large.build(
                task_class, **large.vocabulary(vocabulary, False, task_class) | config
            )
            spare = embedding_std or float(model.get_input_embeddings().weight.detach().std())
            large.rescale(new, initializer_range or MATRIX_STD * factor, spare)
            rows = new.config.vocab_size
            own: Values = {"embedding_init": "source", "embedding_std": embedding_std}
            own |= {"vocab_size": rows, "weights": weights}
            grow(lambda n: transplant(model, seed=derive_seed(seed, "copy", n), **own), new)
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
                f"A {old.model_type} model does not say which weights are its embeddings."
            ) from None
        carried, buffers = body_tensors(model), body_buffers(model, new)
        if parts is not None or layers is not None:
            chosen = select_tensors(base, [parts] if isinstance(parts, str) else parts, layers)
            carried = {name: tensor for name, tensor in carried.items() if name in chosen}
            buffers = {name: tensor for name, tensor in buffers.items() if name in chosen}
        require(carried, "No weight is in one of these parts and in one of these layers.")
        if keep_embeddings:
            carried |= _tensors_in(base, base.get_input_embeddings())
        adapter.load_body(apply_control(carried, weights, seed, model) | buffers, new)
        if keep_embeddings and task_class.is_lm:
            _carry_output_layer(model, new, weights, seed)
        if from_source:
            with seeded_rng(seed, "source embeddings"):
                _embed_near_source(model, new, embedding_std)
    return new


class _MaskedHead(Task):
    model_class, auto_class, is_lm = TiltForMaskedLM, AutoModelForMaskedLM, True


def _head(adapter: ModelAdapter, task: str) -> type[Task]:
    if task != _MASKED:
        require_task_fits(adapter, TASKS[task])
        return TASK_CLASSES[task]
    require(
        adapter.objective == _MASKED,
        f"This {adapter.config.model_type} model is not a masked one. Use one pretrained with "
        "--objective mlm.",
    )
    return _MaskedHead


def _untied_output(model: PreTrainedModel) -> torch.nn.Linear | None:
    layer = model.get_output_embeddings()
    return None if layer is None or layer.weight is model.get_input_embeddings().weight else layer


def _carry_output_layer(
    old: PreTrainedModel, new: PreTrainedModel, weights: str, seed: int
) -> None:
    """A control treats it as it does the embeddings. If it is tied, only its bias is left."""
    if (layer := old.get_output_embeddings()) is not None:
        own = {n: t for n, t in layer.state_dict().items() if n != "weight" or _untied_output(old)}
        tensors = apply_control(own, weights, derive_seed(seed, "output layer"))
        new.get_output_embeddings().load_state_dict(tensors, strict=False)


@torch.no_grad()
def _embed_near_source(old: PreTrainedModel, new: PreTrainedModel, std: float | None) -> None:
    """A word takes one source word in both the embeddings and an untied output layer."""
    source, table = old.get_input_embeddings(), new.get_input_embeddings()
    require(
        isinstance(table, torch.nn.Embedding) and source.weight.shape[1] == table.weight.shape[1],
        "embedding_init source needs word embeddings of one width in the model and in the task.",
    )
    require(len(source.weight) > FIRST_WORD_ID, "The model has no words to start embeddings from.")
    words = torch.randint(FIRST_WORD_ID, len(source.weight), (len(table.weight),))
    pairs = [(source, table, std), (_untied_output(old), _untied_output(new), None)]
    for theirs, ours, wanted in pairs:
        if theirs is not None and ours is not None:
            rows = theirs.weight.cpu().float()
            fresh = torch.randn_like(ours.weight) * (wanted or rows[FIRST_WORD_ID:].std())
            ours.weight.copy_(_FROM_SOURCE**0.5 * rows[words] + (1 - _FROM_SOURCE) ** 0.5 * fresh)


def require_task_fits(adapter: ModelAdapter, task: TaskSpec) -> None:
    objective = adapter.objective

    def fits(other: TaskSpec) -> bool:
        task_class = TASK_CLASSES.get(other.name)
        return bool(task_class and (not other.trains or adapter.head_class(task_class)))

    kind = adapter.config.model_type
    if fits(task) and objective in task.objectives:
        return
    others = [t.name for t in TASKS.values() if fits(t) and objective in t.objectives]
    cure = f"The tasks that take it are: {', '.join(others)}."
    require(
        fits(task),
        f"The task {task.name} is for the encoders of tilt_hf, but this is a {kind} model. {cure}",
    )
    leak = "bidirectional, and sees the word that it should predict"
    raise TiltError(
        f"This {kind} model is {leak if adapter.is_bidirectional else 'causal'}, so it does not "
        f"fit the task {task.name}. Use one pretrained with --objective {task.objectives[0]}. "
        f"{cure}"
    )


def body_tensors(model: PreTrainedModel) -> Tensors:
    """The body's tensors without the input embeddings, by their names in the base model."""
    base = model.base_model
    embeddings = _tensors_in(base, base.get_input_embeddings())
    if (output_layer := model.get_output_embeddings()) is not None:  # in a model of one piece
        embeddings |= _tensors_in(base, output_layer)
    body = _tensors_in(base, adapter_for(model.config).body(model))
    return {name: tensor for name, tensor in body.items() if name not in embeddings}


def body_buffers(model: PreTrainedModel, new: PreTrainedModel) -> Tensors:
    """Return the saved buffers of the base model that go with its weights into `new`.

    A stock model's whole numbers may be token ids, so they stay behind. Those of a user's code may
    be a random permutation or mask that the weights were trained with.
    """
    adapter, stored = adapter_for(model.config), new.base_model.state_dict()
    is_the_users = adapter.user_class_name or adapter.code_digest()
    return {
        name: buffer
        for name, buffer in saved_buffers(model.base_model).items()
        if name in stored and stored[name].shape == buffer.shape
        if is_the_users or buffer.is_floating_point()
    }


def _tensors_in(base: torch.nn.Module, part: torch.nn.Module) -> Tensors:
    own = set(map(id, part.parameters()))
    return {name: tensor.detach() for name, tensor in base.named_parameters() if id(tensor) in own}


def apply_control(
    tensors: Tensors, weights: str, seed: int, model: PreTrainedModel = None
) -> Tensors:
    """As the control `weights` has them. Pretrained ones stay as they are.

    Where a tensor of `model` holds several gates or projections, the control gets each on its own.
    """
    if weights not in CONTROLS:
        return tensors
    fused = adapter_for(model.config).fused_parts(model) if model is not None else {}
    apart: Tensors = {}
    for name, tensor in tensors.items():
        parts = {f"{name}.{n}": tensor[index] for n, index in enumerate(fused.get(name, ()))}
        apart |= parts or {name: tensor.clone()}  # a user's control may work in place
    with seeded_rng(seed, f"{weights} control"):
        changed = _TRANSFORMS[weights](apart)
    require(
        isinstance(changed, dict)
        and {n: t.shape for n, t in changed.items()} == {n: t.shape for n, t in apart.items()},
        f"The control {weights} must return tensors of the names and shapes that it was given.",
    )
    for name in tensors.keys() & fused.keys():
        changed[name] = torch.empty_like(tensors[name], device="cpu")
        for n, index in enumerate(fused[name]):
            changed[name][index] = changed.pop(f"{name}.{n}").cpu()
    return changed


def shuffle_tensors(tensors: Tensors) -> Tensors:
    """The same values in each tensor, in a random order."""
    return {
        name: tensor.cpu().flatten()[torch.randperm(tensor.numel())].view(tensor.shape)
        for name, tensor in tensors.items()
    }


_TRANSFORMS: dict[str, Callable[[Tensors], Tensors]] = {SHUFFLED.name: shuffle_tensors}


def register_control(name: str) -> Callable[[Transform], Transform]:
    """Return a decorator that makes a function of the pretrained weights available as a control.

    The function gets the body's tensors by name, and returns tensors of the same names and shapes.
    A tensor that holds several gates or projections comes as one tensor for each. torch's random
    generator is seeded from the run's seed. The first line of the docstring describes the control
    in reports.

    The control works once its file has been imported. On the command line and in a study's file,
    name that file under `include`. Its code is part of the identity of every run that uses it.

    Args:
        name: The name to give as `control`, or among a study's `controls`.

    Returns:
        The decorator, which returns the function unchanged.

    Raises:
        TiltError: If the name is that of a built-in control.

    Examples:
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
