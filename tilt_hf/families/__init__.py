"""One adapter for each family of models: our encoders, ELMo, and those of `transformers`."""

from tilt_hf.families import ours, stock
from tilt_hf.families.base import Capabilities, Family, Inputs, family_of, language_model_of

__all__ = ["Capabilities", "Family", "Inputs", "family_of", "language_model_of", "ours", "stock"]
