"""Configs, encoders, heads and the loss.

These files travel with each checkpoint, for `trust_remote_code=True`. So the folder stays flat,
imports nothing else of tilt_hf, and uses only the form `from .sibling import name`.
"""

from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForMaskedLM,
    AutoModelForSequenceClassification,
)

from .modeling_tilt import (
    ElmoConfig,
    ElmoForBidirectionalLM,
    ElmoForSequenceClassification,
    ElmoModel,
    TiltConfig,
    TiltForCausalLM,
    TiltForDependencyParsing,
    TiltForMaskedLM,
    TiltForProbing,
    TiltForSequenceClassification,
    TiltModel,
    TiltPreTrainedModel,
)

__all__ = [
    "ElmoConfig",
    "ElmoForBidirectionalLM",
    "ElmoForSequenceClassification",
    "ElmoModel",
    "TiltConfig",
    "TiltForCausalLM",
    "TiltForDependencyParsing",
    "TiltForMaskedLM",
    "TiltForProbing",
    "TiltForSequenceClassification",
    "TiltModel",
    "TiltPreTrainedModel",
]

AutoConfig.register(TiltConfig.model_type, TiltConfig, exist_ok=True)
# Of several classes, `AutoModel` takes the one that saved the checkpoint, or else the first.
AutoModel.register(TiltConfig, (TiltModel, TiltForDependencyParsing, TiltForProbing), exist_ok=True)
AutoModelForCausalLM.register(TiltConfig, TiltForCausalLM, exist_ok=True)
AutoModelForMaskedLM.register(TiltConfig, TiltForMaskedLM, exist_ok=True)
AutoModelForSequenceClassification.register(
    TiltConfig, TiltForSequenceClassification, exist_ok=True
)

AutoConfig.register(ElmoConfig.model_type, ElmoConfig, exist_ok=True)
AutoModel.register(ElmoConfig, ElmoModel, exist_ok=True)
AutoModelForSequenceClassification.register(
    ElmoConfig, ElmoForSequenceClassification, exist_ok=True
)
