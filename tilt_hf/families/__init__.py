"""One adapter each for our encoders, ELMo, the models of `transformers`, and a user's model."""

from tilt_hf.families import ours, stock, user_model
from tilt_hf.families.base import Capabilities, Family, Inputs, family_of, language_model_of

__all__ = [
    "Capabilities",
    "Family",
    "Inputs",
    "family_of",
    "language_model_of",
    "ours",
    "stock",
    "user_model",
]
