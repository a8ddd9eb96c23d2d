"""The presets, and the order in which values override each other."""

from typing import Any

Values = dict[str, Any]  # settings by name, as a user or a preset gives them

_PAPER_SHAPE = {"num_hidden_layers": 3, "hidden_size": 300, "num_attention_heads": 4}
_NOAM = {
    "lr_scheduler_type": "noam",
    "warmup_steps": 4000,
    "learning_rate": (300 * 4000) ** -0.5,  # the peak of Noam's schedule at width 300, factor 1
}

# The sizes of random-weight models in NILM, under the names of BERT's miniatures.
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

# "shape" and "training" hold for every stage. Each task has its own recipe, in `tasks.py`.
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
LESSONS = "copying"  # the source of a warm start
# What a source needs in order to be learned. It replaces the preset's values.
SOURCE_RECIPES: dict[str, Values] = {
    LESSONS: {"vocab_size": 128, "max_steps": 1600, "batch_size": 5, "learning_rate": 1.5e-3}
    | {"lr_scheduler_type": "trapezoid", "warmup_steps": 0.03, "weight_decay": 0.0, "dropout": 0.0}
    | {"max_grad_norm": 1.0, "initializer_range": 0.04, "embedding_std": 0.07}
    | {"validation_sentences": 100, "mixed_precision": "no"}
}
# The published vocabularies of these tasks are part of their definitions, and replace the preset's.
SOURCE_VOCAB_SIZES = {"mqar": 8192, "noisy_recall": 32, "selective_copying": 16}
# The built-in languages whose rows have answers. Each answer must be one token.
SEQUENCE_TASK_NAMES = (
    *SOURCE_VOCAB_SIZES,
    "parity_check",
    "cycle_navigation",
    "modular_arithmetic",
)
TUNED_WIDTH = 128  # at which the warm start's recipes were chosen
MUON_RATE = 7e-3  # for text, at that width
MATRIX_STD = 0.04  # of the random matrices beside the lessons, at that width
NEW_EMBEDDING_STD = 0.14  # of the random part of an embedding that starts near a lesson's

# A task that has no recipe for one of these presets takes that of the other.
FALLBACKS = {"swift": "frugal"}

ALTERNATIVES = (("max_steps", "num_train_epochs"), ("learning_rate", "learning_rates"))


def width_factor(width: int) -> float:
    """Wider layers add up more inputs, so a warm start's weights and rates shrink by this."""
    return min(1.0, TUNED_WIDTH / width) ** 0.5
