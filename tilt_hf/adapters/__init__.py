"""One adapter each for our encoders, ELMo, the models of `transformers`, and a user's model."""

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
