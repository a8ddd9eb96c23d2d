"""This package gives the rest of tilt_hf one interface, `ModelAdapter`, to every kind of model.

There is one adapter each for tilt_hf's own encoders, ELMo, the architectures of `transformers` and
a user's own model class. An adapter here wraps a config, and has nothing to do with LoRA.
"""

from tilt_hf.adapters import tilt_model, transformers_model, user_model
from tilt_hf.adapters.base import (
    Capabilities,
    ModelAdapter,
    ModelInputs,
    adapter_for,
    language_model_of,
)

__all__ = [
    "Capabilities",
    "ModelAdapter",
    "ModelInputs",
    "adapter_for",
    "language_model_of",
    "tilt_model",
    "transformers_model",
    "user_model",
]
