"""`warm_start`: a user's own decoder, taught to copy from its context before it sees real text."""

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
from tilt_hf.config.presets import LESSONS, NEW_EMBEDDING_STD, SOURCE_RECIPES, Values, width_factor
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
from tilt_hf.warmstart.teaching import teach, teach_here

LEAST_COPY_GAIN = 1.0  # in nats. Learned lessons give several, and random weights none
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
    """A new stock decoder with `model`'s config, which has learned to copy from its context.

    A small model of the same family and head size takes the lessons, once for each seed, and is
    cached. Copies of it fill the first two layers. An architecture that cannot be grown in that
    way, such as a mixture of experts, takes them whole. A model that does not copy is an error.

    Args:
        model: A config, a model, its folder or its Hub id. Its weights are not used.
        tokenizer: The one that you will train with, its folder or its Hub id.
        seed: Of the lessons and of the new embeddings.
        lessons: The folder or Hub id of finished lessons, instead of the cache.
        push_to: A Hub id to publish the lessons under, for `lessons` on another machine.
        settings: Those of `pretrain`, such as `max_steps` or `quiet`.
    """
    require(
        not (lessons and settings.keys() - EXECUTION_SETTINGS),
        f"These lessons are finished, so they cannot take {', '.join(settings)}.",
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
        f"warm_start is for the causal models of transformers, and {config.model_type} is not one.",
    )
    if isinstance(tokenizer, str | os.PathLike):
        tokenizer = load_tokenizer(locate_checkpoint(os.fspath(tokenizer), weights=False))
    fits = 0 <= config.vocab_size - len(tokenizer) <= config.vocab_size // 20  # with spare rows
    ends = np.ravel([getattr(config, "eos_token_id", None)])
    if not fits or tokenizer.eos_token_id not in (None, *ends):
        config.update(adapter.vocabulary(tokenizer_config_values(tokenizer), fits, PackedText))

    folder = (
        locate_checkpoint(os.fspath(lessons))
        if lessons
        else cached_lessons(config, seed, {**settings})
    )
    taught = load_language_model(folder)
    theirs, ours = body_values(config), body_values(taught.config)
    differing = sorted(name for name in theirs.keys() & ours.keys() if theirs[name] != ours[name])
    require(
        not differing or can_grow(adapter),
        f"The lessons in {lessons or folder} are for a model with another {', '.join(differing)}.",
    )
    warm = transplant(
        taught,
        vocab_size=config.vocab_size,
        embedding_init="source",
        embedding_std=NEW_EMBEDDING_STD * width_factor(taught.config.hidden_size),
        grow_into=config if differing else None,
        seed=seed,
    )
    with seeded_rng(seed, "warm start"):
        new = adapter.build_lm()
    new.load_state_dict(warm.state_dict())
    _require_copying(new, tokenizer)
    if push_to:
        push_to_hub(folder, push_to)
    return new


def _require_copying(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
    gain = copy_gain(model, repeated_rows(tokenizer, 16))
    require(
        gain >= LEAST_COPY_GAIN,
        f"This {model.config.model_type} model has not learned to copy: its copy gain is "
        f"{gain:.2f} nats, and a warm start needs {LEAST_COPY_GAIN:g}. It would do no "
        "better than random weights. Try another seed, or more max_steps.",
    )


def _is_whole(run: Path) -> bool:
    with suppress(TiltError):
        results = RunFolder(run).result().results
        RunFolder(run).require_intact()
        return WEIGHTS in results or results["encoder_sha256"] == body_digest(
            load_language_model(run)
        )
    return False


def student_of(config: PreTrainedConfig) -> PreTrainedConfig:
    """The model that takes the lessons for `config`."""
    return smallest_decoder(adapter_for(config)) if can_grow(adapter_for(config)) else config


def _home(config: PreTrainedConfig, seed: int, settings: Values) -> Path:
    settings = lesson_settings(adapter_for(config)) | settings | {"seed": seed}
    neutral = EXECUTION_SETTINGS - {"mixed_precision"}
    recipe = SOURCE_RECIPES[LESSONS] | {k: v for k, v in settings.items() if k not in neutral}
    rows = get_language(LESSONS, vocab_size=recipe["vocab_size"]).full_identity()
    return cache_folder("lessons") / value_digest([body_values(config), recipe, rows])[:32]


def has_lessons(config: PreTrainedConfig, seed: int) -> bool:
    return RunFolder(_home(config, seed, {}) / "run").is_finished


def cached_lessons(config: PreTrainedConfig, seed: int, settings: Values) -> Path:
    """Those of exactly this shape, if the cache has them, or else those of its student."""
    student = student_of(config)
    if not RunFolder(_home(config, seed, settings) / "run").is_finished:
        config = student
    elif body_values(student) != body_values(config):
        _LOG.warning("The cache has lessons of this very shape, so nothing is grown.")
    home = _home(config, seed, settings)
    home.mkdir(exist_ok=True)
    with FileLock(home / ".lock"):
        if RunFolder(home / "run").is_finished and not _is_whole(home / "run"):
            _LOG.warning("The cached lessons are damaged, so they run again.")
            shutil.rmtree(home / "run")
        if not RunFolder(home / "run").is_finished:
            if not (home / "architecture/config.json").is_file():
                config.save_pretrained(home / "architecture")
            paths: Values = {"output_dir": home / "run", "architecture": home / "architecture"}
            is_stock = type(config).__module__.startswith("transformers.")
            taught = PretrainConfig(source=LESSONS, seed=seed, **paths, **settings)
            (teach if is_stock else teach_here)(taught)
    return home / "run"
