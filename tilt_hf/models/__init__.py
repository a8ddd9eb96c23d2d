"""Configs, encoders, heads and the loss.

These files travel with each checkpoint, for `trust_remote_code=True`. So the folder stays flat,
imports nothing else of tilt_hf, and uses only the form `from .sibling import name`.
"""

from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoModelForMaskedLM

from .modeling_tilt import (
    TiltConfig,
    TiltForCausalLM,
    TiltForDependencyParsing,
    TiltForMaskedLM,
    TiltForProbing,
    TiltModel,
    TiltPreTrainedModel,
)

__all__ = [
    "TiltConfig",
    "TiltForCausalLM",
    "TiltForDependencyParsing",
    "TiltForMaskedLM",
    "TiltForProbing",
    "TiltModel",
    "TiltPreTrainedModel",
]

AutoConfig.register(TiltConfig.model_type, TiltConfig, exist_ok=True)
# Of several classes, `AutoModel` takes the one that saved the checkpoint, or else the first.
AutoModel.register(TiltConfig, (TiltModel, TiltForDependencyParsing, TiltForProbing), exist_ok=True)
AutoModelForCausalLM.register(TiltConfig, TiltForCausalLM, exist_ok=True)
AutoModelForMaskedLM.register(TiltConfig, TiltForMaskedLM, exist_ok=True)
