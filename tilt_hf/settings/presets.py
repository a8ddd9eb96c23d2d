"""The presets. `tiny` and `small` were tuned on validation data alone (docs/results.md)."""

from typing import Any

Values = dict[str, Any]

_NOAM = {
    "lr_scheduler_type": "noam",
    "warmup_steps": 4000,
    "learning_rate": (300 * 4000) ** -0.5,  # the peak of Noam's schedule at width 300, factor 1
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
    },
    "small": {
        "shape": {"num_hidden_layers": 2, "hidden_size": 128, "num_attention_heads": 4},
        "training": {"batch_size": 64, "dropout": 0.1},
        "pretrain": {"vocab_size": 1000, "max_steps": 2000, "learning_rate": 3e-3},
        "lm": {"num_train_epochs": 3, "learning_rate": 2e-2, "tuned": {"learning_rate": 1e-2}},
        "parse": {"num_train_epochs": 8, "learning_rate": 3e-3},
        "probe": {"num_train_epochs": 1, "learning_rate": 1e-2, "tuned": {"learning_rate": 3e-3}},
    },
    "paper": {
        "shape": {"num_hidden_layers": 3, "hidden_size": 300, "num_attention_heads": 4},
        "training": {"batch_size": 128, "dropout": 0.1, **_NOAM},
        "pretrain": {"vocab_size": 32_000, "max_steps": 100_000},
        "lm": {"num_train_epochs": 200},
        "parse": {"num_train_epochs": 200},
        "probe": {"num_train_epochs": 200},
    },
}
