"""This module holds the presets, which are named sets of model sizes and training settings."""

from typing import Any

Values = dict[str, Any]  # This maps the names of settings to their values.

_PAPER_SHAPE = {"num_hidden_layers": 3, "hidden_size": 300, "num_attention_heads": 4}
_NOAM = {
    "lr_scheduler_type": "noam",
    "warmup_steps": 4000,
    # This is the peak of the Noam schedule at width 300, with a factor of 1.
    "learning_rate": (300 * 4000) ** -0.5,
}

# These are the sizes of the NILM paper's random-weight models, named after the small BERT models.
MODEL_SIZES: dict[str, Values] = {
    name: {"num_hidden_layers": layers, "num_attention_heads": heads, "hidden_size": width}
    for name, (layers, heads, width) in {
        "tiny": (2, 2, 128),
        "mini": (4, 4, 256),
        "small": (4, 8, 512),
        "medium": (8, 8, 512),
        "base": (12, 12, 768),
    }.items()
}

# "shape" and "training" apply to both pretraining and transfer. Each task adds its own training
# settings, which are in `tasks.py`.
# docs/pretraining.md says how the learning rates were chosen.
PRESETS: dict[str, dict[str, Values]] = {
    "tiny": {
        "shape": {"num_hidden_layers": 2, "hidden_size": 64, "num_attention_heads": 4},
        "training": {"batch_size": 64, "dropout": 0.0},
        "pretrain": {"vocab_size": 500, "max_steps": 1000, "learning_rate": 3e-3},
    },
    "small": {
        "shape": {"num_hidden_layers": 2, "hidden_size": 128, "num_attention_heads": 4},
        "training": {"batch_size": 64, "dropout": 0.1},
        "pretrain": {"vocab_size": 1000, "max_steps": 2000, "learning_rate": 3e-3},
    },
    "frugal": {
        "shape": _PAPER_SHAPE,
        "training": {"batch_size": 64, "dropout": 0.1},
        "pretrain": {"vocab_size": 1000, "max_steps": 2000, "learning_rate": 2e-3},
    },
    "swift": {
        "shape": _PAPER_SHAPE,
        "training": {"batch_size": 64, "dropout": 0.1},
        "pretrain": {"vocab_size": 1000, "max_steps": 500, "learning_rate": 2e-3, "dropout": 0.0}
        | {"validation_sentences": 500},
    },
    "paper": {
        "shape": _PAPER_SHAPE,
        "training": {"batch_size": 128, "dropout": 0.1, **_NOAM},
        "pretrain": {"vocab_size": 32_000, "max_steps": 100_000},
    },
}
LESSONS = "copying"  # This is the source that a warm start is pretrained on.
# Some sources are only learned with particular settings, which replace the preset's values.
SOURCE_RECIPES: dict[str, Values] = {
    LESSONS: {"vocab_size": 128, "max_steps": 1600, "batch_size": 5, "learning_rate": 1.5e-3}
    | {"lr_scheduler_type": "trapezoid", "warmup_steps": 0.03, "weight_decay": 0.0, "dropout": 0.0}
    | {"max_grad_norm": 1.0, "initializer_range": 0.04, "embedding_std": 0.07}
    | {"validation_sentences": 100, "mixed_precision": "no"}
}
# The published vocabularies of these tasks are part of their definitions, and replace the preset's.
SOURCE_VOCAB_SIZES = {"mqar": 8192, "noisy_recall": 32, "selective_copying": 16}
# In these built-in languages, each row is a problem with answers. Each answer must be one token.
SEQUENCE_TASK_NAMES = (
    *SOURCE_VOCAB_SIZES,
    "parity_check",
    "cycle_navigation",
    "modular_arithmetic",
)
TUNED_WIDTH = 128  # The warm start's settings, including those below, were tuned at this width.
MUON_RATE = 7e-3  # This is Muon's learning rate on real text.
MATRIX_STD = 0.04  # This is the standard deviation of the matrices that a warm start leaves random.
NEW_EMBEDDING_STD = 0.14  # This is the standard deviation of what is random in new embeddings.
LAYER_SLOWDOWN = 3.0  # A warm start's pretrained layers change this many times more slowly.
EMBEDDING_EPSILON = 0.25  # This is the warm start's value of the setting `embedding_epsilon`.
# With these values of `embedding_init`, new embeddings are derived from the pretrained ones.
DERIVED_EMBEDDINGS = ("source", "mixture")

# A task that has no settings for the preset in a key uses those of the preset in its value.
FALLBACKS = {"swift": "frugal"}

# A run takes only one setting of each pair, so giving one replaces the other.
ALTERNATIVES = (("max_steps", "num_train_epochs"), ("learning_rate", "learning_rates"))


def width_factor(width: int) -> float:
    """Return the factor that scales weights and learning rates for a model of hidden size `width`.

    It is used in the warm start, which initialises a model from a small one that was pretrained to
    copy. Wider layers add up more inputs, so the factor is below 1 for models wider than
    `TUNED_WIDTH`.
    """
    return min(1.0, TUNED_WIDTH / width) ** 0.5
