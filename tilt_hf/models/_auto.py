"""Importing this module registers every tilt_hf model with the `Auto` classes of `transformers`.

This file is not copied into checkpoints.
"""

from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForMaskedLM,
    AutoModelForSequenceClassification,
)

from .causal_lm import TiltForCausalLM
from .classifier import TiltForSequenceClassification
from .configuration_elmo import ElmoConfig
from .configuration_tilt import TiltConfig
from .elmo import ElmoForBidirectionalLM, ElmoForSequenceClassification, ElmoModel
from .encoder import TiltModel, TiltPreTrainedModel
from .language_models import TiltForMaskedLM
from .parser import TiltForDependencyParsing
from .probe import TiltForProbing

for _config in (TiltConfig, ElmoConfig):
    AutoConfig.register(_config.model_type, _config, exist_ok=True)
# When a config has several classes, `AutoModel` picks the one that saved the checkpoint, or else
# the first.
AutoModel.register(TiltConfig, (TiltModel, TiltForDependencyParsing, TiltForProbing), exist_ok=True)
AutoModel.register(ElmoConfig, ElmoModel, exist_ok=True)
AutoModelForCausalLM.register(TiltConfig, TiltForCausalLM, exist_ok=True)
AutoModelForMaskedLM.register(TiltConfig, TiltForMaskedLM, exist_ok=True)
_classifiers = AutoModelForSequenceClassification
_classifiers.register(TiltConfig, TiltForSequenceClassification, exist_ok=True)
_classifiers.register(ElmoConfig, ElmoForSequenceClassification, exist_ok=True)
