"""Defines `warm_start`, which initialises a decoder from a small model that has learned to copy.

The small models are pretrained on made-up languages, and cached on disk.
"""

import copy
import logging
import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Unpack

import numpy as np
from filelock import FileLock
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from tilt_hf.adapters import adapter_for, language_model_of
from tilt_hf.adapters.scaling import body_values, smallest_decoder
from tilt_hf.adapters.training_format import clear_training_format
from tilt_hf.config.fields import with_config_signature
from tilt_hf.config.keywords import LessonKeywords
from tilt_hf.config.presets import (
    LAYER_SLOWDOWN,
    LESSONS,
    NEW_EMBEDDING_STD,
    SOURCE_RECIPES,
    Values,
    width_factor,
)
from tilt_hf.config.pretrain import PretrainConfig
from tilt_hf.config.run import EXECUTION_SETTINGS
from tilt_hf.data.tokenizers import tokenizer_config_values
from tilt_hf.errors import TiltError, require
from tilt_hf.hub.pull import locate_checkpoint
from tilt_hf.hub.push_model import push_to_hub
from tilt_hf.runs import WEIGHTS, RunFolder
from tilt_hf.storage import cache_folder, value_digest
from tilt_hf.synthetic.registry import get_language
from tilt_hf.tasks.packed_text import PackedText
from tilt_hf.tasks.retrieval import copy_gain, repeated_rows
from tilt_hf.training.bodies.growing import can_grow
from tilt_hf.training.bodies.loading import Checkpoint, load_language_model, load_tokenizer
from tilt_hf.training.bodies.transplanting import transplant
from tilt_hf.training.bodies.weights import body_digest, seeded_rng
from tilt_hf.training.pretrain.setup import lesson_settings
from tilt_hf.warmstart.callback import CopyGainCallback as CopyGainCallback
from tilt_hf.warmstart.callback import TiedEmbeddingsCallback as TiedEmbeddingsCallback
from tilt_hf.warmstart.teaching import teach, teach_here

# The minimum copy gain in nats. Learned lessons give several nats, and random weights give none.
LEAST_COPY_GAIN = 1.0
_LOG = logging.getLogger(__name__)


@with_config_signature(PretrainConfig)
def warm_start(
    model: PreTrainedConfig | PreTrainedModel | str | os.PathLike[str],
    tokenizer: PreTrainedTokenizerBase,
    *,
    seed: int = 0,
    lessons: str | os.PathLike[str] | None = None,
    push_to: str | None = None,
    **settings: Unpack[LessonKeywords],
) -> PreTrainedModel:
    """Return a new `transformers` decoder that has already learned to copy from its context.

    A small model with the same architecture and head size is first pretrained on made-up languages.
    This pretraining run is called the lessons. It takes about two minutes on one core, and is
    cached for each seed. Copies of the small model then fill the first two layers of a model with
    your config. An architecture that cannot be filled in this way, such as a mixture of experts, is
    pretrained at its full size.

    If the model has a separate output layer, it starts equal to the embeddings. Train it with
    `muon_optimizer`, which keeps the two equal, or give your `Trainer` a `TiedEmbeddingsCallback`.
    With a large vocabulary, most of the gain is lost if they drift apart.

    Args:
        model: A config, a model, a model's folder or a Hub id. Only its config is used.
        tokenizer: The tokenizer that you will train with, or its folder or Hub id.
        seed: The random seed for the lessons and for the new embeddings.
        lessons: The folder or Hub id of an already pretrained small model, to use instead of the
            one that is cached on disk.
        push_to: A Hub id to upload the small model to. Pass it as `lessons` on another machine.
        **settings: Settings of `pretrain` for the lessons, such as `max_steps` or `quiet`.

    Returns:
        An ordinary `transformers` causal language model with your config. Its vocabulary size and
        special tokens are changed if they do not match `tokenizer`.

    Raises:
        TiltError: If the model is not a causal language model from `transformers`, if `lessons`
            does not fit it or is combined with training settings, or if the resulting model has not
            learned to copy.

    Examples:
        >>> from transformers import AutoTokenizer
        >>> from tilt_hf import warm_start
        >>> tokenizer = AutoTokenizer.from_pretrained("my_model")  # a folder with a config too
        >>> model = warm_start("my_model", tokenizer)
    """
    require(
        not (lessons and settings.keys() - EXECUTION_SETTINGS),
        "The argument lessons names a model that is already trained, so it cannot be combined "
        f"with {', '.join(settings)}. Remove those settings, or remove lessons.",
    )
    if isinstance(model, str | os.PathLike):
        model = Checkpoint.open(os.fspath(model), weights=False).config
    config = copy.deepcopy(
        language_model_of(model if isinstance(model, PreTrainedConfig) else model.config)
    )
    clear_training_format(config)
    adapter = adapter_for(config)
    require(
        adapter.can_warm_start,
        "warm_start needs a causal language model from transformers, and the model type "
        f"{config.model_type} is not one.",
    )
    if isinstance(tokenizer, str | os.PathLike):
        tokenizer = load_tokenizer(locate_checkpoint(os.fspath(tokenizer), weights=False))
    # The config may have up to 5% more embeddings than the tokenizer has tokens.
    vocabulary_fits = 0 <= config.vocab_size - len(tokenizer) <= config.vocab_size // 20
    eos_ids = np.ravel([getattr(config, "eos_token_id", None)])
    if not vocabulary_fits or tokenizer.eos_token_id not in (None, *eos_ids):
        config.update(
            adapter.vocabulary(tokenizer_config_values(tokenizer), vocabulary_fits, PackedText)
        )

    folder = (
        locate_checkpoint(os.fspath(lessons))
        if lessons
        else cached_lessons(config, seed, {**settings})
    )
    lesson_model = load_language_model(folder)
    requested_values = body_values(config)
    lesson_values = body_values(lesson_model.config)
    differing = sorted(
        name
        for name in requested_values.keys() & lesson_values.keys()
        if requested_values[name] != lesson_values[name]
    )
    grows = bool(differing) and can_grow(adapter)
    is_only_tied = differing == ["tie_word_embeddings"] and lesson_model.config.tie_word_embeddings
    require(
        not differing or grows or is_only_tied,
        f"The lessons in {lessons or folder} were trained for a model with a different "
        f"{', '.join(differing)}, so they cannot initialise this one. Leave out the argument "
        "lessons to train new ones.",
    )
    transplanted = transplant(
        lesson_model,
        vocab_size=config.vocab_size,
        embedding_init="mixture",
        embedding_std=NEW_EMBEDDING_STD * width_factor(lesson_model.config.hidden_size),
        grow_into=config if grows else None,
        layer_slowdown=LAYER_SLOWDOWN if grows else 1,
        seed=seed,
    )
    with seeded_rng(seed, "warm start"):
        new_model = adapter.build_lm()
    new_model.load_state_dict(transplanted.state_dict())
    _require_copying(new_model, tokenizer)
    if new_model.get_output_embeddings().weight is not new_model.get_input_embeddings().weight:
        _LOG.warning(
            "This model has a separate output layer. With a large vocabulary, the warm start helps "
            "little unless that layer stays equal to the embeddings. muon_optimizer keeps them "
            "equal. With any other optimizer, give your Trainer a TiedEmbeddingsCallback."
        )
    if push_to:
        push_to_hub(folder, push_to)
    return new_model


def _require_copying(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
    """Raise an error unless the model has learned to copy from its context."""
    gain = copy_gain(model, repeated_rows(tokenizer, 16))
    require(
        gain >= LEAST_COPY_GAIN,
        f"This {model.config.model_type} model has not learned to copy from its context. Its copy "
        f"gain, the drop in loss on a repeated sequence, is {gain:.2f} nats, and a warm start "
        f"needs at least {LEAST_COPY_GAIN:g}. It would do no better than random weights. Try "
        "another seed, or a larger max_steps.",
    )


def _is_intact(run: Path) -> bool:
    """Return whether the files of a pretraining run in the disk cache are undamaged."""
    with suppress(TiltError):
        results = RunFolder(run).result().results
        RunFolder(run).require_intact()
        return WEIGHTS in results or results["encoder_sha256"] == body_digest(
            load_language_model(run)
        )
    return False


def lesson_model_config(config: PreTrainedConfig) -> PreTrainedConfig:
    """Return the config of the model that `warm_start` pretrains in order to initialise `config`.

    It is a small version of `config`, or has the full size if a small model's weights cannot be
    copied into this architecture. Either way, its output layer is tied to its embeddings.
    """
    if can_grow(adapter_for(config)):
        return smallest_decoder(adapter_for(config))
    tied = copy.deepcopy(config)
    tied.tie_word_embeddings = True
    return tied


def _lessons_folder(config: PreTrainedConfig, seed: int, settings: Values) -> Path:
    """Return the cache folder of `warm_start`'s pretraining for this config, seed and settings."""
    settings = lesson_settings(adapter_for(config)) | settings | {"seed": seed}
    ignored = EXECUTION_SETTINGS - {"mixed_precision"}
    recipe = SOURCE_RECIPES[LESSONS] | {k: v for k, v in settings.items() if k not in ignored}
    language_identity = get_language(LESSONS, vocab_size=recipe["vocab_size"]).full_identity()
    return (
        cache_folder("lessons")
        / value_digest([body_values(config), recipe, language_identity])[:32]
    )


def has_lessons(config: PreTrainedConfig, seed: int) -> bool:
    """Return whether `warm_start`'s pretraining for this config and seed is cached on disk.

    Only a finished run with the default settings counts.
    """
    return RunFolder(_lessons_folder(config, seed, {}) / "run").is_finished


def cached_lessons(config: PreTrainedConfig, seed: int, settings: Values) -> Path:
    """Return the folder of the pretrained model from which `warm_start` initialises `config`.

    A model of exactly `config`'s size is used if one is cached on disk. Otherwise it is normally a
    small model of the same architecture, which is first pretrained on made-up languages if it is
    not cached either.
    """
    small_config = lesson_model_config(config)
    if not RunFolder(_lessons_folder(config, seed, settings) / "run").is_finished:
        config = small_config
    elif body_values(small_config) != body_values(config):
        _LOG.warning(
            "The cache has warm-start lessons for a model of exactly this size, so they are used "
            "instead of growing a smaller model."
        )
    folder = _lessons_folder(config, seed, settings)
    folder.mkdir(exist_ok=True)
    with FileLock(folder / ".lock"):
        if RunFolder(folder / "run").is_finished and not _is_intact(folder / "run"):
            _LOG.warning("The warm start's cached model is damaged, so it will be trained again.")
            shutil.rmtree(folder / "run")
        if not RunFolder(folder / "run").is_finished:
            if not (folder / "architecture/config.json").is_file():
                config.save_pretrained(folder / "architecture")
            paths: Values = {"output_dir": folder / "run", "architecture": folder / "architecture"}
            is_stock = type(config).__module__.startswith("transformers.")
            pretrain_config = PretrainConfig(source=LESSONS, seed=seed, **paths, **settings)
            (teach if is_stock else teach_here)(pretrain_config)
    return folder / "run"
