"""The presets. docs/results.md says how their learning rates were chosen."""

from typing import Any

Values = dict[str, Any]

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
_FINE_TUNING = {
    "batch_size": 16,
    "dropout": 0.1,
    "max_grad_norm": 1.0,
    "lr_scheduler_type": "linear",
    "num_train_epochs": 10,
}

# "shape" and "training" hold for every stage. "tuned" replaces values when nothing is frozen.
PRESETS: dict[str, dict[str, Values]] = {
    "tiny": {
        "shape": {"num_hidden_layers": 2, "hidden_size": 64, "num_attention_heads": 4},
        "training": {"batch_size": 64, "dropout": 0.0},
        "pretrain": {"vocab_size": 500, "max_steps": 1000, "learning_rate": 3e-3},
        "lm": {
            "vocab_size": 2000,
            "max_steps": 600,
            "learning_rate": 2e-2,
            "tuned": {"learning_rate": 1e-2},
        },
        "parse": {"vocab_size": 2000, "max_steps": 600, "learning_rate": 1e-2},
        "probe": {"max_steps": 600, "learning_rate": 1e-2},
        "classify": _FINE_TUNING | {"num_train_epochs": 3, "learning_rates": (2e-4, 1e-3)},
    },
    "small": {
        "shape": {"num_hidden_layers": 2, "hidden_size": 128, "num_attention_heads": 4},
        "training": {"batch_size": 64, "dropout": 0.1},
        "pretrain": {"vocab_size": 1000, "max_steps": 2000, "learning_rate": 3e-3},
        "lm": {"num_train_epochs": 3, "learning_rate": 2e-2, "tuned": {"learning_rate": 1e-2}},
        "parse": {"num_train_epochs": 8, "learning_rate": 3e-3},
        "probe": {"num_train_epochs": 1, "learning_rate": 1e-2, "tuned": {"learning_rate": 3e-3}},
        "classify": _FINE_TUNING | {"learning_rates": (4e-5, 2e-4, 1e-3)},
    },
    "frugal": {
        "shape": _PAPER_SHAPE,
        "training": {"batch_size": 64, "dropout": 0.1},
        "pretrain": {"vocab_size": 1000, "max_steps": 2000, "learning_rate": 2e-3},
        "lm": {
            "num_train_epochs": 4,
            "learning_rate": 5e-3,
            "weight_decay": 0.1,
            "dropout": 0.0,
            "tuned": {"learning_rate": 2e-3},
        },
        "parse": {"num_train_epochs": 8, "learning_rate": 2e-3},
        "probe": {"num_train_epochs": 1, "learning_rate": 5e-3, "tuned": {"learning_rate": 2e-3}},
        "classify": _FINE_TUNING | {"learning_rates": (4e-5, 2e-4, 1e-3)},
    },
    "paper": {
        "shape": _PAPER_SHAPE,
        "training": {"batch_size": 128, "dropout": 0.1, **_NOAM},
        "pretrain": {"vocab_size": 32_000, "max_steps": 100_000},
        "lm": {"num_train_epochs": 200},
        "parse": {"num_train_epochs": 200},
        "probe": {"num_train_epochs": 200},
        # The recipe of NILM's released code. Its batches are smaller at small training sizes.
        "classify": _FINE_TUNING | {"learning_rate": 5e-5, "warmup_steps": 500, "patience": 0},
    },
}
