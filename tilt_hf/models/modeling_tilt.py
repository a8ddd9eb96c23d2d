"""Every model, under the one module name that a checkpoint's `auto_map` points at.

It imports each file of the folder by name, because `transformers` may copy no others.
"""

from .characters import CharacterEncoder
from .classifier import TiltForSequenceClassification
from .configuration_elmo import ElmoConfig
from .configuration_tilt import TiltConfig
from .elmo import ElmoForBidirectionalLM, ElmoForSequenceClassification, ElmoModel
from .elmo_layers import CharacterCnn
from .encoder import TiltModel, TiltPreTrainedModel
from .language_models import TiltForCausalLM, TiltForMaskedLM
from .layers import Dropout
from .loss import summed_loss
from .lstm import LstmEncoder
from .packing import Packing
from .parser import TiltForDependencyParsing
from .probe import TiltForProbing
from .saving import ModelWithCode
from .spanning_tree import best_trees
from .transformer import TransformerEncoder

__all__ = [
    "CharacterCnn",
    "CharacterEncoder",
    "Dropout",
    "ElmoConfig",
    "ElmoForBidirectionalLM",
    "ElmoForSequenceClassification",
    "ElmoModel",
    "LstmEncoder",
    "ModelWithCode",
    "Packing",
    "TiltConfig",
    "TiltForCausalLM",
    "TiltForDependencyParsing",
    "TiltForMaskedLM",
    "TiltForProbing",
    "TiltForSequenceClassification",
    "TiltModel",
    "TiltPreTrainedModel",
    "TransformerEncoder",
    "best_trees",
    "summed_loss",
]
