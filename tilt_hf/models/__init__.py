"""Configs, encoders, heads and the loss.

These files travel with each checkpoint, for `trust_remote_code=True`. So the folder stays flat,
imports nothing else of tilt_hf, and uses only the form `from .sibling import name`.
"""

from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoModelForMaskedLM

from .configuration_tilt import TiltConfig
from .modeling_tilt import TiltForCausalLM, TiltForMaskedLM, TiltModel, TiltPreTrainedModel

__all__ = ["TiltConfig", "TiltForCausalLM", "TiltForMaskedLM", "TiltModel", "TiltPreTrainedModel"]

AutoConfig.register(TiltConfig.model_type, TiltConfig, exist_ok=True)
TiltConfig.register_for_auto_class()
for _auto, _model in (
    (AutoModel, TiltModel),
    (AutoModelForCausalLM, TiltForCausalLM),
    (AutoModelForMaskedLM, TiltForMaskedLM),
):
    _auto.register(TiltConfig, _model, exist_ok=True)
    _model.register_for_auto_class(_auto)
